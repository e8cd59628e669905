"""Configurations with consecutive positions in the vector lanes, for layers with few channels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, prod

from convdispatch.backend import Problem, Shape, ceil_div

from ..hardware import get_planar_tile
from .config import TASK_BYTES, BlockedConfig, Config, choose_split_k_count
from .cost_model import (
    NOMINAL_THREADS,
    RATES,
    REDUCTION_CHUNK,
    estimate_igemm,
    estimate_sliding_window,
    estimate_thread_share,
    estimate_traffic,
)
from .descriptor import ConvDescriptor

_MAX_SCRATCH_BYTES = 6 * 2**20
#: The search starts at blocks of this size, unless the halo is large.
_START_BYTES = 200_000


@dataclass(frozen=True, eq=False)
class PlanarConfig(BlockedConfig):
    executable = "convolution.planar.direct:PlanarExecutable"

    uses_sliding_window: bool

    def partition(self, thread_count: int) -> Config:
        if self.descriptor.is_kernel_grad:  # Its blocks set the order of its sums.
            return self
        unit_shape = (1,) * len(self.block_shape)
        return self.shrink_blocks(unit_shape, 32 * self.descriptor.lane_count, thread_count)


def count_packed_elements(descriptor: ConvDescriptor, shape: Shape) -> int:
    along = zip(shape, descriptor.axes, strict=True)
    return descriptor.src_channels * prod((n + a.halo) * len(a.residues) for n, a in along)


def estimate_copy(descriptor: ConvDescriptor, count: float, row_length: int, stride: int) -> float:
    """Rows that are contiguous on both sides move by vectors, others by single values."""
    problem, per_row = descriptor.problem, row_length * RATES.scalar
    if stride == 1 and not (problem.channels_last and problem.in_channels > 1):
        per_row = ceil_div(row_length, descriptor.lane_count) * RATES.copy
    return count / row_length * (RATES.run + per_row)


def _estimate_compute(descriptor: ConvDescriptor, shape: Shape) -> tuple[float, float]:
    """A block's arithmetic and destination copy: with the GEMM, and with the sliding window."""
    lane_count, phase_count = descriptor.lane_count, descriptor.phase_count
    channels, (*outer_axes, row_axis, last_axis) = descriptor.dst_channels, descriptor.axes
    mr, nr = get_planar_tile(channels)
    terms = descriptor.src_channels * prod(a.tap_count for a in descriptor.axes) / phase_count
    output_count = prod(shape) * phase_count * channels
    copy = estimate_copy(descriptor, output_count, shape[-1], last_axis.dst_stride)

    # Outputs are computed in strips, which also cover the short gaps between rows.
    strip_length, covered, stride = nr * lane_count, 1, 1
    for size, axis in zip(shape[::-1], descriptor.axes[::-1], strict=True):
        covered = min((size - 1) * stride + covered, size * (covered + strip_length))
        stride *= size + axis.halo
    if descriptor.is_kernel_grad:
        k = ceil_div(covered, lane_count)
        igemm = estimate_igemm(max(round(terms), 1), channels, k, True, 1 / min(channels, 4))
        sum_count = phase_count * terms * channels  # Every block reads and writes them all.
        misses = estimate_traffic(
            2 * sum_count, sum_count * lane_count * descriptor.problem.dtype.itemsize
        )
        return phase_count * (
            igemm + (channels > 1) * channels * k * RATES.run
        ) + copy + misses, inf
    per_term = mr * nr * RATES.multiply_add
    per_term += max(2 * nr + mr - mr * nr / 2, 0) * RATES.unaligned_load
    per_strip = terms * per_term + mr * nr * (1 + terms // REDUCTION_CHUNK) * RATES.result
    igemm = ceil_div(covered, strip_length) * phase_count * ceil_div(channels, mr) * per_strip
    if not outer_axes:
        return igemm + copy, inf

    lines = channels * prod(shape[:-2]) * ceil_div(shape[-1], lane_count)
    terms_per_tap = terms * len(row_axis.phases) / max(row_axis.tap_count, 1)
    sliding = estimate_sliding_window(row_axis, shape[-2], terms_per_tap, False)
    sliding *= lines * phase_count / len(row_axis.phases)
    is_copied = last_axis.dst_stride > 1 or descriptor.problem.channels_last
    return igemm + copy, sliding + is_copied * copy


def iter_planar_configs(problem: Problem) -> Iterator[PlanarConfig]:
    """For shared and tiled layers whose channels do not fill a vector."""
    if problem.sharing == "local":
        return
    descriptor, groups = ConvDescriptor.from_problem(problem), problem.groups
    lane_count, axes, itemsize = descriptor.lane_count, descriptor.axes, problem.dtype.itemsize
    if min(descriptor.src_channels, descriptor.dst_channels) >= lane_count:
        return
    unit_shape = (1,) * len(axes)
    # What each block touches whatever its size: the halo, and a kernel gradient's partial sums.
    fixed_size = count_packed_elements(descriptor, unit_shape)
    fixed_size += descriptor.is_kernel_grad * prod(problem.w_shape) // groups * lane_count
    max_bytes = min(max(_START_BYTES, 8 * fixed_size * itemsize), _MAX_SCRATCH_BYTES)
    best, miss_count = inf, 0
    for shape in descriptor.iter_block_shapes(unit_shape, row_length=32 * lane_count):
        packed = count_packed_elements(descriptor, shape)
        block_bytes = (packed + prod(shape) * descriptor.dst_channels) * itemsize
        if block_bytes > max_bytes and prod(shape) > (
            4096 if block_bytes > _MAX_SCRATCH_BYTES else 256
        ):
            continue
        block_count = descriptor.count_blocks(shape)
        igemm, sliding = _estimate_compute(descriptor, shape)
        accesses = (2 + descriptor.phase_count) * block_bytes / itemsize / lane_count
        cycles = min(igemm, sliding) + estimate_traffic(accesses, 4 * block_bytes)
        cycles += estimate_copy(descriptor, packed, shape[-1] + axes[-1].halo, axes[-1].src_stride)
        cycles += (4 + 3 * descriptor.phase_count) * RATES.instruction
        cycles *= groups * prod(a.outputs_per_phase / n for a, n in zip(axes, shape, strict=True))

        split_k_count, task_count, partial_size = 0, groups * block_count, 0
        if descriptor.is_kernel_grad:
            partial_size = prod(problem.w_shape) * lane_count
            split_k_count = choose_split_k_count(
                descriptor, block_count, groups, cycles, partial_size
            )
            task_count = groups * split_k_count
        reduction = (split_k_count + 1) * partial_size / lane_count * RATES.reduce
        cycles = estimate_thread_share(task_count) * cycles + descriptor.fixed_cycles
        cycles += estimate_thread_share(groups) * reduction
        scratch = NOMINAL_THREADS * block_bytes + (split_k_count + 2) * partial_size * itemsize
        scratch += TASK_BYTES * block_count * groups
        yield PlanarConfig(descriptor, cycles, scratch, shape, split_k_count, sliding < igemm)
        best, miss_count = min(best, cycles), 0 if cycles < best else miss_count + 1
        if miss_count >= 2 and block_count * groups >= 2 * NOMINAL_THREADS:
            return
