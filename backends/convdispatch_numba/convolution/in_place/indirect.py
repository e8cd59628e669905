"""Indirect GEMM whose offset tables point into the user's channels-last images.

| operation           | M               | N                    | K               |
|---------------------|-----------------|----------------------|-----------------|
| forward, input_grad | positions       | destination channels | taps x channels |
| kernel_grad         | taps x channels | destination channels | positions       |

Padding is never read: the positions are divided into *regions* whose windows lose the same taps to
it, and each region's tables leave those out. If a group's channels do not fill its last vector,
that overlaps the one before, so no access is masked.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from convdispatch.backend import Shape, ceil_div

from ...hardware import get_register_tiles
from ...kernels import pack
from ...kernels.igemm import get_igemm
from ...planning.indirect import IndirectConfig, split_at_padding
from ...runtime.addresses import BIAS, OUT, PREFETCH_CURSORS, SHARED, A, Address, B
from ..offsets import (
    ORIGIN,
    Offsets,
    Program,
    convert_range,
    get_row_major_strides,
    make_grid,
    make_range,
    make_table,
)
from .base import (
    TASKS_PER_THREAD,
    InPlaceExecutable,
    Panels,
    iter_vector_panels,
)

#: The positions in a block: multiples of every register tile's rows, that fit the L1 cache.
_BLOCK_POSITIONS, _KERNEL_GRAD_BLOCK_POSITIONS = 48, 72
#: The terms in one running sum. No guard's error bound depends on it.
_MAX_CHUNK_SIZE = 512


class _PositionBlocks(NamedTuple):
    """Blocks of one region that have the same shape, and therefore share their tables.

    Attributes:
        src_starts, dst_starts: The offset of each block.
        src_offsets, dst_offsets: The offset of each position in a block.
        src_terms, term_indices: For each term of the region's sums, its offset from a position's
            and its index in a panel.
    """

    src_starts: Offsets
    dst_starts: Offsets
    src_offsets: Offsets
    dst_offsets: Offsets
    src_terms: Offsets
    term_indices: Offsets


class _ChannelBlocks(NamedTuple):
    """Blocks of `channel_count` channels in each of `group_count` groups.

    Attributes:
        src_starts, dst_starts, packed_starts: The offsets of each block.
        batches: For each register tile `(mr, nr)`, the micro-kernel's batch of panels.
    """

    group_count: int
    channel_count: int
    src_starts: Offsets
    dst_starts: Offsets
    packed_starts: Offsets
    batches: list[tuple[int, int, Offsets]]


class IndirectExecutable(InPlaceExecutable):
    def __init__(self, config: IndirectConfig, is_packed: bool) -> None:
        self._split_k_count = config.split_k_count
        super().__init__(config, is_packed)

    def list_panels(self) -> list[Panels]:
        descriptor, strides = self.descriptor, self.weight_strides
        groups = make_range(self.problem.groups)
        return [
            Panels(
                nr * self.lane_count,
                make_grid(groups * strides.group, channels * strides.dst_channel),
                make_grid(
                    groups * self._get_packed_size(descriptor.dst_channels),
                    starts * len(self.term_offsets),
                ),
            )
            for _, nr, channels, starts in iter_vector_panels(
                descriptor.dst_channels, self.lane_count
            )
        ]

    def add_convolution_stage(self) -> None:
        positions = list(self._iter_position_blocks(_BLOCK_POSITIONS))
        channels = self._divide_channels(sum(len(blocks.dst_starts) for blocks in positions))
        invocations = self._make_invocations(positions, channels)
        # Consecutive tasks run on one thread, which then reads its part of the larger operand once.
        if self.packed_size > prod(self.problem.shapes[0]):
            invocations = invocations.swapaxes(0, 1)
        self.schedule.add_stage(invocations.reshape(-1, 1, invocations.shape[-1]))

    def add_kernel_grad_stage(self) -> int:
        schedule = self.schedule
        positions = list(self._iter_position_blocks(_KERNEL_GRAD_BLOCK_POSITIONS))
        block_count = sum(len(blocks.dst_starts) for blocks in positions)
        partial_count = min(self._split_k_count, block_count)
        bounds = make_range(partial_count + 1, block_count) // partial_count
        partials = make_range(partial_count, self.packed_size)
        channels = self._divide_channels(partial_count)
        products = self._make_invocations(positions, channels, partials.repeat(np.diff(bounds)))

        clears = []
        for blocks in channels:
            size = blocks.group_count * self._get_packed_size(blocks.channel_count)
            program = schedule.add_program([pack.clear_rows(SHARED, ORIGIN, size)])
            shared = partials[:, None] + blocks.packed_starts
            clears.append(schedule.make_invocations(program, shared=shared))
        by_channels = np.insert(products, bounds[:-1], np.concatenate(clears, axis=1), axis=0)
        task_starts = make_grid(
            make_range(by_channels.shape[1], len(by_channels)),
            bounds[:-1] + make_range(partial_count),
        )
        schedule.add_stage(by_channels.swapaxes(0, 1).reshape(-1, products.shape[-1]), task_starts)
        return partial_count

    def _make_invocations(
        self,
        positions: list[_PositionBlocks],
        channels: list[_ChannelBlocks],
        partials: Offsets = ORIGIN,
    ) -> Offsets:
        """One for each block of positions, in the order of memory, and each block of channels."""
        emit = self._emit_kernel_grad if self.descriptor.is_kernel_grad else self._emit_convolution
        add_program = self.schedule.add_program
        programs = np.array([[add_program(emit(p, c)) for c in channels] for p in positions])
        src = np.concatenate([blocks.src_starts for blocks in positions])
        dst = np.concatenate([blocks.dst_starts for blocks in positions])
        programs = programs.repeat([len(blocks.dst_starts) for blocks in positions], axis=0)
        programs = programs.repeat([len(blocks.dst_starts) for blocks in channels], axis=1)
        src_channels, dst_channels, packed = np.concatenate(
            [blocks[2:5] for blocks in channels], axis=1
        )
        order = dst.argsort(kind="stable")
        src, dst = src[order, None] + src_channels, dst[order, None] + dst_channels
        shared = partials[:, None] + packed
        if self.descriptor.is_kernel_grad:
            return self.schedule.make_invocations(programs[order], a=dst, b=src, shared=shared)
        return self.schedule.make_invocations(
            programs[order], a=src, out=dst, bias=dst_channels, shared=shared
        )

    def _emit_convolution(self, positions: _PositionBlocks, channels: _ChannelBlocks) -> Program:
        lanes, term_count = self.lane_count, len(positions.src_terms)
        width, rows = channels.group_count * channels.channel_count, positions.dst_offsets
        if not term_count:
            yield pack.copy_rows(BIAS, OUT, make_table(0, rows), width)
            return
        # Several chunks accumulate in scratch, since a store to `OUT` may convert the value.
        dst, chunk_count = OUT, ceil_div(term_count, _MAX_CHUNK_SIZE)
        # An exponential in the micro-kernel's stores would make LLVM keep its sums in memory.
        if chunk_count > 1 or self.problem.activation in ("sigmoid", "silu", "gelu"):
            with self.schedule.reuse_scratch():
                dst = self.schedule.reserve_scratch(len(rows) * width)
            rows = make_range(len(rows), width)
        streams = self._locate_next_block(A, OUT, positions, channels)
        for mr, nr, batch in channels.batches:
            yield get_igemm(mr, nr, False)(
                A,
                SHARED,
                dst,
                batch,
                a_rows=positions.src_offsets,
                c_rows=rows,
                a_terms=positions.src_terms,
                b_terms=positions.term_indices * (nr * lanes),
                c_stride=lanes,
                chunk_size=ceil_div(term_count, chunk_count),
                bias=BIAS,
                cursors=PREFETCH_CURSORS,
                **streams,
            )
            streams = {}
        if dst is not OUT:
            yield pack.copy_rows(dst, OUT, make_table(rows, positions.dst_offsets), width)

    def _emit_kernel_grad(self, positions: _PositionBlocks, channels: _ChannelBlocks) -> Program:
        streams = self._locate_next_block(B, A, positions, channels)
        for mr, nr, batch in channels.batches:
            yield get_igemm(mr, nr, False)(
                B,
                A,
                SHARED,
                batch,
                a_rows=positions.src_terms,
                c_rows=positions.term_indices * (nr * self.lane_count),
                a_terms=positions.src_offsets,
                b_terms=positions.dst_offsets,
                c_stride=self.lane_count,
                chunk_size=_MAX_CHUNK_SIZE,
                accumulates=True,
                cursors=PREFETCH_CURSORS,
                **streams,
            )
            streams = {}

    def _locate_next_block(
        self, src: Address, dst: Address, positions: _PositionBlocks, channels: _ChannelBlocks
    ) -> dict[str, Address]:
        """The memory to prefetch: what follows the block in each image, if it has all channels."""
        width, count = channels.group_count * channels.channel_count, len(positions.dst_offsets)
        if width < self.dst_strides.axes[-1] or not len(positions.src_terms):
            return {}
        src += positions.src_offsets[-1] + positions.src_terms[-1]
        dst += positions.dst_offsets[-1] + width
        src_count = count * prod(axis.src_stride for axis in self.axes) * self.src_strides.axes[-1]
        src_count //= self.descriptor.phase_count
        return {
            "src_ahead": src,
            "src_stop": src + src_count,
            "dst_ahead": dst,
            "dst_stop": dst + count * width,
        }

    def _iter_batches(
        self, group_count: int, channel_count: int
    ) -> Iterator[tuple[int, int, Offsets]]:
        descriptor, groups = self.descriptor, make_range(group_count)[:, None]
        for mr, nr, channels, starts in iter_vector_panels(channel_count, self.lane_count):
            packed = starts * len(self.term_offsets)
            dst = (groups * descriptor.dst_channels + channels).ravel()
            weights = (groups * self._get_packed_size(channel_count) + packed).ravel()
            src = (groups * descriptor.src_channels).repeat(len(channels))
            b, c = (dst, weights) if descriptor.is_kernel_grad else (weights, dst)
            yield mr, nr, make_table(src, b, c)

    def _get_packed_size(self, channel_count: int) -> int:
        return ceil_div(channel_count, self.lane_count) * self.lane_count * len(self.term_offsets)

    def _divide_channels(self, position_task_count: int) -> list[_ChannelBlocks]:
        """Whole groups, or whole panels of one group, so that each thread has a few tasks."""
        descriptor, group_count = self.descriptor, self.problem.groups
        part_count = ceil_div(TASKS_PER_THREAD * self.thread_count, position_task_count)
        channel_count = descriptor.dst_channels
        unit = max(get_register_tiles(False)) * self.lane_count
        group_extent = ceil_div(group_count, part_count)
        extent = unit * ceil_div(channel_count * group_count, unit * part_count)
        by_shape: dict[tuple[int, int], list[tuple[int, int]]] = {}
        # A partial vector stays with the one that it overlaps.
        starts = range(
            0, channel_count - self.lane_count + 1, extent if group_extent == 1 else channel_count
        )
        for group in range(0, group_count, group_extent):
            for start, stop in itertools.pairwise([*starts, channel_count]):
                shape = min(group_extent, group_count - group), stop - start
                by_shape.setdefault(shape, []).append((group, start))
        blocks = []
        for shape, origins in by_shape.items():
            groups, channels = np.array(origins).T
            packed = groups * self._get_packed_size(channel_count)
            packed += channels * len(self.term_offsets)
            src, dst = groups * descriptor.src_channels, groups * channel_count + channels
            blocks.append(
                _ChannelBlocks(*shape, src, dst, packed, list(self._iter_batches(*shape)))
            )
        return blocks

    def _iter_position_blocks(self, position_count: int) -> Iterator[_PositionBlocks]:
        axes, channel_count = self.axes, self.descriptor.src_channels
        tap_strides = get_row_major_strides([axis.kernel_size for axis in axes], channel_count)
        position_strides, by_axis = [], []
        for axis, src, dst, tap in zip(
            axes, self.src_strides.axes, self.dst_strides.axes, tap_strides, strict=True
        ):
            position_strides.append(np.array([[axis.src_stride * src], [axis.dst_stride * dst]]))
            segments = []
            for size, dst_start, src_offsets, indices in split_at_padding(axis):
                table = np.array([convert_range(src_offsets) * src, convert_range(indices) * tap])
                segments.append((size, dst_start * dst, table))
            by_axis.append(segments)

        # Regions share shapes. The first row of each table is for `src`, the second for `dst`.
        @cache
        def locate(indices: tuple[range, ...]) -> Offsets:
            along = zip(indices, position_strides, strict=True)
            return _add_outer([convert_range(r) * strides for r, strides in along if r != range(1)])

        channels = make_range(channel_count)[None]
        for region in itertools.product(*by_axis):
            shape, dst_starts, taps = zip(*region, strict=True)
            terms = _add_outer([*taps[1:], channels])
            for starts, block_shape in _divide_region(shape, position_count):
                (src, dst), offsets = locate(starts), locate(tuple(map(range, block_shape)))
                yield _PositionBlocks(src, dst + sum(dst_starts), *offsets, *terms)


def _add_outer(tables: list[Offsets]) -> Offsets:
    """`make_grid` for each of the two rows of `tables`."""
    grid = tables[0] if tables else np.zeros((2, 1), np.int64)
    for table in tables[1:]:
        grid = (grid[:, :, None] + table[:, None]).reshape(2, -1)
    return grid


def _divide_region(shape: Shape, position_count: int) -> Iterator[tuple[tuple[range, ...], Shape]]:
    """Blocks of about `position_count` positions: their starts on each axis, and their shape."""
    axis = len(shape) - 1
    while axis and prod(shape[axis:]) <= position_count:
        axis -= 1
    inner, size = shape[axis + 1 :], shape[axis]
    extent = round(position_count / prod(inner))
    # The last block takes the remainder, so that none is small.
    last = max(round(size / extent) - 1, 0) * extent if size % extent else size
    for starts in filter(None, (range(0, last, extent), range(last, size, max(size - last, 1)))):
        all_starts = *map(range, shape[:axis]), starts, *[range(1)] * len(inner)
        yield all_starts, (*[1] * axis, starts.step, *inner)
