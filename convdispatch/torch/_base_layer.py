"""What all layers share: parameters, options as validated attributes, and the forward call."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, ClassVar, Literal, Self, TypedDict, overload

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from .._core.problem import Problem, Shape, Sharing
from .._dispatch.preference import BackendChoice, as_preference
from .._frontend.call import resolve
from .._frontend.functions import CallArguments
from .._frontend.geometry import resolve_forward_axes
from .._frontend.options import (
    Ints,
    Options,
    Padding,
    as_choice,
    as_flag,
    as_int,
    expand_per_axis,
    freeze_ints,
)
from ..adapters.torch import run_call
from ._standard_operators import is_exporting_to_onnx, run_standard_operators

#: No bias, one for each kernel (True), or one for each channel, tile or location.
type Bias = bool | Literal["channel", "tile", "location"]

#: The attribute with the number of kernels along each axis, where the weight's last axes hold them.
_KERNEL_COUNT_NAMES = {"tiled": "tiles", "interpolated": "grid"}
#: Stands in for each length of an unknown input size when the options are validated.
_LARGE_LENGTH = 2**30


class LayerOptions(TypedDict, total=False):
    """The options of `conv` that every layer takes."""

    stride: Ints
    padding: Padding
    dilation: Ints
    padding_mode: str | Sequence[str]
    groups: int
    connections: Any
    channels_last: bool
    backend: BackendChoice
    algorithm: str | None


class Option:
    """A layer attribute that reads and replaces one field of the layer's `options`."""

    def __init__(self, is_per_axis: bool = False) -> None:
        self.is_per_axis = is_per_axis

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, layer: None, owner: type) -> Self: ...
    @overload
    def __get__(self, layer: BaseLayer, owner: type) -> Any: ...
    def __get__(self, layer: BaseLayer | None, owner: type) -> Any:
        if layer is None:
            return self
        value = getattr(layer.options, self.name)
        if self.name == "connections":
            return value and value.as_argument()
        return (
            (value,) * len(layer.kernel_size) if self.is_per_axis and type(value) is int else value
        )

    def __set__(self, layer: BaseLayer, value: Any) -> None:
        try:
            layer._set_options(layer.options._replace(**{self.name: value}).freeze())
        except ValueError as error:
            name = type(layer).__name__
            raise ValueError(f"cannot set {name}.{self.name} to {value!r}: {error}") from None


