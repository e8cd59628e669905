"""Separable pooling: one axis per pass, on channel-blocked images with one plane in each lane.

Each kernel takes `windows`, a table of pairs: the offsets of a window's first tap and of its
result. All have `taps` taps that are `stride` apart. Padding is left out of the tables, so no load
is masked. Two and three taps are unrolled.
"""

from __future__ import annotations

import numpy as np

from .jit import Kernel, inlined
from .pooling_lanes import divide_lanes, load_bits, max_ignoring_nan, select_if_equal, select_if_nan
from .simd import (
    Table,
    Values,
    Vector,
    broadcast,
    get_lane_count,
    load,
    load_first,
    prefetch,
    store,
    store_first,
    zeros,
)

_SUM_BLOCK = 32
_PREFETCH_INDICES = 64


@inlined
def _find_window_maximum(first: Values, taps: int, stride: int) -> Vector:
    best = nans = load(first)
    for tap in range(1, taps):
        value = load(first + tap * stride)
        best, nans = max_ignoring_nan(best, value), select_if_nan(value, value, nans)
    return select_if_nan(nans, nans, best)


@inlined
def _select_if_argmax(value: Vector, best: Vector, then: Vector, otherwise: Vector) -> Vector:
    return select_if_nan(value, then, select_if_equal(value, best, then, otherwise))


@inlined
def _sum_window(first: Values, taps: int, stride: int) -> Vector:
    total = zeros(first)
    for tap in range(taps):
        total = total + load(first + tap * stride)
    return total


@inlined
def _sum_in_blocks(first: Values, taps: int, stride: int) -> Vector:
    """Sum in blocks of blocks, to keep the rounding error of a long window small."""
    if taps <= _SUM_BLOCK:
        return _sum_window(first, taps, stride)
    total = zeros(first)
    for start in range(0, taps, _SUM_BLOCK * _SUM_BLOCK):
        part = zeros(first)
        for tap in range(start, min(start + _SUM_BLOCK * _SUM_BLOCK, taps), _SUM_BLOCK):
            part = part + _sum_window(first + tap * stride, min(taps - tap, _SUM_BLOCK), stride)
        total = total + part
    return total


