"""Overlap-save's transforms for one channel of up to three axes, on the compiled tile FFT."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from convdispatch.backend import Array, FftPass, PassTransforms, Shape, memoize

from ...hardware import get_lane_count
from ...kernels.tile_fft import TILE_WORDS, correlate_tiles
from ...runtime.addresses import BIAS, OUT, A, B
from ...runtime.memory import allocate_aligned
from ...runtime.program import Schedule
from ..offsets import Offsets, make_grid, make_range
from .fft_engine import ThreadedFftEngine


class TileFftEngine(ThreadedFftEngine):
    def create_transforms(self, plan: FftPass) -> PassTransforms:
        return _TileTransforms(plan, self)


class _TileTransforms(PassTransforms):
    """Spectra are `(G, 2 * prod(points))`, in the kernel's own order."""

    def transform_filters(self, filters: Array) -> Array:
        dtype, group_count, size = filters.dtype, len(filters), prod(self.points)
        # The last tile stays zero, and is the imaginary part of every other.
        tiles = np.zeros((group_count + 1, *self.points), dtype)
        taps = tuple(slice(0, axis.span, axis.dilation) for axis in self.axes)
        np.divide(filters[:, 0, 0], size, out=tiles[:-1, *taps])
        pairs = np.zeros((group_count, 1 + 2 * TILE_WORDS), np.int64)
        pairs[:, 0], pairs[:, 1] = make_range(group_count, 2 * size), make_range(group_count, size)
        pairs[:, 1 + TILE_WORDS] = group_count * size
        strides = _get_outer_strides(self.points, _get_strides(tiles)[1:])
        spectra = allocate_aligned(2 * size * group_count, dtype).reshape(group_count, -1)
        _get_schedule(self.points, dtype, True).run(
            tiles, spectra, tiles, _make_jobs(strides * 2, pairs)
        )
        return spectra

    def correlate(self, region: Array, filter_spectra: Array, result: Array) -> None:
        if region.strides[-1] != region.itemsize:
            region = np.ascontiguousarray(region)
        steps = tuple(axis.stride for axis in self.axes)
        size = tuple((n - 1) * step + 1 for n, step in zip(result.shape[3:], steps, strict=True))
        dense = result
        if size != result.shape[3:] or result.strides[-1] != result.itemsize:
            dense = np.empty((*result.shape[:3], *size), result.dtype)
        strides = map(_get_strides, (region, filter_spectra, dense))
        jobs = _get_jobs(self.points, tuple(self.tile_steps), dense.shape, *strides)
        _get_schedule(self.points, region.dtype, False).run(region, filter_spectra, dense, jobs)
        if dense is not result:
            result[...] = dense[:, :, :, *(slice(0, None, step) for step in steps)]


