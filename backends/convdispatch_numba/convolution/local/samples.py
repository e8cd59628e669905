"""Locally connected layers, with samples in the vector lanes and one GEMM for each position.

The weights dominate the memory traffic. They are read or written once, in place and in order.

| operation   | M               | N                | K               |
|-------------|-----------------|------------------|-----------------|
| forward     | output channels | samples          | channels x taps |
| input_grad  | channels x taps | samples          | output channels |
| kernel_grad | output channels | channels x taps  | samples         |
"""

from __future__ import annotations

import itertools
from functools import cache, partial

import numpy as np

from convdispatch.backend import Shape, ceil_div, split_range

from ...hardware import CACHE_LINE_BYTES, get_register_tiles
from ...kernels.jit import Instruction
from ...planning.local import LocalConfig
from ...runtime.addresses import BIAS
from ..blocks import BlockGrid, BlockVariant
from ..channel_blocked.lanes import Channels, LaneLayout
from ..channel_blocked.packing import PackedAxis, PackedBlock
from ..offsets import Offsets, Program, emit_igemm, make_grid, make_range, make_table
from .base import LocalExecutable, shift_instruction

#: A run is consecutive positions with about so many weights, which the previous run prefetches.
_RUN_WEIGHTS = 8192
#: A kernel gradient's run also has at most so many values in its windows.
_MAX_COLUMN_ELEMENTS = 8192


