"""Locally connected layers, with a *strip* of consecutive positions in the vector lanes.

It suits layers with too few samples and channels for a GEMM per position. The weights are read or
written once, a strip at a time, and transposed in scratch.
"""

from __future__ import annotations

from functools import cache, partial
from typing import NamedTuple

import numpy as np

from convdispatch.backend import Shape, split_range

from ...hardware import get_register_tiles
from ...kernels import pack
from ...kernels.jit import Instruction
from ...planning.local import LocalConfig
from ...runtime.addresses import BIAS, Address
from ..blocks import BlockGrid, BlockVariant
from ..channel_blocked.lanes import Channels, LaneLayout
from ..offsets import (
    ORIGIN,
    Offsets,
    Program,
    convert_range,
    emit_igemm,
    make_grid,
    make_range,
    make_strided_grid,
    make_table,
)
from ..planar.packing import PlaneCopy, Planes, make_block_grid
from .base import LocalExecutable, shift_instruction

_MAX_TRANSPOSED_VECTORS = 8192


class _Strip(NamedTuple):
    """A strip's packed images, each term's offset in `x`, and each sample's in `x` and in `y`."""

    x: Address
    y: Address
    window: Offsets
    samples: tuple[Offsets, Offsets]
    positions: Channels


class StripExecutable(LocalExecutable):
    def make_grid(self, config: LocalConfig) -> BlockGrid:
        return make_block_grid(config)

    def add_programs(self, variants: list[BlockVariant]) -> list[list[int]]:
        self._layout = LaneLayout(self.lane_count, vectorize_groups=False)
        self._emit_igemm = partial(emit_igemm, lane_count=self.lane_count, vectorize_groups=True)
        emit_compute, programs = cache(self._emit_compute), []
        for variant in variants:
            planes, compute = emit_compute(variant.shape)
            image = variant, self.x, self.src_strides
            if self.problem.operation == "input_grad":
                program = [*planes.emit_clear(), *compute, *planes.emit_add(*image)]
            else:
                program = [*planes.emit_pack(*image), *compute]
            programs.append([self.schedule.add_program(program)])
        return programs

    def _emit_compute(self, shape: Shape) -> tuple[Planes, list[Instruction]]:
        lane_count, program = self.lane_count, []
        starts = [ORIGIN, *map(make_range, shape[1:-1]), np.arange(0, shape[-1], lane_count)]
        with self.schedule.reuse_scratch():
            # The rows of one GEMM must not overlap, and an input gradient's are rows of planes.
            planes = Planes(
                self.schedule, self.descriptor, shape, overrun=lane_count, min_row_length=lane_count
            )
            emit_strip = cache(lambda count: list(self._emit_strip(planes, count)))
            column_strides = (0,) * (len(shape) - 1) + (1,)
            strides = (
                planes.strides,
                self.weight_strides.periods,
                self.dst_strides.axes,
                column_strides,
            )
            strips = make_table(*(make_strided_grid(starts, each) for each in strides))
            for x, w, y, column in strips.tolist():
                shifts = {planes.address: x, self.w: w, self.y: y}
                strip = emit_strip(min(lane_count, shape[-1] - column))
                program += [shift_instruction(each, shifts) for each in strip]
        return planes, program

    def _emit_strip(self, planes: Planes, count: int) -> Program:
        """The work on a block's first `count` positions."""
        lane_count, batch, strides = self.lane_count, self.problem.batch, self.dst_strides
        channel_count = self.descriptor.dst_channels
        samples = (
            make_range(batch, planes.strides[0]),
            make_range(batch, channel_count * lane_count),
        )
        offsets = make_grid(make_range(batch, strides.axes[0]), make_range(count, strides.axes[-1]))
        packed = make_grid(samples[1], make_range(count))
        copy = PlaneCopy(
            offsets, packed, strides.axes[-1], channel_count, strides.channel, lane_count
        )
        window = planes.get_window([axis.phases[0] for axis in self.axes])
        positions = Channels(count, self.weight_strides.periods[-1])

        with self.schedule.reuse_scratch():
            y = self.schedule.reserve_scratch(batch * channel_count * lane_count)
            strip = _Strip(planes.address, y, window, samples, positions)
            if self.problem.operation == "forward":
                yield from self._emit_forward(strip)
                yield from copy.emit_store(y, self.y, BIAS)
                return
            if count < lane_count:
                yield pack.clear_rows(y, samples[1], channel_count * lane_count)
            yield from copy.emit_load(self.y, y)
            is_kernel_grad = self.descriptor.is_kernel_grad
            yield from (self._emit_kernel_grad if is_kernel_grad else self._emit_input_grad)(strip)

    def _get_weight_offsets(self, channels: range, term_count: int) -> tuple[Offsets, Offsets]:
        """The offsets of some output channels' weights in `w`, and in scratch by term, channel."""
        in_w = convert_range(channels) * self.weight_strides.dst_channel
        by_term = make_range(term_count, len(channels) * self.lane_count)
        packed = make_grid(make_range(len(channels), self.lane_count), by_term)
        return make_grid(in_w, make_range(term_count)), packed

    def _emit_forward(self, strip: _Strip) -> Program:
        (x, y, window, samples, positions), lane_count = strip, self.lane_count
        # With too few samples to be the micro-kernel's rows, the output channels are.
        has_few_samples, tiles = self.problem.batch < 3, get_register_tiles(True)
        block_size = tiles[1] if has_few_samples else max(tiles)
        w = self.schedule.reserve_scratch(len(window) * block_size * lane_count)
        for channels in split_range(self.descriptor.dst_channels, block_size):
            offsets, packed = self._get_weight_offsets(channels, len(window))
            yield from self._layout.emit_gather(self.w, offsets, w, packed, positions)
            weights = make_range(len(window), len(channels) * lane_count)
            dst = y + channels.start * lane_count
            if has_few_samples:
                rows, batch = make_range(len(channels), lane_count), make_table(0, *samples)
                yield from self._emit_igemm(
                    (w, x, dst), (rows, rows), (weights, window), 1, batch=batch
                )
            else:
                yield from self._emit_igemm((x, w, dst), samples, (window, weights), len(channels))

    def _emit_kernel_grad(self, strip: _Strip) -> Program:
        (x, y, window, samples, positions), lane_count = strip, self.lane_count
        block_size = max(get_register_tiles(True))
        w = self.schedule.reserve_scratch(len(window) * block_size * lane_count)
        for channels in split_range(self.descriptor.dst_channels, block_size):
            rows = window, make_range(len(window), len(channels) * lane_count)
            operands = x, y + channels.start * lane_count, w
            yield from self._emit_igemm(operands, rows, samples, len(channels))
            offsets, packed = self._get_weight_offsets(channels, len(window))
            yield from self._layout.emit_scatter(self.w, offsets, w, packed, positions)

    def _emit_input_grad(self, strip: _Strip) -> Program:
        (x, y, window, samples, positions), lane_count = strip, self.lane_count
        inputs, outputs = self.descriptor.src_channels, self.descriptor.dst_channels
        tap_count, in_y = len(window) // inputs, make_range(outputs, lane_count)
        # Whole vectors of `w`, as far as the transposed block stays in cache.
        block_size = min(inputs, 16 if 16 * tap_count * outputs <= _MAX_TRANSPOSED_VECTORS else 4)
        w = self.schedule.reserve_scratch(tap_count * (block_size * outputs + 1) * lane_count)
        for channels in split_range(inputs, block_size):
            count, in_x = len(channels), window[channels.start * tap_count :]
            terms = channels.start * tap_count + make_range(count * tap_count)
            offsets = make_grid(make_range(outputs, self.weight_strides.dst_channel), terms)
            # In scratch as [tap][output channel][input channel], with taps in different cache sets.
            by_tap = make_range(tap_count, (outputs * count | 1) * lane_count)
            by_output = make_range(outputs, count * lane_count)
            packed = make_grid(by_output, make_range(count, lane_count), by_tap)
            yield from self._layout.emit_gather(self.w, offsets, w, packed, positions)
            if min(self.problem.batch, count) > 2:
                yield from self._emit_igemm(
                    (y, w, x),
                    samples[::-1],
                    (in_y, by_output),
                    count,
                    batch=make_table(0, by_tap, in_x[:tap_count]),
                    accumulates=True,
                    c_stride=int(window[tap_count] - window[0]),
                )
                continue
            # Adjacent taps add to overlapping vectors, so they are entries of the batch.
            width = self.problem.kernel_size[-1]
            rows = packed[: len(terms) : width], in_x[: len(terms) : width]
            taps = make_table(by_tap[:width], 0, in_x[:width] - in_x[0])
            batch = (taps[:, None] + make_table(0, *samples[::-1])).reshape(-1, 3)
            yield from self._emit_igemm(
                (w, y, x), rows, (by_output, in_y), 1, batch=batch, accumulates=True
            )
