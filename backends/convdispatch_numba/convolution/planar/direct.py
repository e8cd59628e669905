"""The direct algorithm for few channels, with consecutive positions in the vector lanes.

The micro-kernel's rows are destination channels, whose weights it broadcasts from `w` in place, so
nothing is transposed. A kernel gradient keeps a vector of partial sums for each weight.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from convdispatch.backend import Shape, ceil_div

from ...hardware import get_planar_tile
from ...kernels import guard, pack
from ...kernels.igemm import get_igemm
from ...kernels.jit import Instruction
from ...planning.planar import PlanarConfig
from ...planning.polyphase import Phase
from ...runtime.addresses import BIAS, FALLBACK_FLAG, OUT, PREFETCH_CURSORS, SHARED, A, Address, B
from ..blocks import BlockVariant
from ..channel_blocked.lanes import Channels, LaneLayout
from ..executable import ScheduledExecutable
from ..offsets import (
    ORIGIN,
    Offsets,
    Program,
    choose_chunk_size,
    convert_range,
    emit_igemm,
    get_period_indices,
    make_grid,
    make_range,
    make_strided_grid,
    make_table,
    split_evenly,
)
from ..sliding_window import SlidingAxis, count_overrun, emit_sliding_window
from .packing import PlaneCopy, Planes, make_block_grid

_WEIGHTS_PER_REDUCTION = 64


class _BlockPhase(NamedTuple):
    """A phase of every axis: its outputs, and its terms' offsets in the planes and in `w`."""

    axes: tuple[Phase, ...]
    shape: Shape
    copy: PlaneCopy
    window: Offsets
    weights: Offsets


