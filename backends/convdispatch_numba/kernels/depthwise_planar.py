"""Depthwise convolution in place on channels-first images, with a row's positions in the lanes.

The tiles of `depthwise_tiles` slide down the second-to-last axis, once for each tap of the last.
Masked loads keep padding and the neighbouring rows out, and weights are broadcast from `w`, so
nothing is packed. A stride of 2 on the last axis takes the even lanes of two vectors, and its
transpose interleaves two phases. The other tables are:

    lines    for each index of the leading axes: its `dst` offset, then `src`'s for each kernel row
    strips   for each vector of a row: its `dst` offset, its length, its mask and its terms in
             phase 0; then for each term the `src` offset, the tap and two masks
    blocks   for each task: the start and stop of its samples, lines, tiles and channels

A mask is an offset into `masks`, whose vectors are negative in the lanes to load. A tile size is
the number of values in the rows of one tile, or 0 for no prefetching.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from ..compilation.conversions import decode, get_bit_width
from ..hardware import DEPTHWISE_MR
from .depthwise_tiles import (
    count_tile_words,
    make_output_accumulator,
    make_tap_accumulator,
    prefetch_vectors,
)
from .jit import Kernel, inlined
from .pooling_lanes import reduce_sum
from .simd import (
    INT32,
    INT64,
    Table,
    Values,
    Vector,
    broadcast,
    build_masked_access,
    call_intrinsic,
    get_lane_count,
    ir,
    load,
    returns_pair,
    returns_vector,
    shuffle_lanes,
    stack_alloc,
    store,
    store_first,
    zeros,
)

_BLOCK_WORDS, _HEADER_WORDS, _TERM_WORDS = 8, 4, 4


def _build_masked_load(builder: Any, pointer: Any, mask: Any) -> Any:
    suffix, address, _ = build_masked_access(builder, pointer, INT64(0))
    stored, integers = address.type.pointee, ir.IntType(get_bit_width(mask.type.element))
    bits = builder.bitcast(mask, ir.VectorType(integers, stored.count))
    arguments = address, INT32(1), builder.icmp_signed("<", bits, bits.type(None)), stored(None)
    raw = call_intrinsic(builder, f"llvm.masked.load.{suffix}", stored, *arguments)
    return decode(builder, pointer, raw)


@returns_vector
def _load_masked(builder: Any, pointer: Any, masks: Any) -> Any:
    return _build_masked_load(builder, pointer, builder.extract_value(masks, 0))


@returns_vector
def _load_even_lanes(builder: Any, pointer: Any, masks: Any) -> Any:
    """Every other value of two consecutive vectors."""
    low = _load_masked(builder, pointer, masks)
    second = builder.gep(pointer, [INT64(low.type.count)])
    high = _build_masked_load(builder, second, builder.extract_value(masks, 1))
    return shuffle_lanes(builder, low, high, list(range(0, 2 * low.type.count, 2)))


@returns_pair
def _interleave(builder: Any, even: Any, odd: Any) -> Any:
    """Two consecutive vectors whose values alternate between `even` and `odd`."""
    count = even.type.count
    order = [lane + side for lane in range(count) for side in (0, count)]
    pair = ir.ArrayType(even.type, 2)(None)
    for i, half in enumerate((order[:count], order[count:])):
        pair = builder.insert_value(pair, shuffle_lanes(builder, even, odd, half), i)
    return pair


@inlined
def _load_masks(masks: Values, term: Table) -> tuple[Vector, Vector]:
    return load(masks + term[2]), load(masks + term[3])


@cache
def get_convolve(taps: int, stride: int, lane_stride: int, is_transposed: bool) -> Kernel:
    """The forward pass or the input gradient. `lane_stride` is the last axis's stride."""
    phase_count = lane_stride if is_transposed else 1
    load_column = _load_even_lanes if lane_stride > phase_count else _load_masked
    accumulate = make_output_accumulator(taps, stride, is_transposed, load_column, broadcast)
    tile_words = count_tile_words(taps, stride, is_transposed)
    src_vectors = DEPTHWISE_MR // stride if is_transposed else DEPTHWISE_MR * stride * lane_stride
    dst_vectors = DEPTHWISE_MR * phase_count

    @inlined
    def convolve_strip(
        src: Values,
        dst: Values,
        weights: Values,
        addend: Vector,
        masks: Values,
        line: Table,
        tile: Table,
        strip: Table,
        row_count: int,
        term_count: int,
    ) -> None:
        lanes, length = get_lane_count(masks), strip[1]
        sums, first_phase = stack_alloc(masks, DEPTHWISE_MR), stack_alloc(masks, DEPTHWISE_MR)
        for phase in range(phase_count):
            for i in range(DEPTHWISE_MR):
                if phase:
                    store(first_phase + i * lanes, load(sums + i * lanes) + addend)
                store(sums + i * lanes, zeros(masks))
            for row in range(row_count):
                if line[1 + row] < 0:
                    continue
                for index in range(strip[3] if phase else 0, term_count if phase else strip[3]):
                    term = strip + (_HEADER_WORDS + index * _TERM_WORDS)
                    first_tap = weights + (row * taps * term_count + term[1])
                    column = src + (line[1 + row] + term[0])
                    accumulate(sums, column, _load_masks(masks, term), tile, first_tap, term_count)
        start = dst + (line[0] + strip[0])
        for i in range(DEPTHWISE_MR):
            if tile[i] >= 0:
                value = load(sums + i * lanes) + addend
                if phase_count == 2:
                    value, second = _interleave(load(first_phase + i * lanes), value)
                    if length > lanes:
                        store_first(start + (tile[i] + lanes), second, length - lanes)
                store_first(start + tile[i], value, length)

    def convolve(
        src: Values,
        dst: Values,
        w: Values,
        bias: Values,
        masks: Values,
        lines: Table,
        tiles: Table,
        strips: Table,
        blocks: Table,
        block_index: int,
        row_count: int,
        term_count: int,
        channel_count: int,
        src_plane_size: int,
        dst_plane_size: int,
        src_tile_size: int,
        dst_tile_size: int,
    ) -> None:
        block, strip_words = (
            blocks + block_index * _BLOCK_WORDS,
            _HEADER_WORDS + term_count * _TERM_WORDS,
        )
        lanes, strip_count = get_lane_count(masks), len(strips) // strip_words
        for sample in range(block[0], block[1]):
            for channel in range(block[6], block[7]):
                plane, addend = sample * channel_count + channel, broadcast(bias + channel)
                planes = src + plane * src_plane_size, dst + plane * dst_plane_size
                weights = w + channel * row_count * taps * term_count
                for line_index in range(block[2], block[3]):
                    line = lines + line_index * (1 + row_count)
                    for tile_index in range(block[4], block[5]):
                        tile = tiles + tile_index * tile_words
                        for strip_index in range(strip_count):
                            if src_tile_size:
                                ahead = strip_index * lanes
                                src_ahead = (tile_index + 1) * src_tile_size + ahead * src_vectors
                                dst_ahead = (tile_index + 1) * dst_tile_size + ahead * dst_vectors
                                prefetch_vectors(planes[0] + src_ahead, src_vectors)
                                prefetch_vectors(planes[1] + dst_ahead, dst_vectors)
                            convolve_strip(
                                planes[0],
                                planes[1],
                                weights,
                                addend,
                                masks,
                                line,
                                tile,
                                strips + strip_index * strip_words,
                                row_count,
                                term_count,
                            )

    return Kernel(convolve)


