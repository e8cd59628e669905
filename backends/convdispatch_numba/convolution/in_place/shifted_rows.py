"""A channels-first convolution as a matrix product that writes the result in place.

M is the destination channels, N the positions of some rows, and K the source channels x taps. The
source rows are packed once for each tap of the last axis, shifted and as wide as the result's rows
(MEC: Cho and Brand, 2017). So a tap is one offset, vectors continue from row to row on both sides,
and nothing is transposed. It suits few source channels, whose packed rows stay in cache.
"""

from __future__ import annotations

import numpy as np

from convdispatch.backend import ceil_div, get_source_indices

from ...hardware import CACHE_LINE_BYTES
from ...kernels.depthwise_planar import get_pack_rows
from ...kernels.igemm import get_igemm
from ...planning.shifted_rows import ShiftedRowsConfig
from ...runtime.addresses import BIAS, INDEX, OUT, PREFETCH_CURSORS, A, B
from ..executable import ScheduledExecutable
from ..offsets import Offsets, Program, make_grid, make_range, make_table
from .base import exceeds_cache, iter_vector_panels
from .depthwise_tables import make_masks, make_strips


class ShiftedRowsExecutable(ScheduledExecutable):
    def __init__(self, config: ShiftedRowsConfig, is_packed: bool) -> None:
        super().__init__(config, is_packed)
        descriptor, problem, schedule = self.descriptor, self.problem, self.schedule
        axis, height, row_count = problem.axes[0], self.axes[1].dst_size, config.row_count
        first = axis.before - axis.span + 1 if descriptor.is_transposed else -axis.before
        self._first_row = first
        positions = range(first, first + (height - 1) * axis.stride + axis.span)
        rows = get_source_indices(positions, self.axes[1].src_size, problem.padding_mode)
        self._src_rows, self._strips = rows * self.src_strides.axes[1], make_strips(descriptor)

        starts = np.arange(0, height, row_count)
        programs = np.full(len(starts), schedule.add_program(self._emit_block(row_count)))
        if height % row_count:
            programs[-1] = schedule.add_program(self._emit_block(height % row_count))
        matrices = make_range(problem.batch * problem.groups)[:, None]
        groups = matrices % problem.groups
        invocations = schedule.make_invocations(
            programs,
            a=matrices * descriptor.src_channels * self.src_strides.channel
            + starts * axis.stride * self.src_strides.axes[1],
            b=groups * self.weight_strides.group,
            out=matrices * descriptor.dst_channels * self.dst_strides.channel
            + starts * self.dst_strides.axes[1],
            bias=groups * descriptor.dst_channels,
            index=starts * axis.stride,
        )
        schedule.add_stage(invocations.reshape(-1, invocations.shape[-1]))

    def _emit_block(self, row_count: int) -> Program:
        descriptor, (rows, columns), width = (
            self.descriptor,
            self.problem.axes,
            self.axes[2].dst_size,
        )
        # Rows are packed by their residue modulo the stride, so a tap's rows are consecutive.
        src_row_count = (row_count - 1) * rows.stride + rows.span
        quotients, residues = np.divmod(make_range(src_row_count), rows.stride)
        rows_per_residue = ceil_div(src_row_count, rows.stride)
        packed_rows: Offsets = (residues * rows_per_residue + quotients) * width
        line = CACHE_LINE_BYTES // self.problem.dtype.itemsize
        pitch = (ceil_div(rows.stride * rows_per_residue * width, line) | 1) * line
        plane_count = descriptor.src_channels * columns.kernel_size
        with self.schedule.reuse_scratch():
            packed = self.schedule.reserve_scratch(plane_count * pitch)
        packing = get_pack_rows(columns.stride)(
            A,
            packed,
            make_masks(self.lane_count),
            self._strips,
            self._src_rows,
            first_row=INDEX,
            packed_rows=packed_rows,
            channel_count=descriptor.src_channels,
            src_plane_size=self.src_strides.channel,
            src_row_size=self.src_strides.axes[1],
            term_count=columns.kernel_size,
            packed_plane_size=pitch,
        )
        if exceeds_cache(self.problem):
            offsets = self._first_row * self.src_strides.axes[1] + make_range(
                src_row_count * self.src_strides.axes[1]
            )
            packing = packing.with_memory_access(
                A, offsets, descriptor.src_channels, self.src_strides.channel
            )
        yield packing

        strides, row_taps = self.weight_strides, packed_rows[: rows.span : rows.dilation]
        weights = make_grid(
            make_range(descriptor.src_channels, strides.src_channel),
            make_range(columns.kernel_size, strides.taps[2]),
            make_range(rows.kernel_size, strides.taps[1]),
        )
        terms = make_grid(
            make_range(plane_count, pitch), row_taps[:: -1 if descriptor.is_transposed else 1]
        )
        for mr, nr, starts, _ in iter_vector_panels(row_count * width, self.lane_count):
            yield get_igemm(mr, nr, False)(
                B,
                packed,
                OUT,
                make_table(0, starts, starts),
                a_rows=make_range(descriptor.dst_channels, strides.dst_channel),
                c_rows=make_range(descriptor.dst_channels, self.dst_strides.channel),
                a_terms=weights,
                b_terms=terms,
                c_stride=self.lane_count,
                chunk_size=len(terms),
                bias=BIAS,
                has_row_bias=True,
                cursors=PREFETCH_CURSORS,
            )
