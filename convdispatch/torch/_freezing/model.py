"""The module that `freeze` returns, which checks its inputs and runs the rewritten graph."""

from __future__ import annotations

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from ...adapters.torch import get_choice, is_eager
from ...adapters.torch._threads import run_on_threads
from .symbolic import GuardFailure
from .workspace import borrow_workspace


class _TensorType(NamedTuple):
    ndim: int
    dtype: torch.dtype
    device: torch.device


def _describe_inputs(inputs: tuple[Any, ...]) -> tuple[list[Tensor], Any]:
    """The tensors among `inputs`, and `inputs` with each tensor replaced by its type."""
    tensors: list[Tensor] = []

    def describe(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors.append(value)
            return _TensorType(value.ndim, value.dtype, value.device)
        return value

    is_flat = all(type(value) is Tensor for value in inputs)
    return tensors, tuple(map(describe, inputs)) if is_flat else pytree.tree_map(describe, inputs)


class FrozenModel(nn.Module):
    """What `freeze` returns.

    Attributes:
        graph_module: The rewritten forward pass; its `code` shows what runs.
    """

    __module__ = "convdispatch.torch"  # Pickles name it.

    def __init__(
        self,
        graph_module: fx.GraphModule,
        example_inputs: tuple[Any, ...],
        output_spec: Any,
        fallback: nn.Module | None,
    ) -> None:
        super().__init__()
        self.graph_module, self._fallback = graph_module, fallback
        self._input_types, self._output_spec = _describe_inputs(example_inputs)[1], output_spec
        self.eval()

    def train(self, mode: bool = True) -> FrozenModel:
        """Stay in evaluation mode, also within a model that trains."""
        return super().train(False)

    def __getstate__(self) -> dict[str, Any]:
        """`GraphModule` would be traced again when it loads, which not every graph survives."""
        module = self.graph_module
        modules = {**self._modules, "graph_module": None}
        return {**vars(self), "_modules": modules, "_graph": _serialize_graph(module)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        graph_module = _deserialize_graph(*state.pop("_graph"))
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.graph_module = graph_module.eval()

    def forward(self, *inputs: Any) -> Any:
        tensors, input_types = _describe_inputs(inputs)
        if input_types != self._input_types:
            raise ValueError(
                f"the inputs are {input_types}, but the model was frozen for {self._input_types}; "
                "only the sizes of tensors may differ"
            )
        is_direct = (
            is_eager(*tensors)
            and all(tensor.is_cpu for tensor in tensors)
            and not (get_choice() or torch.is_autocast_enabled("cpu"))
        )
        with torch.no_grad():
            try:
                if is_direct:
                    with borrow_workspace() as workspace:
                        leaves = run_on_threads(self.graph_module, workspace, *tensors)
                else:
                    leaves = self.graph_module(None, *tensors)
                return pytree.tree_unflatten(leaves, self._output_spec)
            except GuardFailure:
                assert self._fallback is not None
                return self._fallback(*inputs)


@dataclass(frozen=True)
class _NodeName:
    name: str


def _get_node_name(node: fx.Node) -> Any:
    return _NodeName(node.name)


def _serialize_graph(module: fx.GraphModule) -> tuple[list[Any], dict[str, Any]]:
    """The nodes in order, and the constants and modules that they name."""
    nodes, attributes = [], {}
    for node in module.graph.nodes:
        arguments = fx.map_arg((node.args, node.kwargs), _get_node_name)
        target: Any = node.target
        if isinstance(target, torch._ops.OpOverload):  # `pickle` cannot name these two kinds.
            target = f"torch:ops.{target}"
        elif "<locals>" in getattr(target, "__qualname__", ""):
            target = f"{target.__module__}:{target.__name__}"
        nodes.append((node.name, node.op, target, arguments))
        if node.op in ("get_attr", "call_module"):
            attributes[target] = getattr(module, target)
    return nodes, attributes


def _deserialize_graph(nodes: list[Any], attributes: dict[str, Any]) -> fx.GraphModule:
    graph, created = fx.Graph(), dict[str, fx.Node]()
    for name, op, target, arguments in nodes:
        if op == "call_function" and isinstance(target, str):
            target = resolve_name(target)
        args, kwargs = map_aggregate(
            arguments, lambda a: created[a.name] if isinstance(a, _NodeName) else a
        )
        created[name] = graph.create_node(op, target, args, kwargs, name)
    return fx.GraphModule(attributes, graph)
