"""Packing: moving values between the user's arrays and scratch.

In the channel-blocked layout a position's channels are consecutive vectors. `gather_channels` and
`scatter_channels` convert from and to a channels-first array by transposing square blocks in
registers, so every access is a whole vector. A row of their `chunks` is an offset in the user's
array, the count of consecutive positions there, and each position's offset in scratch.
"""

from __future__ import annotations

import numpy as np

from ..hardware import MAX_LANES
from .epilogue import broadcast_bias, load_bias
from .jit import Kernel
from .pooling_lanes import select_if_nan
from .simd import (
    Table,
    Values,
    get_address,
    get_lane_count,
    load,
    load_first,
    prefetch,
    stack_alloc,
    store,
    store_first,
    transpose,
    zeros,
)

_PREFETCH_CHUNKS = 4
_ONE_ROW = np.zeros(1, np.int64)


@Kernel
def gather_channels(
    src: Values, packed: Values, chunks: Table, channel_count: int, channel_stride: int
) -> None:
    """Lanes past the last channel get zeros."""
    lanes, block = get_lane_count(src), stack_alloc(src, MAX_LANES)
    size = lanes + 2
    for first in range(0, channel_count, lanes):
        used = channel_count - first
        for index in range(0, len(chunks), size):
            row, count = src + (first * channel_stride + chunks[index]), chunks[index + 1]
            ahead = chunks[min(index + _PREFETCH_CHUNKS * size, len(chunks) - size)] - chunks[index]
            for lane in range(lanes):
                store(block + lane * lanes, zeros(src))
                if lane < used:
                    store(block + lane * lanes, load_first(row, count))
                    prefetch(row + ahead)
                    row = row + channel_stride
            transpose(block)
            for i in range(lanes - 1, -1, -1):
                store(packed + (first + chunks[index + 2 + i]), load(block + i * lanes))


@Kernel
def scatter_channels(
    dst: Values,
    packed: Values,
    chunks: Table,
    channel_count: int,
    channel_stride: int,
    bias: Values = 0,
) -> None:
    lanes, block = get_lane_count(dst), stack_alloc(dst, MAX_LANES)
    size = lanes + 2
    for first in range(0, channel_count, lanes):
        used = min(channel_count - first, lanes)
        addend = load_bias(bias, first, used)
        for index in range(0, len(chunks), size):
            for i in range(lanes):
                store(block + i * lanes, load(packed + (first + chunks[index + 2 + i])) + addend)
            transpose(block)
            row, count = dst + (first * channel_stride + chunks[index]), chunks[index + 1]
            ahead = chunks[min(index + _PREFETCH_CHUNKS * size, len(chunks) - size)] - chunks[index]
            for lane in range(lanes):
                if lane < used:
                    store_first(row, load(block + lane * lanes), count)
                    prefetch(row + ahead)
                    row = row + channel_stride


@Kernel
def copy_rows(
    src: Values, dst: Values, pairs: Table, count: int, bias: Values = 0, fills_vector: int = False
) -> None:
    """Copy `count` values for each pair of offsets. If it `fills_vector`, zeros follow them."""
    lanes, has_bias = get_lane_count(src), get_address(bias) != 0
    whole = count - count % lanes
    for index in range(0, len(pairs), 2):
        src_row, dst_row = src + pairs[index], dst + pairs[index + 1]
        for i in range(0, whole, lanes):
            store(
                dst_row + i, load(src_row + i) + load(bias + i) if has_bias else load(src_row + i)
            )
        if whole < count:
            rest = load_first(src_row + whole, count - whole)
            if has_bias:
                rest = rest + load_bias(bias, whole, count - whole)
            store_first(dst_row + whole, rest, lanes if fills_vector else count - whole)


@Kernel
def clear_rows(dst: Values, offsets: Table, count: int) -> None:
    """Zero `count` values at each offset."""
    for index in range(len(offsets)):
        for i in range(0, count, get_lane_count(dst)):
            store_first(dst + (offsets[index] + i), zeros(dst), count - i)


@Kernel
def sum_partials(
    partials: Values, total: Values, count: int, starts: Table, rows: Table = _ONE_ROW
) -> None:
    """Sum `rows` of `count` values over all `starts`, in order and with Kahan's compensation."""
    for row in range(len(rows)):
        for i in range(rows[row], rows[row] + count, get_lane_count(partials)):
            plain = value = load(partials + (starts[0] + i))
            error = zeros(partials)
            for index in range(1, len(starts)):
                term = load(partials + (starts[index] + i))
                plain, term = plain + term, term - error
                error, value = (value + term) - value - term, value + term
            # Compensation would turn an infinity into NaN.
            store(total + i, select_if_nan(value, plain, value))


@Kernel
def copy_runs(
    src: Values,
    dst: Values,
    runs: Table,
    channel_count: int,
    src_stride: int,
    dst_stride: int,
    src_channel_stride: int,
    dst_channel_stride: int,
    bias: Values = 0,
    accumulates: int = False,
) -> None:
    """Copy planes without transposing. A row of `runs` is the two offsets and a count."""
    lanes = get_lane_count(src)
    for channel in range(channel_count):
        addend = broadcast_bias(bias, channel)
        for index in range(0, len(runs), 3):
            src_run = src + (channel * src_channel_stride + runs[index])
            dst_run, count = dst + (channel * dst_channel_stride + runs[index + 1]), runs[index + 2]
            if src_stride == 1 and dst_stride == 1:
                whole = 0 if accumulates else count - count % lanes
                for i in range(0, whole, lanes):
                    store(dst_run + i, load(src_run + i) + addend)
                for i in range(whole, count, lanes):
                    value = load_first(src_run + i, count - i) + addend
                    if accumulates:
                        value = value + load_first(dst_run + i, count - i)
                    store_first(dst_run + i, value, count - i)
            else:
                for i in range(count):
                    scalar = src_run[i * src_stride]
                    if get_address(bias):
                        scalar += bias[channel]
                    if accumulates:
                        scalar += dst_run[i * dst_stride]
                    dst_run[i * dst_stride] = scalar
