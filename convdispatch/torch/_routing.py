"""One of PyTorch's convolutions, with each operation on convdispatch or on PyTorch's operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.cache import memoize
from .._core.problem import Operation, Shape
from .._dispatch.preference import BackendChoice
from .._frontend.call import resolve
from .._frontend.options import Options, expand_per_axis
from ..adapters.torch import Call, Settings, apply_operator, get_choice, get_gradients, is_eager
from ._cost_model import Usage, expects_gain
from ._standard_operators import is_exporting_to_onnx

_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}
_PYTORCH_FORWARD: Sequence[Callable[..., Tensor]] = torch.conv1d, torch.conv2d, torch.conv3d
_PYTORCH_TRANSPOSED: Sequence[Callable[..., Tensor]] = (
    torch.conv_transpose1d,
    torch.conv_transpose2d,
    torch.conv_transpose3d,
)
apply_convolution: Callable[[Call], Tensor] = apply_operator
CHANNELS_LAST_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class Geometry(NamedTuple):
    """The arguments of `torch.convolution` after its tensors."""

    stride: Any
    padding: Any
    dilation: Any
    transposed: bool
    output_padding: Any
    groups: int

    @property
    def function(self) -> str:
        return "conv_transpose" if self.transposed else "conv"

    def expand(self, rank: int) -> Geometry:
        """With a tuple of `rank` ints wherever PyTorch also takes an int or a list."""
        stride, padding, dilation, extra = (
            expand_per_axis(name, _as_ints(getattr(self, name)), rank, minimum=0)
            for name in ("stride", "padding", "dilation", "output_padding")
        )
        return Geometry(stride, padding, dilation, self.transposed, extra, self.groups)

    def as_options(self) -> Options:
        return Options(
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            output_padding=self.output_padding if self.transposed else 0,
        )


def _as_ints(value: int | Sequence[int]) -> int | Shape:
    if isinstance(value, Sequence):
        return value[0] if len(value) == 1 else tuple(value)
    return value


class Route(NamedTuple):
    """Which operations of one call run on convdispatch."""

    geometry: Geometry
    settings: Settings
    runs_forward: bool
    runs_input_grad: bool
    runs_kernel_grad: bool


def resolve_named_padding(
    padding: str, kernel_size: Sequence[int], dilation: Any
) -> tuple[Shape, list[int]]:
    """The symmetric part of "same" or "valid", and the rest as `functional.pad` takes it."""
    dilations = expand_per_axis("dilation", _as_ints(dilation), len(kernel_size))
    totals = [
        (k - 1) * d * (padding == "same") for k, d in zip(kernel_size, dilations, strict=True)
    ]
    margins = [length for total in reversed(totals) for length in (0, total % 2)]
    return tuple(total // 2 for total in totals), margins


def is_routable(x: Tensor, weight: Tensor, bias: Tensor | None, backend: BackendChoice) -> bool:
    """Whether `convolve` takes this call. Tracers and dispatch modes see PyTorch's operator."""
    if is_eager(x, weight, bias):
        return True
    if not isinstance(x, Tensor) or is_exporting_to_onnx():
        return False
    if torch.compiler.is_compiling():
        return backend is not None
    return backend is not None or bool(get_choice())


def is_channels_last(tensor: Tensor) -> bool:
    """Whether PyTorch's convolutions would give a channels-last result for this operand."""
    strides = tensor.stride()
    return (
        len(strides) > 3 and strides[1] == 1 and strides[-1] >= tensor.shape[1] and strides[0] > 1
    )


def as_contiguous(tensor: Tensor, has_channels_last: bool) -> Tensor:
    if not has_channels_last:
        return tensor.contiguous()
    memory_format = CHANNELS_LAST_FORMATS[tensor.ndim]
    tensor = tensor.contiguous(memory_format=memory_format)
    # A single channel is contiguous in both formats, and only its stride tells them apart.
    return tensor if tensor.stride(1) == 1 else tensor.to(memory_format=memory_format)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, backend: BackendChoice
) -> Tensor:
    """`torch.convolution`, which also takes a sample without a batch axis."""
    rank = weight.ndim - 2
    if x.ndim == rank + 1:
        return convolve(x[None], weight, bias, geometry, backend)[0]
    has_channels_last = is_channels_last(x) or (x.ndim == rank + 2 and is_channels_last(weight))
    if backend is not None or get_choice():
        settings = Settings.freeze(geometry.expand(rank).as_options(), backend)
        x = as_contiguous(x, has_channels_last)
        return apply_convolution(Call(geometry.function, x, weight, bias, None, settings))

    is_training = torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )
    route = find_route(x, weight, bias, geometry, has_channels_last, is_training)
    if route is None:
        return run_pytorch(x, weight, bias, geometry, rank)
    x = as_contiguous(x, has_channels_last)
    if is_training:
        return _RoutedConvolution.apply(x, weight, bias, route)  # type: ignore[no-any-return]
    return apply_convolution(Call(geometry.function, x, weight, bias, None, route.settings))


