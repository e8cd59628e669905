"""Indirect GEMM: the one matrix micro-kernel, which does the multiplications of every algorithm.

For each entry `(a0, b0, c0)` of the batch, each row `m` and `nr` consecutive vectors:

    c[c0 + c_rows[m], :] = sum over k of a[a0 + a_rows[m] + a_terms[k]] * b[b0 + b_terms[k], :]

| caller                       | M                    | N                    | K                  |
|------------------------------|----------------------|----------------------|--------------------|
| channel-blocked              | outputs, or tiles    | destination channels | taps x channels    |
| channel-blocked, kernel_grad | taps x channels      | destination channels | outputs, or tiles  |
| in place, channels-last      | outputs              | destination channels | taps x channels    |
| planar, in place or packed   | destination channels | outputs              | channels x taps    |

Rows and terms are offset tables, so windows need no im2col copy (Dukhan, "The Indirect Convolution
Algorithm", 2019). A tile of `mr` rows by `nr` vectors stays in registers. K is processed in chunks,
which keeps a panel of `b` in the first-level cache and the running sums short. The rows of `c` must
not overlap.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from convdispatch.backend import get_vector_bits

from ..hardware import get_remainder_mr
from .jit import Kernel, inlined
from .prefetch import prefetch_pending
from .simd import (
    Table,
    Values,
    broadcast,
    cast_to_table,
    get_address,
    get_lane_count,
    load,
    prefetch,
    stack_alloc,
    store,
    zeros,
)

#: Rows are processed in blocks, whose results stay in cache from one chunk of K to the next.
_TILES_PER_BLOCK = 12
_MAX_TILE_SIZE = 24


def _make_tile_function(
    mr: int, nr: int, vectorize_groups: bool, prefetches: bool
) -> Callable[..., None]:
    """The tile's size is a constant of its function, so that LLVM keeps the sums in registers."""
    vector_bytes = get_vector_bits() // 8

    @inlined
    def compute_tile(
        a: Values,
        b: Values,
        c: Values,
        ahead: int,
        a_rows: Table,
        c_rows: Table,
        last_row: int,
        a_terms: Table,
        b_terms: Table,
        term_count: int,
        c_stride: int,
        accumulates: bool,
        bias: Values,
        adds_bias: bool,
        has_row_bias: int,
    ) -> None:
        """Rows beyond `last_row` repeat it, so that no loop has a branch."""
        lanes, sums = get_lane_count(a), stack_alloc(a, _MAX_TILE_SIZE)
        row_offsets = stack_alloc(a_rows, mr)
        for row in range(mr):
            row_offsets[row] = a_rows[min(row, last_row)]
        for i in range(mr * nr):
            store(sums + i * lanes, zeros(a))

        for k in range(term_count):
            lhs, rhs = a + a_terms[k], b + b_terms[k]
            if prefetches:
                prefetch(cast_to_table(ahead + k * vector_bytes))
            for row in range(mr):
                address = lhs + row_offsets[row]
                factor = load(address) if vectorize_groups else broadcast(address)
                for v in range(nr):
                    total = sums + (row * nr + v) * lanes
                    store(total, factor * load(rhs + v * lanes) + load(total))

        for row in range(mr):
            row_offsets[row] = c_rows[min(row, last_row)]
        if accumulates:
            for row in range(mr):
                for v in range(nr):
                    total = sums + (row * nr + v) * lanes
                    store(total, load(total) + load(c + (row_offsets[row] + v * c_stride)))
        if adds_bias and has_row_bias:
            for row in range(mr):
                for v in range(nr):
                    total = sums + (row * nr + v) * lanes
                    store(total, load(total) + broadcast(bias + min(row, last_row)))
        elif adds_bias:
            for row in range(mr):
                for v in range(nr):
                    total = sums + (row * nr + v) * lanes
                    store(total, load(total) + load(bias + v * c_stride))
        for row in range(mr):
            for v in range(nr):
                store(c + (row_offsets[row] + v * c_stride), load(sums + (row * nr + v) * lanes))

    return compute_tile


@cache
def get_igemm(mr: int, nr: int, vectorize_groups: bool) -> Kernel:
    """The kernel for one register tile. `a` has vectors if `vectorize_groups`, else scalars."""
    remainder_mr, block_rows = get_remainder_mr(mr, nr), _TILES_PER_BLOCK * mr
    # The prefetch also keeps LLVM from unrolling and reordering the loop, which would spill sums.
    prefetches = mr > 3 and (nr > 1 or not vectorize_groups)
    vector_bytes = get_vector_bits() // 8
    compute_tile, compute_remainder = (
        _make_tile_function(rows, nr, vectorize_groups, prefetches) for rows in (mr, remainder_mr)
    )

    def igemm(
        a: Values,
        b: Values,
        c: Values,
        batch: Table,
        a_rows: Table,
        c_rows: Table,
        a_terms: Table,
        b_terms: Table,
        c_stride: int,
        chunk_size: int,
        accumulates: int = False,
        bias: Values = 0,
        has_row_bias: int = False,
        src_ahead: int = 0,
        src_stop: int = 0,
        dst_ahead: int = 0,
        dst_stop: int = 0,
        cursors: Table = 0,
    ) -> None:
        """`bias`, unless it is 0, is indexed like a row of `c`, or by row if `has_row_bias`.

        The loop over K prefetches one vector per term: the addresses from `src_ahead` to
        `src_stop`, then from `dst_ahead` to `dst_stop`, and otherwise the next panel of `b`.
        """
        lanes, row_count, term_count = get_lane_count(a), len(a_rows), len(a_terms)
        entry = first_row = first = 0
        while entry < len(batch) and row_count and term_count:
            a0, b0, c0 = a + batch[entry], b + batch[entry + 1], c + batch[entry + 2]
            count = min(chunk_size, term_count - first)
            stop_row = (
                first_row + block_rows if first_row + 2 * block_rows <= row_count else row_count
            )
            adds_bias = get_address(bias) != 0 and first + count == term_count
            next_panel = get_address(b0 + (b_terms[first + count - 1] + nr * lanes))
            for top in range(first_row, stop_row, mr):
                prefetch_pending(cursors, count * mr * nr)
                ahead = next_panel
                if src_ahead < src_stop:
                    ahead, src_ahead = src_ahead, src_ahead + count * vector_bytes
                elif dst_ahead < dst_stop:
                    ahead, dst_ahead = dst_ahead, dst_ahead + count * vector_bytes
                rows = a_rows + top, c_rows + top, stop_row - top - 1
                terms = a_terms + first, b_terms + first, count
                tile_bias = bias + (top if has_row_bias else batch[entry + 2])
                epilogue = c_stride, accumulates + first > 0, tile_bias, adds_bias, has_row_bias
                arguments = (a0, b0, c0, ahead) + rows + terms + epilogue  # noqa: RUF005
                if stop_row - top > remainder_mr:
                    compute_tile(*arguments)
                else:
                    compute_remainder(*arguments)
                next_panel += count * vector_bytes

            # Advance to the next chunk, else block of rows, else entry of the batch.
            first += count
            if first == term_count:
                first, first_row = 0, stop_row
                if first_row == row_count:
                    first_row, entry = 0, entry + 3

    return Kernel(igemm)
