"""Slicing a problem into subproblems: for bounded scratch, host transfers and Dask's chunks."""

from __future__ import annotations

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import get_accumulator_dtype, get_namespace
from .padding import gather_axis, get_source_indices, iter_padding_segments, sum_by_source
from .problem import Array, Axis, Problem, Shape, ceil_div

type Index = tuple[Any, ...]
#: A range on each of some axes.
type Region = tuple[range, ...]

#: Padding that consists of more blocks than this is moved by index arrays, not block by block.
_MAX_PADDING_BLOCKS = 256


@dataclass(frozen=True)
class Subproblem:
    """A part of the convolution `whole`, and where its arrays lie in those of `whole`.

    Attributes:
        region: The outputs of `whole` that it computes.
        input_ranges: The positions of the padded input of `whole` that it reads. On an axis with
            gaps, its own input holds only the positions under each tap, tap after tap.
    """

    whole: Problem
    problem: Problem
    samples: range
    region: Region
    input_ranges: Region

    @property
    def y_index(self) -> Index:
        return self._get_image_index(self.region)

    @property
    def has_gaps(self) -> bool:
        return self.problem.input_size != tuple(map(len, self.input_ranges))

    @property
    def x_index(self) -> Index | None:
        """Its input as a slice of the whole input, or None if padding or gaps prevent that."""
        bounds = zip(self.input_ranges, self.whole.input_size, strict=True)
        if self.has_gaps or any(r.start < 0 or r.stop > size for r, size in bounds):
            return None
        return self._get_image_index(self.input_ranges)

    @property
    def w_index(self) -> Index:
        """Its kernels among those of `whole`, starting at the right tile phase."""
        if self.whole.sharing == "local":
            return (slice(None), *as_slices(self.region))
        if self.has_whole_kernel:
            return (...,)
        if self.whole.nodes:
            return (..., *as_slices(map(_find_used_nodes, self.whole.nodes, self.region)))
        tiles = zip(self.region, self.problem.periods, self.whole.periods, strict=True)
        return (..., *np.ix_(*((r.start + np.arange(used)) % period for r, used, period in tiles)))

    @property
    def has_whole_kernel(self) -> bool:
        return self.problem.w_shape == self.whole.w_shape and not any(
            outputs.start % period
            for outputs, period in zip(self.region, self.whole.periods, strict=True)
        )

    @property
    def can_fold_in_place(self) -> bool:
        """Whether its input is the whole input with a few segments of padding around it."""
        bounds = zip(self.input_ranges, self.whole.input_size, strict=True)
        return not self._is_fragmented and all(r.start <= 0 and r.stop >= n for r, n in bounds)

    def gather(self, x: Array) -> Array:
        """A copy of its input, padding included, from the whole `x`."""
        xp, x = get_namespace(x), x[self.samples.start : self.samples.stop]
        if self._is_fragmented:
            sources = self.get_sources()
            # Axes that shrink go first, so that no intermediate array is larger than the result.
            for dim in sorted(sources, key=lambda dim: len(sources[dim]) / x.shape[dim]):
                x = gather_axis(x, dim, sources[dim])
            return x
        result: Array = xp.zeros(self.problem.x_shape, x.dtype.newbyteorder("="))
        for padded, inputs, _ in self._iter_blocks(tuple(map(range, self.whole.input_size))):
            result[padded] = x[inputs]
        return result

    def scatter_add(self, gradient: Array, target: Array, block: Region) -> None:
        """The transpose of `gather`: add `gradient` to `target`, a `block` of the whole input's."""
        if not self._is_fragmented:
            for padded, unpadded, repeated_axes in self._iter_blocks(block):
                _add_summed(target[unpadded], gradient[padded], repeated_axes)
            return
        indices = []
        for (dim, sources), inputs in zip(self.get_sources().items(), block, strict=True):
            sources = np.where(sources < inputs.stop, sources - inputs.start, -1)
            distinct, gradient = sum_by_source(gradient, dim, sources)
            indices.append(distinct)
        grid = map(get_namespace(target).asarray, np.ix_(*indices))
        target[get_image_index(self.whole, grid)] += gradient

    def fold(self, gradient: Array) -> Array:
        """`scatter_add` if `can_fold_in_place`. Only the padding moves; a view is returned."""
        whole = self.whole
        along = zip(self.input_ranges, whole.input_size, whole.padding_modes, strict=True)
        for i, (inputs, size, mode) in enumerate(along):
            leading = get_image_index(whole, [slice(None)] * i)
            interior = gradient[(*leading, slice(-inputs.start, size - inputs.start))]
            for margin in (range(inputs.start, 0), range(size, inputs.stop)):
                padding = gradient[(*leading, slice(margin.start - inputs.start, None))]
                for segment in iter_padding_segments(margin, size, mode):
                    _add_summed(
                        interior[(*leading, segment.inputs)],
                        padding[(*leading, segment.padded)],
                        () if segment.step else (len(leading),),
                    )
            gradient = interior
        return gradient

    @cached_property
    def _is_fragmented(self) -> bool:
        along = zip(self.input_ranges, self.whole.input_size, self.whole.padding_modes, strict=True)
        segments = (
            itertools.islice(iter_padding_segments(*a), _MAX_PADDING_BLOCKS + 1) for a in along
        )
        return self.has_gaps or prod(len(list(each)) for each in segments) > _MAX_PADDING_BLOCKS

    def get_sources(self) -> dict[int, NDArray[np.int64]]:
        """For each spatial dimension, the whole input's index behind each of its own inputs."""
        whole, sources = self.whole, {}
        for i, (axis, inputs) in enumerate(zip(whole.axes, self.input_ranges, strict=True)):
            positions: Any = inputs
            if self.problem.input_size[i] != len(inputs):
                taps, outputs = np.ogrid[: axis.kernel_size, : len(self.region[i])]
                positions = (inputs.start + taps * axis.dilation + outputs * axis.stride).ravel()
            indices = get_source_indices(positions, axis.input_size, whole.padding_modes[i])
            sources[whole.first_spatial_dim + i] = indices
        return sources

    def _iter_blocks(self, block: Region) -> Iterator[tuple[Index, Index, Shape]]:
        """Matching indices of its input and of `block`, and the axes that repeat one input."""
        whole = self.whole
        along = zip(self.input_ranges, whole.input_size, whole.padding_modes, strict=True)
        by_axis = [
            list(filter(None, (segment.clip(inputs) for segment in iter_padding_segments(*axis))))
            for axis, inputs in zip(along, block, strict=True)
        ]
        for segments in itertools.product(*by_axis):
            yield (
                get_image_index(whole, (segment.padded for segment in segments)),
                get_image_index(whole, (segment.inputs for segment in segments)),
                tuple(dim for dim, s in enumerate(segments, whole.first_spatial_dim) if not s.step),
            )

    def _get_image_index(self, region: Region) -> Index:
        return get_image_index(self.whole, as_slices(region), *as_slices([self.samples]))


