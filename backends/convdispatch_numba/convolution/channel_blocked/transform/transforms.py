"""Winograd and FFT behind one interface: both turn a tile's correlation into pointwise products.

    result = output_transform(filter_transform(kernel) * input_transform(inputs))

Each transform takes a table with a row for each pair of tiles: the offsets of the two tiles, and of
their first point.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convdispatch.backend import Shape

from ....kernels import winograd
from ....kernels.fft import ABSENT, transform_tiles
from ....planning.transform_tiling import WINOGRAD_POINTS, Tiling
from ....runtime.addresses import Address
from ....runtime.program import Schedule
from ...offsets import ORIGIN, Offsets, Program, get_row_major_strides, make_table


class TileView(NamedTuple):
    """Tiles or their points in scratch, with a `(count, stride)` for each transformed axis."""

    address: Address
    axes: Sequence[tuple[int, int]]


class Transform(ABC):
    #: The tiles in one transform, which is also the number of widths in one of their points.
    parts: int
    #: The widths in a point of a transformed filter, and the first that each part multiplies.
    filter_parts: int
    filter_starts: Shape

    def __init__(self, tilings: Sequence[Tiling], lane_count: int) -> None:
        self.tilings, self.lane_count = tilings, lane_count
        self.shape = tuple(tiling.point_count for tiling in tilings)
        self.point_count = prod(self.shape)

    @abstractmethod
    def estimate_error_growth(self, run_length: float) -> NDArray[np.float64]:
        """The worst error at each of a tile's outputs, in roundings of max|tile| * sum|w|.

        It is fitted to a search in which the `run_length` products of a running sum are all equal,
        so that their rounding errors add up instead of cancelling.
        """

    def get_used_shape(self, tap_counts: Sequence[int]) -> Shape:
        """The points on each axis that a sub-filter of so many taps needs."""
        return self.shape

    def view_points(self, address: Address, plane_stride: int, shape: Shape = ()) -> TileView:
        strides = get_row_major_strides(self.shape, plane_stride)
        return TileView(address, list(zip(shape or self.shape, strides, strict=True)))

    @abstractmethod
    def emit_input_transform(
        self, schedule: Schedule, src: TileView, dst: TileView, table: Offsets, width: int
    ) -> Program: ...

    @abstractmethod
    def emit_filter_transform(
        self, schedule: Schedule, src: TileView, dst: TileView, table: Offsets, width: int
    ) -> Program:
        """Transform sub-filters, or a kernel gradient's tiles of `grad`."""

    @abstractmethod
    def emit_output_transform(
        self,
        schedule: Schedule,
        src: TileView,
        dst: TileView,
        table: Offsets,
        width: int,
        accumulates: bool = False,
    ) -> Program: ...


class WinogradTransform(Transform):
    parts = filter_parts = 1
    filter_starts = (0,)

    def estimate_error_growth(self, run_length: float) -> NDArray[np.float64]:
        by_axis = [
            _estimate_winograd_growth(tiling.tap_count, sum(map(len, tiling.subfilters)) == 2)
            for tiling in self.tilings
        ]
        return reduce(np.outer, by_axis, np.array([3.5 + 0.22 * run_length]))

    def get_used_shape(self, tap_counts: Sequence[int]) -> Shape:
        along = zip(tap_counts, self.tilings, strict=True)
        return tuple(WINOGRAD_POINTS - (count < tiling.tap_count) for count, tiling in along)

    def emit_input_transform(
        self, schedule: Schedule, src: TileView, dst: TileView, table: Offsets, width: int
    ) -> Program:
        return _emit_winograd(winograd.transform_input, src, dst, table[:, ::2], width)

    def emit_filter_transform(
        self, schedule: Schedule, src: TileView, dst: TileView, table: Offsets, width: int
    ) -> Program:
        return _emit_winograd(winograd.transform_filter, src, dst, table[:, ::2], width)

    def emit_output_transform(
        self,
        schedule: Schedule,
        src: TileView,
        dst: TileView,
        table: Offsets,
        width: int,
        accumulates: bool = False,
    ) -> Program:
        return _emit_winograd(
            winograd.transform_output, src, dst, table[:, ::-2], width, accumulates
        )


def _emit_winograd(
    transform_line: Callable[..., None],
    src: TileView,
    dst: TileView,
    table: Offsets,
    width: int,
    accumulates: bool = False,
) -> Program:
    single_row = [(1, 0)] * (2 - len(src.axes))
    geometry = [n for axis in (*single_row, *src.axes, *single_row, *dst.axes) for n in axis]
    yield winograd.get_transform(transform_line)(
        src.address, dst.address, table, width, *geometry, accumulates=accumulates
    )


