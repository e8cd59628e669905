"""The indirection tables that the depthwise kernels of both layouts follow."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import prod

import numpy as np

from convdispatch.backend import Array, Axis, Problem, ceil_div, get_source_indices

from ...hardware import DEPTHWISE_MR, pair_columns
from ...planning.descriptor import ConvDescriptor
from ..offsets import Offsets, make_range

#: It stays negative when the offsets of other axes, or as many of itself, are added to it.
_ABSENT = -(2**56)
_TARGET_TASKS = 128
#: Smaller tasks cost more to claim than they gain in balance.
_MIN_TASK_MULTIPLY_ADDS = 2**15
#: About the most register tiles whose kernel gradient is added to one running sum.
MAX_PARTIAL_TILES = 1024


def choose_task_count(problem: Problem) -> int:
    return min(problem.multiply_adds // _MIN_TASK_MULTIPLY_ADDS + 1, _TARGET_TASKS)


def count_parts(sizes: Sequence[int], total: int) -> list[int]:
    """The parts of each axis that give at least `total` blocks, if there are so many indices."""
    counts: list[int] = []
    for size in sizes:
        counts.append(max(min(ceil_div(total, prod(counts)), size), 1))
    return counts


def make_blocks(sizes: Sequence[int], part_counts: Sequence[int]) -> Offsets:
    """For each block, in row-major order, its start and stop on each axis."""
    blocks = np.empty((*part_counts, len(sizes), 2), np.int64)
    for axis, (size, part_count) in enumerate(zip(sizes, part_counts, strict=True)):
        bounds, pairs = make_range(part_count + 1, size) // part_count, blocks[..., axis, :]
        pairs = pairs.swapaxes(axis, -2)
        pairs[..., 0], pairs[..., 1] = bounds[:-1], bounds[1:]
    return blocks.reshape(-1, 2 * len(sizes))


def make_lines(
    problem: Problem, axes: Sequence[Axis], src_strides: Sequence[int], dst_stride: int
) -> Offsets:
    """For each index of `axes`, its offset in `dst`, and its offset in `src` for each tap."""
    rows = np.zeros((1, 1), np.int64)
    for axis, stride in zip(axes, src_strides, strict=True):
        taps = make_range(axis.kernel_size, axis.dilation) - axis.before
        if problem.operation == "input_grad":
            outputs, misses = np.divmod(make_range(axis.input_size)[:, None] - taps, axis.stride)
            sources = np.where((misses == 0) & (outputs < axis.output_size), outputs, -1)
        else:
            positions = make_range(axis.output_size, axis.stride)[:, None] + taps
            sources = get_source_indices(positions, axis.input_size, problem.padding_mode)
        rows = rows[:, None, :, None] + _scale(sources, stride)[None, :, None, :]
        rows = rows.reshape(-1, prod(rows.shape[2:]))
    return np.column_stack([make_range(len(rows), dst_stride), rows])


def make_tiles(problem: Problem, axis: Axis, src_stride: int, dst_stride: int) -> Offsets:
    """A tile's outputs and columns are `dilation` apart, so that its taps are consecutive."""
    is_transposed, stride, dilation = problem.operation == "input_grad", axis.stride, axis.dilation
    outputs = make_range(DEPTHWISE_MR, dilation)
    columns = make_range(len(pair_columns(axis.kernel_size, stride, is_transposed)), dilation)
    # The indices in `y` at which the tiles start.
    first, stop, width = 0, axis.output_size, DEPTHWISE_MR
    if is_transposed:
        first, width = axis.before // stride - dilation + 1, DEPTHWISE_MR // stride
        stop = ceil_div(axis.input_size + axis.before, stride)
    starts = np.arange(first, stop, width * dilation)[:, None] + make_range(dilation)
    y_starts = starts[starts < stop][:, None]
    x_starts = y_starts * stride - axis.before
    if is_transposed:
        columns -= (axis.kernel_size - 1) // stride * dilation
        dst = get_source_indices(x_starts + outputs, axis.input_size, "zeros")
        src = get_source_indices(y_starts + columns, axis.output_size, "zeros")
    else:
        dst = get_source_indices(y_starts + outputs, axis.output_size, "zeros")
        src = get_source_indices(x_starts + columns, axis.input_size, problem.padding_mode)
    return np.concatenate([_scale(dst, dst_stride), _scale(src, src_stride)], axis=1)


@cache
def make_masks(lane_count: int) -> Array:
    """`masks[start, stop]` is negative in the lanes of `range(start, stop)`."""
    start, stop, lane = np.ix_(range(lane_count + 1), range(lane_count + 1), range(lane_count))
    return np.where((start <= lane) & (lane < stop), -1.0, 0.0)


def make_strips(descriptor: ConvDescriptor) -> Offsets:
    """The `strips` of `kernels.depthwise_planar`."""
    axis, lanes = descriptor.problem.axes[-1], descriptor.lane_count
    src_size, dst_size = descriptor.axes[-1].src_size, descriptor.axes[-1].dst_size
    width = lanes * axis.stride if descriptor.is_transposed else lanes
    starts = np.arange(0, dst_size, width)[:, None]
    if not descriptor.is_kernel_grad and dst_size > width:
        starts[-1] = dst_size - width  # Overlapping costs less than a partial store.
    lengths, taps = np.minimum(dst_size - starts, width), make_range(axis.kernel_size)
    if descriptor.is_transposed:
        positions = starts + axis.before - taps * axis.dilation
        phases = -positions % axis.stride
        taps = phases.argsort(axis=1, kind="stable")
        src = np.take_along_axis((positions + phases) // axis.stride, taps, axis=1)
        stops, first_phase = src_size - src, (phases == 0).sum(axis=1, keepdims=True)
    else:
        src = starts * axis.stride - axis.before + taps * axis.dilation
        stops, first_phase = np.minimum(src_size - src, lengths * axis.stride), len(taps)
    masks = [_locate_mask(lanes, -src - first, stops - first) for first in (0, lanes)]
    header = np.broadcast_arrays(starts, lengths, _locate_mask(lanes, 0, lengths), first_phase)
    terms = np.stack(np.broadcast_arrays(src, taps, *masks), axis=-1)
    return np.concatenate([*header, terms.reshape(len(starts), -1)], axis=1)


def _locate_mask(lanes: int, start: Offsets | int, stop: Offsets) -> Offsets:
    start, stop = (np.minimum(np.maximum(lane, 0), lanes) for lane in (start, stop))
    return (start * (lanes + 1) + stop) * lanes


def _scale(indices: Offsets, stride: int) -> Offsets:
    return np.where(indices < 0, _ABSENT, indices * stride)
