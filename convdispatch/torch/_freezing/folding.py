"""Graph passes that move work from every call into the weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from .activations import find_activation
from .graph import (
    add_module_call,
    bind_arguments,
    get_module,
    get_only_user,
    is_mutated_between,
    remove_node,
)
from .layers import ChannelClamp, FrozenKernel
from .tracing import get_constant, get_function_name, get_info


class Affine(NamedTuple):
    """`x * scale + shift`, with float64 vectors that hold one value for each channel."""

    scale: Tensor
    shift: Tensor


def get_affine(node: fx.Node, channel_dim: int) -> Affine | None:
    """What `node` does to its first argument, if that is a constant affine map per channel."""
    info, source = get_info(node), get_info(node.args[0]) if node.args else None
    if not (info and source and info.dtype.is_floating_point):
        return None
    if (info.shape, info.dtype) != (source.shape, source.dtype):
        return None
    if node.target is functional.batch_norm and channel_dim == 1:
        return _get_batch_norm(node)
    operation = _ARITHMETIC.get(get_function_name(node).removesuffix("_"))
    if not operation or node.kwargs or len(node.args) != 2:
        return None
    operand = node.args[1] if type(node.args[1]) in (int, float) else get_constant(node.args[1])
    if operand is None:
        return None
    values = torch.as_tensor(operand, dtype=torch.float64, device=info.device)
    shape = (1,) * (len(info.shape) - values.ndim) + values.shape
    if values.numel() != shape[channel_dim]:
        return None
    affine = operation(values.flatten().expand(info.shape[channel_dim]))
    return affine if all(vector.isfinite().all() for vector in affine) else None


_ARITHMETIC: dict[str, Callable[[Tensor], Affine]] = {
    "add": lambda values: Affine(torch.ones_like(values), values),
    "sub": lambda values: Affine(torch.ones_like(values), -values),
    "mul": lambda values: Affine(values.contiguous(), torch.zeros_like(values)),
    "div": lambda values: Affine(1 / values, torch.zeros_like(values)),
}


def _get_batch_norm(node: fx.Node) -> Affine | None:
    names = "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"
    arguments = bind_arguments(node, **dict.fromkeys(names))
    if not arguments or arguments["training"]:
        return None
    scale = (arguments["running_var"].double() + arguments["eps"]).rsqrt()
    if arguments["weight"] is not None:
        scale = scale * arguments["weight"]
    shift = -scale * arguments["running_mean"]
    return Affine(scale, shift if arguments["bias"] is None else shift + arguments["bias"])


def move_constants_last(graph: fx.Graph) -> None:
    """Turn `constant * x` into `x * constant`, and likewise for sums."""
    for node in graph.nodes:
        is_commutative = get_function_name(node) in ("add", "mul") and not node.kwargs
        if (
            is_commutative
            and len(node.args) == 2
            and get_constant(node.args[0]) is not None
            and get_info(node.args[1])
        ):
            node.args = node.args[::-1]


def fold_affine_maps(graph: fx.Graph) -> None:
    """Fold batch norms and the like into the kernel before them, or else the one after them."""
    kernels = [(n, m) for n in graph.nodes if isinstance(m := get_module(n), FrozenKernel)]
    for node, kernel in kernels:
        while kernel.can_fold_output() and _fold_output(node, kernel):
            pass
    for node, kernel in kernels:
        while kernel.can_fold_input() and _fold_input(node, kernel):
            pass


def _fold_output(node: fx.Node, kernel: FrozenKernel) -> bool:
    views, channel_dim = [node], kernel.channel_dim
    while (user := get_only_user(views[-1])) and (order := _get_permutation(user)):
        views.append(user)
        channel_dim = order.index(channel_dim)
    if user is None or (affine := get_affine(user, channel_dim)) is None:
        return False
    kernel.fold_output(*affine)
    for view in views:
        view.meta["info"].storage = user.meta["info"].storage
    remove_node(user, views[-1])
    return True


def _get_permutation(node: fx.Node) -> list[int]:
    """The order of axes, if `node` permutes them by a constant."""
    order: Any = node.args[1:] if get_function_name(node) == "permute" else ()
    if len(order) == 1 and isinstance(order[0], list | tuple):
        order = order[0]
    return [dim % len(order) for dim in order] if all(type(dim) is int for dim in order) else []


def _fold_input(node: fx.Node, kernel: FrozenKernel) -> bool:
    (source,) = node.all_input_nodes
    if get_only_user(source) is not node:
        return False
    affine = get_affine(source, kernel.channel_dim)
    if affine and not (source.meta["has_side_effect"] or is_mutated_between(source, node)):
        kernel.fold_input(*affine)
        remove_node(source, source.all_input_nodes[0])
        return True
    return get_function_name(source) in ("relu", "relu_") and _fold_through_relu(source, kernel)


def _fold_through_relu(relu: fx.Node, kernel: FrozenKernel) -> bool:
    """Turn a batch norm and a ReLU before `kernel` into one clamp.

    `relu(x * scale + shift)` is `clamp(x) * scale + shift`, where the clamp has `-shift / scale`
    as its lower bound if the scale is positive, and as its upper bound if it is negative.
    """
    (norm,) = relu.all_input_nodes
    affine = get_affine(norm, kernel.channel_dim)
    if affine is None or norm.meta["has_side_effect"] or get_only_user(norm) is not relu:
        return False
    (scale, shift), info = affine, norm.meta["info"]
    threshold = (-shift / scale).to(info.dtype)
    # A channel whose scale is zero, or nearly, is a constant.
    is_constant = ~threshold.isfinite()
    if info.dtype.itemsize < 4:  # The rounded threshold would be too far from the exact one.
        return False
    scale, shift = scale.masked_fill(is_constant, 0), torch.where(is_constant, shift.relu(), shift)
    shape = (-1, *(1,) * (len(info.shape) - 1 - kernel.channel_dim))
    lower = torch.where(scale > 0, threshold, -torch.inf).view(shape)
    upper = torch.where(scale < 0, threshold, torch.inf).view(shape) if scale.min() < 0 else None
    kernel.fold_input(scale, shift)
    remove_node(relu, norm)
    add_module_call(norm, ChannelClamp(lower, upper), norm.all_input_nodes[0])
    return True


def fuse_activations(graph: fx.Graph) -> None:
    """Let each kernel apply the activation that follows it."""
    for node in graph.nodes:
        kernel, user = get_module(node), get_only_user(node)
        if isinstance(kernel, FrozenKernel) and user and (activation := find_activation(user)):
            kernel.activation, node.meta["info"] = activation, user.meta["info"]
            remove_node(user, node)
