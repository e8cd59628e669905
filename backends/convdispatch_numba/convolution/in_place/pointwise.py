"""A channels-first pointwise layer as one matrix product per sample and group, all in place.

M is the destination channels, whose weights the micro-kernel broadcasts from `w`, N the positions
and K the source channels. If the positions do not fill the last vector, it overlaps the one before.
"""

from __future__ import annotations

import itertools
from math import prod

import numpy as np

from convdispatch.backend import ceil_div

from ...hardware import L2_BYTES, get_register_tiles
from ...kernels import pack
from ...kernels.igemm import get_igemm
from ...planning.pointwise import PointwiseConfig
from ...runtime.addresses import BIAS, OUT, PREFETCH_CURSORS, A, B
from ..executable import ScheduledExecutable
from ..offsets import ORIGIN, Program, choose_chunk_size, make_range, make_table
from .base import (
    TASKS_PER_THREAD,
    exceeds_cache,
    iter_vector_panels,
)


class PointwiseExecutable(ScheduledExecutable):
    def __init__(self, config: PointwiseConfig, is_packed: bool) -> None:
        super().__init__(config, is_packed)
        descriptor, problem, lanes = self.descriptor, self.problem, self.lane_count
        size, channel_count = prod(problem.output_size), descriptor.dst_channels
        nr, mr = next(iter(get_register_tiles(False).items()))
        # A block of weights and a block of the source each take a fraction of the L2 cache.
        fitting = int(L2_BYTES) // 4 // problem.dtype.itemsize // descriptor.src_channels
        position_extent = min(max(fitting // (nr * lanes), 4), 16) * nr * lanes
        # A partial vector stays with the one that it overlaps.
        positions = np.arange(0, size - lanes + 1, position_extent)
        matrices = make_range(problem.batch * problem.groups)[:, None, None]
        part_count = ceil_div(
            TASKS_PER_THREAD * config.thread_count, matrices.size * len(positions)
        )
        channel_extent = min(ceil_div(channel_count, part_count), max(fitting, 8 * mr))
        channels = np.arange(0, channel_count, ceil_div(channel_extent, mr) * mr)

        shapes = np.diff(positions, append=size), np.diff(channels, append=channel_count)
        programs = np.empty((len(positions), len(channels)), np.int64)
        for length, count in itertools.product(*({n[0], n[-1]} for n in shapes)):
            program = self.schedule.add_program(self._emit_block(int(length), int(count)))
            programs[np.ix_(shapes[0] == length, shapes[1] == count)] = program
        groups, positions = matrices % problem.groups, positions[:, None]
        invocations = self.schedule.make_invocations(
            programs,
            a=matrices * descriptor.src_channels * size + positions,
            b=groups * self.weight_strides.group + channels * self.weight_strides.dst_channel,
            out=(matrices * channel_count + channels) * size + positions,
            bias=groups * channel_count + channels,
        )
        self.schedule.add_stage(invocations.reshape(-1, invocations.shape[-1]))

    def _emit_block(self, length: int, channel_count: int) -> Program:
        size, term_count = self.src_strides.channel, self.descriptor.src_channels
        if exceeds_cache(self.problem):
            # The block before fetches what these instructions declare.
            empty = pack.clear_rows(OUT, ORIGIN, 0)
            yield empty.with_memory_access(A, make_range(length), term_count, size)
            yield empty.with_memory_access(OUT, make_range(length), channel_count, size)
        strides = self.weight_strides
        rows = make_range(channel_count, strides.dst_channel), make_range(channel_count, size)
        terms = make_range(term_count, strides.src_channel), make_range(term_count, size)
        for mr, nr, starts, _ in iter_vector_panels(length, self.lane_count):
            yield get_igemm(mr, nr, False)(
                B,
                A,
                OUT,
                make_table(0, starts, starts),
                *rows,
                *terms,
                c_stride=self.lane_count,
                chunk_size=choose_chunk_size(term_count),
                bias=BIAS,
                has_row_bias=True,
                cursors=PREFETCH_CURSORS,
            )
