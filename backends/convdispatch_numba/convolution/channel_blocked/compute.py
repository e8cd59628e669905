"""The instructions between packing a cache block and storing it, for one shape of block.

They address only scratch and the weights, so they serve every image size and batch size.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from convdispatch.backend import Shape, memoize

from ...kernels import pack
from ...planning.cost_model import REDUCTION_CHUNK
from ...runtime.addresses import BIAS, SHARED
from ...runtime.program import Schedule
from ..offsets import ORIGIN, Program, make_range, make_table
from .direct import DirectPhase, SlidingPhase
from .lanes import Channels
from .packing import BlockPhase, PackedAxis, PackedBlock
from .transform.guard import Guard
from .transform.phase import TransformPhase
from .weights import ChannelBlock, WeightLayout


@memoize(lambda axis: 4 * axis.positions.nbytes)
def get_packed_axis(weights: WeightLayout, index: int, length: int, slides: bool) -> PackedAxis:
    axes, tilings = weights.config.descriptor.axes, weights.config.tilings[index]
    return PackedAxis(axes[index], tilings, length, is_sliding=slides and index == len(axes) - 1)


class BlockCompute:
    """If it `shares_weights`, shared memory has the packed weights or a partial sum of theirs.

    Attributes:
        prologue: The work that all channel blocks share.
        programs: The work on each of the distinct channel blocks.
        adds_bias: Whether those add the bias, which is otherwise left to the store.
    """

    def __init__(
        self,
        weights: WeightLayout,
        shape: Shape,
        src_channels: int,
        shares_weights: bool,
        slides: bool,
    ) -> None:
        self._weights, self._shares_weights, self._slides = weights, shares_weights, slides
        self._descriptor = descriptor = weights.config.descriptor
        self._schedule = schedule = Schedule(descriptor.problem.dtype, 0)  # To reserve scratch.
        self._packed = SHARED if shares_weights else schedule.reserve_scratch(weights.size)
        axes = [get_packed_axis(weights, i, length, slides) for i, length in enumerate(shape)]
        # The guard's decisions must not depend on the division of the channels, so it reads all.
        self.packed_channels = descriptor.src_channels if weights.transformed else src_channels
        self.block = PackedBlock(
            schedule, weights.lanes, axes, src_channels, weights.width, self.packed_channels
        )
        # A lane then holds several channels in turn, so the store cannot add their biases.
        self.adds_bias = weights.lanes.vectorize_groups and descriptor.dst_channels > 1

        self._guard = Guard(self.block, descriptor.is_kernel_grad) if weights.transformed else None
        self.prologue, phases = list(self._guard.emit_measure()) if self._guard else [], []
        self._runs_once = len(weights.w_offsets[0]) == 1
        if not self._runs_once:
            phases = list(map(self._make_phase, self.block.phases))
            self.prologue += (each for phase in phases for each in phase.emit_prologue())
        self.programs = [list(self._emit(b, phases or self._iter_phases())) for b in weights.blocks]
        self.scratch_bytes = schedule.scratch_bytes

    @property
    def nbytes(self) -> int:
        instructions = [each for program in (self.prologue, *self.programs) for each in program]
        arrays = {
            id(v): v for each in instructions for v in each.arguments if type(v) is np.ndarray
        }
        return 500 * len(instructions) + 2 * sum(array.nbytes for array in arrays.values())

    def _emit(self, channels: ChannelBlock, phases: Iterable[DirectPhase]) -> Program:
        weights, descriptor, packed = self._weights, self._descriptor, self._packed
        width, is_kernel_grad = weights.get_width(channels), descriptor.is_kernel_grad
        if not self._shares_weights and is_kernel_grad:
            yield from weights.emit_clear(packed, channels, self.block.src_channels)
        elif not self._shares_weights:
            yield from weights.emit_pack(packed, channels, self.block.src_channels)
        for phase in phases:
            yield from phase.emit_prologue() if self._runs_once else ()
            if is_kernel_grad:
                yield from phase.emit_kernel_grad(packed, width)
            else:
                offset = weights.transformed_offsets.get(phase.phase.indices)
                yield from phase.emit_convolution(
                    packed, SHARED + offset if offset else None, width
                )
        if not self._shares_weights and is_kernel_grad:
            yield from weights.emit_unpack(packed, channels, self.block.src_channels)
        elif self.adds_bias and not is_kernel_grad:
            block, bias = self.block, self._schedule.reserve_scratch(width)
            lanes = Channels(
                channels.channel_count, 1, channels.group_count, descriptor.dst_channels
            )
            yield from weights.lanes.emit_gather(BIAS, ORIGIN, bias, ORIGIN, lanes)
            rows = make_range(block.output_count, block.dst_pitch)
            yield pack.copy_rows(block.dst, block.dst, make_table(rows, rows), width, bias=bias)

    def _iter_phases(self) -> Iterator[DirectPhase]:
        """With one channel block each phase runs once, so the next reuses its scratch."""
        for phase in self.block.phases:
            with self._schedule.reuse_scratch():
                yield self._make_phase(phase)

    def _make_phase(self, phase: BlockPhase) -> DirectPhase:
        block, weights = self.block, self._weights
        rows = weights.get_phase_rows(phase.indices, block.src_channels)
        if self._guard and (transformed := weights.transformed.get(phase.indices)):
            chunk_size = block.src_channels if weights.transformed_offsets else REDUCTION_CHUNK
            return TransformPhase(
                block, phase, rows, transformed, self._guard, chunk_size, runs_once=self._runs_once
            )
        if self._slides:
            return SlidingPhase(block, phase, rows, self._descriptor.axes[-1])
        return DirectPhase(block, phase, rows)


get_block_compute = memoize(lambda compute: compute.nbytes)(BlockCompute)