@cache
def get_kernel_grad(taps: int, stride: int, lane_stride: int) -> Kernel:
    """One block's partial sums, in the layout of `w`. `dst` is the gradient of `y`."""
    load_column = _load_even_lanes if lane_stride == 2 else _load_masked
    accumulate = make_tap_accumulator(taps, stride, load_column, _load_masked)
    tile_words = count_tile_words(taps, stride, False)
    src_vectors, dst_vectors = DEPTHWISE_MR * stride * lane_stride, DEPTHWISE_MR

    @inlined
    def accumulate_strip(
        src: Values,
        dst: Values,
        sums: Values,
        masks: Values,
        line: Table,
        tile: Table,
        strip: Table,
        row_count: int,
        term_count: int,
    ) -> None:
        lanes, grad, grad_mask = (
            get_lane_count(sums),
            dst + (line[0] + strip[0]),
            load(masks + strip[2]),
        )
        for row in range(row_count):
            if line[1 + row] < 0:
                continue
            for index in range(term_count):
                term = strip + (_HEADER_WORDS + index * _TERM_WORDS)
                first_tap = sums + (row * taps * term_count + index) * lanes
                column, column_masks = src + (line[1 + row] + term[0]), _load_masks(masks, term)
                accumulate(
                    first_tap, term_count * lanes, column, column_masks, grad, (grad_mask,), tile
                )

    def kernel_grad(
        src: Values,
        dst: Values,
        partial: Values,
        sums: Values,
        masks: Values,
        lines: Table,
        tiles: Table,
        strips: Table,
        blocks: Table,
        block_index: int,
        row_count: int,
        term_count: int,
        channel_count: int,
        src_plane_size: int,
        dst_plane_size: int,
        src_tile_size: int,
        dst_tile_size: int,
    ) -> None:
        """`sums` is scratch for one vector per tap."""
        block, strip_words = (
            blocks + block_index * _BLOCK_WORDS,
            _HEADER_WORDS + term_count * _TERM_WORDS,
        )
        lanes, tap_count = get_lane_count(sums), row_count * taps * term_count
        strip_count = len(strips) // strip_words
        for channel in range(block[6], block[7]):
            for tap in range(tap_count):
                store(sums + tap * lanes, zeros(sums))
            for sample in range(block[0], block[1]):
                plane = sample * channel_count + channel
                planes = src + plane * src_plane_size, dst + plane * dst_plane_size
                for line_index in range(block[2], block[3]):
                    line = lines + line_index * (1 + row_count)
                    for tile_index in range(block[4], block[5]):
                        tile = tiles + tile_index * tile_words
                        for strip_index in range(strip_count):
                            if src_tile_size:
                                ahead = strip_index * lanes
                                src_ahead = (tile_index + 1) * src_tile_size + ahead * src_vectors
                                dst_ahead = (tile_index + 1) * dst_tile_size + ahead * dst_vectors
                                prefetch_vectors(planes[0] + src_ahead, src_vectors)
                                prefetch_vectors(planes[1] + dst_ahead, dst_vectors)
                            accumulate_strip(
                                planes[0],
                                planes[1],
                                sums,
                                masks,
                                line,
                                tile,
                                strips + strip_index * strip_words,
                                row_count,
                                term_count,
                            )
            for tap in range(tap_count):
                store_first(
                    partial + (channel * tap_count + tap), reduce_sum(load(sums + tap * lanes)), 1
                )

    return Kernel(kernel_grad)


