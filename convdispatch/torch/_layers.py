"""Layers of any rank with the options of `conv`, one for each way of sharing kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self, Unpack

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.lazy import LazyModuleMixin

from .._frontend.options import Ints, freeze_ints
from ._base_layer import BaseLayer, Bias, LayerOptions, Option


class Conv(BaseLayer):
    """An ordinary convolution. It loads the `state_dict` of `nn.Conv1d`, `Conv2d` or `Conv3d`.

    >>> Conv(3, 8, (5, 5), padding="same", stride=2)
    Conv(3, 8, kernel_size=(5, 5), stride=2, padding='same', bias=(8,))

    Args:
        kernel_size: One length per spatial axis, of which there can be any number.
        bias: True or "channel" for one per channel, "location" for one per output, or False.
        input_size: The input's spatial size, which a bias per location needs.
        options: `stride`, `padding`, `dilation`, `padding_mode`, `groups`, `connections`,
            `channels_last`, `backend` and `algorithm` as for `conv`. Each is also an attribute,
            which can be assigned.
    """

    __module__ = "convdispatch.torch"  # Pickles name it.

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sequence[int],
        *,
        bias: Bias = True,
        input_size: Ints | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(options)
        self._set_sizes(in_channels, out_channels, kernel_size=kernel_size, input_size=input_size)
        self._create_parameters(bias, device, dtype)

    @classmethod
    def from_conv(cls, conv: nn.Module, **keywords: Any) -> Self:
        """A layer with the options of `conv`, an `nn.Conv1d`, `2d` or `3d`, and copied weights."""
        return _copy_conv(cls, conv, keywords)


class ConvTranspose(BaseLayer):
    """A transposed convolution. It loads the `state_dict` of `nn.ConvTranspose1d`, `2d` or `3d`.

    >>> import torch
    >>> layer = ConvTranspose(8, 3, (4, 4), stride=2, padding=1, padding_mode="circular")
    >>> layer(torch.zeros(8, 5, 5)).shape
    torch.Size([3, 10, 10])

    The arguments are those of `Conv`, and `output_padding` as for `conv_transpose`.
    """

    __module__ = "convdispatch.torch"
    transposed = True
    output_padding = Option(is_per_axis=True)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sequence[int],
        *,
        output_padding: Ints = 0,
        bias: Bias = True,
        input_size: Ints | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__({**options, "output_padding": output_padding})
        self._set_sizes(in_channels, out_channels, kernel_size=kernel_size, input_size=input_size)
        self._create_parameters(bias, device, dtype)

    @classmethod
    def from_conv(cls, conv: nn.Module, **keywords: Any) -> Self:
        """A layer with the options of `conv`, a transposed convolution, and copied weights."""
        return _copy_conv(cls, conv, keywords)

    def forward(self, x: Tensor, output_size: Ints | None = None) -> Tensor:
        """`conv_transpose(x, weight, bias)`. `output_size` replaces `output_padding`.

        As in PyTorch, `output_size` may be the result's spatial size or its whole shape.
        """
        if output_size is None:
            return self._convolve(x, self.options)
        rank = len(self.kernel_size)
        if isinstance(output_size, Sequence) and len(output_size) == x.ndim:
            output_size = output_size[-rank - 1 : -1] if self.channels_last else output_size[-rank:]
        return self._convolve(x, self.options._replace(output_size=output_size, output_padding=0))


class TiledConv(BaseLayer):
    """A convolution that cycles through `tiles` kernels along each axis.

    >>> TiledConv(3, 8, (5, 5), tiles=2).weight.shape
    torch.Size([8, 3, 5, 5, 2, 2])

    The arguments are those of `Conv`, but `bias=True` means "tile": each kernel has its own.
    """

    __module__ = "convdispatch.torch"
    sharing = "tiled"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        tiles: Ints,
        *,
        bias: Bias = True,
        input_size: Ints | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(options)
        self._set_sizes(
            in_channels, out_channels, kernel_size=kernel_size, tiles=tiles, input_size=input_size
        )
        self._create_parameters(bias, device, dtype)

    @classmethod
    def from_conv(cls, conv: nn.Module, tiles: Ints, **keywords: Any) -> Self:
        """A layer that computes what `conv` does: every tile starts as a copy of its kernel."""
        return _copy_conv(cls, conv, {"tiles": tiles, **keywords})


class InterpolatedConv(BaseLayer):
    """A convolution whose kernel is interpolated between those at a `grid` of nodes.

    >>> InterpolatedConv(3, 8, (5, 5), grid=4).weight.shape
    torch.Size([8, 3, 5, 5, 4, 4])

    The arguments are those of `Conv`, and `nodes` as for `conv`. Without `nodes` the grid spans the
    output, whatever its size.
    """

    __module__ = "convdispatch.torch"
    sharing = "interpolated"
    nodes = Option()
    grid: tuple[int, ...]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        grid: Ints,
        *,
        nodes: Sequence[Sequence[float]] | None = None,
        bias: Bias = True,
        input_size: Ints | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__({**options, "nodes": nodes})
        self._set_sizes(
            in_channels, out_channels, kernel_size=kernel_size, grid=grid, input_size=input_size
        )
        self._create_parameters(bias, device, dtype)

    @classmethod
    def from_conv(cls, conv: nn.Module, grid: Ints, **keywords: Any) -> Self:
        """A layer that computes what `conv` does: every node starts as a copy of its kernel."""
        return _copy_conv(cls, conv, {"grid": grid, **keywords})


class LocallyConnected(BaseLayer):
    """A layer with its own kernel at each output position, for inputs of `input_size`.

    >>> layer = LocallyConnected(3, 8, (5, 5), input_size=(12, 12))
    >>> layer.output_size, layer.weight.shape
    ((8, 8), torch.Size([8, 8, 8, 3, 5, 5]))

    The arguments are those of `Conv`, but `bias=True` means "location": each kernel has its own.
    """

    __module__ = "convdispatch.torch"
    sharing = "local"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        input_size: Ints,
        *,
        bias: Bias = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(options)
        input_size = freeze_ints("input_size", input_size)
        self._set_sizes(in_channels, out_channels, kernel_size=kernel_size, input_size=input_size)
        self._create_parameters(bias, device, dtype)

    @classmethod
    def from_conv(cls, conv: nn.Module, input_size: Ints, **keywords: Any) -> Self:
        """A layer that computes what `conv` does: every position starts as a copy of its kernel."""
        return _copy_conv(cls, conv, {"input_size": input_size, **keywords})


class LazyLocallyConnected(LazyModuleMixin, BaseLayer):
    """A `LocallyConnected` that takes `in_channels` and `input_size` from its first input.

    >>> import torch
    >>> layer = LazyLocallyConnected(8, 5)
    >>> y = layer(torch.zeros(4, 3, 12, 12))
    >>> layer
    LocallyConnected(3, 8, kernel_size=(5, 5), input_size=(12, 12), bias=(8, 8, 8))

    If `kernel_size` is an int, that input must have a batch axis.
    """

    __module__ = "convdispatch.torch"
    sharing = "local"
    cls_to_become = LocallyConnected

    def __init__(
        self,
        out_channels: int,
        kernel_size: Ints,
        *,
        bias: Bias = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(options)
        self.in_channels, self.out_channels, self._bias_argument = 0, out_channels, bias
        self.kernel_size = freeze_ints("kernel_size", kernel_size)  # type: ignore[assignment]
        self.input_size = self.output_size = None
        for name in ("weight", "bias"):
            parameter = nn.UninitializedParameter(device=device, dtype=dtype)  # type: ignore[call-arg]
            self.register_parameter(name, parameter if bias or name == "weight" else None)  # type: ignore[arg-type]

    def reset_parameters(self) -> None:
        if not nn.parameter.is_lazy(self.weight):
            super().reset_parameters()

    def initialize_parameters(self, x: Tensor) -> None:
        kernel_size: Any = self.kernel_size
        rank = x.ndim - 2 if isinstance(kernel_size, int) else len(kernel_size)
        if rank < 1 or x.ndim - rank not in (1, 2):
            raise ValueError(
                f"x has shape {tuple(x.shape)}, but with kernel_size={kernel_size} it needs a "
                "batch axis, a channel axis and an axis for each of the kernel's"
            )
        sample_shape = tuple(x.shape[-rank - 1 :])
        channels, *size = sample_shape
        if self.channels_last:
            *size, channels = sample_shape
        self._set_sizes(channels, self.out_channels, kernel_size=kernel_size, input_size=size)
        shapes = self._get_parameter_shapes(self._bias_argument)
        if nn.parameter.is_lazy(self.weight):  # Otherwise a state_dict has been loaded.
            for parameter, shape in zip(self.parameters(), shapes, strict=False):
                parameter.materialize(shape)
            self.reset_parameters()
        del self._bias_argument


@torch.no_grad()
def _copy_conv[L: BaseLayer](layer_type: type[L], conv: nn.Module, keywords: dict[str, Any]) -> L:
    """A `layer_type` with the options of `conv`, whose every kernel is a copy of that of `conv`."""
    is_shared = isinstance(conv, _ConvNd | Conv | ConvTranspose)
    if not is_shared or conv.transposed != layer_type.transposed:
        expected = "ConvTranspose" if layer_type.transposed else "Conv"
        raise TypeError(
            f"conv is a {type(conv).__name__}, but {layer_type.__name__}.from_conv takes "
            f"nn.{expected}1d, 2d or 3d, or convdispatch.torch.{expected}"
        )
    source: Any = conv
    weight, bias, rank = source.weight, source.bias, len(source.kernel_size)
    names = [*LayerOptions.__annotations__, *["output_padding"] * layer_type.transposed]
    arguments = {name: getattr(source, name) for name in names if hasattr(source, name)}
    arguments |= {"bias": bias is not None, "device": weight.device, "dtype": weight.dtype}
    if bias is not None and bias.ndim > 1:
        arguments |= {"bias": "location", "input_size": source.input_size}
    constructor: Any = layer_type
    layer: L = constructor(
        source.in_channels, source.out_channels, source.kernel_size, **(arguments | keywords)
    )

    new_axes = (None,) * (layer.weight.ndim - rank - 2)
    index = (slice(None), *new_axes) if layer.sharing == "local" else (..., *new_axes)
    layer.weight.copy_(weight[index])
    if layer.bias is not None and bias is None:
        layer.bias.zero_()
    elif layer.bias is not None:
        layer.bias.copy_(bias[(..., *(None,) * (layer.bias.ndim - bias.ndim))])
    return layer.train(source.training)
