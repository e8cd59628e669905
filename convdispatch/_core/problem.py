"""The description of one call, in plain integers, that the front end hands to a backend."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

#: A NumPy array, or a CuPy array, which has the same interface.
type Array = NDArray[Any]
#: An operand as users pass it: anything that converts to an `Array`, or that has an adapter.
type ArrayLike = Any
type Shape = tuple[int, ...]
type Device = Literal["cpu", "cuda"]
type Operation = Literal[
    "forward",
    "input_grad",
    "kernel_grad",
    "max_pool",
    "max_pool_grad",
    "max_pool_gather",
    "avg_pool",
    "avg_pool_grad",
    "max_pool_argmax",
    "max_pool_scatter",
    "bias_grad",
]
type Sharing = Literal["shared", "tiled", "local", "interpolated"]
type PaddingMode = Literal["zeros", "reflect", "symmetric", "replicate", "circular"]
type NativeFeature = Literal[
    "bias",
    "channels_last",
    "padding_mode",
    "connections",
    "float16",
    "bfloat16",
    "zero_weights",
    "exact_sums",
    "kernel_channels_last",
    "storage_dtypes",
    "activation",
]

#: For each output channel, the input channel behind each index of its kernel, or -1 for none.
type Connections = tuple[tuple[int, ...], ...]

#: For each operation, which of `x`, `w` and `y` its `a`, `b` and `out` are shaped like; "c" is
#: one value per channel.
_ROLES: dict[Operation, str] = {
    "forward": "xwy",
    "input_grad": "ywx",
    "kernel_grad": "yxw",
    "max_pool": "x-y",
    "max_pool_grad": "yxx",
    "max_pool_gather": "xxy",
    "avg_pool": "x-y",
    "avg_pool_grad": "y-x",
    "max_pool_argmax": "xyy",
    "max_pool_scatter": "yyx",
    "bias_grad": "x-c",
}
CONVOLUTIONS = frozenset(operation for operation, roles in _ROLES.items() if "w" in roles)
#: Shortcuts that an algorithm may offer. The core otherwise computes them from other operations.
OPTIONAL_OPERATIONS: frozenset[Operation] = frozenset(
    {"max_pool_argmax", "max_pool_scatter", "bias_grad"}
)
POOLINGS = frozenset(_ROLES) - CONVOLUTIONS - OPTIONAL_OPERATIONS


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@dataclass(frozen=True)
class Axis:
    """One spatial axis. Tap `m` of output `j` reads input `j*stride + m*dilation - before`.

    Whatever that reaches outside `range(input_size)` is padding. `before` may be negative, and
    the last inputs may be read by no output. Output `j` uses kernel number `j % period`.
    """

    input_size: int
    output_size: int
    kernel_size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    period: int = 1

    @property
    def span(self) -> int:
        """The number of inputs from a window's first tap to its last."""
        return (self.kernel_size - 1) * self.dilation + 1

    @property
    def padded_size(self) -> int:
        """The number of inputs, padding included, from the first window to the last."""
        return (self.output_size - 1) * self.stride + self.span

    @property
    def after(self) -> int:
        """How far the last window reaches past the input; negative if it stops short."""
        return self.padded_size - self.before - self.input_size

    @property
    def is_padded(self) -> bool:
        return self.before > 0 or self.after > 0

    def reach(self, outputs: range) -> range:
        """The input positions, padding included, under a non-empty range of outputs."""
        first = outputs.start * self.stride - self.before
        return range(first, first + (len(outputs) - 1) * self.stride + self.span)

    def iter_tap_slices(self) -> Iterator[tuple[slice, slice]]:
        """For each tap that reads some input: those outputs, and the inputs that they read."""
        for origin in range(-self.before, self.span - self.before, self.dilation):
            start = max(ceil_div(-origin, self.stride), 0)
            stop = min(ceil_div(self.input_size - origin, self.stride), self.output_size)
            if start < stop:
                first, last = origin + start * self.stride, origin + (stop - 1) * self.stride
                yield slice(start, stop), slice(first, last + 1, self.stride)

    def taps_within(self, start: int, stop: int) -> Array:
        """For each output, how many of its taps read positions in `range(start, stop)`."""
        first = np.arange(self.output_size) * self.stride - self.before
        lower, upper = (
            np.clip(-((first - edge) // self.dilation), 0, self.kernel_size)
            for edge in (start, stop)
        )
        return np.subtract(upper, lower)


@dataclass(frozen=True)
class Problem:
    """One operation on arrays of known shape and dtype.

    The three convolution operations are the partial derivatives of one trilinear form in
    `(x, w, y)`. None conjugates anything.

    | `operation`     | `a` | `b` | `out` |
    |-----------------|-----|-----|-------|
    | `"forward"`     | `x` | `w` | `y`   |
    | `"input_grad"`  | `y` | `w` | `x`   |
    | `"kernel_grad"` | `y` | `x` | `w`   |

    Pooling treats each channel alone, so `groups` and both channel counts are equal, and
    `kernel_size` is the window. Padding is never read, and every window holds some input.

    | `operation`         | `a`      | `b`  | `out`                                       |
    |---------------------|----------|------|---------------------------------------------|
    | `"max_pool"`        | `x`      | None | `y`: each window's maximum                  |
    | `"max_pool_gather"` | like `x` | `x`  | like `y`: `a` at each window's argmax       |
    | `"max_pool_grad"`   | like `y` | `x`  | like `x`: its transpose, zero elsewhere     |
    | `"avg_pool"`        | `x`      | None | `y`: each window's sum over its divisor     |
    | `"avg_pool_grad"`   | like `y` | None | like `x`: its transpose                     |

    The argmax is the window's first NaN in row-major order, or else its first maximum. The
    divisor of output `j` is the product over axes `i` of `tap_counts[i][j[i]]`. Maxima are never
    complex and averages never integer; `"max_pool"` alone may have any integer or boolean dtype.

    Three more operations are optional. Indices are int64 row-major positions in one channel.

    | `operation`          | `a`      | `b`                         | `out`                       |
    |----------------------|----------|-----------------------------|-----------------------------|
    | `"max_pool_argmax"`  | `x`      | the argmax indices, to fill | `y`, as for `"max_pool"`    |
    | `"max_pool_scatter"` | like `y` | the argmax indices          | like `x`: `a` added at them |
    | `"bias_grad"`        | like `x` | None                        | each channel's sum          |

    Attributes:
        kernel_channels_last: The kernel has its usual shape `(O, C, *k)`, but is contiguous as
            `(O, *k, C)`. Set only for an algorithm that lists it in `native`.
        storage_dtypes: The names of the dtypes of `a`, `b` and `out`, if an image's is not
            `dtype`. Values are converted as they are read, and are rounded half to even and
            saturated as they are written. Set only for an algorithm that lists it in `native`.
        activation: The name in `torch.nn.functional` of a function to apply after the bias: "relu",
            "relu6", "hardsigmoid", "hardswish", "sigmoid", "silu" or "gelu". Only frozen models
            set it, and only for an algorithm that lists it in `native`.
        mixed_padding_modes: Each axis's mode, if they differ. No algorithm is given these.
        nodes: For interpolated kernels, each axis's output coordinates of the grid. No algorithm
            is given these.
        counted: For averages, each axis's `(start, stop)` of the input positions, padding
            included, that count towards the divisor.
    """

    operation: Operation
    batch: int
    in_channels: int
    out_channels: int
    axes: tuple[Axis, ...]
    dtype: np.dtype[Any]
    sharing: Sharing = "shared"
    groups: int = 1
    padding_mode: PaddingMode = "zeros"
    channels_last: bool = False
    connections: Connections | None = None
    per_sample: bool = False
    counted: tuple[tuple[int, int], ...] = ()
    kernel_channels_last: bool = False
    storage_dtypes: tuple[str, ...] = ()
    mixed_padding_modes: tuple[PaddingMode, ...] = ()
    nodes: tuple[tuple[float, ...], ...] = ()
    activation: str = ""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        # Each call looks its problem up in caches. Only numbers go in, whose hashes survive
        # pickling to another process.
        sizes = self.batch, self.in_channels, self.out_channels, self.groups, self.dtype.num
        return hash((*sizes, self.axes, len(self.operation), self.connections or (), self.nodes))

    @property
    def rank(self) -> int:
        return len(self.axes)

    @cached_property
    def input_size(self) -> Shape:
        return tuple(axis.input_size for axis in self.axes)

    @cached_property
    def output_size(self) -> Shape:
        return tuple(axis.output_size for axis in self.axes)

    @cached_property
    def kernel_size(self) -> Shape:
        return tuple(axis.kernel_size for axis in self.axes)

    @cached_property
    def periods(self) -> Shape:
        """Ones for shared kernels, the tile counts for tiled ones, the output size for local."""
        return tuple(axis.period for axis in self.axes)

    @property
    def group_inputs(self) -> int:
        """The length of the kernel's input-channel axis."""
        return len(self.connections[0]) if self.connections else self.in_channels // self.groups

    @property
    def group_outputs(self) -> int:
        return self.out_channels // self.groups

    @cached_property
    def x_shape(self) -> Shape:
        return self.image_shape(self.in_channels, self.input_size)

    @cached_property
    def y_shape(self) -> Shape:
        return self.image_shape(self.out_channels, self.output_size)

    @cached_property
    def w_shape(self) -> Shape:
        one_kernel = (self.group_inputs, *self.kernel_size)
        if self.sharing == "local":
            return (self.out_channels, *self.periods, *one_kernel)
        grid = self.periods if self.sharing == "tiled" else map(len, self.nodes)
        return (self.out_channels, *one_kernel, *grid)

    @cached_property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        """The shapes of `a`, `b` and `out`; `()` for a `b` that is None."""
        w = (self.batch, *self.w_shape) if self.per_sample else self.w_shape
        by_role = {"x": self.x_shape, "w": w, "y": self.y_shape, "c": (self.in_channels,), "-": ()}
        a, b, out = (by_role[role] for role in _ROLES[self.operation])
        return a, b, out

    @property
    def result_role(self) -> str:
        """Which of "x", "w" and "y" the result is shaped like."""
        return _ROLES[self.operation][2]

    @property
    def padding_modes(self) -> tuple[PaddingMode, ...]:
        """The padding mode of each axis."""
        return self.mixed_padding_modes or (self.padding_mode,) * self.rank

    @property
    def first_spatial_dim(self) -> int:
        """The index of the first spatial axis in a batch of images."""
        return 1 if self.channels_last else 2

    @property
    def table_bytes(self) -> int:
        """About how much memory `connections` takes, for the caches that keep this problem."""
        return 16 * self.out_channels * self.group_inputs if self.connections else 0

    @cached_property
    def multiply_adds(self) -> int:
        """The work that the formula spells out, with every weight counted."""
        return prod(self.y_shape) * self.group_inputs * prod(self.kernel_size)

    @cached_property
    def patch_elements(self) -> int:
        """The size of all windows side by side, as im2col lays them out."""
        return self.batch * self.in_channels * prod(self.kernel_size) * prod(self.output_size)

    @property
    def tap_counts(self) -> tuple[Array, ...]:
        """For each axis of an average, a NumPy array: each output's factor of its divisor."""
        return tuple(a.taps_within(*span) for a, span in zip(self.axes, self.counted, strict=True))

    @property
    def windows_per_input(self) -> int:
        """The most windows that one input can lie in."""
        return prod(
            min(a.kernel_size, a.output_size, ceil_div(a.span, a.stride)) for a in self.axes
        )

    def image_shape(self, channels: int, size: Shape) -> Shape:
        """The shape of a batch of images in this problem's layout."""
        if self.channels_last:
            return (self.batch, *size, channels)
        return (self.batch, channels, *size)
