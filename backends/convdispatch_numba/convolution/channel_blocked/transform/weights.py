"""One phase's weights in the transformed domain. Each point is a plane of the form

[sub-filter][outer tap][source channel][destination channels]
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from convdispatch.backend import Shape

from ....hardware import CACHE_LINE_BYTES
from ....planning.transform_tiling import Tiling
from ....runtime.addresses import Address
from ....runtime.program import Schedule
from ...offsets import ORIGIN, Offsets, Program, convert_range, make_grid, make_range, make_table
from ..lanes import LaneLayout
from .transforms import TileView, Transform


class TransformedWeights:
    """A packed row is a sum of each axis's `tap_rows` and a multiple of `channel_stride`.

    Attributes:
        inner_axes, outer_axes: The axes that are transformed, and the spatial ones that are not.
        point_sets: Indices of sub-filters, and the points at which exactly those are not zero.
    """

    def __init__(
        self,
        lanes: LaneLayout,
        transform: Transform,
        tilings: Sequence[Tiling | None],
        tap_rows: Sequence[Offsets],
        channel_stride: int,
    ) -> None:
        self.lanes, self.transform, self._channel_stride = lanes, transform, channel_stride
        self.inner_axes = [axis for axis, tiling in enumerate(tilings) if tiling]
        self.outer_axes = [axis for axis, tiling in enumerate(tilings) if axis and not tiling]
        self.subfilters = list(itertools.product(*(each.subfilters for each in transform.tilings)))
        self._inner_rows = [tap_rows[axis] for axis in self.inner_axes]
        self._outer_rows = make_grid(*(tap_rows[axis] for axis in self.outer_axes))

        self._used_shapes = [transform.get_used_shape([*map(len, s)]) for s in self.subfilters]
        point_sets = defaultdict(list)
        if len(set(self._used_shapes)) == 1:
            point_sets[tuple(range(len(self.subfilters)))] = list(range(transform.point_count))
        else:
            for index, point in enumerate(np.ndindex(transform.shape)):
                is_used = [all(map(int.__lt__, point, shape)) for shape in self._used_shapes]
                point_sets[tuple(i for i, used in enumerate(is_used) if used)].append(index)
        self.point_sets = [
            (np.array(each), np.array(points)) for each, points in point_sets.items()
        ]

    def get_plane_stride(self, channel_count: int, pitch: int) -> int:
        row_count = len(self.subfilters) * len(self._outer_rows) * channel_count
        return self.lanes.get_plane_stride(row_count * pitch)

    def get_size(self, channel_count: int, width: int) -> int:
        plane_stride = self.get_plane_stride(channel_count, width * self.transform.filter_parts)
        return self.transform.point_count * plane_stride

    def get_rows(self, subfilter_indices: Offsets, channel_count: int) -> Offsets:
        count = len(self._outer_rows) * channel_count
        return make_grid(subfilter_indices * count, make_range(count))

    def emit_filter_transform(
        self,
        schedule: Schedule,
        weights: Address,
        transformed: Address,
        channels: range,
        width: int,
        plane_channels: int,
    ) -> Program:
        """Transform some `channels`, into the first rows of planes of `plane_channels`."""
        transform, pitch = self.transform, width * self.transform.filter_parts
        points = transform.view_points(transformed, self.get_plane_stride(plane_channels, pitch))
        subfilters = self._iter_subfilters(weights, channels, width, pitch, plane_channels)
        programs = (
            transform.emit_filter_transform(schedule, taps, points, table, width)
            for _, taps, table in subfilters
        )
        return self._add_prefetch(schedule, programs, weights, channels, width)

    def emit_gradient_transform(
        self, schedule: Schedule, sums: Address, weights: Address, channels: range, width: int
    ) -> Program:
        """Transform the `sums` of a kernel gradient back, and add them to packed `weights`."""
        transform, pitch = self.transform, width * self.transform.parts
        plane_stride = self.get_plane_stride(len(channels), pitch)
        programs = (
            transform.emit_output_transform(
                schedule,
                transform.view_points(sums, plane_stride, shape),
                taps,
                table,
                width,
                accumulates=True,
            )
            for shape, taps, table in self._iter_subfilters(
                weights, channels, width, pitch, len(channels)
            )
        )
        return self._add_prefetch(schedule, programs, weights, channels, width)

    def _add_prefetch(
        self,
        schedule: Schedule,
        programs: Iterable[Program],
        weights: Address,
        channels: range,
        width: int,
    ) -> Program:
        """Have these channels' packed weights fetched during the preceding arithmetic."""
        first, *others = itertools.chain.from_iterable(programs)
        size, line = self._channel_stride * width, CACHE_LINE_BYTES // schedule.dtype.itemsize
        access = weights + channels.start * size, ORIGIN, len(channels) * size // line, line
        yield from (first.with_memory_access(*access), *others)

    def _iter_subfilters(
        self, weights: Address, channels: range, width: int, pitch: int, plane_channels: int
    ) -> Iterator[tuple[Shape, TileView, Offsets]]:
        """Each sub-filter's points, its taps in the packed weights, and its transforms' table."""
        filters = (
            make_grid(self._outer_rows, convert_range(channels) * self._channel_stride) * width
        )
        slice_count = len(self._outer_rows)
        in_plane = make_grid(make_range(slice_count, plane_channels), make_range(len(channels)))
        for index, subfilter in enumerate(self.subfilters):
            along = zip(self._inner_rows, subfilter, strict=True)
            offsets = [(rows[list(taps)] * width).tolist() for rows, taps in along]
            taps = TileView(weights, [(len(o), o[1 % len(o)] - o[0]) for o in offsets])
            firsts = filters + sum(each[0] for each in offsets)
            rows = (index * slice_count * plane_channels + in_plane) * pitch
            yield self._used_shapes[index], taps, make_table(firsts, firsts, rows)
