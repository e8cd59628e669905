"""Partial sums per channel over some samples and positions, read in place in either layout.

Each kernel reads memory once and in order, and writes one value per channel to `partial`.
"""

from __future__ import annotations

from .jit import Kernel
from .pooling_lanes import reduce_sum
from .simd import (
    Values,
    get_lane_count,
    load,
    load_first,
    prefetch,
    stack_alloc,
    store,
    store_first,
    zeros,
)

_ROWS_PER_PASS = _RUNNING_SUMS = 8
_PREFETCH_VALUES = 512


@Kernel
def sum_rows(images: Values, partial: Values, row_count: int, channel_count: int) -> None:
    """Channels-last. `partial` is padded to whole vectors."""
    lanes = get_lane_count(images)
    for channel in range(0, channel_count, lanes):
        store(partial + channel, zeros(images))
    for first in range(0, row_count, _ROWS_PER_PASS):
        rows, count = images + first * channel_count, row_count - first
        ahead = rows + (_ROWS_PER_PASS * channel_count + _PREFETCH_VALUES)
        for channel in range(0, channel_count, lanes):
            total = zeros(images)
            # A last, partial vector runs into the next row, which a last pass does not have.
            if count > _ROWS_PER_PASS and channel_count >= lanes:
                for row in range(_ROWS_PER_PASS):
                    total = total + load(rows + (row * channel_count + channel))
                    prefetch(ahead + (channel * _ROWS_PER_PASS + row * lanes))
            else:
                for row in range(min(count, _ROWS_PER_PASS)):
                    start = rows + (row * channel_count + channel)
                    total = total + load_first(start, channel_count - channel)
            store(partial + channel, load(partial + channel) + total)


@Kernel
def sum_planes(
    images: Values,
    partial: Values,
    size: int,
    channel_count: int,
    channel_stride: int,
    sample_count: int,
    sample_stride: int,
) -> None:
    """Channels-first: `size` consecutive values of each channel of each sample."""
    lanes, sums = get_lane_count(images), stack_alloc(images, _RUNNING_SUMS)
    whole = size - size % (_RUNNING_SUMS * lanes)
    for channel in range(channel_count):
        total = zeros(images)
        for i in range(_RUNNING_SUMS):
            store(sums + i * lanes, total)
        for sample in range(sample_count):
            first = images + (sample * sample_stride + channel * channel_stride)
            for start in range(0, whole, _RUNNING_SUMS * lanes):
                for i in range(_RUNNING_SUMS):
                    store(
                        sums + i * lanes, load(sums + i * lanes) + load(first + (start + i * lanes))
                    )
                    if i % 2:
                        prefetch(first + (start + i * lanes + _PREFETCH_VALUES))
            for start in range(whole, size, lanes):
                total = total + load_first(first + start, size - start)
        for i in range(_RUNNING_SUMS):
            total = total + load(sums + i * lanes)
        store_first(partial + channel, reduce_sum(total), 1)
