"""What the planner and the kernels assume of the processor. It imports no Numba."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from convdispatch.backend import get_vector_bits

CACHE_LINE_BYTES = 64
CYCLES_PER_SECOND = 2.6e9
MAX_LANES = 16
_PANEL_BYTES = 16 * 2**10

#: The working sets above which accesses start to miss each cache level. They are nominal, not
#: queried, because they affect the configuration and therefore the order of sums.
L1_BYTES, L2_BYTES, L3_BYTES = 60e3, 400e3, 2e6


def get_lane_count(dtype: np.dtype[Any]) -> int:
    return get_vector_bits() // (8 * dtype.itemsize)


@cache
def _has_32_registers() -> bool:
    return get_vector_bits() == 512 or platform.machine().lower() in ("arm64", "aarch64")


@cache
def get_register_tiles(vectorize_groups: bool) -> dict[int, int]:
    """The micro-kernel's variants, widest first: `mr` rows for each count of `nr` vectors."""
    if _has_32_registers():
        return {4: 6, 3: 6, 2: 8, 1: 9 if vectorize_groups else 8}
    return {2: 6, 1: 9 if vectorize_groups else 6}


def iter_panels(vector_count: int, vectorize_groups: bool) -> Iterator[tuple[int, int, int]]:
    """Cover `vector_count` vectors with register tiles, as `(mr, nr, panel_count)`."""
    for nr, mr in get_register_tiles(vectorize_groups).items():
        panel_count, vector_count = divmod(vector_count, nr)
        if panel_count:
            yield mr, nr, panel_count


def get_panel_depth() -> int:
    """The rows of the widest panel that fit in half of a first-level cache."""
    return _PANEL_BYTES * 8 // (get_vector_bits() * max(get_register_tiles(False)))


def get_remainder_mr(mr: int, nr: int) -> int:
    """The rows that the micro-kernel computes in a last tile that needs no more than these."""
    return min(mr, 3) if nr == 1 or mr <= 3 else mr // 2


def get_planar_tile(dst_channels: int) -> tuple[int, int]:
    """The register tile `(mr, nr)` whose rows are a few destination channels."""
    # With 16 registers, (3, 4) would spill a sum: its inputs and one weight take five more.
    tiles = [(1, 8), (3, 8), (6, 4)] if _has_32_registers() else [(1, 8), (3, 3), (6, 2)]
    return next((tile for tile in tiles if tile[0] >= dst_channels), tiles[-1])


def get_sliding_mr() -> int:
    """The outputs in a tile of the sliding-window kernel. Each takes two registers."""
    return 8 if _has_32_registers() else 7


#: The outputs in a depthwise register tile. With 7 taps and an input they fill 16 registers.
DEPTHWISE_MR = 8


@cache
def pair_columns(taps: int, stride: int, is_transposed: bool) -> list[list[tuple[int, int]]]:
    """For each source column of a depthwise tile, the `(output, tap)` pairs that use it."""
    if is_transposed:
        columns = range(-((taps - 1) // stride), DEPTHWISE_MR // stride)
        pairs = [[(column * stride + tap, tap) for tap in range(taps)] for column in columns]
        return [[pair for pair in each if 0 <= pair[0] < DEPTHWISE_MR] for each in pairs]
    return [
        [(i, column - i * stride) for i in range(DEPTHWISE_MR) if 0 <= column - i * stride < taps]
        for column in range((DEPTHWISE_MR - 1) * stride + taps)
    ]
