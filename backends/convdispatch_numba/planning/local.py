"""Configurations for locally connected layers, with positions or samples in the vector lanes.

Every operation iterates over `y`, as the forward pass of a shared convolution does.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from math import prod

from convdispatch.backend import Problem, Shape, ceil_div

from .config import TASK_BYTES, BlockedConfig, Config
from .cost_model import (
    NOMINAL_THREADS,
    RATES,
    estimate_igemm,
    estimate_thread_share,
    estimate_traffic,
)
from .descriptor import ConvDescriptor
from .planar import count_packed_elements, estimate_copy

_MAX_SCRATCH_BYTES = 6 * 2**20
#: Programs have instructions for each strip of a block, or for each run of its weights.
_MAX_STRIPS, _MAX_BLOCK_WEIGHTS = 32, 2**20
_SAMPLE_BLOCK_BYTES = 300_000
_CANDIDATE_SHAPES = 3
_MAX_STREAMS = 12


@dataclass(frozen=True, eq=False)
class LocalConfig(BlockedConfig):
    """Blocks are multiples of `unit_shape`."""

    unit_shape: Shape

    def supports(self, feature: str) -> bool:
        return self.descriptor.problem.operation != "input_grad"  # That is summed in `out`.

    def partition(self, thread_count: int) -> Config:
        if self.descriptor.problem.operation == "input_grad":  # Its colours order its sums.
            return self
        return self.shrink_blocks(self.unit_shape, 32 * self.unit_shape[-1], thread_count)


class StripConfig(LocalConfig):
    executable = "convolution.local.strips:StripExecutable"


class SampleConfig(LocalConfig):
    executable = "convolution.local.samples:SampleExecutable"


def iter_local_configs(problem: Problem) -> Iterator[LocalConfig]:
    if problem.sharing == "local":
        descriptor = ConvDescriptor(problem, [replace(a, period=1) for a in problem.axes], False)
        yield from islice(_iter_strip_configs(descriptor), _CANDIDATE_SHAPES)
        yield from islice(_iter_sample_configs(descriptor), _CANDIDATE_SHAPES)


def count_colours(descriptor: ConvDescriptor, block_shape: Shape) -> Shape:
    """On each axis, the distance in blocks at which their writes no longer overlap."""
    if descriptor.problem.operation != "input_grad":
        return (1,) * len(block_shape)
    along = zip(descriptor.axes, block_shape, strict=True)
    return tuple(min(1 + ceil_div(a.halo, n), ceil_div(a.outputs_per_phase, n)) for a, n in along)


def _make_config[C: LocalConfig](
    config_type: type[C],
    descriptor: ConvDescriptor,
    shape: Shape,
    unit_shape: Shape,
    cycles: float,
    block_bytes: int,
) -> C:
    """`cycles` and `block_bytes` are for one whole block."""
    cycles *= descriptor.problem.groups * descriptor.count_whole_blocks(shape, unit_shape)
    task_count = descriptor.count_blocks(shape) * descriptor.problem.groups
    cycles *= estimate_thread_share(max(task_count / prod(count_colours(descriptor, shape)), 1))
    scratch = NOMINAL_THREADS * block_bytes + TASK_BYTES * task_count
    return config_type(descriptor, cycles + descriptor.fixed_cycles, scratch, shape, 0, unit_shape)


def _iter_strip_configs(descriptor: ConvDescriptor) -> Iterator[StripConfig]:
    problem, lane_count, last_axis = descriptor.problem, descriptor.lane_count, descriptor.axes[-1]
    batch, inputs, outputs = problem.batch, problem.group_inputs, problem.group_outputs
    window, itemsize = inputs * descriptor.filter_size, problem.dtype.itemsize
    weights = outputs * ceil_div(window, lane_count) * lane_count
    repeats, m, n, k = {
        "forward": (1, batch, outputs, window) if batch > 2 else (batch, outputs, 1, window),
        "input_grad": (window // inputs, batch, inputs, outputs)
        if min(batch, inputs) > 2
        else (batch, window, 1, outputs),
        "kernel_grad": (1, window, outputs, batch),
    }[problem.operation]
    per_strip = repeats * estimate_igemm(m, n, k, True) + weights * RATES.transpose
    per_strip += (2 + outputs / 2) * RATES.instruction
    per_strip += batch * window * ceil_div(outputs, 4) * RATES.unaligned_load
    per_strip += estimate_copy(descriptor, batch * outputs * lane_count, lane_count, 1)
    transposed_bytes = outputs * min(window, 16 * window // inputs) * lane_count * itemsize
    unit_shape = (batch, *(1,) * (problem.rank - 1), lane_count)
    for shape in descriptor.iter_block_shapes(unit_shape, row_length=32 * lane_count):
        strip_count = prod(shape[1:-1]) * ceil_div(shape[-1], lane_count)
        packed = count_packed_elements(descriptor, shape)
        block_bytes = (packed + lane_count * (batch * outputs + 4 * window)) * itemsize
        if strip_count == 1 or (strip_count <= _MAX_STRIPS and block_bytes <= _MAX_SCRATCH_BYTES):
            accesses = 2 * packed / lane_count + strip_count * (weights + batch * window / 2)
            cycles = strip_count * per_strip + estimate_traffic(accesses, block_bytes)
            cycles += estimate_copy(
                descriptor, packed, shape[-1] + last_axis.halo, last_axis.src_stride
            )
            block_bytes += transposed_bytes + 32 * weights  # The latter is the offset tables.
            yield _make_config(StripConfig, descriptor, shape, unit_shape, cycles, block_bytes)


def _iter_sample_configs(descriptor: ConvDescriptor) -> Iterator[SampleConfig]:
    problem, lane_count = descriptor.problem, descriptor.lane_count
    batch, outputs, window = (
        problem.batch,
        problem.group_outputs,
        problem.group_inputs * descriptor.filter_size,
    )
    vector_count, vector_bytes = ceil_div(batch, lane_count), lane_count * problem.dtype.itemsize
    max_positions, column_bytes = _MAX_BLOCK_WEIGHTS // (window * outputs), 0
    if problem.operation == "forward":  # Fewer rows are bound by the multiply-add's latency.
        per_position = estimate_igemm(max(outputs, 4), vector_count, window, False)
    elif problem.operation == "input_grad":
        per_position = estimate_igemm(window, vector_count, outputs, False)
        # Each output channel is a stream of weights, and the processor prefetches only so many.
        per_position += window * outputs * RATES.scalar * 2 * max(outputs / _MAX_STREAMS - 1, 0)
    elif window >= lane_count:
        per_position = estimate_igemm(outputs, ceil_div(window, lane_count), batch, False)
        per_position += window * vector_count * RATES.transpose
        column_bytes = window * vector_count * vector_bytes
    else:
        return
    per_position += outputs * vector_count * RATES.transpose
    unit_shape = (batch, *(1,) * problem.rank)
    window_bytes = (
        count_packed_elements(descriptor, (1, *unit_shape[1:])) * vector_count * vector_bytes
    )
    for shape in descriptor.iter_block_shapes(unit_shape, row_length=64):
        position_count = prod(shape[1:])
        packed = count_packed_elements(descriptor, (1, *shape[1:])) * vector_count
        block_bytes = (packed + position_count * outputs * vector_count) * vector_bytes
        max_bytes = min(max(_SAMPLE_BLOCK_BYTES, 4 * window_bytes), _MAX_SCRATCH_BYTES)
        if position_count == 1 or (block_bytes <= max_bytes and position_count <= max_positions):
            cycles = packed * RATES.transpose * (1 + (problem.operation == "input_grad"))
            cycles += position_count * per_position + estimate_traffic(4 * packed, block_bytes)
            block_bytes += column_bytes + 200 * packed // vector_count  # With the offset tables.
            yield _make_config(SampleConfig, descriptor, shape, unit_shape, cycles, block_bytes)
