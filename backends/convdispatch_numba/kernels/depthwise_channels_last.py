"""Depthwise convolution in place on channels-last images, with consecutive channels in the lanes.

The tiles of `depthwise_tiles` slide along the last axis, and nothing but the weights is packed, as
`(vectors, taps, lanes)`. If the channels do not fill the last vector, it overlaps the one before,
so no access is masked. The other tables are:

    lines    for each index of the leading axes: its `dst` offset, then `src`'s for each kernel row
    blocks   for each task: the start and stop of its lines, of its tiles and of its vectors
"""

from __future__ import annotations

from functools import cache
from typing import Any

from ..hardware import DEPTHWISE_MR
from .depthwise_tiles import (
    count_tile_words,
    make_output_accumulator,
    make_tap_accumulator,
    prefetch_vectors,
)
from .jit import Kernel
from .simd import (
    Table,
    Values,
    get_lane_count,
    load,
    returns_vector,
    stack_alloc,
    store,
    zeros,
)

_BLOCK_WORDS = 6


@returns_vector
def _load_unmasked(builder: Any, address: Any, _: Any) -> Any:
    return load(builder, address)


@cache
def get_convolve(taps: int, stride: int, is_transposed: bool) -> Kernel:
    """The forward pass or the input gradient, for `taps` and `stride` on the last axis."""
    accumulate = make_output_accumulator(taps, stride, is_transposed, _load_unmasked, load)
    tile_words = count_tile_words(taps, stride, is_transposed)
    src_width = DEPTHWISE_MR // stride if is_transposed else DEPTHWISE_MR * stride

    def convolve(
        src: Values,
        dst: Values,
        weights: Values,
        bias: Values,
        lines: Table,
        tiles: Table,
        blocks: Table,
        block_index: int,
        row_count: int,
        channel_count: int,
        prefetches: int,
    ) -> None:
        lanes, sums = get_lane_count(weights), stack_alloc(weights, DEPTHWISE_MR)
        block = blocks + block_index * _BLOCK_WORDS
        for line_index in range(block[0], block[1]):
            line = lines + line_index * (1 + row_count)
            dst_line = dst + line[0]
            for tile_index in range(block[2], block[3]):
                tile = tiles + tile_index * tile_words
                for vector in range(block[4], block[5]):
                    channel = min(vector * lanes, channel_count - lanes)
                    ahead = (tile_index + 1) * channel_count + channel
                    for i in range(DEPTHWISE_MR):
                        store(sums + i * lanes, zeros(weights))
                    for row in range(row_count):
                        if line[1 + row] < 0:
                            continue
                        src_row = src + line[1 + row]
                        first_tap = weights + (vector * row_count + row) * taps * lanes
                        accumulate(sums, src_row + channel, 0, tile, first_tap, lanes)
                        is_first_use = (row if is_transposed else row_count - 1 - row) < stride
                        if prefetches and is_first_use:
                            prefetch_vectors(src_row + ahead * src_width, src_width)
                    addend = load(bias + channel)
                    for i in range(DEPTHWISE_MR):
                        if tile[i] >= 0:
                            store(dst_line + (channel + tile[i]), load(sums + i * lanes) + addend)
                    if prefetches:
                        prefetch_vectors(dst_line + ahead * DEPTHWISE_MR, DEPTHWISE_MR)

    return Kernel(convolve)


@cache
def get_kernel_grad(taps: int, stride: int) -> Kernel:
    """One block's partial sums, in the layout of the weights. `dst` is the gradient of `y`."""
    accumulate = make_tap_accumulator(taps, stride, _load_unmasked, _load_unmasked)
    tile_words, src_width = count_tile_words(taps, stride, False), DEPTHWISE_MR * stride

    def kernel_grad(
        src: Values,
        dst: Values,
        partial: Values,
        lines: Table,
        tiles: Table,
        blocks: Table,
        block_index: int,
        row_count: int,
        channel_count: int,
        prefetches: int,
    ) -> None:
        lanes, block = get_lane_count(partial), blocks + block_index * _BLOCK_WORDS
        for index in range(block[4] * row_count * taps, block[5] * row_count * taps):
            store(partial + index * lanes, zeros(partial))
        for line_index in range(block[0], block[1]):
            line = lines + line_index * (1 + row_count)
            dst_line = dst + line[0]
            for tile_index in range(block[2], block[3]):
                tile = tiles + tile_index * tile_words
                for vector in range(block[4], block[5]):
                    channel = min(vector * lanes, channel_count - lanes)
                    ahead = (tile_index + 1) * channel_count + channel
                    if prefetches:
                        prefetch_vectors(dst_line + ahead * DEPTHWISE_MR, DEPTHWISE_MR)
                    for row in range(row_count):
                        if line[1 + row] < 0:
                            continue
                        src_row = src + line[1 + row]
                        if prefetches and row_count - 1 - row < stride:
                            prefetch_vectors(src_row + ahead * src_width, src_width)
                        first_tap = partial + (vector * row_count + row) * taps * lanes
                        accumulate(
                            first_tap, lanes, src_row + channel, 0, dst_line + channel, 0, tile
                        )

    return Kernel(kernel_grad)
