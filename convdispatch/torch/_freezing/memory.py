"""Graph passes that choose the activations' layout, and reuse their memory."""

from __future__ import annotations

import torch
from torch import Tensor, fx
from torch.nn import functional

from .._routing import CHANNELS_LAST_FORMATS
from .activations import apply_gelu_in_place
from .graph import get_module, list_data_users
from .layers import ChannelClamp, FrozenConvolution, FrozenLayer
from .tracing import Storage, get_constant, get_function_name, get_info

#: Activations with the keyword `inplace`.
_ACTIVATIONS = [
    *(functional.relu, functional.relu6, functional.hardtanh, functional.leaky_relu),
    *(functional.elu, functional.silu, functional.mish, functional.hardswish),
    functional.hardsigmoid,
]
_IN_PLACE_METHODS = {"relu": "relu_", "sigmoid": "sigmoid_", "tanh": "tanh_"}


def use_channels_last(graph: fx.Graph) -> None:
    """Let convolutions give channels-last results, which PyTorch's other operators preserve."""
    for node in graph.nodes:
        if isinstance(module := get_module(node), FrozenConvolution):
            module.use_channels_last()
        elif node.op == "call_method" and node.target in ("view", "view_as"):
            is_cast = "dtype" in node.kwargs or isinstance(node.args[-1], torch.dtype)
            if is_cast:
                with graph.inserting_before(node):
                    node.update_arg(0, graph.call_method("contiguous", node.args[:1]))
            else:
                node.target = str(node.target).replace("view", "reshape")


def restore_outputs(graph: fx.Graph) -> None:
    """Return contiguous tensors where the model does, and never a constant's own memory."""
    output = graph.output_node()
    for node in output.all_input_nodes:
        info = get_info(node)
        is_constant = get_constant(node) is not None
        if info and (is_constant or info.is_contiguous):
            with graph.inserting_before(output):
                copy = graph.call_method("clone" if is_constant else "contiguous", (node,))
            output.replace_input_with(node, copy)


def run_in_place(graph: fx.Graph) -> None:
    """Let activations, sums and products overwrite an operand that nothing else will read."""
    last_users = _find_last_users(graph)

    def is_disposable(operand: object, node: fx.Node) -> bool:
        info, result = get_info(operand), node.meta["info"]
        others = (get_info(other) for other in node.all_input_nodes if other is not operand)
        return bool(
            info
            and not (info.is_view or info.storage.is_external or get_constant(operand) is not None)
            and (info.shape, info.dtype) == (result.shape, result.dtype)
            and last_users[info.storage] is node
            and all(other is None or other.storage is not info.storage for other in others)
        )

    for node in graph.nodes:
        if not (get_info(node) and node.args) or node.meta.get("has_side_effect"):
            continue
        name, target = get_function_name(node), node.args[0]
        if name in ("add", "mul") and len(node.args) == 2 and not node.kwargs:
            target, other = node.args if is_disposable(target, node) else node.args[::-1]
            if not (is_disposable(target, node) and get_info(other)):
                continue
            node.op, node.target = "call_function", combine_in_place
            node.args = name, target, other
        elif not is_disposable(target, node):
            continue
        elif node.target in _ACTIVATIONS:
            node.update_kwarg("inplace", True)
        elif node.target is functional.gelu:
            node.target = apply_gelu_in_place
        elif name in _IN_PLACE_METHODS and len(node.args) == 1 and not node.kwargs:
            node.op, node.target = "call_method", _IN_PLACE_METHODS[name]
        else:
            continue
        node.meta["overwrites"] = target


def assign_slots(graph: fx.Graph) -> None:
    """Give each frozen layer the first workspace slot whose previous contents are dead."""
    last_users, positions = _find_last_users(graph), {n: i for i, n in enumerate(graph.nodes)}
    ends = {storage: positions[node] for storage, node in last_users.items()}
    for node in reversed(graph.nodes):
        if overwritten := get_info(node.meta.get("overwrites")):
            ends[overwritten.storage] = ends.get(node.meta["info"].storage, positions[node])

    slot_ends: list[int] = []
    for node, position in positions.items():
        if isinstance(layer := get_module(node), FrozenLayer):
            end = ends.get(node.meta["info"].storage, position)
            if end < positions[graph.output_node()]:
                free = (slot for slot, slot_end in enumerate(slot_ends) if slot_end < position)
                layer.slot = slot = next(free, len(slot_ends))
                slot_ends[slot : slot + 1] = [end]


