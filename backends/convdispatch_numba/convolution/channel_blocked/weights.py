"""The layout of packed weights, which does not depend on the image or the batch.

A *group block* is the groups that are computed together: one, or a vector of them. Each of its
*channel blocks* has a row of destination channels for each source channel and *filter index*, which
is a tap and an index in the period on every axis. In shared memory, each channel block's packed
weights are followed by their transforms, if those are shared.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from convdispatch.backend import Cache, Shape, ceil_div

from ...kernels import pack
from ...planning.channel_blocked import TASK_CHANNELS, ChannelBlockedConfig
from ...planning.cost_model import MAX_THREADS
from ...runtime.addresses import OUT, SHARED, Address, B
from ...runtime.program import Schedule
from ..offsets import (
    ORIGIN,
    Offsets,
    Program,
    convert_range,
    get_period_indices,
    get_row_major_strides,
    get_weight_strides,
    make_grid,
    make_range,
)
from .lanes import Channels, LaneLayout
from .transform.guard import emit_range_check
from .transform.transforms import TRANSFORMS
from .transform.weights import TransformedWeights

_SECONDS_PER_PACKED_ELEMENT = 4e-10


class ChannelBlock(NamedTuple):
    """So many destination channels in each of so many groups."""

    channel_count: int
    group_count: int


class WeightTasks(NamedTuple):
    """Programs and offsets by `[group block, channel block, range of source channels]`."""

    programs: Offsets
    in_w: Offsets
    in_packed: Offsets
    in_transformed: Offsets


class WeightLayout:
    """Arrays are indexed by `[group block, channel block]`.

    Attributes:
        config: The first configuration with this layout. Its image sizes do not apply.
        width, size: The elements in one row and in all rows of a whole channel block.
        blocks, block_indices: The distinct channel blocks, and each one's index in those.
        widths, channel_stride: Each one's elements in a row, and the rows between source channels.
        first_channels, w_offsets, shared_offsets: Each channel block's first destination channel,
            and its offsets in `w` and in shared memory.
        transformed: By the phase's index on each axis, the transform of those phases that have one.
        transformed_offsets: Those transforms' offsets in a channel block's shared memory.
        packing: The schedule that fills shared memory, which it takes as both `out` and `shared`.
    """

    def __init__(self, config: ChannelBlockedConfig) -> None:
        self.config, descriptor, axes = config, config.descriptor, config.descriptor.axes
        self._strides = strides = get_weight_strides(descriptor)
        self.lanes = LaneLayout(descriptor.lane_count, config.vectorize_groups)
        self.width = config.channel_block_vectors * descriptor.lane_count
        self.size = descriptor.filter_size * descriptor.src_channels * self.width

        groups = range(0, descriptor.problem.groups, self.lanes.channel_stride)
        channels = range(0, descriptor.dst_channels, self.width // self.lanes.channel_stride)
        (channel_counts, by_channel), (group_counts, by_group) = map(_get_sizes, (channels, groups))
        self.blocks = [ChannelBlock(c, g) for g in group_counts for c in channel_counts]
        self.block_indices = by_group[:, None] * len(channel_counts) + by_channel
        self.widths = np.array([*map(self.get_width, self.blocks)])[self.block_indices]
        self.first_groups, in_group = convert_range(groups)[:, None], convert_range(channels)
        self.first_channels = self.first_groups * descriptor.dst_channels + in_group
        self.w_offsets = self.first_groups * strides.group + in_group * strides.dst_channel

        # The micro-kernel iterates over one tap's channels, a transform over one channel's taps.
        self._filter_stride, self.channel_stride = (
            (1, descriptor.filter_size) if config.transform else (descriptor.src_channels, 1)
        )
        filter_shape = [axis.period * axis.kernel_size for axis in axes]
        self._tap_rows = [
            [
                (get_period_indices(axis, p) * axis.kernel_size + convert_range(p.taps)) * stride
                for p in axis.phases
            ]
            for axis, stride in zip(
                axes, get_row_major_strides(filter_shape, self._filter_stride), strict=True
            )
        ]

        self.transformed: dict[Shape, TransformedWeights] = {}
        self.transformed_offsets: dict[Shape, int] = {}
        block_size = self.size
        for indices in itertools.product(*(range(len(axis.phases)) for axis in axes)):
            tilings = [axis[i] for axis, i in zip(config.tilings, indices, strict=True)]
            tap_rows = self._get_tap_rows(indices)
            if config.transform and any(tilings) and all(map(len, tap_rows)):
                transform = TRANSFORMS[config.transform](
                    [*filter(None, tilings)], descriptor.lane_count
                )
                weights = TransformedWeights(
                    self.lanes, transform, tilings, tap_rows, self.channel_stride
                )
                self.transformed[indices] = weights
                if config.shares_transformed_weights:
                    self.transformed_offsets[indices] = block_size
                    block_size += weights.get_size(descriptor.src_channels, self.width)
        self.shared_size = self.w_offsets.size * block_size
        self.shared_offsets = make_range(self.w_offsets.size, block_size).reshape(
            self.w_offsets.shape
        )
        self.packing = Schedule(
            descriptor.problem.dtype, _SECONDS_PER_PACKED_ELEMENT * self.shared_size
        )
        if not descriptor.is_kernel_grad:
            tasks = self.add_tasks(self.packing, self._emit_pack_and_transform)
            invocations = self.packing.make_invocations(
                tasks.programs, b=tasks.in_w, out=tasks.in_transformed, shared=tasks.in_packed
            )
            self.packing.add_stage(invocations.reshape(tasks.programs.size, -1))

    def get_width(self, block: ChannelBlock) -> int:
        return self.lanes.get_width(block.channel_count)

    def get_phase_rows(self, phase_indices: Shape, channel_count: int) -> Offsets:
        """The rows of one phase's first source channels, by tap and then by channel."""
        channels = make_range(channel_count, self.channel_stride)
        return make_grid(*self._get_tap_rows(phase_indices), channels)

    def get_rows(self, channel_count: int) -> Offsets:
        """The same for all phases."""
        filters = make_range(self.config.descriptor.filter_size, self._filter_stride)
        return make_grid(filters, make_range(channel_count, self.channel_stride))

    def add_tasks(
        self, schedule: Schedule, emit: Callable[[ChannelBlock, int], Program]
    ) -> WeightTasks:
        """Divide the weights into tasks. `emit` takes a task's count of source channels."""
        total = self.config.descriptor.src_channels
        task_channels = total // ceil_div(2 * MAX_THREADS, self.w_offsets.size)
        channels = range(0, total, max(task_channels // TASK_CHANNELS, 1) * TASK_CHANNELS)
        counts, count_indices = _get_sizes(channels)
        programs = [[schedule.add_program(emit(block, n)) for n in counts] for block in self.blocks]
        widths = self.widths[:, :, None]
        firsts, in_shared = convert_range(channels), self.shared_offsets[:, :, None]
        parts = next((each.transform.filter_parts for each in self.transformed.values()), 0)
        return WeightTasks(
            np.array(programs)[:, count_indices][self.block_indices],
            self.w_offsets[:, :, None] + firsts * self._strides.src_channel,
            in_shared + firsts * self.channel_stride * widths,
            in_shared + firsts * parts * widths,
        )

    def emit_clear(self, packed: Address, block: ChannelBlock, channel_count: int) -> Program:
        rows, width = np.sort(self.get_rows(channel_count)), self.get_width(block)
        is_contiguous = rows[-1] < len(rows)
        yield pack.clear_rows(
            packed, *((ORIGIN, len(rows) * width) if is_contiguous else (rows * width, width))
        )

    def emit_pack(self, packed: Address, block: ChannelBlock, channel_count: int) -> Program:
        offsets, rows, channels = self._get_tables(block, channel_count)
        yield from self.lanes.emit_gather(B, offsets, packed, rows, channels)
        yield from self._emit_range_checks(packed, block, channel_count)

    def emit_unpack(self, packed: Address, block: ChannelBlock, channel_count: int) -> Program:
        """Store a kernel gradient."""
        offsets, rows, channels = self._get_tables(block, channel_count)
        yield from self._emit_range_checks(packed, block, channel_count)
        yield from self.lanes.emit_scatter(OUT, offsets, packed, rows, channels)

    def _emit_pack_and_transform(self, block: ChannelBlock, channel_count: int) -> Program:
        yield from self.emit_pack(SHARED, block, channel_count)
        for indices, offset in self.transformed_offsets.items():
            yield from self.transformed[indices].emit_filter_transform(
                self.packing,
                SHARED,
                OUT + offset,
                range(channel_count),
                self.get_width(block),
                plane_channels=self.config.descriptor.src_channels,
            )

    def _emit_range_checks(
        self, packed: Address, block: ChannelBlock, channel_count: int
    ) -> Program:
        for indices in self.transformed:
            rows = self.get_phase_rows(indices, channel_count).reshape(-1, channel_count).T
            yield from emit_range_check(packed, rows, self.get_width(block), self.config.descriptor)

    def _get_tables(
        self, block: ChannelBlock, channel_count: int
    ) -> tuple[Offsets, Offsets, Channels]:
        """Each row's offset in `w` and in the packed weights, and the channels of a row."""
        axes, strides = self.config.descriptor.axes, self._strides
        by_axis = [
            make_grid(make_range(axis.period, period), make_range(axis.kernel_size, tap))
            for axis, period, tap in zip(
                axes[1:], strides.periods[1:], strides.taps[1:], strict=True
            )
        ]
        return (
            make_grid(*by_axis, make_range(channel_count, strides.src_channel)),
            self.get_rows(channel_count) * self.get_width(block),
            Channels(block.channel_count, strides.dst_channel, block.group_count, strides.group),
        )

    def _get_tap_rows(self, phase_indices: Shape) -> list[Offsets]:
        return [rows[i] for rows, i in zip(self._tap_rows, phase_indices, strict=True)]


def _get_sizes(starts: range) -> tuple[list[int], Offsets]:
    """The distinct sizes of the parts that begin at `starts`, and each part's index in those."""
    sizes = list(dict.fromkeys((min(starts.step, starts.stop), starts.stop - starts[-1])))
    indices = np.zeros(len(starts), np.int64)
    indices[-1] = len(sizes) - 1
    return sizes, indices


_layouts: Cache[Hashable, WeightLayout] = Cache()


def get_weight_layout(config: ChannelBlockedConfig) -> WeightLayout:
    """The same object for every image size with the same phases, so it is a key for programs."""
    axes = ((axis.phases, axis.src_stride, axis.dst_stride) for axis in config.descriptor.axes)
    key = config.pack_key, config.descriptor.problem.kernel_channels_last, *axes
    if (layout := _layouts.entries.get(key)) is None:
        layout = WeightLayout(config)
        _layouts.put(key, layout, layout.packing.nbytes + 4 * layout.w_offsets.nbytes)
    return layout
