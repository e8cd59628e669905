"""The panels and the tasks of `kernels.depthwise_channels_last`."""

from __future__ import annotations

from math import prod

import numpy as np

from convdispatch.backend import Axis, ceil_div

from ...kernels import depthwise_channels_last
from ...kernels.jit import Kernel
from ...runtime.addresses import BIAS, INDEX, OUT, SHARED, A, Address, B
from ..offsets import make_range
from .base import InPlaceExecutable, Panels, exceeds_cache
from .depthwise_tables import (
    MAX_PARTIAL_TILES,
    choose_task_count,
    count_parts,
    make_blocks,
    make_lines,
    make_tiles,
)

#: The tiles that amortise the reduction of a partial sum.
_MIN_PARTIAL_TILES = 48
#: Few, since a part of the channels is slower to read than whole pixels.
_CHANNEL_TASKS_PER_THREAD = 4


class DepthwiseExecutable(InPlaceExecutable):
    def list_panels(self) -> list[Panels]:
        lanes, channel_count = self.lane_count, self.problem.groups
        starts = make_range(ceil_div(channel_count, lanes), lanes)
        w_offsets = np.minimum(starts, channel_count - lanes) * self.weight_strides.group
        return [Panels(lanes, w_offsets, starts * len(self.term_offsets))]

    def add_convolution_stage(self) -> None:
        last, is_transposed = self.problem.axes[-1], self.descriptor.is_transposed
        kernel = depthwise_channels_last.get_convolve(last.kernel_size, last.stride, is_transposed)
        self._add_stage(kernel, (A, OUT, SHARED, BIAS), min_tiles=1, partial_size=0)

    def add_kernel_grad_stage(self) -> int:
        last = self.problem.axes[-1]
        kernel = depthwise_channels_last.get_kernel_grad(last.kernel_size, last.stride)
        return self._add_stage(kernel, (B, A, SHARED), _MIN_PARTIAL_TILES, self.packed_size)

    def _add_stage(
        self, kernel: Kernel, operands: tuple[Address, ...], min_tiles: int, partial_size: int
    ) -> int:
        """Return the number of blocks of positions."""
        problem, schedule, channel_count = self.problem, self.schedule, self.problem.groups
        leading = Axis(problem.batch, problem.batch, 1), *problem.axes[:-1]
        lines = make_lines(problem, leading, self.src_strides.axes[:-1], self.dst_strides.axes[-2])
        tiles = make_tiles(problem, problem.axes[-1], channel_count, channel_count)
        sizes = len(lines), len(tiles), ceil_div(channel_count, self.lane_count)
        task_count, tile_count = choose_task_count(problem), len(lines) * len(tiles)
        for_tasks = min(task_count, tile_count // min_tiles)
        parts = count_parts(sizes[:2], max(for_tasks, ceil_div(tile_count, MAX_PARTIAL_TILES)))
        # Channels are divided last, since a task with all of them reads memory in order. Parts of
        # several vectors keep an overlapping last vector in one task with the one before.
        position_blocks = prod(parts)
        parts += count_parts(
            [sizes[2] // 4],
            ceil_div(
                min(task_count, _CHANNEL_TASKS_PER_THREAD * self.thread_count), position_blocks
            ),
        )
        blocks = make_blocks(sizes, parts)
        instruction = kernel(
            *operands,
            lines,
            tiles,
            blocks,
            block_index=INDEX,
            row_count=lines.shape[1] - 1,
            channel_count=channel_count,
            prefetches=exceeds_cache(problem) and parts[2] == 1,
        )
        program, indices = schedule.add_program([instruction]), make_range(len(blocks))
        partials = indices // parts[2] * partial_size
        invocations = schedule.make_invocations(program, index=indices, shared=partials)
        schedule.add_stage(invocations)
        return position_blocks
