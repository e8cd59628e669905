"""The tables of `kernels.sliding_window`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..hardware import get_sliding_mr
from ..kernels.sliding_window import CHUNK_TERMS, get_sliding_window
from ..planning.polyphase import Phase, PolyphaseAxis
from ..runtime.addresses import PREFETCH_CURSORS, Address
from .offsets import Offsets, Program, make_range, make_table


class SlidingAxis(NamedTuple):
    """The axis that the window slides along, with `length` outputs. Strides are in elements."""

    axis: PolyphaseAxis
    phase: Phase
    length: int
    src_stride: int
    dst_stride: int


def count_overrun(axis: PolyphaseAxis) -> int:
    """The positions past a block's last one that a tile may read."""
    return get_sliding_mr() * max(axis.split_components(phase)[1] for phase in axis.phases)


def emit_sliding_window(
    operands: tuple[Address, Address, Address],
    sliding: SlidingAxis,
    lines: Offsets,
    terms: tuple[Offsets, Offsets],
    *,
    vectorize_groups: bool,
    bias: Address | None = None,
) -> Program:
    """Compute lines of outputs along the `sliding` axis.

    Args:
        lines: For each line, its offsets in the source and the destination, and its lane count.
        terms: Each term's offsets in the window and the weights, with the sliding taps last.
    """
    mr, (window, weights) = get_sliding_mr(), terms
    components, tap_stride = sliding.axis.split_components(sliding.phase)
    chunks = [c[i : i + CHUNK_TERMS] for c in components for i in range(0, len(c), CHUNK_TERMS)]
    firsts, counts = [taps[0] for taps in chunks], [len(taps) for taps in chunks]
    longest = max(chunks, key=len)

    starts = make_range(sliding.length)
    starts = starts[starts % (mr * tap_stride) < tap_stride]
    row_counts = -((starts - sliding.length) // tap_stride)
    in_line = make_table(starts * sliding.src_stride, starts * sliding.dst_stride, row_counts, 0)
    tiles = (np.insert(lines, 2, 0, axis=1)[:, None] + in_line).reshape(-1, 4)
    yield get_sliding_window(mr)(
        *operands,
        tiles=tiles[tiles[:, 0].argsort()],
        components=np.stack(np.broadcast_arrays(window[:, firsts], weights[:, firsts], counts), -1),
        a_stride=tap_stride * sliding.src_stride,
        b_stride=weights[0, longest[1 % len(longest)]] - weights[0, longest[0]],
        c_stride=tap_stride * sliding.dst_stride,
        vectorize_groups=vectorize_groups,
        cursors=PREFETCH_CURSORS,
        bias=bias or 0,
    )