def slice_problem(
    problem: Problem,
    samples: range,
    region: Region,
    *,
    keep_mode: bool = False,
    close_gaps: bool = False,
) -> Subproblem:
    """The part of a convolution that computes `samples` and a `region` of the outputs.

    On an axis that is sliced, padding becomes part of the subproblem's input. So it does on every
    axis whose padding is not zeros, unless `keep_mode` is set. With `close_gaps`, the inputs that
    lie unread between widely spaced taps or windows are left out.
    """
    axes, input_ranges = [], []
    for axis, outputs, mode in zip(problem.axes, region, problem.padding_modes, strict=True):
        read_count = len(outputs) * axis.kernel_size
        longest = max(axis.padded_size, axis.stride, axis.dilation)
        is_sparse = close_gaps and longest > 8 * max(axis.input_size, read_count) + 4096
        keeps_padding = keep_mode or mode == "zeros" or not axis.is_padded
        if len(outputs) == axis.output_size and keeps_padding and not is_sparse:
            input_ranges.append(range(axis.input_size))
        else:
            input_ranges.append(axis.reach(outputs))
            axis = slice_axis(axis, outputs, input_ranges[-1])
            if is_sparse or (close_gaps and axis.dilation > (len(outputs) - 1) * axis.stride + 1):
                axis = replace(axis, input_size=read_count, stride=1, dilation=len(outputs))
        axes.append(axis)
    nodes = tuple(
        tuple(coordinates[i] - outputs.start for i in _find_used_nodes(coordinates, outputs))
        for coordinates, outputs in zip(problem.nodes, region, strict=False)
    )
    part = replace(problem, batch=len(samples), axes=tuple(axes), nodes=nodes)
    if not keep_mode:
        part = replace(part, padding_mode="zeros", mixed_padding_modes=())
    return Subproblem(problem, part, samples, region, tuple(input_ranges))


def slice_groups(problem: Problem, group_count: int) -> Problem:
    """The part of a grouped convolution that computes any `group_count` of its groups."""
    inputs, outputs = group_count * problem.group_inputs, group_count * problem.group_outputs
    return replace(problem, in_channels=inputs, out_channels=outputs, groups=group_count)


