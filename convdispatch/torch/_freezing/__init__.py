"""`freeze`: trace a model, rewrite its graph for inference, and wrap the result."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from .._converted import convert
from . import folding, memory, substitution
from .graph import get_module, remove_unused_nodes
from .layers import FrozenLayer
from .model import FrozenModel
from .tracing import Trace, TracingError, get_constant, trace_model


def freeze(model: nn.Module, example_inputs: tuple[Any, ...]) -> FrozenModel:
    """An inference-only copy of `model.eval()`, with batch norm folded and weights packed once.

    >>> import torch
    >>> from torch import nn
    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    >>> frozen = freeze(model, (torch.zeros(1, 3, 32, 32),))
    >>> frozen(torch.zeros(5, 3, 20, 40)).shape
    torch.Size([5, 8, 18, 38])

    Args:
        example_inputs: The positional arguments of one call. In later calls, tensors may have
            other sizes but not another rank, dtype or device, and other arguments must be equal.

    Raises:
        TracingError: If the model's Python code reads a tensor's values, or keeps state between
            calls. `model` is never modified.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but is a {type(model).__name__}")
    if not isinstance(example_inputs, tuple):
        raise TypeError(
            "example_inputs must be a tuple of the model's arguments, as in (x,), but is a "
            f"{type(example_inputs).__name__}"
        )
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
        source = _copy_for_inference(model)
        try:
            trace = trace_model(source, _clone_tensors(example_inputs))
        except TracingError as error:
            raise TracingError(
                f"freeze cannot trace {type(model).__name__}: {error}. Use convert, which needs no "
                "trace, or freeze its submodules"
            ).with_traceback(error.__traceback__) from None
        fallback = convert(source) if trace.has_guards else None
        return FrozenModel(_optimize(trace), example_inputs, trace.output_spec, fallback)


def _copy_for_inference(model: nn.Module) -> nn.Module:
    # Hooks such as `weight_norm` store tensors with a gradient function, which `deepcopy` refuses.
    memo = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, memo).eval().requires_grad_(False)


def _clone_tensors(inputs: tuple[Any, ...]) -> Any:
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), inputs)


def _optimize(trace: Trace) -> fx.GraphModule:
    graph = trace.graph
    substitution.remove_dropout(graph)
    remove_unused_nodes(graph)
    substitution.substitute_layers(graph)
    folding.move_constants_last(graph)
    folding.fold_affine_maps(graph)
    folding.fuse_activations(graph)
    remove_unused_nodes(graph)
    if not trace.depends_on_layout:
        memory.use_channels_last(graph)
        memory.share_concatenations(graph)
    memory.run_in_place(graph)
    if not trace.depends_on_layout:
        memory.assign_slots(graph)
    memory.restore_outputs(graph)

    with graph.inserting_before():
        workspace = graph.placeholder("workspace")
    attributes: dict[str, Any] = {}
    for node in graph.nodes:
        if isinstance(get_module(node), FrozenLayer):
            node.args += (workspace,)
        if node.op in ("get_attr", "call_module"):
            attributes[node.target] = get_module(node) or get_constant(node)
        node.meta = {}
    return fx.GraphModule(attributes, graph)
