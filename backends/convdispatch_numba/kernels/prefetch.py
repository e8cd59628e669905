"""Software prefetching, interleaved with the arithmetic so that the next copy hits the cache.

A thread's scratch starts with a cursor for each array: a base address, and the start and end of
the remaining part of a table of byte offsets. Compute kernels advance them a few lines at a time.
"""

from .jit import Kernel, inlined
from .simd import Table, cast_to_table, get_address, prefetch

WORDS_PER_CURSOR = 3
CURSOR_WORDS = 4 * WORDS_PER_CURSOR
#: About the rate at which one core can read cache lines from memory.
_MULTIPLY_ADDS_PER_LINE = 16


@Kernel
def enqueue_prefetch(cursor: Table, base: int, byte_offsets: Table) -> None:
    cursor[0], cursor[1] = base, get_address(byte_offsets)
    cursor[2] = get_address(byte_offsets + len(byte_offsets))


@inlined
def prefetch_pending(cursors: Table, multiply_adds: int) -> None:
    """Prefetch as many lines as arrive during `multiply_adds` vector multiply-adds."""
    budget = multiply_adds // _MULTIPLY_ADDS_PER_LINE + 1
    for index in range(CURSOR_WORDS - WORDS_PER_CURSOR, -1, -WORDS_PER_CURSOR):
        cursor = cursors + index
        count = min((cursor[2] - cursor[1]) >> 3, budget)
        if count > 0:
            offsets = cast_to_table(cursor[1])
            for i in range(count):
                prefetch(cast_to_table(cursor[0] + offsets[i]))
            cursor[1] += 8 * count
            budget -= count