def share_concatenations(graph: fx.Graph) -> None:
    """Let concatenations that each extend the one before, as in DenseNet, fill one buffer."""
    chains: dict[tuple[fx.Node, ...], list[fx.Node]] = {}
    for node in graph.nodes:
        if parts := _list_concatenated_parts(node):
            chains[parts] = [*chains.pop(parts[:-1], []), node]
    for parts, chain in chains.items():
        first_count = len(parts) - len(chain) + 1
        if len(chain) < 3 or any(_is_mutated_after(part, chain[0]) for part in parts[:first_count]):
            continue
        if any(map(_is_mutated_after, parts[first_count:], chain[1:])):
            continue
        with graph.inserting_before(chain[0]):
            channel_count = chain[-1].meta["info"].shape[1]
            buffer = graph.call_function(allocate_channels, (parts[0], channel_count))
        start = 0
        for node, new_parts in zip(
            chain, [parts[:first_count], *zip(parts[first_count:])], strict=True
        ):
            node.target, node.args, node.kwargs = append_channels, (buffer, start, new_parts), {}
            start = node.meta["info"].shape[1]


def _list_concatenated_parts(node: fx.Node) -> tuple[fx.Node, ...]:
    """The operands of a concatenation of channels that only clamps read, which fix its width."""
    if node.target is not torch.cat or not node.args:
        return ()
    parts: tuple[fx.Node, ...] = tuple(node.args[0])  # type: ignore[arg-type]
    info = node.meta["info"]
    is_eligible = (
        (*node.args[1:], *node.kwargs.values()) == (1,)
        and len(info.shape) in CHANNELS_LAST_FORMATS
        and all(isinstance(get_module(user), ChannelClamp) for user in list_data_users(node))
        and all(
            part.meta["info"].dtype == info.dtype and part.meta["info"].shape[2:] == info.shape[2:]
            for part in parts
        )
    )
    return parts if is_eligible else ()


def _is_mutated_after(tensor: fx.Node, start: fx.Node) -> bool:
    storage, node = tensor.meta["info"].storage, start
    while storage.is_mutated and (node := node.next).op != "output":
        infos = map(get_info, node.all_input_nodes) if node.meta.get("has_side_effect") else ()
        if any(info and info.storage is storage for info in infos):
            return True
    return False


def allocate_channels(like: Tensor, channel_count: int) -> Tensor:
    """An uninitialised channels-last batch, like another but for its number of channels."""
    return like.new_empty(len(like), *like.shape[2:], channel_count).movedim(-1, 1)


def append_channels(buffer: Tensor, start: int, parts: tuple[Tensor, ...]) -> Tensor:
    """Copy `parts` to the channels from `start` on, and return all channels up to their end."""
    for part in parts:
        buffer.narrow(1, start, part.shape[1]).copy_(part)
        start += part.shape[1]
    return buffer.narrow(1, 0, start)


def combine_in_place(method: str, target: Tensor, other: Tensor) -> Tensor:
    """`target.add(other)` or the like, over `target` unless broadcasting enlarges the result."""
    shape, other_shape = target.shape, other.shape
    fits = shape == other_shape or all(
        m in (1, n) for n, m in zip(reversed(shape), reversed(other_shape), strict=False)
    )
    return getattr(target, method + "_" * fits)(other)  # type: ignore[no-any-return]


def _find_last_users(graph: fx.Graph) -> dict[Storage, fx.Node]:
    """For each storage, the last node that needs more than a size of a tensor in it."""
    return {
        info.storage: node
        for node in graph.nodes
        if get_function_name(node) != "size"
        for info in map(get_info, node.all_input_nodes)
        if info
    }
