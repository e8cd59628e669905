"""The three operations as one correlation, and the arrays' regions and tiles along its axes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..arrays import get_namespace
from ..padding import gather_axis, get_source_indices, iter_padding_segments
from ..partition import Index
from ..problem import Array, Problem, Shape, ceil_div

#: Padding that consists of more segments than this on one axis is gathered by an index array.
_MAX_SEGMENTS = 5


class CorrelationAxis(NamedTuple):
    """Tap `m` of output `j` reads position `j*stride + m*dilation - before` of the source.

    Source element `i` lies at position `i*upsampling`, with zeros between elements.

    Attributes:
        points: The size of a transform.
        tile_size: The outputs of one transform. If they read more than `points` positions, then
            positions that are `points` apart hold equal values.
    """

    source_size: int
    output_size: int
    kernel_size: int
    stride: int = 1
    dilation: int = 1
    upsampling: int = 1
    before: int = 0
    mode: str = "zeros"
    points: int = 0
    tile_size: int = 0

    @property
    def span(self) -> int:
        return (self.kernel_size - 1) * self.dilation + 1

    @property
    def upsampled_size(self) -> int:
        return (self.source_size - 1) * self.upsampling + 1

    @property
    def tile_count(self) -> int:
        return ceil_div(self.output_size, self.tile_size)

    def count_positions(self, output_count: int) -> int:
        """How many positions lie between the first and the last tap of consecutive outputs."""
        return (output_count - 1) * self.stride + self.span

    def select(self, outputs: range, taps: range) -> CorrelationAxis:
        before = self.before - outputs.start * self.stride - taps.start * self.dilation
        return self._replace(output_size=len(outputs), kernel_size=len(taps), before=before)

    def crop(self, outputs: range, taps: range) -> tuple[range, range]:
        """`outputs` and `taps`, without those at either end that read only zero padding."""

        def crop_range(indices: range, step: int, others: range, other_step: int) -> range:
            start = ceil_div(self.before - (others.stop - 1) * other_step, step)
            last = (self.upsampled_size - 1 + self.before - others.start * other_step) // step
            return range(max(indices.start, start), min(indices.stop, last + 1))

        if self.mode != "zeros":
            return outputs, taps
        return (
            crop_range(outputs, self.stride, taps, self.dilation),
            crop_range(taps, self.dilation, outputs, self.stride),
        )


type Axes = Sequence[CorrelationAxis]


def get_correlation_axes(problem: Problem) -> tuple[CorrelationAxis, ...]:
    """An input gradient correlates an upsampled `y` with the flipped kernel."""
    if problem.operation == "input_grad":
        return tuple(
            CorrelationAxis(
                a.output_size,
                a.input_size,
                a.kernel_size,
                1,
                a.dilation,
                a.stride,
                a.span - 1 - a.before,
            )
            for a in problem.axes
        )
    return tuple(
        CorrelationAxis(
            a.input_size, a.output_size, a.kernel_size, a.stride, a.dilation, 1, a.before, mode
        )
        for a, mode in zip(problem.axes, problem.padding_modes, strict=True)
    )


def gather_region(
    source: Array, axes: Axes, outputs: Sequence[range], dtype: np.dtype[Any]
) -> Array:
    """The padded positions of the whole tiles that cover `outputs`; zeros where none reads them."""
    first_dim, shape, by_axis = source.ndim - len(axes), [], []
    for dim, (axis, each) in enumerate(zip(axes, outputs, strict=True), first_dim):
        last_tile = (len(each) - 1) // axis.tile_size
        length = last_tile * axis.tile_size * axis.stride + axis.points
        start, step = each.start * axis.stride - axis.before, axis.upsampling
        stop = start + min(axis.count_positions(len(each)), length)
        elements = range(ceil_div(start, step), ceil_div(stop, step))
        segments = iter_padding_segments(elements, axis.source_size, axis.mode)
        pairs = [(s.padded, s.inputs) for s in itertools.islice(segments, _MAX_SEGMENTS + 1)]
        if len(pairs) > _MAX_SEGMENTS:
            source = gather_axis(
                source, dim, get_source_indices(elements, axis.source_size, axis.mode)
            )
            pairs = [(slice(0, len(elements)),) * 2]
        offset = elements.start * step - start
        by_axis.append(
            [(slice(offset + t.start * step, offset + t.stop * step, step), s) for t, s in pairs]
        )
        shape.append(length)
    blocks = [tuple(zip(*pairs, strict=True)) for pairs in itertools.product(*by_axis)]
    if len(blocks) == 1 and source.dtype == dtype:
        view = source[..., *blocks[0][1]]
        if view.shape[first_dim:] == tuple(shape):
            return view
    region: Array = get_namespace(source).empty((*source.shape[:first_dim], *shape), dtype)
    for dim, (axis, pairs) in enumerate(zip(axes, by_axis, strict=True), first_dim):
        filled = (
            (pairs[0][0].start, pairs[-1][0].stop) if pairs and axis.upsampling == 1 else (0, 0)
        )
        for margin in slice(filled[0]), slice(filled[1], None):
            region[(slice(None),) * dim + (margin,)] = 0
    for target_index, source_index in blocks:
        region[..., *target_index] = source[..., *source_index]
    return region


def index_last_axes(array: Array, slices: Iterable[slice]) -> Array:
    index: Index = (..., *slices)
    return array[index]


def view_tiles(images: Array, lengths: Sequence[int], steps: Sequence[int]) -> Array:
    """View `(N, G, C, *size)` as `(N, G, C, *tile_counts, *lengths)`, with tiles `steps` apart."""
    sizes, strides = images.shape[3:], images.strides[3:]
    counts = (
        (n - length) // step + 1 for n, length, step in zip(sizes, lengths, steps, strict=True)
    )
    tile_strides = (step * stride for step, stride in zip(steps, strides, strict=True))
    shape = *images.shape[:3], *counts, *lengths
    as_strided = get_namespace(images).lib.stride_tricks.as_strided
    tiles: Array = as_strided(images, shape, (*images.strides[:3], *tile_strides, *strides))
    return tiles


def join_tiles(tiles: Array, axes: Axes, images: Array) -> None:
    """Fill `images` from `(N, G, C, *tile_counts, *tile_size)`, whose last tiles may be partial."""
    for parts in itertools.product(*map(_iter_tile_runs, images.shape[3:], axes)):
        positions, indices, lengths = zip(*parts, strict=True)
        target = view_tiles(images[..., *positions], lengths, lengths)
        target[...] = tiles[..., *indices, *map(slice, lengths)]


def _iter_tile_runs(size: int, axis: CorrelationAxis) -> Iterator[tuple[slice, slice, int]]:
    """The positions, tile indices and tile length of the whole tiles, and of a partial one."""
    count, remainder = divmod(size, axis.tile_size)
    if count:
        yield slice(size - remainder), slice(count), axis.tile_size
    if remainder:
        yield slice(size - remainder, size), slice(count, count + 1), remainder


def insert_zeros(values: Array, steps: Sequence[int], size: Shape) -> Array:
    """Zeros of `size` on the last axes, with `values` at multiples of `steps`."""
    if prod(steps) == 1 and values.shape[-len(size) :] == size:
        return values
    result: Array = get_namespace(values).zeros((*values.shape[: -len(size)], *size), values.dtype)
    along = zip(values.shape[-len(size) :], steps, strict=True)
    index_last_axes(result, (slice(0, count * step, step) for count, step in along))[...] = values
    return result