class SampleExecutable(LocalExecutable):
    def make_grid(self, config: LocalConfig) -> BlockGrid:
        @cache
        def get_axis(index: int, length: int) -> PackedAxis:
            """The batch axis is in the lanes, so it has one position."""
            return PackedAxis(self.axes[index], (None,), length if index else 1, is_sliding=False)

        self._get_axis = get_axis
        return BlockGrid(config, lambda index, length: get_axis(index, length).positions)

    def add_programs(self, variants: list[BlockVariant]) -> list[list[int]]:
        descriptor, schedule, batch = self.descriptor, self.schedule, self.problem.batch
        self._lanes = lanes = LaneLayout(self.lane_count, True, ceil_div(batch, self.lane_count))
        self._emit_igemm = partial(emit_igemm, lane_count=self.lane_count, vectorize_groups=False)
        src, dst, operation = self.src_strides, self.dst_strides, self.problem.operation
        x_channels = Channels(descriptor.src_channels, src.channel, batch, src.axes[0])
        y_channels = Channels(descriptor.dst_channels, dst.channel, batch, dst.axes[0])

        @cache
        def add_compute_program(shape: Shape) -> tuple[PackedBlock, int]:
            axes = [self._get_axis(index, length) for index, length in enumerate(shape)]
            with schedule.reuse_scratch():
                dst_pitch = lanes.get_pitch(lanes.get_width(descriptor.dst_channels))
                block = PackedBlock(schedule, lanes, axes, descriptor.src_channels, dst_pitch)
                offsets, packed = block.get_dst_offsets(shape, dst.axes)
                y, program = (
                    (self.y, offsets, block.dst, packed, y_channels),
                    [*self._emit_compute(block, shape)],
                )
            if operation == "forward":
                return block, schedule.add_program([*program, *lanes.emit_scatter(*y)])
            return block, schedule.add_program([*lanes.emit_gather(*y), *program])

        def add_variant(variant: BlockVariant) -> list[int]:
            block, compute = add_compute_program(variant.shape)
            programs = [
                schedule.add_program(block.emit_pack(variant, self.x, src.axes, x_channels)),
                compute,
            ]
            if operation == "input_grad":  # It has added to the sums that earlier colours left.
                offsets, is_zero = variant.get_src_offsets(src.axes)
                packed = make_range(block.position_count, block.pitch)[~is_zero]
                unpack = lanes.emit_scatter(
                    self.x, offsets[~is_zero], block.src, packed, x_channels
                )
                programs.append(schedule.add_program(unpack))
            return programs

        return list(map(add_variant, variants))

    def _emit_compute(self, block: PackedBlock, shape: Shape) -> Program:
        (phase,), width, strides = block.phases, self._lanes.channel_stride, self.weight_strides
        x, y = phase.src_positions * block.pitch, phase.dst_positions * block.dst_pitch
        w = make_grid(*map(make_range, shape[1:], strides.periods[1:]))
        window = make_grid(make_range(block.src_channels, width), phase.taps * block.pitch)
        channel_count, batch = self.descriptor.dst_channels, self.problem.batch
        channels = make_range(channel_count, strides.dst_channel), make_range(channel_count, width)
        max_length = _RUN_WEIGHTS // (len(window) * channel_count)
        if self.descriptor.is_kernel_grad:
            max_length = min(max_length, _MAX_COLUMN_ELEMENTS // (len(window) * batch))
        runs = split_range(shape[-1], max(max_length, 1))

        @cache
        def emit_run(length: int) -> list[Instruction]:
            """The work on the block's first positions."""
            offsets = x[:length], y[:length], w[:length]
            return list(self._emit_run(block, offsets, window, channels))

        firsts = make_grid(np.arange(0, len(w), shape[-1]), np.array([run.start for run in runs]))
        is_whole_row = shape[-1] == self.axes[-1].dst_size
        next_block = (
            w[-1] + strides.periods[-1] if is_whole_row else shape[-1] * strides.periods[-1]
        )
        shifts = make_table(x[firsts], y[firsts], w[firsts], np.append(w[firsts[1:]], next_block))
        line = CACHE_LINE_BYTES // self.problem.dtype.itemsize
        line_count = ceil_div(len(runs[0]) * len(window), line)
        for (*offsets, next_w), run in zip(shifts.tolist(), itertools.cycle(runs)):
            by_address = dict(zip((block.src, block.dst, self.w), offsets, strict=True))
            *others, last = (shift_instruction(each, by_address) for each in emit_run(len(run)))
            yield from (
                *others,
                last.with_memory_access(self.w + next_w, channels[0], line_count, line),
            )

    def _emit_run(
        self,
        block: PackedBlock,
        offsets: tuple[Offsets, Offsets, Offsets],
        window: Offsets,
        channels: tuple[Offsets, Offsets],
    ) -> Program:
        """`offsets` are each position's in `x`, `y` and `w`, and `channels` in `w` and `y`."""
        (x, y, w), lane_count, term_count = offsets, self.lane_count, len(window)
        terms, vector_count = (make_range(term_count), window), self._lanes.vectors_per_channel
        if self.problem.operation == "forward":
            operands, batch = (self.w, block.src, block.dst), make_table(w, x, y)
            yield from self._emit_igemm(
                operands, channels, terms, vector_count, batch=batch, row_bias=BIAS
            )
            return
        if self.problem.operation == "input_grad":
            operands, batch = (self.w, block.dst, block.src), make_table(w, y, x)
            yield from self._emit_igemm(
                operands, terms, channels, vector_count, batch=batch, accumulates=True
            )
            return

        # Transpose the windows into columns, with a row for each sample.
        layout, sample_count = LaneLayout(lane_count, vectorize_groups=False), self.problem.batch
        pitch = layout.get_plane_stride(len(x) * term_count + lane_count)
        with self.schedule.reuse_scratch():
            columns = self.schedule.reserve_scratch(sample_count * pitch)
        windows, in_columns = make_grid(x, window), make_range(len(x) * term_count)
        yield from layout.emit_scatter(
            columns, in_columns, block.src, windows, Channels(sample_count, pitch)
        )
        operands, samples = (
            (block.dst, columns, self.w),
            (make_range(sample_count), make_range(sample_count, pitch)),
        )
        positions = make_table(y, make_range(len(x), term_count), w)[:, None]
        # One tile of rows at a time, so that only so many streams of `w` are written.
        (in_w, in_y), mr = channels, get_register_tiles(False)[2]
        whole = len(in_w) - len(in_w) % mr
        for firsts, count in (
            (slice(0, whole, mr), mr),
            (slice(whole, whole + 1), len(in_w) - whole),
        ):
            batch = (positions + make_table(in_y[firsts], 0, in_w[firsts])).reshape(-1, 3)
            emit = partial(self._emit_igemm, operands, (in_y[:count], in_w[:count]), samples)
            if len(batch):
                yield from emit(term_count // lane_count, batch=batch)
            if len(batch) and term_count % lane_count:  # The last vector overlaps the previous one.
                yield from emit(1, batch=batch + np.array([0, 1, 1]) * (term_count - lane_count))
