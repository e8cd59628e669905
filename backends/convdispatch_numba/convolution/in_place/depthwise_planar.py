"""The tasks of `kernels.depthwise_planar`."""

from __future__ import annotations

from math import prod

import numpy as np

from convdispatch.backend import ceil_div

from ...hardware import DEPTHWISE_MR
from ...kernels import depthwise_planar, pack
from ...kernels.jit import Kernel
from ...planning.config import Config
from ...runtime.addresses import BIAS, INDEX, OUT, SHARED, A, Address, B
from ..executable import ScheduledExecutable
from ..offsets import Offsets, make_range, make_table
from .base import exceeds_cache
from .depthwise_tables import (
    MAX_PARTIAL_TILES,
    choose_task_count,
    count_parts,
    make_blocks,
    make_lines,
    make_masks,
    make_strips,
    make_tiles,
)

_REDUCTION_TASK_SIZE = 64


class PlanarDepthwiseExecutable(ScheduledExecutable):
    def __init__(self, config: Config, is_packed: bool) -> None:
        super().__init__(config, is_packed)
        problem, src, dst = self.problem, self.src_strides.axes, self.dst_strides.axes
        *leading, sliding, last = problem.axes
        self._lines = make_lines(problem, leading, src[1:-2], dst[-3])
        self._tiles, self._strips = (
            make_tiles(problem, sliding, src[-2], dst[-2]),
            make_strips(self.descriptor),
        )
        sizes = problem.batch, len(self._lines), len(self._tiles), problem.groups
        variant, task_count = (
            (sliding.kernel_size, sliding.stride, last.stride),
            choose_task_count(problem),
        )
        if not self.descriptor.is_kernel_grad:
            samples, channels, *others = count_parts([sizes[0], sizes[3], *sizes[1:3]], task_count)
            kernel = depthwise_planar.get_convolve(*variant, self.descriptor.is_transposed)
            self._add_stage(
                kernel, (A, OUT, B, BIAS), make_blocks(sizes, [samples, *others, channels])
            )
            return

        tile_count = prod(sizes[:3]) * len(self._strips)
        for_accuracy, for_tasks = (
            ceil_div(tile_count, MAX_PARTIAL_TILES),
            task_count // problem.groups,
        )
        parts = count_parts(sizes[:3], max(for_accuracy, for_tasks))
        parts += count_parts(sizes[3:], task_count // prod(parts))
        blocks, partial_count = make_blocks(sizes, parts), prod(parts[:3])
        pitch = ceil_div(prod(problem.w_shape), self.lane_count) * self.lane_count
        sums = self.schedule.reserve_scratch(self.descriptor.filter_size * self.lane_count)
        operands = B, A, OUT if partial_count == 1 else SHARED, sums
        partials = make_range(len(blocks)) // parts[3] * pitch
        self._add_stage(depthwise_planar.get_kernel_grad(*variant), operands, blocks, partials)
        if partial_count > 1:
            self.shared_size = partial_count * pitch
            self._add_reduction_stage(make_range(partial_count, pitch))

    def _add_stage(
        self,
        kernel: Kernel,
        operands: tuple[Address, ...],
        blocks: Offsets,
        partials: Offsets | int = 0,
    ) -> None:
        problem, schedule = self.problem, self.schedule
        prefetches = exceeds_cache(problem) and problem.rank == 2
        stride = problem.axes[-2].stride
        src_rows = (
            DEPTHWISE_MR // stride if self.descriptor.is_transposed else DEPTHWISE_MR * stride
        )
        instruction = kernel(
            *operands,
            make_masks(self.lane_count),
            self._lines,
            self._tiles,
            self._strips,
            blocks,
            block_index=INDEX,
            row_count=self._lines.shape[1] - 1,
            term_count=problem.kernel_size[-1],
            channel_count=problem.groups,
            src_plane_size=self.src_strides.channel,
            dst_plane_size=self.dst_strides.channel,
            src_tile_size=prefetches * src_rows * self.src_strides.axes[-2],
            dst_tile_size=prefetches * DEPTHWISE_MR * self.dst_strides.axes[-2],
        )
        program, indices = schedule.add_program([instruction]), make_range(len(blocks))
        schedule.add_stage(schedule.make_invocations(program, index=indices, shared=partials))

    def _add_reduction_stage(self, partials: Offsets) -> None:
        schedule, size = self.schedule, prod(self.problem.w_shape)
        total, starts = (
            schedule.reserve_scratch(_REDUCTION_TASK_SIZE),
            np.arange(0, size, _REDUCTION_TASK_SIZE),
        )
        full, last = (
            schedule.add_program(
                [
                    pack.sum_partials(SHARED, total, n, partials),
                    pack.copy_rows(total, OUT, make_table(0, 0), n),
                ]
            )
            for n in (_REDUCTION_TASK_SIZE, size - starts[-1])
        )
        programs = np.where(starts < starts[-1], full, last)
        schedule.add_stage(schedule.make_invocations(programs, shared=starts, out=starts))