@inlined
def sum_consecutive(first: Values, size: int) -> Vector:
    """A vector whose lanes add up to the sum of `size` values."""
    lanes = get_lane_count(first)
    rest = load_first(first + size // lanes * lanes, size % lanes)
    return _sum_in_blocks(first, size // lanes, lanes) + rest


@inlined
def fill(first: Values, size: int, value: Vector) -> None:
    lanes, index = get_lane_count(first), 0
    while index + lanes < size:
        store(first + index, value)
        index += lanes
    store_first(first + index, value, size - index)


@inlined
def _compute_maxima(x: Values, y: Values, windows: Table, taps: int, stride: int) -> None:
    for index in range(0, len(windows), 2):
        store(y + windows[index + 1], _find_window_maximum(x + windows[index], taps, stride))


@Kernel
def compute_maxima(x: Values, y: Values, windows: Table, taps: int, stride: int) -> None:
    if taps == 2:
        _compute_maxima(x, y, windows, 2, stride)
    elif taps == 3:
        _compute_maxima(x, y, windows, 3, stride)
    else:
        _compute_maxima(x, y, windows, taps, stride)


@inlined
def _compute_sums(x: Values, y: Values, windows: Table, taps: int, stride: int) -> None:
    for index in range(0, len(windows), 2):
        store(y + windows[index + 1], _sum_window(x + windows[index], taps, stride))


@Kernel
def compute_sums(x: Values, y: Values, windows: Table, taps: int, stride: int) -> None:
    if taps == 1:
        _compute_sums(x, y, windows, 1, stride)
    elif taps == 2:
        _compute_sums(x, y, windows, 2, stride)
    elif taps == 3:
        _compute_sums(x, y, windows, 3, stride)
    else:
        for index in range(0, len(windows), 2):
            store(y + windows[index + 1], _sum_in_blocks(x + windows[index], taps, stride))


@Kernel
def divide(y: Values, offsets: Table, divisors: Values) -> None:
    for index in range(len(offsets)):
        store(
            y + offsets[index], divide_lanes(load(y + offsets[index]), broadcast(divisors + index))
        )


@inlined
def _scatter(x: Values, dx: Values, dy: Values, windows: Table, taps: int, stride: int) -> None:
    zero = zeros(x)
    for index in range(0, len(windows), 2):
        first, remaining = windows[index], load(dy + windows[index + 1])
        best = _find_window_maximum(x + first, taps, stride)
        for tap in range(taps):
            value, target = load(x + (first + tap * stride)), dx + (first + tap * stride)
            store(target, load(target) + _select_if_argmax(value, best, remaining, zero))
            remaining = _select_if_argmax(value, best, zero, remaining)


@Kernel
def scatter_to_argmax(
    x: Values, dx: Values, dy: Values, windows: Table, taps: int, stride: int
) -> None:
    """Add each window's `dy` to `dx`, where `x` has its first NaN or else its first maximum."""
    if taps == 2:
        _scatter(x, dx, dy, windows, 2, stride)
    elif taps == 3:
        _scatter(x, dx, dy, windows, 3, stride)
    else:
        _scatter(x, dx, dy, windows, taps, stride)


@inlined
def _gather(
    x: Values, y: Values, dx: Values, dy: Values, windows: Table, taps: int, stride: int
) -> None:
    for index in range(0, len(windows), 2):
        first, target = windows[index], windows[index + 1]
        best = _find_window_maximum(x + first, taps, stride)
        gathered = load(dx + (first + (taps - 1) * stride))
        for tap in range(taps - 2, -1, -1):
            offset = first + tap * stride
            gathered = _select_if_argmax(load(x + offset), best, load(dx + offset), gathered)
        store(y + target, best)
        store(dy + target, gathered)


@Kernel
def gather_at_argmax(
    x: Values, y: Values, dx: Values, dy: Values, windows: Table, taps: int, stride: int
) -> None:
    """The transpose of `scatter_to_argmax`. It also writes the maxima to `y`."""
    if taps == 2:
        _gather(x, y, dx, dy, windows, 2, stride)
    elif taps == 3:
        _gather(x, y, dx, dy, windows, 3, stride)
    else:
        _gather(x, y, dx, dy, windows, taps, stride)


@Kernel
def broadcast_pixels(values: Values, image: Values, pixel_count: int, width: int) -> None:
    """Fill each pixel of a packed `image` with its entry of `values`."""
    for pixel in range(pixel_count):
        for lane in range(0, width, get_lane_count(image)):
            store(image + (pixel * width + lane), broadcast(values + pixel))


@Kernel
def store_indices(
    image: Values, indices: Table, pairs: Table, count: int, stride: int, origin: int, shift: int
) -> None:
    """Unpack `count` lanes of integer bits, `stride` apart, for each pair of offsets.

    They are relative to the lane's block, which starts at `origin + lane * shift` of its plane.
    """
    for index in range(0, len(pairs), 2):
        source, target = image + pairs[index], indices + pairs[index + 1]
        if stride == 1 and shift == 0:
            for lane in range(count):
                target[lane] = load_bits(source + lane) + origin
        else:
            # A cache line holds 8 indices, so each lane needs a prefetch every 8 pixels.
            for lane in range(index // 2 % 8, count, 8):
                prefetch(target + (lane * stride + _PREFETCH_INDICES))
            for lane in range(count):
                target[lane * stride] = load_bits(source + lane) + origin + lane * shift


@Kernel
def scatter_to_indices(
    grad: Values,
    indices: Table,
    dx: Values,
    output_count: int,
    input_count: int,
    channel_count: int,
    plane_count: int,
    origin: int,
) -> None:
    """The gradient from saved `indices`, in place, for pixels of `channel_count` channels.

    `dx` is `input_count` pixels of a plane from pixel `origin` on. Other indices are skipped.
    """
    for _ in range(plane_count):
        fill(dx, input_count * channel_count, zeros(dx))
        if channel_count == 1:
            for output in range(output_count):
                pixel = indices[output] - origin
                if np.uint64(pixel) < np.uint64(input_count):
                    dx[pixel] += grad[output]
        else:
            for start in range(0, output_count * channel_count, channel_count):
                for channel in range(channel_count):
                    pixel = indices[start + channel] - origin
                    if np.uint64(pixel) < np.uint64(input_count):
                        dx[pixel * channel_count + channel] += grad[start + channel]
        size = output_count * channel_count
        grad, indices, dx = grad + size, indices + size, dx + input_count * channel_count