def run_pytorch(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, rank: int
) -> Tensor:
    """The call as PyTorch's own layers make it."""
    stride, padding, dilation, is_transposed, output_padding, groups = geometry
    if is_transposed:
        function = _PYTORCH_TRANSPOSED[rank - 1]
        return function(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return _PYTORCH_FORWARD[rank - 1](x, weight, bias, stride, padding, dilation, groups)


def find_route(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    has_channels_last: bool,
    is_training: bool = False,
    usage: Usage | None = None,
) -> Route | None:
    """None if the whole call stays with PyTorch, which also reports what is wrong with it."""
    dtype = x.dtype
    if (
        not (x.is_cpu and weight.is_cpu and dtype is weight.dtype and dtype in _DTYPES)
        or (bias is not None and (bias.dtype is not dtype or bias.ndim != 1))
        or torch.is_autocast_enabled("cpu")
    ):
        return None
    key = x.shape, weight.shape, dtype, has_channels_last, is_training, usage
    try:
        return _plan_route(geometry, *key)
    except TypeError:  # A list is not hashable.
        return _plan_route(geometry.expand(weight.ndim - 2), *key)


@memoize()
def _plan_route(
    geometry: Geometry,
    x_shape: Shape,
    weight_shape: Shape,
    dtype: torch.dtype,
    has_channels_last: bool,
    is_training: bool,
    usage: Usage | None,
) -> Route | None:
    if len(x_shape) != len(weight_shape) or not x_shape[0]:
        return None
    try:
        geometry = geometry.expand(len(weight_shape) - 2)
        options, shapes = geometry.as_options(), (tuple(x_shape), tuple(weight_shape), None)
        problem = resolve(geometry.function, shapes, (_DTYPES[dtype],) * 2, None, options).problem
    except ValueError:
        return None
    problem = replace(problem, channels_last=has_channels_last)
    operations: list[Operation] = ["forward", "input_grad", "kernel_grad"]
    if geometry.transposed:
        operations[:2] = "input_grad", "forward"
    gains = [
        (is_training or i == 0) and expects_gain(problem, operation, usage or operation)  # type: ignore[arg-type]
        for i, operation in enumerate(operations)
    ]
    return Route(geometry, Settings.freeze(options), *gains) if any(gains) else None


class _RoutedConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, route: Route) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.route, ctx.bias_shape = route, None if bias is None else bias.shape
        if route.runs_forward:
            call = Call(route.geometry.function, x, weight, bias, None, route.settings, ())
            return apply_convolution(call)
        return torch.convolution(x, weight, bias, *route.geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), route = ctx.saved_tensors, ctx.route
        # PyTorch finds the bias's gradient in the same pass as the kernel's.
        runs = route.runs_input_grad, route.runs_kernel_grad, route.runs_kernel_grad
        if not is_eager(grad, weight, None):
            runs = False, False, False
        needed = ctx.needs_input_grad[:3]
        own_mask = [need and run for need, run in zip(needed, runs, strict=True)]
        pytorch_mask = [need and not run for need, run in zip(needed, runs, strict=True)]

        own_gradients: Sequence[Tensor | None] = (None, None, None)
        pytorch_gradients = own_gradients
        if any(own_mask):
            grad = as_contiguous(grad, is_channels_last(x))
            all_shapes = x.shape, weight.shape, ctx.bias_shape
            shapes = [
                shape if run else None for shape, run in zip(all_shapes, own_mask, strict=True)
            ]
            call = Call(route.geometry.function, x, weight, None, None, route.settings, ())
            own_gradients = get_gradients(call, grad, shapes)
        if any(pytorch_mask):
            pytorch_gradients = torch.ops.aten.convolution_backward.default(
                grad, x, weight, ctx.bias_shape, *route.geometry, pytorch_mask
            )
        pairs = zip(own_gradients, pytorch_gradients, pytorch_mask, strict=True)
        return *(pytorch if is_pytorch else own for own, pytorch, is_pytorch in pairs), None
