"""The configuration of a channels-first layer with few channels per group, written in place."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from convdispatch.backend import Problem, ceil_div, get_vector_bits

from ..hardware import L2_BYTES
from .config import TASK_BYTES, Config
from .cost_model import NOMINAL_THREADS, estimate_igemm
from .descriptor import ConvDescriptor
from .in_place import supports_masked_loads

#: With more, transposing the images costs less than the unaligned loads of this method.
_MAX_TERMS, _MAX_PACKED_ROWS = 128, 8
#: For each vector that is loaded.
_PACK_CYCLES = 1.3
#: Its time over this estimate, relative to that of the configurations that it competes with.
_MEASURED_RATIO = 0.85


@dataclass(frozen=True, eq=False)
class ShiftedRowsConfig(Config):
    """A task computes `row_count` rows of one group."""

    executable: ClassVar[str] = "convolution.in_place.shifted_rows:ShiftedRowsExecutable"

    row_count: int

    def partition(self, thread_count: int) -> Config:
        problem, height = self.descriptor.problem, self.descriptor.axes[1].dst_size
        block_count = ceil_div(4 * thread_count, problem.batch * problem.groups)
        return replace(self, row_count=min(self.row_count, ceil_div(height, block_count)))

    def supports(self, feature: str) -> bool:
        return supports_masked_loads(self.descriptor.problem, feature)


def iter_shifted_rows_configs(problem: Problem) -> Iterator[Config]:
    is_planar = problem.rank == 2 and not problem.channels_last and get_vector_bits() >= 256
    if not is_planar or problem.sharing != "shared" or problem.operation == "kernel_grad":
        return
    descriptor, (rows, columns) = ConvDescriptor.from_problem(problem), problem.axes
    (_, height, width), lanes = (axis.dst_size for axis in descriptor.axes), descriptor.lane_count
    term_count = descriptor.src_channels * descriptor.filter_size
    if (
        max(rows.stride, columns.stride) > (1 if descriptor.is_transposed else 2)
        or (problem.padding_mode != "zeros" and columns.is_padded)
        or term_count > _MAX_TERMS
        or descriptor.src_channels * rows.stride > _MAX_PACKED_ROWS
        or descriptor.dst_channels < 4
        or width < lanes
    ):
        return
    plane_count = descriptor.src_channels * columns.kernel_size
    row_bytes, halo = plane_count * width * problem.dtype.itemsize, rows.span - rows.stride
    # The packed block takes part of the L2 cache, unless its halo would then dominate.
    row_count = max((int(L2_BYTES) // 4 // row_bytes - halo) // rows.stride, 2 * halo, 1)
    row_count = ceil_div(height, ceil_div(height, row_count))
    block_count = ceil_div(height, row_count)
    packed_rows = row_count * rows.stride + max(halo, 0)
    if packed_rows * row_bytes <= L2_BYTES:
        vector_count = ceil_div(row_count * width, lanes)
        cycles = estimate_igemm(descriptor.dst_channels, vector_count, term_count, False)
        cycles += plane_count * packed_rows * ceil_div(width, lanes) * columns.stride * _PACK_CYCLES
        task_count = problem.batch * problem.groups * block_count
        estimate = descriptor.fixed_cycles + _MEASURED_RATIO * task_count * cycles / NOMINAL_THREADS
        config = ShiftedRowsConfig(descriptor, estimate, 2**20 + TASK_BYTES * task_count, row_count)
        yield config.partition(NOMINAL_THREADS)
