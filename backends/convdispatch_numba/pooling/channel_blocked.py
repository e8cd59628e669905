"""The instructions that pool one cache block with a plane in table lane, one axis indices a time.

Packed images are `(*spatial, width)`. The last axis is pooled first, so that chaining table axis's
argmax finds the first one in row-major order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from convdispatch.backend import Array, Axis, Problem, ceil_div

from ..kernels import pack, pooling
from ..kernels.jit import Instruction
from ..runtime.addresses import INDEX, OUT, A, Address, B
from .blocks import BlockRun, compute_offsets


class LaneLayout(NamedTuple):
    """A packed pixel holds `size` values, which have these strides in `x` and `y`."""

    size: int
    x_stride: int
    y_stride: int


class BlockProgram:
    """The program for the first block of `runs`. It uses scratch up to `scratch_end`."""

    def __init__(
        self,
        problem: Problem,
        runs: Sequence[BlockRun],
        layout: LaneLayout,
        lane_count: int,
        scratch: Address,
    ) -> None:
        self.problem, self.runs, self.layout, self.lane_count = problem, runs, layout, lane_count
        self.axes = [run.axis for run in runs]
        self.width = ceil_div(layout.size, lane_count) * lane_count
        self.spare, self.scratch_end = scratch, scratch + self.width
        #: `sizes[i]` is the image whose axes from `i` on are pooled: `y` first, and `x` last.
        self.sizes = [
            tuple(a.input_size if i < first else a.output_size for i, a in enumerate(self.axes))
            for first in range(problem.rank + 1)
        ]
        self.instructions = list(getattr(self, f"_emit_{problem.operation}")())

    def _emit_max_pool(self) -> Iterator[Instruction]:
        x = self._reserve_images()
        yield self._emit_copy(A, x[-1], "x")
        yield from self._emit_maxima(x, down_to=0)
        yield self._emit_copy(OUT, x[0], "y")

    def _emit_max_pool_grad(self) -> Iterator[Instruction]:
        x, dx = self._reserve_images(), self._reserve_images()
        yield self._emit_copy(B, x[-1], "x")
        yield from self._emit_maxima(x, down_to=1)
        yield self._emit_copy(A, dx[0], "y")
        for i in range(len(self.axes)):
            yield pack.clear_rows(dx[i + 1], np.zeros(1, int), prod(self.sizes[i + 1]) * self.width)
            for windows in self._iter_windows(i):
                yield pooling.scatter_to_argmax(x[i + 1], dx[i + 1], dx[i], *windows)
        yield self._emit_copy(OUT, dx[-1], "x")

    def _emit_max_pool_gather(self) -> Iterator[Instruction]:
        x, dx = self._reserve_images(), self._reserve_images()
        yield self._emit_copy(B, x[-1], "x")
        yield self._emit_copy(A, dx[-1], "x")
        yield from self._emit_gather(x, dx)
        yield self._emit_copy(OUT, dx[0], "y")

    def _emit_max_pool_argmax(self) -> Iterator[Instruction]:
        """Gather from an image that holds each pixel's index, as the bits of an integer."""
        problem, layout = self.problem, self.layout
        x, indices = self._reserve_images(), self._reserve_images()
        pixels = compute_offsets(list(map(range, self.sizes[-1])), problem.input_size)
        bits = pixels.astype(f"i{problem.dtype.itemsize}").view(problem.dtype)
        yield self._emit_copy(A, x[-1], "x")
        yield pooling.broadcast_pixels(bits, indices[-1], pixels.size, self.width)
        yield from self._emit_gather(x, indices)
        yield self._emit_copy(OUT, x[0], "y")
        targets = compute_offsets(list(map(range, self.sizes[0])), problem.output_size).ravel()
        targets *= problem.in_channels if problem.channels_last else 1
        pairs = np.stack([self.width * np.arange(len(targets)), targets], -1)
        shift = 0 if problem.channels_last else layout.x_stride % prod(problem.input_size)
        yield pooling.store_indices(
            indices[0], B, pairs, layout.size, layout.y_stride, origin=INDEX, shift=shift
        )

    def _emit_gather(self, x: list[Address], dx: list[Address]) -> Iterator[Instruction]:
        for i in reversed(range(len(self.axes))):
            for windows in self._iter_windows(i):
                yield pooling.gather_at_argmax(x[i + 1], x[i], dx[i + 1], dx[i], *windows)

    def _emit_avg_pool(self) -> Iterator[Instruction]:
        x = self._reserve_images()
        yield self._emit_copy(A, x[-1], "x")
        for i in reversed(range(len(self.axes))):
            yield from (
                pooling.compute_sums(x[i + 1], x[i], *windows) for windows in self._iter_windows(i)
            )
        yield self._emit_division(x[0])
        yield self._emit_copy(OUT, x[0], "y")

    def _emit_avg_pool_grad(self) -> Iterator[Instruction]:
        dx = self._reserve_images()
        yield self._emit_copy(A, dx[0], "y")
        yield self._emit_division(dx[0])
        for i in range(len(self.axes)):
            yield from (
                pooling.compute_sums(dx[i], dx[i + 1], *table) for table in self._iter_dependents(i)
            )
        yield self._emit_copy(OUT, dx[-1], "x")

    def _emit_maxima(self, x: list[Address], down_to: int) -> Iterator[Instruction]:
        for i in reversed(range(down_to, len(self.axes))):
            yield from (
                pooling.compute_maxima(x[i + 1], x[i], *windows)
                for windows in self._iter_windows(i)
            )

    def _emit_division(self, y: Address) -> Instruction:
        counts = [
            run.axis.taps_within(low - run.input_starts[0], high - run.input_starts[0])
            for run, (low, high) in zip(self.runs, self.problem.counted, strict=True)
        ]
        divisors = np.repeat(reduce(np.multiply.outer, counts), self.width // self.lane_count)
        return pooling.divide(y, self.lane_count * np.arange(divisors.size), divisors.astype(float))

    def _reserve_images(self) -> list[Address]:
        """Reserve scratch for an image of table of `sizes`."""
        addresses = []
        for size in self.sizes:
            addresses.append(self.scratch_end)
            self.scratch_end += prod(size) * self.width
        return addresses

    def _iter_windows(self, i: int) -> Iterator[tuple[Array, int, int]]:
        """The inputs of table output on axis `i`."""
        axis = self.axes[i]
        origins = np.arange(axis.output_size) * axis.stride - axis.before
        first = np.where(origins < 0, origins % axis.dilation, origins)
        taps = axis.taps_within(0, axis.input_size)
        return self._iter_tables(i, axis.input_size, first, taps, axis.dilation)

    def _iter_dependents(self, i: int) -> Iterator[tuple[Array, int, int]]:
        """The outputs that read table input on axis `i`."""
        axis = self.axes[i]
        first, taps = _find_dependents(axis)
        stride = axis.dilation // gcd(axis.dilation, axis.stride)
        return self._iter_tables(i, axis.output_size, first, taps, stride)

    def _iter_tables(
        self, i: int, source_length: int, first: Array, taps: Array, stride: int
    ) -> Iterator[tuple[Array, int, int]]:
        """The kernels' `windows`, `taps` and `stride`, for table number of taps on axis `i`."""
        outer, inner = prod(self.sizes[i][:i]), prod(self.sizes[i][i + 1 :]) * self.width
        lines, across = np.arange(outer)[:, None, None], np.arange(0, inner, self.lane_count)
        for count in np.unique(taps):
            results = np.flatnonzero(taps == count)[:, None]
            sources = (lines * source_length + first[results]) * inner + across
            targets = (lines * len(taps) + results) * inner + across
            yield np.stack([sources, targets], axis=-1), count, stride * inner

    def _emit_copy(self, array: Address, packed: Address, role: str) -> Instruction:
        """Pack an operand that is shaped like `role`, or unpack the result."""
        problem, count, is_result = self.problem, self.layout.size, array == OUT
        whole, size = (problem.input_size, self.sizes[-1])
        if role == "y":
            whole, size = problem.output_size, self.sizes[0]
        ranges = [range(n) for n in size]
        if is_result and role == "x":
            ranges = [run.owned for run in self.runs]
        array_offsets, packed_offsets = (
            compute_offsets(ranges, whole).ravel(),
            compute_offsets(ranges, size).ravel() * self.width,
        )
        if problem.channels_last:
            array_offsets = array_offsets * problem.in_channels
            if is_result:
                return pack.copy_rows(
                    packed, array, np.stack([packed_offsets, array_offsets], -1), count
                )
            return pack.copy_rows(
                array,
                packed,
                np.stack([array_offsets, packed_offsets], -1),
                count,
                fills_vector=True,
            )
        chunks = _build_chunks(
            array_offsets, packed_offsets, self.lane_count, self.spare.offset - packed.offset
        )
        stride = self.layout.y_stride if role == "y" else self.layout.x_stride
        if is_result:
            return pack.scatter_channels(array, packed, chunks, count, stride)
        return pack.gather_channels(array, packed, chunks, count, stride)


def _find_dependents(axis: Axis) -> tuple[Array, Array]:
    """For table input, the first output that reads it, and how many do."""
    first, count = np.zeros((2, axis.input_size), np.int64)
    for output in reversed(range(axis.output_size)):
        origin = output * axis.stride - axis.before
        start = origin % axis.dilation if origin < 0 else origin
        inputs = slice(start, origin + axis.span, axis.dilation)
        first[inputs] = output
        count[inputs] += 1
    return first, count


def _build_chunks(
    array_offsets: Array, packed_offsets: Array, lane_count: int, spare: int
) -> Array:
    """The table of `gather` and `scatter`. A short chunk's last values go to `spare`."""
    indices = np.arange(len(array_offsets))
    run_starts = np.maximum.accumulate(indices * (np.diff(array_offsets, prepend=-2) != 1))
    starts = np.flatnonzero((indices - run_starts) % lane_count == 0)
    counts, lanes = np.diff(starts, append=len(array_offsets)), np.arange(lane_count)
    packed = packed_offsets.take(starts[:, None] + lanes, mode="clip")
    packed[lanes >= counts[:, None]] = spare
    return np.column_stack([array_offsets[starts], counts, packed])
