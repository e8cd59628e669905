"""One phase of a block by the direct sum: the micro-kernel reads the windows from scratch."""

from __future__ import annotations

from typing import Any

from ...kernels import pack
from ...planning.polyphase import PolyphaseAxis
from ...runtime.addresses import Address
from ..offsets import (
    Offsets,
    Program,
    TablePair,
    emit_igemm,
    make_grid,
    make_range,
    make_table,
)
from ..sliding_window import SlidingAxis, count_overrun, emit_sliding_window
from .packing import BlockPhase, PackedBlock


class DirectPhase:
    """`weight_rows` has each term's row in the packed weights, by tap and then by channel."""

    def __init__(self, block: PackedBlock, phase: BlockPhase, weight_rows: Offsets) -> None:
        self.block, self.layout, self.phase = block, block.layout, phase
        self._outputs = phase.src_positions * block.pitch, phase.dst_positions * block.dst_pitch
        channels = make_range(block.src_channels, self.layout.channel_stride)
        self._window, self._weight_rows = make_grid(phase.taps * block.pitch, channels), weight_rows

    def emit_prologue(self) -> Program:
        """The work that all channel blocks share."""
        return iter(())

    def emit_convolution(
        self, weights: Address, transformed: Address | None, width: int
    ) -> Program:
        """Fill the packed destination, for a channel block of `width` elements."""
        if len(self._window):
            yield from self._emit_direct_sum(self._outputs, weights, width)
        else:
            yield pack.clear_rows(self.block.dst, self._outputs[1], width)

    def emit_kernel_grad(self, weights: Address, width: int) -> Program:
        """Add to a channel block of the kernel gradient. The packed destination holds `grad`."""
        return self._emit_direct_kernel_grad(self._outputs, weights, width)

    def _emit_direct_sum(self, outputs: TablePair, weights: Address, width: int) -> Program:
        operands, terms = (self.block.src, weights, self.block.dst), self._get_terms(width)
        return self._emit_igemm(operands, outputs, terms, width)

    def _emit_direct_kernel_grad(self, outputs: TablePair, weights: Address, width: int) -> Program:
        operands, rows = (self.block.src, self.block.dst, weights), self._get_terms(width)
        return self._emit_igemm(operands, rows, outputs, width, accumulates=True)

    def _emit_igemm(
        self,
        operands: tuple[Address, Address, Address],
        rows: TablePair,
        terms: TablePair,
        width: int,
        **options: Any,
    ) -> Program:
        lane_count, options["vectorize_groups"], _ = self.layout
        return emit_igemm(operands, rows, terms, width // lane_count, lane_count, **options)

    def _get_terms(self, width: int) -> tuple[Offsets, Offsets]:
        """Each term's offset in the window and in the weights."""
        return self._window, self._weight_rows * width


class SlidingPhase(DirectPhase):
    """For groups with so few destination channels that each is faster on its own."""

    def __init__(
        self, block: PackedBlock, phase: BlockPhase, weight_rows: Offsets, axis: PolyphaseAxis
    ) -> None:
        super().__init__(block, phase, weight_rows)
        last = phase.axes[-1]
        self._sliding = SlidingAxis(
            axis, axis.phases[last.phase_index], len(last.dst_indices), block.pitch, block.dst_pitch
        )
        block.schedule.reserve_scratch(count_overrun(axis) * block.pitch)

    def _emit_direct_sum(self, outputs: TablePair, weights: Address, width: int) -> Program:
        block, lane_count, sliding = self.block, self.layout.lane_count, self._sliding
        lines = make_table(*(offsets[:: sliding.length] for offsets in self._outputs), lane_count)
        tap_count = len(sliding.phase.taps)
        window, rows = (
            table.reshape(-1, tap_count, block.src_channels).swapaxes(1, 2).reshape(-1, tap_count)
            for table in self._get_terms(width)
        )
        for offset in range(0, width, lane_count):
            operands = block.src, weights + offset, block.dst + offset
            yield from emit_sliding_window(
                operands, sliding, lines, (window, rows), vectorize_groups=True
            )
