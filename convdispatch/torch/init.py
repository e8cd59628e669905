"""The initialisers of `torch.nn.init`, for layers whose weights have more axes than a kernel.

`nn.init` reads the fan-in from a weight's shape, and so counts the tiles or positions of a tiled or
locally connected layer as inputs. These functions take the layer, fill its `weight` and return it.

>>> from convdispatch.torch import LocallyConnected
>>> weight = kaiming_normal_(LocallyConnected(2, 8, 1, input_size=(64, 64)))
>>> round(weight.std().item(), 1)
1.0
"""

from __future__ import annotations

from math import prod
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from .._frontend.options import as_choice
from ._base_layer import BaseLayer

__all__ = ["kaiming_normal_", "kaiming_uniform_", "xavier_normal_", "xavier_uniform_"]

type Mode = Literal["fan_in", "fan_out"]


def kaiming_normal_(
    layer: nn.Module,
    a: float = 0,
    mode: Mode = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draw from a normal distribution whose standard deviation is gain / sqrt(fan)."""
    return _fill_weight(layer, _get_kaiming_std(layer, a, mode, nonlinearity), False, generator)


def kaiming_uniform_(
    layer: nn.Module,
    a: float = 0,
    mode: Mode = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draw from a uniform distribution whose standard deviation is gain / sqrt(fan)."""
    return _fill_weight(layer, _get_kaiming_std(layer, a, mode, nonlinearity), True, generator)


def xavier_normal_(
    layer: nn.Module, gain: float = 1.0, generator: torch.Generator | None = None
) -> Tensor:
    """Draw from a normal distribution with variance 2 * gain**2 / (fan_in + fan_out)."""
    return _fill_weight(layer, _get_xavier_std(layer, gain), False, generator)


def xavier_uniform_(
    layer: nn.Module, gain: float = 1.0, generator: torch.Generator | None = None
) -> Tensor:
    """Draw from a uniform distribution with variance 2 * gain**2 / (fan_in + fan_out)."""
    return _fill_weight(layer, _get_xavier_std(layer, gain), True, generator)


def _get_fans(layer: nn.Module) -> dict[str, Any]:
    """The fans that `nn.init` would find for one of the layer's kernels."""
    if not isinstance(layer, BaseLayer | _ConvNd):
        raise TypeError(
            f"layer is a {type(layer).__name__}, but must be a convolution layer; "
            "pass the layer itself, not its weight"
        )
    if nn.parameter.is_lazy(layer.weight):
        raise ValueError("layer is lazy and has no weights yet; call it on an input first")
    fan_in = layer.get_fan_in() if isinstance(layer, BaseLayer) else prod(layer.weight.shape[1:])
    return {"fan_in": fan_in, "fan_out": len(layer.weight) * prod(layer.kernel_size)}


def _get_kaiming_std(layer: nn.Module, a: float, mode: Mode, nonlinearity: Any) -> Any:
    fans = _get_fans(layer)
    return nn.init.calculate_gain(nonlinearity, a) * fans[as_choice("mode", mode, fans)] ** -0.5


def _get_xavier_std(layer: nn.Module, gain: float) -> Any:
    return gain * (2 / sum(_get_fans(layer).values())) ** 0.5


@torch.no_grad()
def _fill_weight(
    layer: Any, std: float | Tensor, is_uniform: bool, generator: torch.Generator | None
) -> Tensor:
    """`std` is one number, or one for each kernel."""
    weight: Tensor = layer.weight
    if is_uniform:
        nn.init.uniform_(weight, -(3**0.5), 3**0.5, generator)
    else:
        nn.init.normal_(weight, generator=generator)
    return weight.mul_(std.view(-1, *(1,) * (weight.ndim - 1)) if isinstance(std, Tensor) else std)