@cache
def _estimate_winograd_growth(tap_count: int, has_two_taps: bool) -> NDArray[np.float64]:
    """How much larger than one product's each output's rounding error can be, for any one tap."""
    points = np.array([0, winograd.A, -winograd.A, winograd.B, -winograd.B])
    # Row i of the input transform is the Lagrange polynomial of point i.
    others = [np.delete(points, i) for i in range(5)]
    gains = [abs(np.poly(o) / np.prod(p - o)).sum() for p, o in zip(points, others, strict=True)]
    # Tap k reaches output j through each point to the power j + k, and at 5 through infinity too.
    by_power = np.linalg.norm(points ** np.arange(WINOGRAD_POINTS)[:, None] * gains, axis=1)
    by_power[5] = np.hypot(by_power[5], abs(np.poly(points)).sum())
    # The shorter the window, the more of the contributing inputs can lie outside it.
    margin, outputs = 1.25 if has_two_taps else 1.1, range(WINOGRAD_POINTS - tap_count + 1)
    return np.array([margin * by_power[j : j + tap_count].max() for j in outputs])


class FourierTransform(Transform):
    """Two real tiles are one complex one. A filter's point is (-imaginary, real, imaginary) of its
    conjugate spectrum, so the complex product is a real one with twice the terms and width.
    """

    parts, filter_parts = 2, 3
    filter_starts = (1, 0)

    def estimate_error_growth(self, run_length: float) -> NDArray[np.float64]:
        return np.array([16 + run_length])

    def view_points(self, address: Address, plane_stride: int, shape: Shape = ()) -> TileView:
        """Column-major, so that the pass along the columns accesses consecutive planes."""
        strides = get_row_major_strides(self.shape[::-1], plane_stride)[::-1]
        return TileView(address, list(zip(self.shape, strides, strict=True)))

    def emit_input_transform(
        self, schedule: Schedule, src: TileView, dst: TileView, table: Offsets, width: int
    ) -> Program:
        tiles = make_table(*_get_tile_parts(table), table[:, 2], table[:, 2] + width)
        return self._emit(schedule, src, dst, tiles, width)

    def emit_filter_transform(
        self, schedule: Schedule, src: TileView, dst: TileView, table: Offsets, width: int
    ) -> Program:
        tiles = make_table(*_get_tile_parts(table), table[:, 2] + width, table[:, 2])
        return self._emit(schedule, src, dst, tiles, width, negated_offset=2 * width)

    def emit_output_transform(
        self,
        schedule: Schedule,
        src: TileView,
        dst: TileView,
        table: Offsets,
        width: int,
        accumulates: bool = False,
    ) -> Program:
        tiles = make_table(table[:, 2] + width, table[:, 2], *_get_tile_parts(table)[::-1])
        src, dst = (TileView(view.address, view.axes[::-1]) for view in (src, dst))
        return self._emit(
            schedule, src, dst, tiles, width, is_inverse=True, accumulates=accumulates
        )

    def _emit(
        self,
        schedule: Schedule,
        src: TileView,
        dst: TileView,
        tiles: Offsets,
        width: int,
        is_inverse: bool = False,
        **last_pass: Any,
    ) -> Program:
        pair, sizes = 2 * self.lane_count, self.shape[::-1] if is_inverse else self.shape
        with schedule.reuse_scratch():
            line = schedule.reserve_scratch(pair * max(sizes))
            intermediate = schedule.reserve_scratch(pair * (self.point_count + max(sizes)))
        if len(sizes) == 1:
            passes = ORIGIN[:0], 0, *_make_pass(sizes[0], 1, 0, *src.axes[0], 0, *dst.axes[0])
        else:  # Rows, then columns.
            (row_count, row_stride), (column_count, column_stride) = src.axes[0], dst.axes[1]
            pitch = pair * (column_count | 1)
            passes = (
                *_make_pass(
                    sizes[1], row_count, row_stride, *src.axes[1], pitch, column_count, pair
                ),
                *_make_pass(
                    sizes[0], column_count, pair, row_count, pitch, column_stride, *dst.axes[0]
                ),
            )
        yield transform_tiles(
            src.address,
            dst.address,
            tiles,
            width,
            *passes,
            line,
            intermediate,
            divisor=self.point_count if is_inverse else 1,
            **last_pass,
        )


def _get_tile_parts(table: Offsets) -> tuple[Offsets, Offsets]:
    """A tile that is paired with itself has no imaginary part."""
    return table[:, 0], np.where(table[:, 1] == table[:, 0], ABSENT, table[:, 1])


def _make_pass(size: int, *geometry: int) -> tuple[Any, ...]:
    """The table of a pass, whose `geometry` is its fields before the size, and its twiddles."""
    plan, twiddles = _plan_fft(size)
    return np.array([*geometry, *plan]), twiddles


@cache
def _plan_fft(size: int) -> tuple[list[int], NDArray[np.float64]]:
    radices: list[int] = []
    for radix in (4, 2, 3):
        while size // prod(radices) % radix == 0:
            radices.append(radix)
    frequencies = np.arange(size).reshape(radices[::-1]).T.ravel()  # In digit-reversed order.
    roots = np.exp(-2j * np.pi * np.arange(size) / size)
    return [size, radices[-1], *frequencies[:: radices[-1]].tolist()], roots.view(np.float64)


TRANSFORMS: dict[str, type[WinogradTransform | FourierTransform]] = {
    "winograd": WinogradTransform,
    "fft": FourierTransform,
}
