"""Subclasses of PyTorch's convolutions that run on convdispatch where a gain is expected."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.conv import _ConvNd, _ConvTransposeNd
from torch.nn.utils import parametrize

from .._dispatch.preference import BackendChoice, as_preference
from ._routing import Geometry, convolve, is_routable, resolve_named_padding, run_pytorch


class _RoutedLayer(_ConvNd):
    backend: BackendChoice = None

    def __init__(self, *arguments: Any, backend: BackendChoice = None, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        _set_backend(self, backend)


class _RoutedConv(_RoutedLayer):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not is_routable(input, weight, bias, self.backend):
            return super()._conv_forward(input, weight, bias)
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            input = functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
            padding = (0,) * (weight.ndim - 2)
        elif type(padding) is str:
            padding, margins = resolve_named_padding(padding, weight.shape[2:], self.dilation)
            input = functional.pad(input, margins) if any(margins) else input
        geometry = Geometry(self.stride, padding, self.dilation, False, (0,), self.groups)
        return convolve(input, weight, bias, geometry, self.backend)


class _RoutedConvTranspose(_RoutedLayer, _ConvTransposeNd):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        weight, bias, rank = self.weight, self.bias, len(self.kernel_size)
        sizes: Any = self.stride, self.padding, self.kernel_size, rank, self.dilation
        extra = tuple(self._output_padding(input, output_size, *sizes))
        geometry = Geometry(self.stride, self.padding, self.dilation, True, extra, self.groups)
        if is_routable(input, weight, bias, self.backend):
            return convolve(input, weight, bias, geometry, self.backend)
        return run_pytorch(input, weight, bias, geometry, rank)


class Conv1d(_RoutedConv, nn.Conv1d):
    """`nn.Conv1d` as `convert` leaves it. It also takes the keyword `backend`."""

    __module__ = "convdispatch.torch"  # Pickles name it.


class Conv2d(_RoutedConv, nn.Conv2d):
    """`nn.Conv2d` as `convert` leaves it. It also takes the keyword `backend`."""

    __module__ = "convdispatch.torch"


class Conv3d(_RoutedConv, nn.Conv3d):
    """`nn.Conv3d` as `convert` leaves it. It also takes the keyword `backend`."""

    __module__ = "convdispatch.torch"


class ConvTranspose1d(_RoutedConvTranspose, nn.ConvTranspose1d):
    """`nn.ConvTranspose1d` as `convert` leaves it. It also takes the keyword `backend`."""

    __module__ = "convdispatch.torch"


class ConvTranspose2d(_RoutedConvTranspose, nn.ConvTranspose2d):
    """`nn.ConvTranspose2d` as `convert` leaves it. It also takes the keyword `backend`."""

    __module__ = "convdispatch.torch"


class ConvTranspose3d(_RoutedConvTranspose, nn.ConvTranspose3d):
    """`nn.ConvTranspose3d` as `convert` leaves it. It also takes the keyword `backend`."""

    __module__ = "convdispatch.torch"


_SUBCLASSES: dict[type, type] = {
    subclass.__bases__[1]: subclass
    for subclass in (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
}


def convert[M: nn.Module](model: M, *, backend: BackendChoice = None) -> M:
    """Run a model's convolutions on convdispatch where that is expected to be faster.

    >>> from torch import nn
    >>> model = convert(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()))
    >>> type(model[0]), isinstance(model[0], nn.Conv2d)
    (<class 'convdispatch.torch.Conv2d'>, True)

    Each `nn.Conv1d`, `2d` or `3d` and each transposed one changes its class, in place, and keeps
    its parameters, hooks and parametrizations. Other subclasses of those are left alone.

    Args:
        backend: A backend for every call and gradient, whatever the expected gain.

    Returns:
        `model` itself.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but is a {type(model).__name__}")
    for module in model.modules():
        subclass = _SUBCLASSES.get(parametrize.type_before_parametrizations(module))
        if subclass or isinstance(module, _RoutedLayer):
            _set_backend(module, backend)
        if subclass and parametrize.is_parametrized(module):
            # A parametrized layer has a generated class, whose first base is the layer's own.
            subclass = type(type(module).__name__, (subclass,), dict(vars(type(module))))
        if subclass:
            module.__class__ = subclass
    return model


def _set_backend(layer: Any, backend: BackendChoice) -> None:
    if backend is not None:
        layer.backend = backend if as_preference(backend) else None
