"""Moving channels into the vector lanes of scratch, and out again."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from convdispatch.backend import ceil_div

from ...kernels import pack
from ...runtime.addresses import Address
from ..offsets import Offsets, Program, make_grid, make_range, make_table


class Channels(NamedTuple):
    """`length` channels in each of `group_count` groups, and their strides in a user's array."""

    length: int
    stride: int
    group_count: int = 1
    group_stride: int = 0


class LaneLayout(NamedTuple):
    """A position's vectors hold one group's channels, or if `vectorize_groups` a group per lane.

    In the latter case each channel has `vectors_per_channel` vectors of groups, or of samples.
    """

    lane_count: int
    vectorize_groups: bool
    vectors_per_channel: int = 1

    @property
    def channel_stride(self) -> int:
        return self.lane_count * self.vectors_per_channel if self.vectorize_groups else 1

    def get_width(self, channel_count: int) -> int:
        """The elements of one position."""
        return ceil_div(channel_count * self.channel_stride, self.lane_count) * self.lane_count

    def get_pitch(self, width: int) -> int:
        """A stride of at least `width` that does not map many positions to one cache set."""
        return width + self.lane_count * (width % (8 * self.lane_count) == 0)

    def get_plane_stride(self, element_count: int) -> int:
        """An odd number of vectors, so that a tile's points fall in different cache sets."""
        return (element_count // self.lane_count | 1) * self.lane_count

    def emit_gather(
        self,
        src: Address,
        offsets: Offsets,
        packed: Address,
        packed_offsets: Offsets,
        channels: Channels,
    ) -> Program:
        """Copy the channels at each of `offsets` to the vectors at its `packed_offsets` entry."""
        offsets, packed_offsets, count, stride = self._sort(offsets, packed_offsets, channels)
        if not len(offsets):
            return
        if stride == 1:
            pairs = make_table(offsets, packed_offsets)
            instruction = pack.copy_rows(src, packed, pairs, count, fills_vector=True)
        else:
            chunks = self._make_chunks(offsets, packed_offsets, max_gap=self.lane_count // 4)
            instruction = pack.gather_channels(src, packed, chunks, count, stride)
        yield instruction.with_memory_access(src, offsets, count, stride)

    def emit_scatter(
        self,
        dst: Address,
        offsets: Offsets,
        packed: Address,
        packed_offsets: Offsets,
        channels: Channels,
        bias: Address | None = None,
    ) -> Program:
        """The inverse of `emit_gather`. `bias` has a value for each lane."""
        offsets, packed_offsets, count, stride = self._sort(offsets, packed_offsets, channels)
        if not len(offsets):
            return
        if stride == 1:
            pairs = make_table(packed_offsets, offsets)
            instruction = pack.copy_rows(packed, dst, pairs, count, bias=bias or 0)
        else:
            chunks = self._make_chunks(offsets, packed_offsets, max_gap=0)
            instruction = pack.scatter_channels(dst, packed, chunks, count, stride, bias=bias or 0)
        yield instruction.with_memory_access(dst, offsets, count, stride)

    def _sort(
        self, offsets: Offsets, packed_offsets: Offsets, channels: Channels
    ) -> tuple[Offsets, Offsets, int, int]:
        """Both tables by ascending offset, and the count and stride of what the lanes hold."""
        count, stride = channels.length, channels.stride
        if self.vectorize_groups:
            offsets = make_grid(make_range(count, stride), offsets)
            packed_offsets = make_grid(make_range(count, self.channel_stride), packed_offsets)
            count, stride = channels.group_count, channels.group_stride
        order = offsets.argsort(kind="stable")
        return offsets[order], packed_offsets[order], count, stride

    def _make_chunks(self, offsets: Offsets, packed_offsets: Offsets, max_gap: int) -> Offsets:
        """Divide ascending offsets into runs of at most a vector, which may skip `max_gap`."""
        lane_count = self.lane_count
        distances = offsets - np.concatenate((offsets[:1], offsets[:-1]))
        starts_run = (distances > max_gap + 1) | (distances == 0)
        lane = (
            offsets - np.maximum.accumulate(np.where(starts_run, offsets, offsets[0]))
        ) % lane_count
        starts_chunk = starts_run | (lane < distances)
        firsts, chunk = starts_chunk.nonzero()[0], starts_chunk.cumsum() - 1
        table = np.empty((len(firsts), lane_count + 2), np.int64)
        table[:, 0] = first_offsets = offsets[firsts]
        lane = offsets - first_offsets[chunk]
        table[:, 1] = np.maximum.reduceat(lane, firsts) + 1
        # The gather stores the lanes from last to first, so unused ones may share lane 0's offset.
        table[:, 2:] = packed_offsets[firsts, None]
        table[chunk, 2 + lane] = packed_offsets
        return table
