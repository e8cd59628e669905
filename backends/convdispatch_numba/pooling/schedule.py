"""A pooling's tasks, and what fills the vector lanes in each.

- Consecutive values of one window, if that is the whole plane.
- Different planes otherwise. A block is packed into the cache and pooled there one axis at a time,
  so any stride and any image size fill whole vectors, and a k by k window costs 2k taps.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from convdispatch.backend import Array, Problem, ceil_div, memoize

from ..hardware import get_lane_count
from ..kernels import pooling, pooling_global
from ..kernels.jit import Instruction
from ..planning.pooling import (
    BLOCK_BYTES,
    choose_blocking,
    estimate_seconds,
    is_global,
)
from ..runtime.addresses import INDEX, OUT, A, Address, B
from ..runtime.program import Schedule
from .blocks import BlockRun, compute_offsets, partition_axis, partition_range
from .channel_blocked import BlockProgram, LaneLayout

_PLANE_TASK_BYTES = 2**16

#: Instructions, the end of their scratch, and the offsets in `x` and `y` to run them at.
type _Tasks = tuple[list[Instruction], Address, Array, Array]


@memoize(lambda schedule: schedule.nbytes)
def build_schedule(problem: Problem) -> Schedule:
    has_indices = problem.operation in ("max_pool_argmax", "max_pool_scatter")
    storage = {B: "int64"} if has_indices else None
    schedule = Schedule(problem.dtype, 2 * estimate_seconds(problem), storage)
    iter_tasks = _iter_global_tasks if is_global(problem) else _iter_block_tasks
    if problem.operation == "max_pool_scatter":
        iter_tasks = _iter_scatter_tasks
    pixel_stride = problem.in_channels if problem.channels_last else 1
    scratch_size, invocations, starts = 0, [], []
    for instructions, end, x, y in iter_tasks(problem, schedule.reserve_scratch(0)):
        a, out = (y, x) if problem.operation.endswith(("grad", "scatter")) else (x, y)
        b = y if has_indices else x
        origin = x // pixel_stride % prod(problem.input_size)
        program = schedule.add_program(instructions)
        invocations.append(schedule.make_invocations(program, a=a, b=b, out=out, index=origin))
        starts.append(out)
        scratch_size = max(scratch_size, end.offset)
    schedule.reserve_scratch(scratch_size)
    # Memory order keeps halos in the cache.
    tasks = np.concatenate(invocations)
    schedule.add_stage(tasks[np.argsort(np.concatenate(starts), kind="stable")])
    return schedule


def _iter_global_tasks(problem: Problem, scratch: Address) -> Iterator[_Tasks]:
    size, kernel = prod(problem.input_size), getattr(pooling_global, problem.operation)
    for run in _partition_planes(problem):
        first = np.array(run.output_starts)
        yield [kernel(A, B, OUT, run.axis.input_size, size)], scratch, first * size, first


def _iter_scatter_tasks(problem: Problem, scratch: Address) -> Iterator[_Tasks]:
    """A task owns some indices of the first axis, or whole planes, and scans their windows."""
    first_axis, *axes = problem.axes
    channel_count = problem.in_channels if problem.channels_last else 1
    x_row, y_row = prod(a.input_size for a in axes), prod(a.output_size for a in axes)
    row_bytes = first_axis.stride * x_row * channel_count * problem.dtype.itemsize
    # Each block scans the windows on its borders again, so it is several windows long.
    extent = max(
        BLOCK_BYTES // row_bytes, 16 * (first_axis.span - first_axis.stride) // first_axis.stride, 1
    )
    runs = partition_axis(first_axis, extent, is_gradient=True)
    plane_count = problem.batch * problem.in_channels // channel_count
    is_whole = runs[0].owned == range(first_axis.input_size) and runs[0].axis == first_axis
    for run, planes in itertools.product(
        runs, partition_range(plane_count, extent // first_axis.output_size * is_whole)
    ):
        counts = run.axis.output_size * y_row, len(run.owned) * x_row
        instruction = pooling.scatter_to_indices(
            A, B, OUT, *counts, channel_count, planes.axis.input_size, origin=INDEX
        )
        x = compute_offsets([planes.input_starts, run.input_starts], (0, first_axis.input_size))
        y = compute_offsets([planes.input_starts, run.output_starts], (0, first_axis.output_size))
        x, y = (x.ravel() + run.owned.start) * x_row, y.ravel() * y_row
        yield [instruction], scratch, x * channel_count, y * channel_count


def _partition_planes(problem: Problem) -> list[BlockRun]:
    extent = _PLANE_TASK_BYTES // problem.dtype.itemsize // prod(problem.input_size)
    return partition_range(problem.batch * problem.in_channels, extent)


def _iter_block_tasks(problem: Problem, scratch: Address) -> Iterator[_Tasks]:
    width, extent = choose_blocking(problem)
    is_gradient = problem.operation.endswith("grad")
    by_axis = map(partition_axis, problem.axes, extent, itertools.repeat(is_gradient))
    for runs in itertools.product(*by_axis):
        for layout, x, y in _iter_lane_groups(problem, runs, width):
            program = BlockProgram(problem, runs, layout, get_lane_count(problem.dtype), scratch)
            yield program.instructions, program.scratch_end, x, y


def _iter_lane_groups(
    problem: Problem, runs: Sequence[BlockRun], width: int
) -> Iterator[tuple[LaneLayout, Array, Array]]:
    """The blocks of `runs` in all planes, `width` at a time, with their offsets in `x` and `y`.

    The lanes hold planes. If those are too few to fill them, they hold blocks of one plane.
    """
    x = _locate_blocks(problem, problem.input_size, [run.input_starts for run in runs])
    y = _locate_blocks(problem, problem.output_size, [run.output_starts for run in runs])
    if problem.channels_last:
        lane_axis = x.ndim - 1
    else:
        vectors = [x.size // n * ceil_div(n, width) for n in x.shape]
        lane_axis = 0 if vectors[0] < 1.3 * min(vectors) else int(np.argmin(vectors))
    x, y = (np.moveaxis(grid, lane_axis, 0).reshape(grid.shape[lane_axis], -1) for grid in (x, y))
    strides = [int(np.ptp(grid[:2, 0])) for grid in (x, y)]
    whole = len(x) - len(x) % width
    if whole:
        yield LaneLayout(width, *strides), x[:whole:width].ravel(), y[:whole:width].ravel()
    if whole < len(x):
        yield LaneLayout(len(x) - whole, *strides), x[whole], y[whole]


def _locate_blocks(problem: Problem, size: Sequence[int], starts: list[list[int]]) -> Array:
    """Offsets of blocks: `(planes, *blocks)`, or `(samples, *blocks, channels)`."""
    batch, channels = problem.batch, problem.in_channels
    if problem.channels_last:
        return compute_offsets([range(batch), *starts, range(channels)], (batch, *size, channels))
    return compute_offsets([range(batch * channels), *starts], (batch * channels, *size))
