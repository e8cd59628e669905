"""Winograd's minimal filtering F(7 - r, r), at the six points 0, ±A, ±B and infinity.

A kernel of `r` taps, from 2 to 5, and a tile of `7 - r` outputs take six products per axis where
the direct sum takes up to twelve (Lavin and Gray, "Fast Algorithms for Convolutional Neural
Networks", 2016):

    result = transform_output(transform_filter(kernel) * transform_input(inputs))

The products at each point are one GEMM: M is the tiles, N the destination channels and K the source
channels. The filter transform evaluates a polynomial at each point, and the output transform is its
transpose. The same three give a kernel gradient, with the tile of gradients as the filter. Channels
are in the lanes, and a tile's intermediate result between its two passes is on the stack.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from .jit import Kernel, inlined
from .simd import Table, Values, Vector, get_lane_count, load, stack_alloc, store, zeros

#: These points halve the rounding error of the usual 1 and 2.
A, B = 0.625, 1.5
AA, BB = A * A, B * B
#: Each point's Lagrange denominator, folded into `transform_input`.
SCALE_0, SCALE_A, SCALE_B = 1 / (AA * BB), 1 / (2 * AA * (AA - BB)), 1 / (2 * BB * (BB - AA))


@inlined
def transform_input(
    src: Values,
    src_stride: int,
    _src_count: int,
    dst: Values,
    dst_stride: int,
    _dst_count: int,
    _accumulates: int,
) -> None:
    """Multiply by the coefficients of x(x² - A²)(x² - B²), less each point's own factor."""
    d0, d1, d2 = load(src), load(src + src_stride), load(src + 2 * src_stride)
    d3, d4, d5 = load(src + 3 * src_stride), load(src + 4 * src_stride), load(src + 5 * src_stride)
    store(dst, (d4 - d2 * (AA + BB)) * SCALE_0 + d0)
    even, odd = (d4 - d2 * BB) * SCALE_A, d3 - d1 * BB
    store(dst + dst_stride, even + odd * (A * SCALE_A))
    store(dst + 2 * dst_stride, even - odd * (A * SCALE_A))
    even, odd = (d4 - d2 * AA) * SCALE_B, d3 - d1 * AA
    store(dst + 3 * dst_stride, even + odd * (B * SCALE_B))
    store(dst + 4 * dst_stride, even - odd * (B * SCALE_B))
    store(dst + 5 * dst_stride, d1 * (AA * BB) + (d5 - d3 * (AA + BB)))


@inlined
def transform_filter(
    src: Values,
    src_stride: int,
    count: int,
    dst: Values,
    dst_stride: int,
    _dst_count: int,
    _accumulates: int,
) -> None:
    g0 = load(src)
    even_a, even_b, odd_a, odd_b = g0, g0, zeros(src), zeros(src)
    if count > 1:
        odd_a = odd_b = load(src + src_stride)
    if count > 2:
        g2 = load(src + 2 * src_stride)
        even_a, even_b = g2 * AA + g0, g2 * BB + g0
    if count > 3:
        g3 = load(src + 3 * src_stride)
        odd_a, odd_b = g3 * AA + odd_a, g3 * BB + odd_b
    if count > 4:
        g4 = load(src + 4 * src_stride)
        even_a, even_b = g4 * (AA * AA) + even_a, g4 * (BB * BB) + even_b
    store(dst, g0)
    store(dst + dst_stride, even_a + odd_a * A)
    store(dst + 2 * dst_stride, even_a - odd_a * A)
    store(dst + 3 * dst_stride, even_b + odd_b * B)
    store(dst + 4 * dst_stride, even_b - odd_b * B)
    store(dst + 5 * dst_stride, load(src + (count - 1) * src_stride))


@inlined
def _store_result(dst: Values, value: Vector, accumulates: int) -> None:
    store(dst, value + load(dst) if accumulates else value)


@inlined
def transform_output(
    src: Values,
    src_stride: int,
    points: int,
    dst: Values,
    dst_stride: int,
    count: int,
    accumulates: int,
) -> None:
    """With 5 `points`, the one at infinity is left out: a kernel one tap short has none."""
    m1, m2 = load(src + src_stride), load(src + 2 * src_stride)
    m3, m4 = load(src + 3 * src_stride), load(src + 4 * src_stride)
    even_a, odd_a, even_b, odd_b = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    zero = zeros(src)
    infinity = load(src + 5 * src_stride) if points == 6 else zero
    _store_result(dst, load(src) + even_a + even_b, accumulates)
    if count > 1:
        _store_result(
            dst + dst_stride,
            odd_a * A + (odd_b * B + (infinity if count == 2 else zero)),
            accumulates,
        )
    if count > 2:
        _store_result(
            dst + 2 * dst_stride,
            even_a * AA + (even_b * BB + (infinity if count == 3 else zero)),
            accumulates,
        )
    if count > 3:
        last = infinity if count == 4 else zero
        _store_result(
            dst + 3 * dst_stride, odd_a * (A * AA) + (odd_b * (B * BB) + last), accumulates
        )
    if count > 4:
        _store_result(
            dst + 4 * dst_stride, even_a * (AA * AA) + (even_b * (BB * BB) + infinity), accumulates
        )


@cache
def get_transform(transform_line: Callable[..., None]) -> Kernel:
    """Run one of the three transforms on tiles of rows by columns. A single row has one pass."""
    # A side that is known to be all six points is unrolled.
    reads_points, writes_points = (
        transform_line is transform_input,
        transform_line is not transform_output,
    )

    def transform(
        src: Values,
        dst: Values,
        tiles: Table,
        width: int,
        src_rows: int,
        src_row_stride: int,
        src_columns: int,
        src_column_stride: int,
        dst_rows: int,
        dst_row_stride: int,
        dst_columns: int,
        dst_column_stride: int,
        accumulates: int,
    ) -> None:
        lanes, intermediate = get_lane_count(src), stack_alloc(src, 36)
        row = 6 * lanes
        is_single_row = src_rows == 1 and dst_rows == 1
        for tile in range(0, len(tiles), 2):
            for lane in range(0, width, lanes):
                src_tile, dst_tile = src + (tiles[tile] + lane), dst + (tiles[tile + 1] + lane)
                if is_single_row:
                    transform_line(
                        src_tile,
                        src_column_stride,
                        src_columns,
                        dst_tile,
                        dst_column_stride,
                        dst_columns,
                        accumulates,
                    )
                    continue
                for i in range(6 if reads_points else src_rows):
                    line, middle = src_tile + i * src_row_stride, intermediate + i * row
                    transform_line(
                        line,
                        src_column_stride,
                        src_columns,
                        middle,
                        lanes,
                        dst_columns,
                        0 * accumulates,
                    )
                for j in range(6 if writes_points else dst_columns):
                    middle, line = intermediate + j * lanes, dst_tile + j * dst_column_stride
                    transform_line(
                        middle, row, src_rows, line, dst_row_stride, dst_rows, accumulates
                    )

    return Kernel(transform)
