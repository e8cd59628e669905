"""A cache block in scratch with consecutive positions in the vector lanes.

Each channel is a padded, flat plane for each residue of the source: `[residues][sample][axes...]`.
So a tap is one offset, and a vector of outputs may continue past the end of a row.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from convdispatch.backend import Shape, ceil_div

from ...hardware import CACHE_LINE_BYTES
from ...kernels import pack
from ...kernels.jit import Instruction
from ...planning.config import BlockedConfig
from ...planning.descriptor import ConvDescriptor
from ...planning.polyphase import Phase, PolyphaseAxis
from ...runtime.addresses import Address
from ...runtime.program import Schedule
from ..blocks import BlockGrid, BlockVariant
from ..offsets import (
    ORIGIN,
    ImageStrides,
    Offsets,
    Program,
    convert_range,
    get_row_major_strides,
    make_grid,
    make_range,
    make_table,
)


def _get_plane_length(axis: PolyphaseAxis, length: int) -> int:
    return ceil_div(length, axis.dst_stride) + axis.halo


def make_block_grid(config: BlockedConfig) -> BlockGrid:
    def get_packed_positions(axis_index: int, length: int) -> Offsets:
        axis = config.descriptor.axes[axis_index]
        first = axis.offsets[0] // axis.src_stride * axis.src_stride
        positions = make_range(_get_plane_length(axis, length), axis.src_stride)
        return make_grid(np.array(axis.residues) + first, positions)

    return BlockGrid(config, get_packed_positions)


class PlaneCopy(NamedTuple):
    """Positions in a user's array and in scratch, for each of `channel_count` channels.

    Attributes:
        stride: The elements in the user's array between positions that are adjacent in scratch.
        channel_stride, pitch: The elements between channels in the user's array, and in scratch.
    """

    offsets: Offsets
    packed_offsets: Offsets
    stride: int
    channel_count: int
    channel_stride: int
    pitch: int

    def emit_load(self, image: Address, packed: Address) -> Program:
        strides = self.stride, 1, self.channel_stride, self.pitch
        copy = pack.copy_runs(image, packed, self._find_runs(), self.channel_count, *strides)
        yield self.mark_access(image, copy)

    def emit_store(
        self, packed: Address, image: Address, bias: Address | None, *, accumulates: bool = False
    ) -> Program:
        runs, strides = (
            self._find_runs()[:, [1, 0, 2]],
            (1, self.stride, self.pitch, self.channel_stride),
        )
        copy = pack.copy_runs(
            packed,
            image,
            runs,
            self.channel_count,
            *strides,
            bias=bias or 0,
            accumulates=accumulates,
        )
        yield self.mark_access(image, copy)

    def mark_access(self, image: Address, instruction: Instruction) -> Instruction:
        return instruction.with_memory_access(
            image, self.offsets, self.channel_count, self.channel_stride
        )

    def _find_runs(self) -> Offsets:
        continues = (np.diff(self.offsets) == self.stride) & (np.diff(self.packed_offsets) == 1)
        starts = np.flatnonzero(np.append(len(self.offsets) > 0, ~continues))
        counts = np.diff(starts, append=len(self.offsets))
        return make_table(self.offsets[starts], self.packed_offsets[starts], counts)


class Planes:
    """The packed source of the blocks of one shape, with room for `overrun` elements after it.

    Attributes:
        strides: The elements between adjacent positions of a plane, on each axis.
        size: The elements in one plane.
        pitch: The elements between channels.
    """

    def __init__(
        self,
        schedule: Schedule,
        descriptor: ConvDescriptor,
        shape: Shape,
        overrun: int,
        min_row_length: int = 0,
    ) -> None:
        self._axes, self._channel_count = descriptor.axes, descriptor.src_channels
        lengths = list(map(_get_plane_length, self._axes, shape))
        padded = [*lengths[:-1], max(lengths[-1], min_row_length)]
        self.strides, self.size = get_row_major_strides(padded), prod(padded)
        residues = [len(axis.residues) for axis in self._axes]
        self._residue_strides = get_row_major_strides(residues, self.size)
        planes = map(make_range, residues, self._residue_strides)
        self._offsets = make_grid(*map(make_grid, planes, map(make_range, lengths, self.strides)))

        line = CACHE_LINE_BYTES // schedule.dtype.itemsize
        self.pitch = (ceil_div(prod(residues) * self.size, line) | 1) * line
        self._element_count = self._channel_count * self.pitch + overrun
        self.address = schedule.reserve_scratch(self._element_count)

    def get_window(self, phases: Sequence[Phase]) -> Offsets:
        """The offset of each channel and tap, for one phase of every axis."""
        offsets = [make_range(self._channel_count, self.pitch)]
        for i, (axis, phase) in enumerate(zip(self._axes, phases, strict=True)):
            positions, residues = np.divmod(convert_range(phase.offsets), axis.src_stride)
            positions -= axis.offsets[0] // axis.src_stride
            planes = np.searchsorted(axis.residues, residues)
            offsets.append(planes * self._residue_strides[i] + positions * self.strides[i])
        return make_grid(*offsets)

    def emit_clear(self) -> Program:
        yield pack.clear_rows(self.address, ORIGIN, self._element_count)

    def emit_pack(
        self, variant: BlockVariant, image: Address, strides: ImageStrides, *, clears: bool = False
    ) -> Program:
        """Pack one variant. Unless it `clears`, what no real output reads is left undefined."""
        copy = self._make_copy(variant, strides)
        if clears or len(copy.offsets) < len(self._offsets):
            yield from self.emit_clear()
        yield from copy.emit_load(image, self.address)

    def emit_add(self, variant: BlockVariant, image: Address, strides: ImageStrides) -> Program:
        """The transpose of `emit_pack`."""
        copy = self._make_copy(variant, strides)
        return copy.emit_store(self.address, image, bias=None, accumulates=True)

    def _make_copy(self, variant: BlockVariant, strides: ImageStrides) -> PlaneCopy:
        offsets, is_zero = variant.get_src_offsets(strides.axes)
        tables = offsets[~is_zero], self._offsets[~is_zero]
        stride = strides.axes[-1] * self._axes[-1].src_stride
        return PlaneCopy(*tables, stride, self._channel_count, strides.channel, self.pitch)
