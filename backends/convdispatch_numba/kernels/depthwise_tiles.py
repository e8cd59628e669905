"""The register tiles of in-place depthwise convolution: a sliding window along one axis.

    y[i] = sum over k of x[i*stride + k] * w[k],    for i in range(DEPTHWISE_MR)

Every `x[c]` and `y[i]` is a vector. Each `x[c]` is loaded once and meets every tap that reads it,
so the loop is bound by multiply-adds or by memory. A tile's table has the offset of each of its
outputs in `dst`, and then of each column in `src`, so padding and dilation need no variant. A
negative offset marks padding, or an output beyond the end.

The layouts differ in how they load a column: `load_column(address, masks)` is a primitive.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..hardware import CACHE_LINE_BYTES, DEPTHWISE_MR, pair_columns
from .jit import inlined
from .simd import (
    INT64,
    Table,
    Values,
    cast_to_table,
    get_address,
    get_lane_count,
    load,
    prefetch,
    returns_none,
    stack_alloc,
    store,
    zeros,
)

_PREFETCH_DISTANCE = 1024


@inlined
def prefetch_vectors(start: Values, count: int) -> None:
    """Prefetch `count` consecutive vectors, a fixed distance past `start`.

    Tiles read and write across the order of memory, which hardware prefetchers do not follow. So
    each prefetches, in order, as much of what follows as it consumes.
    """
    first = get_address(start + _PREFETCH_DISTANCE)
    size_bytes = get_address(start + count * get_lane_count(start)) - get_address(start)
    for offset in range(0, size_bytes, CACHE_LINE_BYTES):
        prefetch(cast_to_table(first + offset))


def count_tile_words(taps: int, stride: int, is_transposed: bool) -> int:
    return DEPTHWISE_MR + len(pair_columns(taps, stride, is_transposed))


def make_output_accumulator(
    taps: int, stride: int, is_transposed: bool, load_column: Any, load_weight: Any
) -> Any:
    """A primitive that adds to a tile's outputs. LLVM does not unroll a loop nest of this size."""
    columns = pair_columns(taps, stride, is_transposed)

    @returns_none
    def accumulate_outputs(
        builder: Any, sums: Any, src: Any, masks: Any, tile: Any, weights: Any, tap_stride: Any
    ) -> None:
        lanes, flags = load(builder, sums).type.count, ["contract"]
        totals = [builder.gep(sums, [INT64(i * lanes)]) for i in range(DEPTHWISE_MR)]
        offsets = [builder.mul(tap_stride, INT64(tap)) for tap in range(taps)]
        factors = [load_weight(builder, builder.gep(weights, [offset])) for offset in offsets]
        for column, pairs in enumerate(columns, DEPTHWISE_MR):
            offset = builder.load(builder.gep(tile, [INT64(column)]))
            with builder.if_then(builder.icmp_signed(">=", offset, INT64(0)), likely=True):
                value = load_column(builder, builder.gep(src, [offset]), masks)
                for i, tap in pairs:
                    product = builder.fmul(value, factors[tap], flags=flags)
                    total = builder.fadd(product, load(builder, totals[i]), flags=flags)
                    store(builder, totals[i], total)

    return accumulate_outputs


def make_tap_accumulator(
    taps: int, stride: int, load_column: Any, load_grad: Any
) -> Callable[..., None]:
    """A function that adds a tile's kernel gradient to the vectors at `partial`."""
    overlap = max(taps - stride, 0)

    @inlined
    def accumulate_taps(
        partial: Values,
        tap_stride: int,
        src: Values,
        masks: Any,
        dst: Values,
        grad_masks: Any,
        tile: Table,
    ) -> None:
        lanes, columns, zero = get_lane_count(partial), tile + DEPTHWISE_MR, zeros(partial)
        sums, window = stack_alloc(partial, taps), stack_alloc(partial, taps)
        for k in range(taps):
            store(sums + k * lanes, zero)
        # Slot `k + stride` of the window holds what the next output multiplies with tap `k`.
        for k in range(overlap):
            value = load_column(src + columns[k], masks) if columns[k] >= 0 else zero
            store(window + (k + stride) * lanes, value)
        for i in range(DEPTHWISE_MR):
            if tile[i] < 0:
                break
            grad = load_grad(dst + tile[i], grad_masks)
            for k in range(taps):
                if k < overlap:
                    value = load(window + (k + stride) * lanes)
                else:
                    offset = columns[i * stride + k]
                    value = load_column(src + offset, masks) if offset >= 0 else zero
                store(window + k * lanes, value)
                store(sums + k * lanes, grad * value + load(sums + k * lanes))
        for k in range(taps):
            total = partial + k * tap_stride
            store(total, load(total) + load(sums + k * lanes))

    return accumulate_taps