def slice_pooling(problem: Problem, block: Region) -> tuple[Problem, Region]:
    """The part of a pooling that computes one block of `y`, and the block of `x` that it reads.

    Padding stays padding, since no value could stand in for it.
    """
    axes, divisor_bounds, input_block = [], [], list(block)
    for i, axis in enumerate(problem.axes):
        outputs = block[problem.first_spatial_dim + i]
        window = axis.reach(outputs)
        start = max(window.start, 0) if outputs.start else 0
        stop = axis.input_size
        if outputs.stop < axis.output_size:
            stop = min(stop, window.stop)
        input_block[problem.first_spatial_dim + i] = range(start, stop)
        axes.append(slice_axis(axis, outputs, range(start, stop)))
        divisor_bounds += [(low - start, high - start) for low, high in problem.counted[i : i + 1]]
    channels = len(block[-1 if problem.channels_last else 1])
    part = replace(
        problem,
        batch=len(block[0]),
        in_channels=channels,
        out_channels=channels,
        groups=channels,
        axes=tuple(axes),
        counted=tuple(divisor_bounds),
    )
    return part, tuple(input_block)


def _find_used_nodes(coordinates: tuple[float, ...], outputs: range) -> range:
    """The indices of the nodes that `outputs` interpolate between."""
    start = max(bisect_right(coordinates, outputs[0]) - 1, 0)
    return range(start, min(bisect_left(coordinates, outputs[-1]) + 1, len(coordinates)))


def slice_axis(axis: Axis, outputs: range, inputs: range) -> Axis:
    """The axis that computes `outputs` from the padded positions `inputs`."""
    return replace(
        axis,
        input_size=len(inputs),
        output_size=len(outputs),
        before=inputs.start - axis.reach(outputs).start,
        period=min(axis.period, len(outputs)),
    )


def find_dependent_outputs(axis: Axis, inputs: range, mode: str) -> list[range]:
    """Disjoint ranges of outputs that hold every window over `inputs`, or over padding of them."""
    all_outputs = range(axis.output_size)
    is_periodic = mode not in ("zeros", "replicate")
    if is_periodic and axis.padded_size > _MAX_PADDING_BLOCKS * axis.input_size:
        return [all_outputs]
    ranges: list[range] = []
    for segment in iter_padding_segments(axis.reach(all_outputs), axis.input_size, mode):
        if part := segment.clip(inputs):
            start = max((part.offset - axis.span) // axis.stride + 1, 0)
            stop = min((part.offset + part.length - 1) // axis.stride + 1, axis.output_size)
            if ranges and start <= ranges[-1].stop:
                start = ranges.pop().start
            if start < stop:
                ranges.append(range(start, stop))
    return ranges


def shrink_extent(
    extent: Shape, count_bytes: Callable[[Shape], int], max_bytes: int, periods: Shape = ()
) -> Shape:
    """Halve `extent` until it takes at most `max_bytes`, or no smaller one takes notably less.

    Outer axes go first, which keeps rows long, unless halos make that a poor gain. Lengths stay
    multiples of `periods` where they can, so that subproblems share their tiled kernels.
    """

    def set_length(i: int, length: int) -> Shape:
        return (*extent[:i], length, *extent[i + 1 :])

    def halve_axis(i: int) -> Shape:
        half, period = ceil_div(extent[i], 2), periods[i] if periods else 1
        return set_length(i, half if extent[i] <= 2 * period else ceil_div(half, period) * period)

    while (size_bytes := count_bytes(extent)) > max_bytes and prod(extent) > 1:
        axes, threshold = [i for i, n in enumerate(extent) if n > 1], 0.95 * size_bytes
        best = min(map(halve_axis, axes), key=lambda e: max(count_bytes(e), 0.75 * size_bytes))
        if count_bytes(best) > threshold:
            # Scratch may stay level over several halvings, so look at the smallest extents.
            if count_bytes((1,) * len(extent)) > threshold:
                break
            helpful = (i for i in axes if count_bytes(set_length(i, 1)) <= threshold)
            best = halve_axis(next(helpful, max(axes, key=extent.__getitem__)))
        extent = best
    return extent


def split_range(size: int, length: int) -> list[range]:
    """Split `range(size)` into ranges of `length`, the last one shorter."""
    return [range(start, min(start + length, size)) for start in range(0, size, length)]


def as_slices(region: Iterable[range]) -> tuple[slice, ...]:
    return tuple(slice(positions.start, positions.stop) for positions in region)


def get_image_index(
    problem: Problem, spatial: Iterable[Any], samples: slice = slice(None)
) -> Index:
    """An index of some positions, in all channels of images in the problem's layout."""
    return (samples, *spatial) if problem.channels_last else (samples, slice(None), *spatial)


def _add_summed(target: Array, block: Array, summed_axes: Shape) -> None:
    if any(block.shape[axis] > 1 for axis in summed_axes):
        block = block.sum(summed_axes, get_accumulator_dtype(block.dtype), keepdims=True)
    target += block
