"""A sliding-window correlation for one destination channel, where GEMM loads once per product.

    c[m * c_stride] = sum over components and taps t of a[(m + t) * a_stride] * b[t * b_stride]

M is `mr` outputs along one axis, N is one vector of groups or of positions on another axis, and K
is the taps of all polyphase components. The inputs rotate through registers as the taps of the
sliding axis advance, so each is loaded once for `mr` products.
"""

from __future__ import annotations

from functools import cache

from .epilogue import broadcast_bias
from .jit import Kernel
from .prefetch import prefetch_pending
from .simd import (
    Table,
    Values,
    broadcast,
    get_lane_count,
    load,
    stack_alloc,
    store,
    store_first,
    zeros,
)

#: The running sums are added to the totals after about this many terms.
CHUNK_TERMS = 48


@cache
def get_sliding_window(mr: int) -> Kernel:
    def sliding_window(
        a: Values,
        b: Values,
        c: Values,
        tiles: Table,
        components: Table,
        a_stride: int,
        b_stride: int,
        c_stride: int,
        vectorize_groups: int,
        cursors: Table,
        bias: Values = 0,
    ) -> None:
        """A row of `tiles` is offsets in `a` and `c`, and the counts of rows and lanes to store.
        A row of `components` is offsets in `a` and `b`, and a count of taps.
        """
        lanes = get_lane_count(a)
        totals, sums, inputs = stack_alloc(a, mr), stack_alloc(a, mr), stack_alloc(a, mr)
        for tile in range(0, len(tiles), 4):
            for row in range(mr):
                store(totals + row * lanes, zeros(a))
                store(sums + row * lanes, zeros(a))
            chunk_terms = total_terms = 0
            for index in range(0, len(components), 3):
                lhs, rhs = a + (tiles[tile] + components[index]), b + components[index + 1]
                for row in range(mr - 1):
                    store(inputs + row * lanes, load(lhs))
                    lhs = lhs + a_stride
                # The inputs are a ring buffer, so one rotation is unrolled with no register moves.
                for remaining in range(components[index + 2], 0, -mr):
                    for tap in range(mr):
                        if tap < remaining:
                            store(inputs + (tap + mr - 1) % mr * lanes, load(lhs))
                            weight = load(rhs) if vectorize_groups else broadcast(rhs)
                            for row in range(mr):
                                value = load(inputs + (tap + row) % mr * lanes)
                                total = sums + row * lanes
                                store(total, value * weight + load(total))
                            lhs, rhs = lhs + a_stride, rhs + b_stride

                chunk_terms += components[index + 2]
                if chunk_terms >= CHUNK_TERMS:
                    for row in range(mr):
                        offset = row * lanes
                        store(totals + offset, load(totals + offset) + load(sums + offset))
                        store(sums + offset, zeros(a))
                    total_terms, chunk_terms = total_terms + chunk_terms, 0

            prefetch_pending(cursors, (total_terms + chunk_terms + 16) * 2 * mr)
            addend, dst = broadcast_bias(bias, 0), c + tiles[tile + 1]
            for row in range(mr):
                if row < tiles[tile + 2]:
                    value = load(totals + row * lanes) + load(sums + row * lanes) + addend
                    store_first(dst + row * c_stride, value, tiles[tile + 3])

    return Kernel(sliding_window)