class BaseLayer(nn.Module):
    """A kernel, a bias and the options that go with them."""

    sharing: ClassVar[Sharing] = "shared"
    #: Whether the layer applies `conv_transpose`, so that the kernel's first axis is its input's.
    transposed: ClassVar[bool] = False

    stride = Option(is_per_axis=True)
    padding = Option(is_per_axis=True)
    dilation = Option(is_per_axis=True)
    padding_mode = Option()
    groups = Option()
    connections = Option()
    channels_last = Option()

    weight: nn.Parameter
    bias: nn.Parameter | None
    kernel_size: Shape
    tiles: Shape
    input_size: Shape | None
    output_size: Shape | None

    def __init__(self, keywords: Any) -> None:
        super().__init__()
        options = dict(keywords)
        self.backend, self.algorithm = options.pop("backend", None), options.pop("algorithm", None)
        unknown = [n for n in options if not isinstance(getattr(type(self), n, None), Option)]
        if unknown:
            raise TypeError(f"{type(self).__name__} has no option {', '.join(sorted(unknown))}")
        self.options = Options(self.sharing, **options).freeze()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "backend" and value is not None:
            as_preference(value)
        elif name == "algorithm" and not isinstance(value, str | None):
            raise TypeError(f"algorithm must be a name, but got {value!r}")
        super().__setattr__(name, value)

    def _set_sizes(self, in_channels: int, out_channels: int, **sizes: Ints | None) -> None:
        """Set the channel counts, `kernel_size`, `input_size` and any other size per axis."""
        self.in_channels = as_int("in_channels", in_channels)
        self.out_channels = as_int("out_channels", out_channels)
        channels, groups = (self.in_channels, self.out_channels), self.options.groups
        if min(*channels, groups) < 1 or any(count % groups for count in channels):
            raise ValueError(
                f"in_channels and out_channels are {channels}, but must be positive multiples of "
                f"groups, which is {groups}"
            )
        self.input_size = self.output_size = None
        for name, size in _expand_sizes({"tiles": 1, **sizes}).items():
            setattr(self, name, size)

    def _create_parameters(
        self, bias: Bias, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        weight_shape, bias_shape = self._get_parameter_shapes(bias)
        self.weight = nn.Parameter(torch.empty(weight_shape, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        if bias_shape is not None:
            self.bias = nn.Parameter(self.weight.new_empty(bias_shape))
        self.reset_parameters()

    def _get_parameter_shapes(self, bias: Bias) -> tuple[Shape, Shape | None]:
        """The shapes of the weight and the bias. Sets `output_size`."""
        options, table = self.options, self.options.connections
        source_count, kernel_count = self._get_kernel_channels()
        group_inputs = len(table.rows[0]) if table else source_count // options.groups
        if self.sharing == "local":
            assert self.input_size is not None
            axes = resolve_forward_axes(self.input_size, self.kernel_size, options)
            positions = (axis.output_size for axis in axes)
            shape = (kernel_count, *positions, group_inputs, *self.kernel_size)
        else:
            counts = getattr(self, _KERNEL_COUNT_NAMES.get(self.sharing, ""), ())
            shape = (kernel_count, group_inputs, *self.kernel_size, *counts)
        self.output_size = self._validate(options, self.in_channels, shape, None)[1]
        if table and table.in_channels != source_count:
            raise ValueError(
                f"connections covers {table.in_channels} channels, but the layer has {source_count}"
            )

        if isinstance(bias, str):
            unit = as_choice("bias", bias, ("channel", "tile", "location"))
        elif as_flag("bias", bias):
            unit = {"tiled": "tile", "local": "location"}.get(self.sharing, "channel")
        else:
            return shape, None
        if unit == "tile" and self.sharing != "tiled":
            raise ValueError("bias is 'tile', but only TiledConv has tiles")
        size = {"channel": (), "tile": self.tiles, "location": self.output_size}[unit]
        if size is None:
            raise ValueError("bias is 'location', so the layer must know its input_size; pass it")
        return shape, (self.out_channels, *size)

    def _get_kernel_channels(self) -> tuple[int, int]:
        """The input and output channel counts of the convolution that the kernel defines."""
        channels = self.in_channels, self.out_channels
        return (channels[1], channels[0]) if self.transposed else channels

    def _validate(
        self, options: Options, in_channels: int, weight_shape: Shape, bias_shape: Shape | None
    ) -> tuple[int, Shape | None]:
        """Raise if no input could fit, and return the output's channel count and size."""
        size = self.input_size or (_LARGE_LENGTH,) * len(self.kernel_size)
        x_shape = (*size, in_channels) if options.channels_last else (in_channels, *size)
        problem = self._resolve(options, x_shape, weight_shape, bias_shape)
        if self.transposed:
            return problem.in_channels, self.input_size and problem.input_size
        return problem.out_channels, self.input_size and problem.output_size

    def _resolve(
        self, options: Options, x_shape: Shape, weight_shape: Shape, bias_shape: Shape | None
    ) -> Problem:
        function = "conv_transpose" if self.transposed else "conv"
        dtypes = (np.dtype(float),) * 2
        return resolve(function, (x_shape, weight_shape, None), dtypes, bias_shape, options).problem

    def _set_options(self, options: Options) -> None:
        """Replace the options, if they fit the parameters. The channel counts follow `groups`."""
        if not nn.parameter.is_lazy(self.weight):
            shape, table = tuple(self.weight.shape), options.connections
            group_inputs = shape[1 + len(self.kernel_size) if self.sharing == "local" else 1]
            source_count = table.in_channels if table else group_inputs * options.groups
            in_channels = shape[0] if self.transposed else source_count
            bias_shape = None if self.bias is None else tuple(self.bias.shape)
            self.out_channels, self.output_size = self._validate(
                options, in_channels, shape, bias_shape
            )
            self.in_channels = in_channels
        self.options = options

    def get_fan_in(self) -> int | Tensor:
        """The number of inputs of one output; with `connections`, one for each output channel."""
        taps, table = prod(self.kernel_size), self.options.connections
        if table is None:
            return self._get_kernel_channels()[0] // self.options.groups * taps
        counts = [max(sum(channel >= 0 for channel in row), 1) * taps for row in table.rows]
        return torch.tensor(counts, device=self.weight.device)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw uniformly within 1 / sqrt(fan-in), as `nn.Conv2d` does."""
        fan_in = self.get_fan_in()
        for parameter in self.parameters(recurse=False):
            if isinstance(fan_in, Tensor) and (parameter is self.weight or not self.transposed):
                bounds = fan_in.view(-1, *(1,) * (parameter.ndim - 1)) ** -0.5
                nn.init.uniform_(parameter, -1, 1).mul_(bounds)
            else:
                bound = int(fan_in.max() if isinstance(fan_in, Tensor) else fan_in) ** -0.5
                nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        """`conv(x, weight, bias)` with this layer's options."""
        return self._convolve(x, self.options)

    def _convolve(self, x: Tensor, options: Options) -> Tensor:
        function = "conv_transpose" if self.transposed else "conv"
        choice = self.backend, self.algorithm
        try:
            return apply_layer(x, self.weight, self.bias, function, options, *choice)
        except ValueError as error:
            self._check_input_size(x, error)
            raise

    def _check_input_size(self, x: Tensor, error: ValueError) -> None:
        """Blame a failed call on the image size, if the parameters are made for another."""
        bias_size = None if self.bias is None else self.bias.shape[1:]
        rank, shape = len(self.kernel_size), tuple(np.shape(x))
        if (self.sharing == "local" or bias_size == self.output_size) and len(shape) > rank:
            size = shape[-rank - 1 : -1] if self.options.channels_last else shape[-rank:]
            if self.input_size and size != self.input_size:
                raise ValueError(
                    f"x has shape {shape}, whose spatial size is {size}, but this "
                    f"{type(self).__name__} has parameters for input_size={self.input_size}"
                ) from error

    def extra_repr(self) -> str:
        fields: dict[str, Any] = {"kernel_size": self.kernel_size}
        if count_name := _KERNEL_COUNT_NAMES.get(self.sharing):
            fields[count_name] = getattr(self, count_name)
        fields |= {name: getattr(self, name) for name in ("input_size", "backend", "algorithm")}
        for name, value, default in zip(Options._fields, self.options, Options(), strict=True):
            if value != default and name != "sharing":
                fields[name] = ... if name == "connections" else value
        if not nn.parameter.is_lazy(self.weight):
            fields["bias"] = self.bias is not None and tuple(self.bias.shape)
        pairs = (
            f"{name}={'...' if value is ... else repr(value)}"
            for name, value in fields.items()
            if value is not None
        )
        return ", ".join([str(self.in_channels), str(self.out_channels), *pairs])


def apply_layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    function: str,
    options: Options,
    backend: BackendChoice,
    algorithm: str | None,
) -> Tensor:
    """A layer's forward call. A torch function mode, such as `freeze` uses, sees it as one call."""
    if type(x) is Tensor and has_torch_function_unary(x) and not torch.compiler.is_compiling():
        arguments = x, weight, bias, function, options, backend, algorithm
        return handle_torch_function(apply_layer, (x,), *arguments)
    if is_exporting_to_onnx():
        return run_standard_operators(function, x, weight, bias, options)
    call = CallArguments(function, x, weight, bias, None, options, None, backend, algorithm)
    return run_call(call)  # type: ignore[no-any-return]


def _expand_sizes(arguments: dict[str, Ints | None]) -> dict[str, Shape]:
    """Each size with one length per axis. One that is a sequence gives the number of axes."""
    sizes = {name: freeze_ints(name, size) for name, size in arguments.items() if size is not None}
    rank = max(0 if isinstance(size, int) else len(size) for size in sizes.values())
    if not rank:
        k = sizes["kernel_size"]
        raise ValueError(
            f"kernel_size is {k}, but needs a length for each axis, as in ({k}, {k}) for images"
        )
    return {name: expand_per_axis(name, size, rank) for name, size in sizes.items()}