class PlanarExecutable(ScheduledExecutable):
    def __init__(self, config: PlanarConfig, is_packed: bool) -> None:
        super().__init__(config, is_packed)
        schedule, descriptor, self._config = self.schedule, self.descriptor, config
        self._tile = get_planar_tile(descriptor.dst_channels)
        self._strip_length = self._tile[1] * self.lane_count
        grid, emit_compute = make_block_grid(config), cache(self._emit_compute)

        def add_program(variant: BlockVariant) -> int:
            planes, compute = emit_compute(variant.shape)
            # A kernel gradient multiplies the gaps between rows with zero, so they must be finite.
            src, clears = (B, True) if descriptor.is_kernel_grad else (A, False)
            packing = planes.emit_pack(variant, src, self.src_strides, clears=clears)
            return schedule.add_program([*packing, *compute])

        programs = np.array([*map(add_program, grid.variants)])[grid.variant_indices]
        groups = make_range(self.problem.groups)[:, None]
        first_channels, w = groups * descriptor.dst_channels, groups * self.weight_strides.group
        src = grid.get_src_offsets(self.src_strides.axes)
        src = src + groups * descriptor.src_channels * self.src_strides.channel
        dst = (
            grid.get_dst_offsets(self.dst_strides.axes) + first_channels * self.dst_strides.channel
        )
        if descriptor.is_kernel_grad:
            self._add_kernel_grad_stages(programs, src, dst, w)
        else:
            invocations = schedule.make_invocations(
                programs, a=src, b=w, out=dst, bias=first_channels
            )
            schedule.add_stage(invocations.swapaxes(0, 1).reshape(src.size, -1))

    def _add_kernel_grad_stages(
        self, programs: Offsets, src: Offsets, dst: Offsets, w: Offsets
    ) -> None:
        """The offsets are by `[group, block]`."""
        schedule, lane_count, split_k_count = (
            self.schedule,
            self.lane_count,
            self._config.split_k_count,
        )
        partial_size = prod(self.problem.w_shape) * lane_count
        self.shared_size = split_k_count * partial_size
        starts, group_size = make_range(split_k_count, partial_size), self.weight_strides.group
        clear = schedule.add_program([pack.clear_rows(SHARED, ORIGIN, group_size * lane_count)])
        splits = split_evenly(len(programs), split_k_count)
        tasks = []
        for start, blocks in zip(starts, splits, strict=True):
            shared = start + w * lane_count
            clears = schedule.make_invocations(clear, shared=shared)
            sums = schedule.make_invocations(
                programs[blocks], a=dst[:, blocks], b=src[:, blocks], shared=shared
            )
            tasks.append(np.concatenate([clears, sums], axis=1))
        lengths = np.repeat([task.shape[1] for task in tasks], len(w))
        schedule.add_stage(np.concatenate([t.ravel() for t in tasks]), lengths.cumsum() - lengths)

        firsts = np.arange(0, len(w) * group_size, _WEIGHTS_PER_REDUCTION)
        counts = min(_WEIGHTS_PER_REDUCTION, len(w) * group_size), len(w) * group_size - firsts[-1]
        whole, last = (schedule.add_program(self._emit_reduction(int(n), starts)) for n in counts)
        reductions = np.where(firsts == firsts[-1], last, whole)
        schedule.add_stage(
            schedule.make_invocations(reductions, out=firsts, shared=firsts * lane_count)
        )

    def _emit_reduction(self, count: int, partial_starts: Offsets) -> Program:
        """Add the partial sums of `count` weights, and then each weight's lanes by a transpose."""
        lane_count, layout = self.lane_count, LaneLayout(self.lane_count, vectorize_groups=False)
        width = layout.get_width(count)
        by_lane, lane_starts = (
            self.schedule.reserve_scratch(lane_count * width),
            make_range(lane_count, width),
        )
        yield pack.sum_partials(SHARED, SHARED, count * lane_count, partial_starts)
        weights = Channels(count, lane_count)
        yield from layout.emit_gather(SHARED, make_range(lane_count), by_lane, lane_starts, weights)
        yield pack.sum_partials(by_lane, by_lane, width, lane_starts)
        # The lanes past a row's end have a zero gradient, which does not mask a NaN.
        finite = np.array([0, np.finfo(self.problem.dtype).max])
        yield guard.check_range(by_lane, ORIGIN, 1, width, finite, FALLBACK_FLAG)
        yield pack.copy_rows(by_lane, OUT, make_table(0, 0), count)

    def _emit_compute(self, shape: Shape) -> tuple[Planes, list[Instruction]]:
        schedule, strip_length = self.schedule, self._strip_length
        with schedule.reuse_scratch():
            planes = Planes(schedule, self.descriptor, shape, overrun=strip_length)
            pitch = ceil_div(planes.size, strip_length) * strip_length + self.lane_count
            dst = schedule.reserve_scratch(self.descriptor.dst_channels * pitch)
            if self._config.uses_sliding_window:
                schedule.reserve_scratch(count_overrun(self.axes[-2]) * planes.strides[-2])
        emit = self._emit_kernel_grad if self.descriptor.is_kernel_grad else self._emit_convolution
        phases = self._iter_phases(planes, shape, pitch)
        return planes, [each for phase in phases for each in emit(planes, phase, dst)]

    def _iter_phases(self, planes: Planes, shape: Shape, pitch: int) -> Iterator[_BlockPhase]:
        axes, descriptor, strides = self.axes, self.descriptor, self.weight_strides
        stride = self.dst_strides.axes[-1] * axes[-1].dst_stride
        for phases in itertools.product(*(a.phases[:n] for a, n in zip(axes, shape, strict=True))):
            outputs, weights = [], [make_range(descriptor.src_channels, strides.src_channel)]
            for i, (axis, phase) in enumerate(zip(axes, phases, strict=True)):
                outputs.append(np.arange(phase.residue, shape[i], axis.dst_stride))
                periods = get_period_indices(axis, phase) * strides.periods[i]
                weights.append(periods + convert_range(phase.taps) * strides.taps[i])
            counts = tuple(map(len, outputs))
            copy = PlaneCopy(
                make_strided_grid(outputs, self.dst_strides.axes),
                make_grid(*map(make_range, counts, planes.strides)),
                stride,
                descriptor.dst_channels,
                self.dst_strides.channel,
                pitch,
            )
            yield _BlockPhase(phases, counts, copy, planes.get_window(phases), make_grid(*weights))

    def _emit_convolution(self, planes: Planes, phase: _BlockPhase, dst: Address) -> Program:
        copy, slides = phase.copy, self._config.uses_sliding_window
        if not len(phase.window):
            yield pack.clear_rows(dst, ORIGIN, copy.channel_count * copy.pitch)
        elif slides and copy.stride == 1:
            first, *others = self._emit_sliding(
                planes, phase, OUT, copy.offsets, copy.channel_stride
            )
            yield from (copy.mark_access(OUT, first), *others)
            return
        elif slides:
            yield from self._emit_sliding(planes, phase, dst, copy.packed_offsets, copy.pitch)
        else:
            strips = np.unique(copy.packed_offsets // self._strip_length) * self._strip_length
            yield get_igemm(*self._tile, False)(
                B,
                planes.address,
                dst,
                batch=make_table(0, strips, strips),
                a_rows=make_range(copy.channel_count, self.weight_strides.dst_channel),
                c_rows=make_range(copy.channel_count, copy.pitch),
                a_terms=phase.weights,
                b_terms=phase.window,
                c_stride=self.lane_count,
                chunk_size=choose_chunk_size(len(phase.window)),
                cursors=PREFETCH_CURSORS,
            )
        yield from copy.emit_store(dst, OUT, BIAS)

    def _emit_sliding(
        self,
        planes: Planes,
        phase: _BlockPhase,
        dst: Address,
        offsets: Offsets,
        channel_stride: int,
    ) -> Program:
        """Slide down the columns, since the vectors along a row share no inputs."""
        lane_count, (*_, height, width) = self.lane_count, phase.shape
        src_rows, dst_rows = (
            t.reshape(-1, height, width) for t in (phase.copy.packed_offsets, offsets)
        )
        used = np.tile(
            np.minimum(width - np.arange(0, width, lane_count), lane_count), len(src_rows)
        )
        lines = make_table(
            *(rows[:, 0, ::lane_count].ravel() for rows in (src_rows, dst_rows)), used
        )
        dst_stride = int(dst_rows[0, 1 % height, 0] - dst_rows[0, 0, 0])
        sliding = SlidingAxis(self.axes[-2], phase.axes[-2], height, planes.strides[-2], dst_stride)
        tap_counts = [len(each.offsets) for each in phase.axes[-2:]]
        window, weights = (
            table.reshape(-1, *tap_counts).swapaxes(1, 2).reshape(-1, tap_counts[0])
            for table in (phase.window, phase.weights)
        )
        for channel in range(self.descriptor.dst_channels):
            w = B + channel * self.weight_strides.dst_channel
            yield from emit_sliding_window(
                (planes.address, w, dst + channel * channel_stride),
                sliding,
                lines,
                (window, weights),
                vectorize_groups=False,
                bias=BIAS + channel if dst is OUT else None,
            )

    def _emit_kernel_grad(self, planes: Planes, phase: _BlockPhase, grad: Address) -> Program:
        channel_count, lane_count, copy = self.descriptor.dst_channels, self.lane_count, phase.copy
        yield pack.clear_rows(grad, ORIGIN, channel_count * copy.pitch)
        # The channels' vectors are adjacent, so that each load of the source serves them all.
        starts = copy.packed_offsets // lane_count * lane_count
        interleaved = copy.packed_offsets + starts * (channel_count - 1)
        yield from copy._replace(packed_offsets=interleaved, pitch=lane_count).emit_load(A, grad)
        vectors = np.unique(starts)
        yield from emit_igemm(
            (planes.address, grad, SHARED),
            (phase.window, phase.weights * lane_count),
            (vectors, vectors * channel_count),
            channel_count,
            lane_count,
            vectorize_groups=True,
            accumulates=True,
            c_stride=self.weight_strides.dst_channel * lane_count,
        )
