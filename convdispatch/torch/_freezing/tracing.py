"""Recording the PyTorch calls of one forward pass as an `fx.Graph`.

The model runs on real tensors, so any Python code works and each call shows what it aliases and
mutates. Only the lengths of axes are symbolic, so that the graph also holds for other sizes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from .symbolic import SymbolicNumber, SymbolicShape, add_guard, check_guard, make_number

#: Whether these return a view or a copy depends on their input's strides.
_LAYOUT_DEPENDENT_VIEWS = frozenset(
    ["contiguous", "flatten", "ravel", "reshape", "reshape_as", "to", "view", "view_as"]
)
#: Queries whose results hold for every input of the example's rank, dtype and device.
_STATIC_QUERIES = frozenset(
    [
        *("dim", "ndimension", "element_size", "get_device", "type", "result_type"),
        *("is_complex", "is_contiguous", "is_conj", "is_floating_point", "is_neg"),
        *("__format__", "__hash__", "__repr__"),
    ]
)


class TracingError(RuntimeError):
    """The model does something that a graph cannot reproduce."""

    __module__ = "convdispatch.torch"


@dataclass(eq=False)
class Storage:
    """The memory behind tensors that alias each other, or may at other sizes.

    Attributes:
        is_constant: Whether its values depend on neither the inputs nor random numbers.
        is_external: Whether it is an input's or a parameter's.
    """

    is_constant: bool
    is_external: bool = False
    is_mutated: bool = False
    has_layout_dependent_view: bool = False


@dataclass
class TensorInfo:
    """What the example run showed of a node's result.

    Attributes:
        value: The result, if its storage was constant.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_contiguous: bool
    storage: Storage
    is_view: bool
    value: Tensor | None


def get_info(node: Any) -> TensorInfo | None:
    """None for anything but a node that gives one tensor."""
    return node.meta.get("info") if isinstance(node, fx.Node) else None


def get_constant(node: Any) -> Tensor | None:
    """The value of a node that is the same in every call."""
    info = get_info(node)
    return info.value if info and not info.storage.is_mutated else None


def get_function_name(node: fx.Node) -> str:
    """The name of the PyTorch function or method that a node calls, or else ""."""
    return str(node.meta.get("name", ""))


@dataclass
class Trace:
    """A graph from the tensors among the inputs to the leaves of the output.

    Attributes:
        depends_on_layout: Whether other strides could change the results, since the model mutates
            a tensor through a view that could become a copy, or addresses memory directly.
    """

    graph: fx.Graph
    output_spec: Any
    has_guards: bool
    depends_on_layout: bool


def trace_model(model: nn.Module, inputs: tuple[Any, ...]) -> Trace:
    """Record `model(*inputs)`, which may modify both."""
    recorder = _Recorder()
    tensors = [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, Tensor)]
    for i, tensor in enumerate(tensors):
        node = recorder.graph.placeholder(f"input_{i}")
        recorder.bind(tensor, node, Storage(is_constant=False, is_external=True))
    with recorder:
        leaves, output_spec = pytree.tree_flatten(model(*inputs))
    for leaf in leaves:
        if not isinstance(leaf, Tensor | int | float | str | None):
            raise TracingError(f"it returns a {type(leaf).__name__}, which is no known container")
    recorder.graph.output(recorder.as_arguments(leaves))

    for name, tensor in _iter_stored_tensors(model):
        info = get_info(recorder.nodes.get(tensor))
        if info and not info.storage.is_constant:
            raise TracingError(f"it keeps state between calls, in {name}")
    has_guards = any(node.target is check_guard for node in recorder.graph.nodes)
    if has_guards and any(tensor._version for tensor in tensors):
        raise TracingError("it branches on a size and modifies its input in place")
    return Trace(recorder.graph, output_spec, has_guards, recorder.depends_on_layout)


def _iter_stored_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_buffers()
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            for leaf in pytree.tree_leaves(value) if name != "_modules" else ():
                if isinstance(leaf, Tensor):
                    yield f"{prefix}.{name}".lstrip("."), leaf


