"""The oracle's own parsing of the options: the input and weight indices of each output.

Nothing here comes from the rest of the package, and nothing is validated.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from math import ceil, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Shape = tuple[int, ...]

PADDING = -1
_NUMPY_MODES = {
    "zeros": "constant",
    "mirror": "reflect",
    "replicate": "edge",
    "nearest": "edge",
    "circular": "wrap",
}


def broadcast_per_axis(value: Any, rank: int) -> list[Any]:
    return [value] * rank if isinstance(value, int | np.integer | str) else list(value)


def split_kernel_shape(shape: Shape, sharing: str) -> tuple[int, Shape, Shape]:
    """The length of the input-channel axis, the kernel size, and the kernel count per axis."""
    if sharing == "shared":
        return shape[1], shape[2:], (1,) * (len(shape) - 2)
    rank = (len(shape) - 2) // 2
    if sharing != "local":
        return shape[1], shape[2 : 2 + rank], shape[2 + rank :]
    return shape[1 + rank], shape[2 + rank :], shape[1 : 1 + rank]


def get_pad_widths(padding: Any, size: int, span: int, stride: int) -> tuple[int, int]:
    """One axis's padding as (before, after)."""
    if not isinstance(padding, str):
        before, after = broadcast_per_axis(padding, 2)
        return int(before), int(after)
    missing = max((ceil(size / stride) - 1) * stride + span - size, 0)
    return {
        "valid": (0, 0),
        "same": (missing // 2, missing - missing // 2),
        "full": (span - 1, span - 1),
        "causal": (span - 1, 0),
    }[padding.lower()]


def _pad_indices(size: int, before: int, after: int, padding_mode: str) -> Array:
    """`range(size)`, padded as the input would be and then cropped."""
    mode: Any = _NUMPY_MODES.get(padding_mode, padding_mode)
    padded = np.pad(np.arange(1, size + 1), (max(before, 0), max(after, 0)), mode) - 1
    return np.asarray(padded[max(-before, 0) : len(padded) - max(-after, 0)])


class Layer:
    """One convolution, from `x_shape` to `y_shape`, with its spatial axes flattened.

    `output_size` keeps the first outputs only, as a transposed convolution may need.
    """

    def __init__(
        self,
        x_shape: Shape,
        w_shape: Shape,
        output_size: Shape | None = None,
        *,
        sharing: str = "shared",
        stride: Any = 1,
        dilation: Any = 1,
        padding: Any = 0,
        padding_mode: Any = "zeros",
        nodes: Any = None,
        groups: int = 1,
        connections: Any = None,
        channels_last: bool = False,
        per_sample: bool = False,
    ) -> None:
        self.x_shape, self.w_shape = tuple(x_shape), tuple(w_shape)
        self.sharing, self.groups, self.connections = sharing, groups, connections
        self.channels_last, self.per_sample = channels_last, per_sample
        self.group_inputs, self.kernel_size, self.periods = split_kernel_shape(
            self.w_shape, sharing
        )
        self.rank = rank = len(self.kernel_size)
        self.batch = self.x_shape[: -rank - 1]
        sample = self.x_shape[-rank - 1 :]
        self.input_size = sample[:-1] if channels_last else sample[1:]
        self.strides = broadcast_per_axis(stride, rank)
        self.dilations = broadcast_per_axis(dilation, rank)
        self.nodes, modes = nodes, broadcast_per_axis(padding_mode, rank)

        self.padded, sizes = [], []
        for axis, pad in enumerate(broadcast_per_axis(padding, rank)):
            size, axis_stride = self.input_size[axis], self.strides[axis]
            span = (self.kernel_size[axis] - 1) * self.dilations[axis] + 1
            padded = _pad_indices(size, *get_pad_widths(pad, size, span, axis_stride), modes[axis])
            self.padded.append(padded)
            sizes.append(len(range(0, len(padded) - span + 1, axis_stride)))
        self.output_size = tuple(output_size or sizes)
        outputs = self.w_shape[:1]
        sample = self.output_size + outputs if channels_last else outputs + self.output_size
        self.y_shape = self.batch + sample

    @cached_property
    def positions(self) -> Array:
        """The output positions, shaped (axis, j). Assign to it to evaluate only some."""
        return np.indices(self.output_size).reshape(self.rank, -1)

    @cached_property
    def sources(self) -> Array:
        """`sources[j, m]` is the input position under tap `m` of output `j`, or `PADDING`."""
        taps = np.indices(self.kernel_size).reshape(self.rank, -1)
        indices = np.array([
            self.padded[axis][j[:, None] * self.strides[axis] + m * self.dilations[axis]]
            for axis, (j, m) in enumerate(zip(self.positions, taps, strict=True))
        ])  # fmt: skip
        flat = np.ravel_multi_index(tuple(indices), self.input_size, mode="clip")
        return np.where((indices == PADDING).any(axis=0), PADDING, flat)

    def get_dtype(self, a: Array, b: Array) -> np.dtype[Any]:
        return np.result_type(a, b, 1.0 if self.sharing == "interpolated" else 1)

    def get_connections(self, o: int) -> list[tuple[int, int]]:
        """The (weight index, input channel) pairs of output channel `o`."""
        if self.connections is None:
            group = o // (self.w_shape[0] // self.groups)
            return [(i, group * self.group_inputs + i) for i in range(self.group_inputs)]
        row = np.asarray(self.connections[o])
        if row.dtype == bool:
            return [(channel, channel) for channel in np.flatnonzero(row).tolist()]
        return [(i, channel) for i, channel in enumerate(row.tolist()) if channel >= 0]

    def iter_blocks(self) -> Iterator[tuple[Array, Array, Array, int, Array, Array]]:
        """Blocks of outputs with the same connections and kernel, as (o, i, c, t, j, f).

        Output channels `o` at positions `j` read channels `c` through weights `i` of kernel `t`,
        which has the factor `f` at each of those positions.
        """
        readers: dict[tuple[tuple[int, int], ...], list[int]] = {}
        for o in range(self.w_shape[0]):
            readers.setdefault(tuple(self.get_connections(o)), []).append(o)
        for t, j, factors in self._iter_kernels():
            for connections, outputs in readers.items():
                if connections:
                    indices, channels = np.array(connections).T
                    yield np.array(outputs), indices, channels, t, j, factors

    def _iter_kernels(self) -> Iterator[tuple[int, Array, Array]]:
        """Each kernel's index, the positions that use it, and its factor at those."""
        if self.sharing != "interpolated":
            tile = np.ravel_multi_index(tuple(self.positions), self.periods, mode="wrap")
            for t in np.unique(tile).tolist():
                yield t, (j := np.flatnonzero(tile == t)), np.ones(len(j), np.int64)
            return
        sizes = zip(self.output_size, self.periods, strict=True)
        default = [np.linspace(0, max(size - 1, 1), count) for size, count in sizes]
        nodes = default if self.nodes is None else self.nodes
        for t, node in enumerate(np.ndindex(self.periods)):
            factors = np.ones(self.positions.shape[1])
            for index, coordinates, positions in zip(node, nodes, self.positions, strict=True):
                factors *= np.interp(positions, coordinates, np.eye(len(coordinates))[index])
            yield t, (j := np.flatnonzero(factors)), factors[j]

    def flatten_image(self, image: Array) -> Array:
        """An image in the caller's layout, to (n, channel, position)."""
        image = image if self.batch else image[None]
        image = np.moveaxis(image, -1, 1) if self.channels_last else image
        return image.reshape(*image.shape[:2], prod(image.shape[2:]))

    def restore_image(self, flat: Array, size: Shape) -> Array:
        image = flat.reshape(*flat.shape[:2], *size)
        image = np.moveaxis(image, 1, -1) if self.channels_last else image
        return image if self.batch else image[0]

    def flatten_kernel(self, w: Array) -> Array:
        """A kernel in the caller's layout, to (t, o, slot, m)."""
        outputs, tiles, taps = self.w_shape[0], prod(self.periods), prod(self.kernel_size)
        if self.sharing == "local":
            return np.moveaxis(w.reshape(outputs, tiles, self.group_inputs, taps), 1, 0)
        return np.moveaxis(w.reshape(outputs, self.group_inputs, taps, tiles), 3, 0)

    def restore_kernel(self, flat: Array) -> Array:
        """One kernel per sample, (n, t, o, slot, m), to the kernel gradient's shape."""
        kernels = np.moveaxis(flat, 1, 2 if self.sharing == "local" else 4)
        kernels = kernels.reshape(len(flat), *self.w_shape)
        return kernels if self.per_sample else np.asarray(kernels.sum(axis=0))


def make_transposed_layer(
    y_shape: Shape,
    w_shape: Shape,
    z_shape: Shape | None = None,
    *,
    output_size: Any = None,
    output_padding: Any = 0,
    **options: Any,
) -> Layer:
    """The convolution whose transpose takes `y_shape` to `z_shape`, by default the usual size."""
    group_inputs, kernel_size, _ = split_kernel_shape(w_shape, options.get("sharing", "shared"))
    rank, last = len(kernel_size), options.get("channels_last", False)
    size = y_shape[-rank - 1 : -1] if last else y_shape[-rank:]
    if z_shape is not None:
        return Layer(z_shape, w_shape, size, **options)

    defaults = {"stride": 1, "dilation": 1, "padding": 0}
    columns = [
        broadcast_per_axis(options.get(name, value), rank) for name, value in defaults.items()
    ]
    z_size = []
    for n, k, extra, stride, dilation, padding in zip(
        size, kernel_size, broadcast_per_axis(output_padding, rank), *columns, strict=True
    ):
        span = dilation * (k - 1) + 1
        if isinstance(padding, str) and padding.lower() == "same":
            z_size.append(n * stride)
        else:
            before, after = get_pad_widths(padding, n, span, stride)
            z_size.append((n - 1) * stride + span - before - after + extra)
    if output_size is not None:
        z_size = broadcast_per_axis(output_size, rank)

    connections = options.get("connections")
    if connections is None or np.asarray(connections[0]).dtype == bool:
        channels = group_inputs * options.get("groups", 1)
    else:
        channels = 1 + max(max(row, default=0) for row in connections)
    sample = (*z_size, channels) if last else (channels, *z_size)
    return Layer((*y_shape[: -rank - 1], *sample), w_shape, size, **options)
