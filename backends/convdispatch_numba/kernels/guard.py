"""The guard's kernels: separable sliding maxima of magnitudes, and the test of each output.

Magnitudes have one value per packed position, or one vector if each lane is a group. The maximum
over channels is taken first, so the rest costs nothing per channel.
"""

from __future__ import annotations

from ..hardware import MAX_LANES
from .jit import Kernel
from .pooling_lanes import select_if_equal
from .simd import (
    Table,
    Values,
    any_greater,
    broadcast,
    get_lane_count,
    load,
    magnitude,
    max_abs,
    stack_alloc,
    store,
    transpose,
    zeros,
)


@Kernel
def measure_magnitudes(
    packed: Values,
    magnitudes: Values,
    position_count: int,
    pitch: int,
    width: int,
    vectorize_groups: int,
) -> None:
    """Each position's largest magnitude over a group's channels."""
    lanes, block = get_lane_count(packed), stack_alloc(packed, MAX_LANES)
    for first in range(0, position_count, lanes):
        largest = magnitudes + first * lanes if vectorize_groups else block
        for i in range(lanes):
            position, value = packed + min(first + i, position_count - 1) * pitch, zeros(packed)
            for offset in range(0, width, lanes):
                value = max_abs(value, magnitude(load(position + offset)))
            store(largest + i * lanes, value)
        if not vectorize_groups:
            transpose(block)
            value = zeros(packed)
            for i in range(lanes):
                value = max_abs(value, load(block + i * lanes))
            store(magnitudes + first, value)


@Kernel
def compute_sliding_maxima(src: Values, dst: Values, count: int, offsets: Table) -> None:
    """The largest `src[i + offset]` for each `i`. No offset is negative, so it works in place."""
    for i in range(0, count, get_lane_count(src)):
        value = zeros(src)
        for k in range(len(offsets)):
            value = max_abs(value, load(src + (i + offsets[k])))
        store(dst + i, value)


@Kernel
def classify_outputs(
    magnitudes: Values,
    window_maxima: Values,
    tiles: Table,
    tile_offsets: Table,
    outputs: Table,
    limits: Values,
    direct_src: Table,
    direct_dst: Table,
    zero_dst: Table,
    vectorize_groups: int,
) -> None:
    """List the outputs that need the direct sum, and those whose windows are all zeros.

    A row of `tiles` is the origins of two tiles that are transformed together, and the end of
    their rows of `outputs`. A row of `outputs` is a window's offset among the magnitudes, in the
    packed source and in the packed destination, and the index of its ratio. `limits` is the largest
    safe magnitude, the smallest, and then the largest safe ratios of a tile to a window.
    """
    direct_count = zero_count = start = 0
    zero = zeros(magnitudes)
    for index in range(0, len(tiles), 3):
        tile = zero
        for side in range(1 + (tiles[index + 1] != tiles[index])):
            for k in range(len(tile_offsets)):
                address = magnitudes + (tiles[index + side] + tile_offsets[k])
                tile = max_abs(tile, load(address) if vectorize_groups else broadcast(address))
        is_extreme = any_greater(tile, broadcast(limits))
        for output in range(start, tiles[index + 2], 4):
            address = window_maxima + outputs[output]
            window = load(address) if vectorize_groups else broadcast(address)
            normal = max_abs(window - broadcast(limits + 1), zero)
            ratio = broadcast(limits + (2 + outputs[output + 3]))
            if is_extreme or any_greater(tile, normal * ratio):
                if any_greater(window, zero):
                    direct_src[direct_count] = outputs[output + 1]
                    direct_dst[direct_count] = outputs[output + 2]
                    direct_count += 1
                else:
                    zero_dst[zero_count] = outputs[output + 2]
                    zero_count += 1
        start = tiles[index + 2]
    direct_src[-1], direct_dst[-1], zero_dst[-1] = direct_count, direct_count, zero_count


@Kernel
def check_range(
    values: Values, rows: Table, group_size: int, width: int, limits: Values, flag: Table
) -> None:
    """Set `flag` if a column's largest magnitude in a group of rows is not 0 or within `limits`."""
    zero, lower = zeros(values), broadcast(limits)
    for first in range(0, len(rows), group_size):
        for column in range(0, width, get_lane_count(values)):
            largest = zero
            for index in range(first, min(first + group_size, len(rows))):
                largest = max_abs(largest, magnitude(load(values + (rows[index] + column))))
            if any_greater(largest, broadcast(limits + 1)):
                flag[0] = 1
            if any_greater(lower, select_if_equal(largest, zero, lower, largest)):
                flag[0] = 1
