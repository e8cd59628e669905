"""Stencil kernels: one filter over one plane, vectorized along its rows.

    dst[row, x] = bias + sum over columns c and taps t of
        src[columns[c] + (row + t) * tap_stride + x] * weights[columns[c] + t * weight_stride]

A register tile is `mr` rows of `nr` vectors. Each row of inputs is loaded once for all the rows of
the tile that read it. A separable filter is one such pass for each axis, over a block in cache.
"""

from __future__ import annotations

from functools import cache

from .jit import Kernel, inlined
from .simd import (
    Table,
    Values,
    broadcast,
    get_lane_count,
    load,
    load_first,
    stack_alloc,
    store,
    store_first,
    zeros,
)

#: In place of a source offset: the row or element is zero padding.
ZERO_PADDING = -(2**62)


@Kernel
def pack_padded_rows(
    src: Values, dst: Values, rows: Table, start: int, count: int, edges: Table, width: int
) -> None:
    """Copy `count` elements of each row to position `start` of a row of `width`, and pad it.

    `rows` has pairs of offsets in `src` and `dst`, and `edges` has such pairs within a row.
    """
    lanes = get_lane_count(dst)
    for i in range(0, len(rows), 2):
        target = dst + rows[i + 1]
        if rows[i] == ZERO_PADDING:
            for x in range(0, width, lanes):
                store(target + x, zeros(dst))
            continue
        source, x = src + rows[i], 0
        while x + 4 * lanes <= count:
            for v in range(4):
                store(target + (start + x + v * lanes), load(source + (x + v * lanes)))
            x += 4 * lanes
        for tail in range(x, count, lanes):
            store(target + (start + tail), load_first(source + tail, count - tail))
        for j in range(0, len(edges), 2):
            if edges[j] == ZERO_PADDING:
                target[edges[j + 1]] = 0
            else:
                target[edges[j + 1]] = source[edges[j]]


@inlined
def _accumulate_row(
    sums: Values, src: Values, weight: Values, weight_stride: int, first: int, stop: int, nr: int
) -> None:
    """Add one row of inputs to the tile's rows `first:stop`; `weight` is that of row 0."""
    lanes = get_lane_count(sums)
    for row in range(first, stop):
        factor = broadcast(weight + -row * weight_stride)
        for v in range(nr):
            total = sums + (row * nr + v) * lanes
            store(total, load(src + v * lanes) * factor + load(total))


@cache
def get_stencil(mr: int, nr: int) -> Kernel:
    """`mr` is 1 or 4. With 4, `tap_count` must be at least 3."""
    tile_size = mr * nr

    def stencil(
        src: Values,
        dst: Values,
        weights: Values,
        lines: Table,
        width: int,
        columns: Table,
        tap_count: int,
        tap_stride: int,
        weight_stride: int,
        dst_stride: int,
        bias: Values,
        adds_bias: int,
    ) -> None:
        """A row of `lines` has a line of tiles' offsets in `src` and `dst`, and its row count.

        A row of `columns` has offsets in `src` and `weights`. `dst` may be `src` if no tap reads
        further along a row.
        """
        lanes, sums = get_lane_count(src), stack_alloc(src, tile_size)
        partial = stack_alloc(src, tile_size)  # Indexed by variables, so it stays in memory.
        offset = broadcast(bias) if adds_bias else zeros(src)
        for line in range(0, len(lines), 3):
            for x in range(0, width, nr * lanes):
                for i in range(tile_size):
                    store(sums + i * lanes, zeros(src))
                for column in range(0, len(columns), 2):
                    inputs = src + (lines[line] + columns[column] + x)
                    weight = weights + columns[column + 1]
                    if mr > 1:
                        for rows in range(1, 4):
                            _accumulate_row(sums, inputs, weight, weight_stride, 0, rows, nr)
                            inputs, weight = inputs + tap_stride, weight + weight_stride
                    for _ in range(tap_count - mr + 1):
                        _accumulate_row(sums, inputs, weight, weight_stride, 0, mr, nr)
                        inputs, weight = inputs + tap_stride, weight + weight_stride
                    if mr > 1:
                        for first in range(1, 4):
                            _accumulate_row(sums, inputs, weight, weight_stride, first, mr, nr)
                            inputs, weight = inputs + tap_stride, weight + weight_stride

                target, row_count = dst + (lines[line + 1] + x), lines[line + 2]
                if row_count == mr and x + nr * lanes <= width:
                    for i in range(tile_size):
                        value = load(sums + i * lanes) + offset
                        store(target + (i // nr * dst_stride + i % nr * lanes), value)
                else:
                    for i in range(tile_size):
                        store(partial + i * lanes, load(sums + i * lanes) + offset)
                    for row in range(row_count):
                        for start in range(0, min(width - x, nr * lanes), lanes):
                            value = load(partial + (row * nr * lanes + start))
                            store_first(
                                target + (row * dst_stride + start), value, width - x - start
                            )

    return Kernel(stencil)