@cache
def get_pack_rows(lane_stride: int) -> Kernel:
    """The loads of `get_convolve`, stored for the matrix micro-kernel: im2col on the last axis."""
    load_column = _load_even_lanes if lane_stride == 2 else _load_masked

    def pack_rows(
        src: Values,
        packed: Values,
        masks: Values,
        strips: Table,
        src_rows: Table,
        first_row: int,
        packed_rows: Table,
        channel_count: int,
        src_plane_size: int,
        src_row_size: int,
        term_count: int,
        packed_plane_size: int,
    ) -> None:
        """Each channel and term has a packed plane. `src` points to row `first_row`.

        `src_rows` has the offset in its plane of each padded row, or a negative one for zeros.
        """
        planes = src + -first_row * src_row_size
        for channel in range(channel_count):
            for index in range(0, len(strips), _HEADER_WORDS + term_count * _TERM_WORDS):
                for tap in range(term_count):
                    term = strips + (index + _HEADER_WORDS + tap * _TERM_WORDS)
                    column, column_masks = (
                        planes + (channel * src_plane_size + term[0]),
                        _load_masks(masks, term),
                    )
                    target = packed + (
                        (channel * term_count + tap) * packed_plane_size + strips[index]
                    )
                    for row in range(len(packed_rows)):
                        offset = src_rows[first_row + row]
                        value = (
                            load_column(column + offset, column_masks)
                            if offset >= 0
                            else zeros(masks)
                        )
                        store(target + packed_rows[row], value)

    return Kernel(pack_rows)
