"""Each channel's sum, for a bias gradient and for global average pooling with channels last.

It is a split-K reduction. The partial sums depend on the problem alone, and are added in order.
"""

from __future__ import annotations

import itertools
from math import prod

import numpy as np

from convdispatch.backend import Array, Problem, ceil_div, memoize

from ..hardware import get_lane_count
from ..kernels import pack, pooling, pooling_sums
from ..planning.pooling import estimate_seconds
from ..runtime.addresses import OUT, SHARED, A
from ..runtime.memory import get_shared_memory
from ..runtime.program import Schedule
from .blocks import partition_range

_TASK_VALUES = 2**15
#: The terms of one running sum: enough to amortise a partial sum, and few enough to stay accurate.
_MIN_TERMS, _MAX_TERMS = 64, 1024
_REDUCTION_CHANNELS = 64


def run_channel_sums(problem: Problem, images: Array, out: Array) -> None:
    schedule, partial_bytes = _build_schedule(problem)
    schedule.run(images, None, out, shared=get_shared_memory(partial_bytes))


@memoize(lambda result: result[0].nbytes)
def _build_schedule(problem: Problem) -> tuple[Schedule, int]:
    schedule, lanes = (
        Schedule(problem.dtype, estimate_seconds(problem)),
        get_lane_count(problem.dtype),
    )
    channel_count, size = problem.in_channels, prod(problem.input_size)
    is_average, pitch = problem.operation == "avg_pool", ceil_div(channel_count, lanes) * lanes
    result_count = problem.batch if is_average else 1
    if is_average or size == 1 or (problem.channels_last and channel_count > 1):
        partial_count = _add_row_stage(schedule, problem, result_count, pitch)
    else:
        partial_count = _add_plane_stage(schedule, problem, pitch)

    total, invocations = schedule.reserve_scratch(_REDUCTION_CHANNELS), []
    starts, results = pitch * np.arange(partial_count), np.arange(result_count)[:, None]
    for run in partition_range(channel_count, _REDUCTION_CHANNELS):
        count, channels = run.axis.input_size, np.array(run.input_starts)
        instructions = [pack.sum_partials(SHARED, total, count, starts)]
        if is_average:
            vectors = np.arange(0, count, lanes)
            instructions.append(pooling.divide(total, vectors, np.full(len(vectors), float(size))))
        instructions.append(pack.copy_rows(total, OUT, np.zeros(2, int), count))
        shared, out = (
            (results * n + channels).ravel() for n in (partial_count * pitch, channel_count)
        )
        program = schedule.add_program(instructions)
        invocations.append(schedule.make_invocations(program, shared=shared, out=out))
    schedule.add_stage(np.concatenate(invocations))
    return schedule, result_count * partial_count * pitch * problem.dtype.itemsize


def _add_row_stage(schedule: Schedule, problem: Problem, result_count: int, pitch: int) -> int:
    """Return the number of partial sums of each result."""
    channel_count = problem.in_channels
    row_count = problem.batch * prod(problem.input_size) // result_count
    extent = min(max(_TASK_VALUES // channel_count, _MIN_TERMS), _MAX_TERMS)
    partial_count, results = ceil_div(row_count, extent), np.arange(result_count)[:, None]
    invocations = []
    for run in partition_range(row_count, extent):
        instruction = pooling_sums.sum_rows(A, SHARED, run.axis.input_size, channel_count)
        program, rows = schedule.add_program([instruction]), np.array(run.input_starts)
        a = (results * row_count + rows) * channel_count
        shared = (results * partial_count + rows // extent) * pitch
        invocations.append(schedule.make_invocations(program, a=a.ravel(), shared=shared.ravel()))
    schedule.add_stage(np.concatenate(invocations))
    return partial_count


def _add_plane_stage(schedule: Schedule, problem: Problem, pitch: int) -> int:
    """Return the number of partial sums."""
    channel_count, size = problem.in_channels, prod(problem.input_size)
    sample_extent = min(ceil_div(_MAX_TERMS, size), _MIN_TERMS)
    span_count, invocations = ceil_div(size, _TASK_VALUES), []
    for runs in itertools.product(
        partition_range(problem.batch, sample_extent),
        partition_range(channel_count, _TASK_VALUES // (sample_extent * size)),
        partition_range(size, _TASK_VALUES),
    ):
        sample_count, count, length = (run.axis.input_size for run in runs)
        instruction = pooling_sums.sum_planes(
            A, SHARED, length, count, size, sample_count, sample_stride=channel_count * size
        )
        sample, channel, position = np.ix_(*(run.input_starts for run in runs))
        partial = sample // sample_extent * span_count + position // _TASK_VALUES
        a, shared = (sample * channel_count + channel) * size + position, partial * pitch + channel
        program = schedule.add_program([instruction])
        invocations.append(schedule.make_invocations(program, a=a.ravel(), shared=shared.ravel()))
    schedule.add_stage(np.concatenate(invocations))
    return ceil_div(problem.batch, sample_extent) * span_count
