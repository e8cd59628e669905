"""The modules that frozen graphs call in place of PyTorch's functions."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._frontend.options import Options, PoolingOptions
from ...adapters.torch import Call, Settings, apply_operator, get_choice, is_eager, prepare
from .._routing import (
    CHANNELS_LAST_FORMATS,
    Geometry,
    as_contiguous,
    find_route,
    is_channels_last,
    run_pytorch,
)
from .activations import IN_PLACE_ACTIVATIONS
from .binding import BoundCall
from .workspace import Workspace

type Function = Callable[[Tensor, Workspace], Tensor]

#: Up to this many multiply-adds, PyTorch's matrix product takes less than any call's overhead.
_MAX_TINY_PRODUCT = 300_000
#: With fewer rows a linear layer only streams its weights, and packing them would gain nothing.
_MIN_LINEAR_ROWS = 16
#: PyTorch pools smaller inputs in less than the overhead of a call on convdispatch.
_MIN_POOLED_ELEMENTS = 30_000


class FrozenLayer(nn.Module):
    """Keeps the function that it has chosen for the latest input's shape and strides.

    Attributes:
        slot: The workspace's slot for its result, unless the model returns that.
    """

    slot: int | None = None
    _latest: tuple[Any, Any, Any] = None, None, None

    def forward(self, x: Tensor, workspace: Workspace | None) -> Tensor:
        """A `workspace` says that `x` is a plain CPU tensor, and that no mode is active."""
        if workspace is None:
            return self._run(x)
        shape, strides, function = self._latest
        if x.shape != shape or x.stride() != strides:
            function = self._bind(x)
            vars(self)["_latest"] = x.shape, x.stride(), function
        return function(x, workspace)  # type: ignore[no-any-return]

    def _run(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _bind(self, x: Tensor) -> Function:
        """The fastest equivalent of `_run` for tensors like `x`."""
        return _ignore_workspace(self._run)

    def __getstate__(self) -> dict[str, Any]:
        return {k: value for k, value in vars(self).items() if k not in ("prepared", "_latest")}


class FrozenKernel(FrozenLayer):
    """A convolution with constant weights, which are packed at their first use.

    Attributes:
        channel_dim: The channel axis of the input and the output.
        activation: What follows it: a key of `IN_PLACE_ACTIVATIONS`, or "".
    """

    activation = ""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        function: str,
        settings: Settings,
        channel_dim: int,
    ) -> None:
        super().__init__()
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        self.function, self.settings, self.channel_dim = function, settings, channel_dim

    @cached_property
    def prepared(self) -> Any:
        return prepare(self.weight)

    def extra_repr(self) -> str:
        return f"{self.function}, weight={tuple(self.weight.shape)}, activation={self.activation!r}"

    def _run(self, x: Tensor) -> Tensor:
        return self._activate(apply_operator(self._make_call(x)))

    def _make_call(self, x: Tensor) -> Call:
        return Call(self.function, x, self.prepared, self.bias, None, self.settings)

    def _activate(self, y: Tensor) -> Tensor:
        return IN_PLACE_ACTIVATIONS[self.activation](y) if self.activation else y

    def _bind_algorithm(self, x: Tensor) -> Function:
        """`FrozenKernel._run` for a contiguous `x` of the weight's dtype."""
        bound = BoundCall(self._make_call(x), self.slot, self.activation)
        if not bound.is_supported:
            return _ignore_workspace(partial(FrozenKernel._run, self))
        if bound.applies_activation or not self.activation:
            return bound
        activate = IN_PLACE_ACTIVATIONS[self.activation]
        return lambda x, workspace: activate(bound(x, workspace))

    def can_fold_output(self) -> bool:
        return self.function == "conv" or self.settings.options.connections is None

    def fold_output(self, scale: Tensor, shift: Tensor) -> None:
        """Compute `y * scale + shift` in place of `y`. Both are float64, with one per channel."""
        weight, groups = self.weight, self.settings.options.groups
        if self.function == "conv":
            factors = scale
        else:
            factors = scale.view(groups, -1).repeat_interleave(len(weight) // groups, 0)
        self.weight = weight * _append_axes(factors, weight.ndim).to(weight.dtype)
        if self.bias is not None:
            scale, shift = (_append_axes(t, self.bias.ndim) for t in (scale, shift))
            shift = shift + self.bias * scale
        self.bias = shift.to(weight.dtype)

    def can_fold_input(self) -> bool:
        """A shift would also reach the zeros of any padding."""
        options = self.settings.options
        is_padded = options.padding not in (0, (0,) * (self.weight.ndim - 2))
        is_plain = options.sharing == "shared" and options.connections is None
        return self.function == "conv" and is_plain and not is_padded

    def fold_input(self, scale: Tensor, shift: Tensor) -> None:
        """Read `x * scale + shift` in place of `x`. Both are float64, with one per channel."""
        weight, groups = self.weight, self.settings.options.groups
        scale, shift = (
            _append_axes(
                t.view(groups, -1).repeat_interleave(len(weight) // groups, 0), weight.ndim
            )
            for t in (scale, shift)
        )
        self.weight = weight * scale.to(weight.dtype)
        offsets = (weight * shift).flatten(1).sum(1)
        self.fold_output(torch.ones_like(offsets), offsets)


def _append_axes(tensor: Tensor, ndim: int) -> Tensor:
    return tensor.reshape(*tensor.shape, *(1,) * (ndim - tensor.ndim))


class FrozenConvolution(FrozenKernel):
    """One of PyTorch's convolutions on a batch, which stays with PyTorch where that is faster."""

    def __init__(self, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> None:
        super().__init__(weight, bias, geometry.function, Settings.freeze(geometry.as_options()), 1)
        self.geometry, self.is_always_channels_last = geometry, is_channels_last(weight)

    def use_channels_last(self) -> None:
        if layout := CHANNELS_LAST_FORMATS.get(self.weight.ndim):
            self.weight, self.is_always_channels_last = self.weight.to(memory_format=layout), True

    def _run(self, x: Tensor) -> Tensor:
        x = as_contiguous(x, self.is_always_channels_last or is_channels_last(x))
        if is_eager(x) and (get_choice() or self._expects_gain(x)):
            return super()._run(x)
        return self._run_pytorch(x)

    def _run_pytorch(self, x: Tensor) -> Tensor:
        weight = self.weight
        return self._activate(run_pytorch(x, weight, self.bias, self.geometry, weight.ndim - 2))

    def _expects_gain(self, x: Tensor) -> bool:
        has_channels_last = self.is_always_channels_last or is_channels_last(x)
        operands = x, self.weight, self.bias
        return find_route(*operands, self.geometry, has_channels_last, usage="prepared") is not None

    def _bind(self, x: Tensor) -> Function:
        weight, geometry = self.weight, self.geometry
        is_pointwise = geometry.groups == 1 and not (geometry.transposed or any(geometry.padding))
        is_vector = x.shape[1:] == weight.shape[1:] and x.shape[2:].numel() == 1
        if is_pointwise and is_vector and len(x) * weight.numel() <= _MAX_TINY_PRODUCT:
            matrix, shape = weight.flatten(1), (len(x), len(weight), *x.shape[2:])
            return lambda x, _: self._activate(
                functional.linear(x.flatten(1), matrix, self.bias)
            ).view(shape)
        has_channels_last = self.is_always_channels_last or is_channels_last(x)
        dense = as_contiguous(x, has_channels_last)
        function = (
            self._bind_algorithm(dense)
            if self._expects_gain(dense)
            else _ignore_workspace(self._run_pytorch)
        )
        if dense is x:
            return function
        return lambda x, workspace: function(as_contiguous(x, has_channels_last), workspace)


class FrozenLinear(FrozenKernel):
    """`functional.linear`, as a pointwise convolution over the rows where that is faster."""

    _GEOMETRY = Geometry((1,), (0,), (1,), False, (0,), 1)

    def __init__(self, weight: Tensor, bias: Tensor | None, channel_dim: int) -> None:
        settings = Settings.freeze(Options(channels_last=True))
        super().__init__(weight[..., None], bias, "conv", settings, channel_dim)

    def _run(self, x: Tensor) -> Tensor:
        return self._activate(functional.linear(x, self.weight[..., 0], self.bias))

    def _bind(self, x: Tensor) -> Function:
        row_shape, shape = (1, x.shape[:-1].numel(), x.shape[-1]), (*x.shape[:-1], len(self.weight))
        rows = x.contiguous().view(row_shape)
        if row_shape[1] < _MIN_LINEAR_ROWS or not find_route(
            rows.mT, self.weight, self.bias, self._GEOMETRY, True, usage="linear"
        ):
            return _ignore_workspace(self._run)
        function = self._bind_algorithm(rows)
        return lambda x, workspace: function(x.contiguous().view(row_shape), workspace).view(shape)


class FrozenPooling(FrozenLayer):
    """One of PyTorch's poolings, which runs on convdispatch for large channels-last batches.

    Args:
        options: Those of `function`, "max_pool" or "avg_pool". Without a window it is global.
    """

    def __init__(self, function: str, options: PoolingOptions, rank: int) -> None:
        super().__init__()
        self.function, self.options, self.rank = function, options, rank

    def extra_repr(self) -> str:
        return f"{self.function}, window={self.options.window}"

    def _run(self, x: Tensor) -> Tensor:
        window, stride, padding, dilation, ceil_mode, _, count_include_pad = self.options
        if window is None:
            return x.mean(tuple(range(2, x.ndim)), keepdim=True)
        function: Callable[..., Tensor] = getattr(functional, f"{self.function}{self.rank}d")
        if self.function == "max_pool":
            return function(x, window, stride, padding, dilation, ceil_mode)
        return function(x, window, stride, padding, ceil_mode, count_include_pad)

    def _bind(self, x: Tensor) -> Function:
        if x.dtype != torch.float32 or x.numel() < _MIN_POOLED_ELEMENTS or not is_channels_last(x):
            return _ignore_workspace(self._run)
        window = self.options.window or tuple(x.shape[2:])
        window = (window,) * self.rank if isinstance(window, int) else window
        settings = Settings.freeze(self.options._replace(window=window))
        try:
            bound = BoundCall(Call(self.function, x, None, None, None, settings), self.slot)
        except ValueError:  # PyTorch takes some options that we do not, and reports the rest.
            return _ignore_workspace(self._run)
        return bound if bound.is_supported else _ignore_workspace(self._run)


class ChannelClamp(FrozenLayer):
    """A clamp with bounds for each channel."""

    def __init__(self, lower: Tensor, upper: Tensor | None) -> None:
        super().__init__()
        self.lower, self.upper = lower, upper

    def _run(self, x: Tensor) -> Tensor:
        return torch.clamp(x, self.lower, self.upper)

    def _bind(self, x: Tensor) -> Function:
        y = self._run(x)
        layout = tuple(y.shape), y.stride(), y.numel()
        return lambda x, workspace: torch.clamp(
            x, self.lower, self.upper, out=workspace.allocate(self.slot, x, *layout)
        )


def _ignore_workspace(function: Callable[[Tensor], Tensor]) -> Function:
    return lambda x, workspace: function(x)