def _list_leaves(arguments: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(arguments, leaves.append)
    return leaves


def _get_values(arguments: Any) -> Any:
    return map_aggregate(arguments, lambda a: a.value if isinstance(a, SymbolicNumber) else a)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.nodes: Any = WeakIdKeyDictionary()
        self.depends_on_layout = False

    def bind(self, tensor: Tensor, node: fx.Node, storage: Storage, is_view: bool = False) -> None:
        """Let later uses of `tensor` refer to `node`."""
        self.nodes[tensor] = node
        value = tensor if storage.is_constant else None
        node.meta["info"] = TensorInfo(
            tuple(tensor.shape),
            tensor.dtype,
            tensor.device,
            tensor.is_contiguous(),
            storage,
            is_view,
            value,
        )

    def as_arguments(self, arguments: Any) -> Any:
        """Replace tensors and symbolic numbers by their nodes. An unknown tensor is a constant."""

        def as_argument(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value.source if isinstance(value, SymbolicNumber) else value
            if value not in self.nodes:
                node = self.graph.create_node("get_attr", "constant")
                self.bind(value, node, Storage(is_constant=True, is_external=True))
            return self.nodes[value]

        return map_aggregate(arguments, as_argument)

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        is_property = name == "__get__"
        if is_property:
            name = function.__self__.__name__
        arguments = self.as_arguments((tuple(args), kwargs))
        leaves = _list_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        infos = [self.nodes[tensor].meta["info"] for tensor in tensors]
        is_constant = all(info.storage.is_constant for info in infos) and not any(
            isinstance(leaf, SymbolicNumber) for leaf in leaves
        )

        versions, random_state = [tensor._version for tensor in tensors], _get_random_state()
        concrete_args, concrete_kwargs = _get_values((tuple(args), kwargs))
        result = function(*concrete_args, **concrete_kwargs)
        mutated = [t for t, version in zip(tensors, versions, strict=True) if t._version != version]
        is_constant = is_constant and all(map(torch.equal, random_state, _get_random_state()))

        if name in ("shape", "size", "numel", "nelement", "__len__") and not is_constant:
            return self._record_size(name, concrete_args[0], *concrete_args[1:], **concrete_kwargs)
        has_tensor = any(isinstance(leaf, Tensor) for leaf in _list_leaves(result))
        if not (has_tensor or mutated or name == "_assert"):
            if not (is_constant or is_property or name in _STATIC_QUERIES):
                raise TracingError(
                    f"it calls {name} on a tensor that depends on the input, so its Python code "
                    "may depend on the input's values"
                )
            return result
        if any(torch.is_autocast_enabled(device) for device in ("cpu", "cuda")):
            raise TracingError("it runs under torch.autocast; convert its dtype instead")

        if is_property:
            node = self.graph.call_function(getattr, (*arguments[0], name))
        elif getattr(Tensor, name, None) is function:
            node = self.graph.call_method(name, *arguments)
        else:
            node = self.graph.call_function(function, *arguments)
        node.meta.update(name=name, has_side_effect=bool(mutated) or not has_tensor)
        self.depends_on_layout |= name.startswith("as_strided")
        for tensor in mutated:
            self._record_mutation(self.nodes[tensor].meta["info"].storage, name, is_constant)
        self._bind_results(result, node, name, tensors, mutated, is_constant)
        return result

    def _record_size(self, name: str, tensor: Tensor, dim: int | None = None) -> Any:
        sizes = []
        for i, length in enumerate(tensor.shape):
            node = self.graph.call_method("size", (self.nodes[tensor], i))
            node.meta["name"] = "size"
            sizes.append(make_number(node, length))
        if name in ("numel", "nelement"):
            return math.prod(sizes)
        if name == "__len__":
            return int(sizes[0])
        return SymbolicShape(sizes) if dim is None else sizes[dim]

    def _record_mutation(self, storage: Storage, name: str, is_constant: bool) -> None:
        if storage.is_external and storage.is_constant:
            raise TracingError(f"it modifies a parameter or buffer in place, with {name}")
        storage.is_mutated = True
        storage.is_constant &= is_constant
        self.depends_on_layout |= storage.has_layout_dependent_view

    def _bind_results(
        self,
        result: Any,
        node: fx.Node,
        name: str,
        operands: list[Tensor],
        mutated: list[Tensor],
        is_constant: bool,
    ) -> None:
        if isinstance(result, tuple | list):
            if not is_constant and name.endswith(("unbind", "split", "chunk")):
                add_guard(self.graph.call_function(len, (node,)), len(result))
            for i, item in enumerate(result):
                item_node = self.graph.call_function(operator.getitem, (node, i))
                self._bind_results(item, item_node, name, operands, mutated, is_constant)
        elif isinstance(result, Tensor):
            is_layout_dependent = name in _LAYOUT_DEPENDENT_VIEWS
            bases = operands[:1] if is_layout_dependent else operands
            base = next((t for t in bases if is_layout_dependent or _is_alias(result, t)), None)
            if base is None:
                return self.bind(result, node, Storage(is_constant))
            info = self.nodes[base].meta["info"]
            info.storage.has_layout_dependent_view |= is_layout_dependent
            is_in_place = any(result is tensor for tensor in mutated)
            # A view of a constant can depend on a size, as in `table[:length]`.
            is_sized = info.storage.is_constant and not is_constant
            if is_sized and info.storage.is_external:
                return self.bind(result, node, Storage(is_constant=False, is_external=True), True)
            info.storage.is_mutated |= is_sized
            info.storage.is_constant &= is_constant
            self.bind(result, node, info.storage, info.is_view or not is_in_place)
        elif result is not None:
            raise TracingError(f"{name} returns a {type(result).__name__} beside its tensors")


def _is_alias(lhs: Tensor, rhs: Tensor) -> bool:
    return torch._C._is_alias_of(lhs, rhs)  # type: ignore[attr-defined, no-any-return]


def _get_random_state() -> list[Tensor]:
    on_devices = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    return [torch.get_rng_state(), *on_devices]