def _get_strides(array: Array) -> Shape:
    return tuple(stride // array.itemsize for stride in array.strides)


def _get_tile_shape(points: Shape) -> Shape:
    """The planes, rows and width of a tile. A signal is folded into a nearly square one."""
    if len(points) > 1:
        return (1, *points)[-3:]
    row_count = 1 << (points[0].bit_length() - 1) // 2
    return 1, row_count, points[0] // row_count


def _get_outer_strides(points: Shape, strides: Shape) -> Shape:
    """The strides between the planes and the rows of a tile."""
    return (0, *strides)[-3:-1] if len(points) > 1 else (0, _get_tile_shape(points)[2])


def _make_jobs(header: Shape, pairs: Offsets) -> Offsets:
    """A table whose length precedes it."""
    return np.concatenate([[len(header) + pairs.size], header, pairs.ravel()], dtype=np.int64)[1:]


@memoize(lambda jobs: jobs.nbytes)
def _get_jobs(
    points: Shape,
    tile_steps: Shape,
    shape: Shape,
    src_strides: Shape,
    spectra_strides: Shape,
    dst_strides: Shape,
) -> Offsets:
    """The jobs for a result of `shape`, at stride 1. Only tiles of one group form a pair."""
    sample_count, group_count, _, *size = shape
    starts = [np.arange(0, n, step) for n, step in zip(size, tile_steps, strict=True)]
    tile_count = sample_count * prod(map(len, starts))
    tiles = np.zeros((group_count, tile_count + tile_count % 2, TILE_WORDS), np.int64)
    for column, strides in enumerate((src_strides, dst_strides)):
        along = (start * stride for start, stride in zip(starts, strides[3:], strict=True))
        offsets = make_grid(
            make_range(group_count, strides[1]), make_range(sample_count, strides[0]), *along
        )
        tiles[:, :tile_count, column] = offsets.reshape(group_count, -1)
    by_axis = zip(size, starts, tile_steps, points, strict=True)
    counts = np.meshgrid(
        *(np.minimum(n - start, min(step, limit)) for n, start, step, limit in by_axis),
        indexing="ij",
    )
    if len(points) == 1:
        counts = -(-counts[0] // _get_tile_shape(points)[2]), counts[0]
    tiles[:, :tile_count, 2] = 1
    tiles[:, :tile_count, -len(counts) :] = np.tile(
        np.reshape(counts, (len(counts), -1)).T, (sample_count, 1)
    )
    tiles[:, tile_count:, 0] = tiles[:, :1, 0]  # A partner for an odd tile, with no outputs.
    spectra = make_range(group_count, spectra_strides[0]).repeat(tiles.shape[1] // 2)
    header = _get_outer_strides(points, src_strides[3:]) + _get_outer_strides(
        points, dst_strides[3:]
    )
    return _make_jobs(header, np.column_stack([spectra, tiles.reshape(-1, 2 * TILE_WORDS)]))


@memoize(lambda schedule: schedule.nbytes)
def _get_schedule(points: Shape, dtype: np.dtype[Any], writes_spectra: bool) -> Schedule:
    """One task, for the calling thread. Its jobs come in place of a bias."""
    (plane_count, row_count, width), lanes = _get_tile_shape(points), get_lane_count(dtype)
    element, twiddles = 2 * lanes, [np.ones(1, complex)]

    def add_stages(size: int, run: int) -> list[Shape]:
        stages: list[Shape] = []
        for radix in _list_radices(size):
            stages.append((radix, size // radix * run, run, 2 * sum(map(len, twiddles))))
            turns = np.outer(range(size // radix), range(1, radix)) / size
            twiddles.append(np.exp(-2j * np.pi * turns).ravel())
            size //= radix
        return stages

    strip_stages = add_stages(plane_count, row_count * element) + add_stages(row_count, element)
    line_stages = add_stages(width, element)
    schedule = Schedule(dtype, 0, {BIAS: "int64"})
    instruction = correlate_tiles(
        A,
        B,
        OUT,
        jobs=BIAS,
        tile=schedule.reserve_scratch((plane_count * row_count + 1) * 2 * width),
        line=schedule.reserve_scratch(width * element),
        plane_count=plane_count,
        row_count=row_count,
        width=width,
        strip_stages=np.array(strip_stages),
        line_stages=np.array(line_stages),
        twiddles=np.concatenate(twiddles).view(float),
        fold_twiddles=_make_fold_twiddles(row_count, width, lanes) if len(points) == 1 else 0,
        is_folded=len(points) == 1,
        writes_spectra=writes_spectra,
    )
    schedule.add_stage(schedule.make_invocations([[schedule.add_program([instruction])]]))
    return schedule


def _list_radices(size: int) -> list[int]:
    """Radix 4 comes last, as the last stage needs no twiddle factors."""
    twos = (size & -size).bit_length() - 1
    return [3] * (size % 3 == 0) + [2] * (twos % 2) + [4] * (twos // 2)


def _make_fold_twiddles(row_count: int, width: int, lanes: int) -> Array:
    """For each row and column of a folded signal, in the order of the lines' elements."""
    radices = _list_radices(row_count)
    frequencies = make_grid(
        *(make_range(radix, prod(radices[:i])) for i, radix in enumerate(radices))
    )
    angles = (
        frequencies.reshape(-1, 1, lanes)
        * make_range(width)[:, None]
        * (-2 * np.pi / (row_count * width))
    )
    return np.stack([np.cos(angles), np.sin(angles)], 2)
