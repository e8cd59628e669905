"""A cache block in scratch: its source, padded and sorted by residue, and each phase's outputs.

Sorting by residue makes every phase a correlation at stride 1: tap `i` of output `q` is packed
position `q + taps[i]`. Only the positions that some tap reads are packed.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from convdispatch.backend import Shape

from ...kernels import pack
from ...planning.polyphase import PolyphaseAxis
from ...planning.transform_tiling import AxisTilings, Tiling
from ...runtime.addresses import Address
from ...runtime.program import Schedule
from ..blocks import BlockVariant
from ..offsets import (
    ORIGIN,
    Offsets,
    Program,
    convert_range,
    get_row_major_strides,
    make_grid,
    make_range,
    make_strided_grid,
    make_table,
)
from .lanes import Channels, LaneLayout

_RESIDUE_STRIDE = 2**40


class AxisPhase(NamedTuple):
    """One phase of one axis of a block.

    Attributes:
        phase_index: Which of the axis's phases it is.
        dst_indices: The positions that it writes, relative to the block.
        padded_length: Their count, plus the positions that fill up the last tiles.
        origins: The first output of each tile.
        taps: The packed position of each tap, for output 0.
    """

    phase_index: int
    tiling: Tiling | None
    dst_indices: Offsets
    padded_length: int
    origins: Offsets
    taps: Offsets


class PackedAxis:
    """One axis of a block with `length` outputs. `positions` are its packed source positions.

    If it `is_sliding`, the positions between dilated taps are packed even if no output reads them.
    """

    def __init__(
        self, axis: PolyphaseAxis, tilings: AxisTilings, length: int, is_sliding: bool
    ) -> None:
        all_residues = np.array(axis.residues)
        phases, starts, stops = [], [], []
        for index, (phase, tiling) in enumerate(zip(axis.phases[:length], tilings, strict=False)):
            dst_indices = np.arange(phase.residue, length, axis.dst_stride)
            quotients, residues = np.divmod(convert_range(phase.offsets), axis.src_stride)
            keys = firsts = all_residues.searchsorted(residues) * _RESIDUE_STRIDE + quotients
            padded_length = read_count = len(dst_indices)
            origins = make_range(padded_length)
            if is_sliding:
                read_count = max(read_count, axis.split_components(phase)[1])
            if tiling:
                stride = tiling.tap_stride
                origins = origins[origins % (tiling.output_count * stride) < stride]
                padded_length = int(origins[-1]) + (tiling.output_count - 1) * stride + 1
                firsts = keys[[taps[0] for taps in tiling.subfilters]]
                read_count = padded_length + (tiling.tap_count - 1) * stride
            phases.append(AxisPhase(index, tiling, dst_indices, padded_length, origins, keys))
            starts.append(firsts)
            stops.append(firsts + read_count)

        packed = _unite_ranges(np.concatenate(starts), np.concatenate(stops))
        residues, quotients = np.divmod(packed + _RESIDUE_STRIDE // 2, _RESIDUE_STRIDE)
        self.positions = (
            all_residues[residues] + (quotients - _RESIDUE_STRIDE // 2) * axis.src_stride
        )
        self.phases = [phase._replace(taps=packed.searchsorted(phase.taps)) for phase in phases]


def _unite_ranges(starts: Offsets, stops: Offsets) -> Offsets:
    """Every integer in any of the ranges, ascending; 0 alone if there are no ranges."""
    if not len(starts):
        return ORIGIN
    order = starts.argsort()
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    starts[1:] = np.maximum(starts[1:], stops[:-1])
    counts = stops - starts
    shifts: Offsets = np.repeat(stops - counts.cumsum(), counts)
    return shifts + make_range(len(shifts))


class BlockPhase:
    """One phase of a block, on all axes. Its outputs are packed row-major from position `first`.

    Attributes:
        src_positions: For each real output, the packed position that its taps are relative to.
        dst_positions: For each real output, its packed position.
    """

    def __init__(self, axes: tuple[AxisPhase, ...], src_strides: Shape, first: int) -> None:
        self.axes, self.first = axes, first
        self.indices = tuple(axis.phase_index for axis in axes)
        self.size = prod(axis.padded_length for axis in axes)
        self.strides = get_row_major_strides([axis.padded_length for axis in axes])
        outputs = [make_range(len(axis.dst_indices)) for axis in axes]
        self.src_positions = make_strided_grid(outputs, src_strides)
        self.dst_positions = first + make_strided_grid(outputs, self.strides)
        self.taps = make_strided_grid([axis.taps for axis in axes], src_strides)


class PackedBlock:
    """The scratch of the blocks of one shape. It may hold more `packed_channels` than it uses.

    Attributes:
        strides: The packed source positions between neighbours, on each axis.
        pitch, dst_pitch: The elements between packed positions.
    """

    def __init__(
        self,
        schedule: Schedule,
        layout: LaneLayout,
        axes: Sequence[PackedAxis],
        src_channels: int,
        dst_pitch: int,
        packed_channels: int = 0,
    ) -> None:
        self.schedule, self.layout, self.src_channels = schedule, layout, src_channels
        self.shape = tuple(len(axis.positions) for axis in axes)
        self.strides, self.position_count = get_row_major_strides(self.shape), prod(self.shape)
        self.width = layout.get_width(packed_channels or src_channels)
        self.pitch, self.dst_pitch = layout.get_pitch(self.width), dst_pitch

        self.phases: list[BlockPhase] = []
        self.output_count = 0
        for phases in itertools.product(*(axis.phases for axis in axes)):
            self.phases.append(BlockPhase(phases, self.strides, self.output_count))
            self.output_count += self.phases[-1].size
        self.src = schedule.reserve_scratch(self.position_count * self.pitch)
        self.dst = schedule.reserve_scratch(self.output_count * dst_pitch)

    def emit_pack(
        self,
        variant: BlockVariant,
        src: Address,
        strides: Shape,
        channels: Channels,
        first: int = 0,
    ) -> Program:
        """Copy one variant's source into scratch, with its channels rotated to start at `first`."""
        offsets, is_zero = variant.get_src_offsets(strides)
        packed, repeats = make_range(self.position_count, self.pitch), None
        if is_zero.any():
            yield pack.clear_rows(self.src, packed[is_zero], self.width)
            offsets, packed = offsets[~is_zero], packed[~is_zero]
        if any(axis.has_repeats for axis in variant.axes):
            # A position that the padding repeats is read once, and then copied.
            offsets, firsts, originals = np.unique(offsets, return_index=True, return_inverse=True)
            packed, pairs = packed[firsts], make_table(packed[firsts][originals], packed)
            repeats = pairs[pairs[:, 0] != pairs[:, 1]]
        for start, stop in ((first, channels.length), (0, first))[: 1 + (first > 0)]:
            addresses = src + start * channels.stride, self.src + (start - first) % self.width
            part = channels._replace(length=stop - start)
            yield from self.layout.emit_gather(addresses[0], offsets, addresses[1], packed, part)
        if repeats is not None:
            yield pack.copy_rows(self.src, self.src, repeats, self.width)

    def get_dst_offsets(self, shape: Shape, strides: Shape) -> tuple[Offsets, Offsets]:
        """The offsets of the outputs within `shape`, in the user's array and in scratch."""
        offsets, packed = [], []
        for phase in self.phases:
            indices = [a.dst_indices[:n] for a, n in zip(phase.axes, shape, strict=True)]
            offsets.append(make_strided_grid(indices, strides))
            packed.append(
                phase.first + make_grid(*map(make_range, map(len, indices), phase.strides))
            )
        return np.concatenate(offsets), np.concatenate(packed) * self.dst_pitch
