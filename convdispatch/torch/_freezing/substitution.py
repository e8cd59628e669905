"""Graph passes that replace PyTorch's functions by frozen layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from ..._frontend.options import PoolingOptions
from ...adapters.torch import Settings
from .._base_layer import apply_layer
from .._routing import Geometry, resolve_named_padding
from .graph import add_module_call, bind_arguments
from .layers import FrozenConvolution, FrozenKernel, FrozenLinear, FrozenPooling
from .tracing import get_constant, get_function_name

_CONVOLUTIONS = [torch.conv1d, torch.conv2d, torch.conv3d]
_TRANSPOSED_CONVOLUTIONS = [torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d]
_WINDOW_PARAMETERS = {"kernel_size": None, "stride": None, "padding": 0}
_POOLING_PARAMETERS: dict[str, dict[str, Any]] = {
    "max_pool": {**_WINDOW_PARAMETERS, "dilation": 1, "ceil_mode": False, "return_indices": False},
    "avg_pool": {
        **_WINDOW_PARAMETERS,
        "ceil_mode": False,
        "count_include_pad": True,
        "divisor_override": None,
    },
    "adaptive_avg_pool": {"output_size": None},
}
_DROPOUTS = [
    *(functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d),
    *(functional.alpha_dropout, functional.feature_alpha_dropout),
]


def remove_dropout(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.target in _DROPOUTS and not node.kwargs["training"]:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def substitute_layers(graph: fx.Graph) -> None:
    """Replace each convolution, linear map and pooling whose arguments are constant by a module."""
    for node in graph.nodes:
        if get_constant(node) is None and (module := _make_module(node)):
            add_module_call(node, module, node.all_input_nodes[0])


def _make_module(node: fx.Node) -> nn.Module | None:
    if node.target in (*_CONVOLUTIONS, *_TRANSPOSED_CONVOLUTIONS):
        return _make_convolution(node, is_transposed=node.target in _TRANSPOSED_CONVOLUTIONS)
    if get_function_name(node).endswith(("_pool2d", "_pool3d")):
        return _make_pooling(node)
    if node.target is functional.linear:
        arguments = bind_arguments(node, weight=None, bias=None)
        if arguments and arguments["weight"].ndim == 2 and _is_vector_or_none(arguments["bias"]):
            return FrozenLinear(**arguments, channel_dim=_get_ndim(node) - 1)
    if node.target is apply_layer and (
        arguments := bind_arguments(
            node, weight=None, bias=None, function=None, options=None, backend=None, algorithm=None
        )
    ):
        weight, bias, function, options, *choice = arguments.values()
        rank = (weight.ndim - 2) // (1 if options.sharing == "shared" else 2)
        channel_dim = _get_ndim(node) - 1 - (0 if options.channels_last else rank)
        return FrozenKernel(weight, bias, function, Settings.freeze(options, *choice), channel_dim)
    return None


def _make_convolution(node: fx.Node, is_transposed: bool) -> nn.Module | None:
    common: dict[str, Any] = {"weight": None, "bias": None, "stride": 1, "padding": 0}
    if is_transposed:
        arguments = bind_arguments(node, **common, output_padding=0, groups=1, dilation=1)
    else:
        arguments = bind_arguments(node, **common, dilation=1, groups=1)
    if not arguments or arguments["weight"].ndim != _get_ndim(node):
        return None
    weight, bias = arguments.pop("weight"), arguments.pop("bias")
    geometry = Geometry(**{"output_padding": 0, **arguments}, transposed=is_transposed)
    if isinstance(geometry.padding, str):
        padding, margins = resolve_named_padding(
            geometry.padding, weight.shape[2:], geometry.dilation
        )
        geometry = geometry._replace(padding=padding)
        if any(margins):
            with node.graph.inserting_before(node):
                padded = node.graph.call_function(functional.pad, (node.args[0], margins))
            node.update_arg(0, padded)
    return FrozenConvolution(weight, bias, geometry.expand(weight.ndim - 2))


def _make_pooling(node: fx.Node) -> nn.Module | None:
    function, rank = get_function_name(node)[:-2], int(get_function_name(node)[-2])
    if function not in _POOLING_PARAMETERS or _get_ndim(node) != rank + 2:
        return None
    arguments = bind_arguments(node, **_POOLING_PARAMETERS[function])
    if (
        not arguments
        or arguments.pop("return_indices", False)
        or arguments.pop("divisor_override", None)
    ):
        return None
    if function == "adaptive_avg_pool":
        is_global = arguments["output_size"] in (1, (1,) * rank, [1] * rank)
        return FrozenPooling("avg_pool", PoolingOptions(None), rank) if is_global else None
    arguments["stride"] = arguments["stride"] or arguments["kernel_size"]
    return FrozenPooling(function, PoolingOptions(arguments.pop("kernel_size"), **arguments), rank)


def _get_ndim(node: fx.Node) -> int:
    return len(node.meta["info"].shape)


def _is_vector_or_none(tensor: Tensor | None) -> bool:
    return tensor is None or tensor.ndim == 1
