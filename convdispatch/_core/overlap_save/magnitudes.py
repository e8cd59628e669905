"""Magnitude layers, which keep the error of an FFT local.

A transform spreads an error in proportion to its largest input over all of its outputs, and the
locality guarantee allows one in proportion to the largest input of each output's own window. So the
inputs are divided into layers by their binary exponent. Each layer is transformed alone, and added
only to the outputs whose window holds an input of that layer or of a higher one.

A few outliers need no layers: they are left out of the transform, and added directly.

Arrays here are `(N, G, C, *positions)`, and a window covers all `C` channels.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from math import frexp, isfinite, log2
from typing import Any

import numpy as np

from ..arrays import get_namespace
from ..problem import Array, Shape
from ..tolerances import LOCALITY_TOLERANCES
from .geometry import Axes

#: A level is 0 for zero, `NON_FINITE` for infinity and NaN, and else the exponent plus `_BIAS`.
NON_FINITE, _BIAS = 4095, 1100
#: The largest error of a convolution by FFT, over `eps * max(abs(inputs)) * sum(abs(kernel))`.
_ERROR_FACTOR = 24
#: The samples of the quick test along each axis of a window.
_SIGNAL_SAMPLES, _IMAGE_SAMPLES = 16, 4


@cache
def get_layer_depth(dtype: np.dtype[Any]) -> int:
    """How many consecutive exponents may share a transform."""
    return int(log2(LOCALITY_TOLERANCES[dtype] / (_ERROR_FACTOR * np.finfo(dtype).eps)))


def is_moderate(exponent: Any, dtype: np.dtype[Any]) -> Any:
    """Whether transforms and products of values near `2**exponent` stay well within range."""
    return abs(exponent) < np.finfo(dtype).maxexp // 4 - 2


def normalize_filters(filters: Array) -> tuple[Array, Array | None, Array | None]:
    """Make `filters`, which are indexed by their first two axes, finite and moderate in magnitude.

    Returns:
        The filters with zeros for non-finite values and divided by a power of two each; the
        exponents of those; and the mask of the non-finite values. Either is None if not needed.
    """
    xp, axes = get_namespace(filters), tuple(range(2, filters.ndim))
    peaks = xp.maximum(filters.max(axes), -filters.min(axes))
    if not xp.isfinite(peaks).all():
        mask = ~xp.isfinite(filters)
        return *normalize_filters(xp.where(mask, filters.dtype.type(0), filters))[:2], mask
    exponents = xp.frexp(peaks)[1]
    if is_moderate(exponents, filters.dtype).all():
        return filters, None, None
    return xp.ldexp(filters, -exponents[..., *[None] * len(axes)]), exponents, None


def find_layer_limit(region: Array, axes: Axes, counts: Shape, depth: int | None) -> float | None:
    """A quick test of a region with `counts` outputs.

    Returns:
        None if it can be transformed as it is. Else a magnitude up to which its inputs can share a
        transform with no scaling, which may be 0.
    """
    peak = float(get_namespace(region).maximum(region.max(), -region.min()))
    is_in_range = isfinite(peak) and is_moderate(frexp(peak)[1], region.dtype)
    if peak == 0 or (is_in_range and depth is None):
        return None
    if depth is None or any(axis.dilation > 1 or axis.upsampling > 1 for axis in axes):
        return 0.0
    limit = _bound_window_maxima(region, axes, counts) * (1 << depth)
    if is_in_range and peak <= limit:
        return None
    return limit if isfinite(limit) and is_moderate(frexp(limit)[1], region.dtype) else 0.0


def _bound_window_maxima(region: Array, axes: Axes, counts: Shape) -> float:
    """A lower bound on the largest magnitude of every window without NaN, from a lattice."""
    is_signal = sum(axis.kernel_size > 1 for axis in axes) == 1
    windows = []
    for dim, (axis, count) in enumerate(zip(axes, counts, strict=True), 3):
        step = max(axis.kernel_size // (_SIGNAL_SAMPLES if is_signal else _IMAGE_SAMPLES), 1)
        # From here on, windows that are half padding still hold half of their samples.
        size, start = axis.kernel_size // step, step - 1
        window_count = (count - 1) * axis.stride // step + 1
        stop = (window_count + size - 1) * step
        index: Any = slice(start, stop, step)
        if stop > region.shape[dim]:
            index = get_namespace(region).arange(start, stop, step) % region.shape[dim]
        region = region[(slice(None),) * dim + (index,)]
        windows.append((size, 1, window_count, 1))
    samples = abs(region) if region.shape[2] == 1 else abs(region).max(2)
    maxima = find_window_maxima(samples, windows)
    return float(get_namespace(region).where(maxima == maxima, maxima, np.inf).min())


def find_window_maxima(values: Array, windows: Iterable[tuple[int, int, int, int]]) -> Array:
    """The maxima of sliding windows over the last axes, by doubling, in `log2(size)` passes each.

    Args:
        windows: For each axis: a window's size and dilation, and the count and stride of the
            windows. They wrap around past the end of `values`.
    """
    xp, windows = get_namespace(values), list(windows)
    for dim, (size, dilation, count, stride) in enumerate(windows, values.ndim - len(windows)):
        leading, length = (slice(None),) * dim, (count - 1) * stride + (size - 1) * dilation + 1
        if (excess := length - values.shape[dim]) > 0:
            values = xp.concatenate([values, values[*leading, :excess]], dim)
        values, covered = values[*leading, :length], 1
        while step := min(covered, size - covered):
            shift, covered = step * dilation, covered + step
            values = xp.maximum(values[*leading, :-shift], values[*leading, shift:])
        values = values[*leading, ::stride]
    return values


def _get_levels(values: Array) -> Array:
    xp, info = get_namespace(values), np.finfo(values.dtype)
    fields = xp.empty(values.shape, np.int16)
    xp.right_shift(values.view(f"i{values.itemsize}"), info.nmant, out=fields, casting="unsafe")
    fields &= 2 * info.maxexp - 1
    levels: Array = fields + np.int16(_BIAS - info.maxexp + 2)
    if fields.max() == 2 * info.maxexp - 1:
        levels[fields == 2 * info.maxexp - 1] = NON_FINITE
    if fields.min() == 0:
        is_normal = fields != 0
        levels *= is_normal
        if (is_subnormal := (values != 0) > is_normal).any():
            levels[is_subnormal] = xp.frexp(values[is_subnormal])[1] + _BIAS
    return levels


def _subtract_levels(levels: Array, lower: int) -> Array:
    """Levels counted from the one above `lower`. The others wrap around to large numbers."""
    return (levels - np.int16(lower + 1)).view(np.uint16)


class MagnitudeLayers:
    """The levels of a region's inputs, and the highest one in the window of each output.

    Args:
        depth: The exponents in a layer, or None for any number.
        ignores_non_finite: Whether a non-finite input counts as zero.

    Attributes:
        window_levels: `(N, G, 1, *counts)`.
        non_finite: The mask of the inputs that were ignored, or None.
    """

    def __init__(
        self, region: Array, axes: Axes, counts: Shape, depth: int | None, ignores_non_finite: bool
    ) -> None:
        self.xp, self.region, self.depth = get_namespace(region), region, depth or NON_FINITE
        self.levels, self.non_finite = _get_levels(region), None
        if ignores_non_finite and self.levels.max() == NON_FINITE:
            self.non_finite = self.levels == NON_FINITE
            self.levels[self.non_finite] = 0
        windows = [
            (a.kernel_size, a.dilation, n, a.stride) for a, n in zip(axes, counts, strict=True)
        ]
        merged = self.levels if region.shape[2] == 1 else self.levels.max(2, keepdims=True)
        self.window_levels = find_window_maxima(merged, windows)

    def iter_bounds(self) -> Iterator[tuple[int, int]]:
        """Each layer's levels, as `(lower, upper]`, from the lowest."""
        lower = 0
        while True:
            least = int(_subtract_levels(self.window_levels, lower).min()) + lower + 1
            if least >= NON_FINITE:
                return
            upper = min(least + self.depth, NON_FINITE) - 1
            yield lower, upper
            lower = upper

    def select(self, lower: int, upper: int) -> tuple[Array, int]:
        """The inputs of one layer, divided by a power of two; and its exponent."""
        values = self.region
        if lower or self.non_finite is not None or self.levels.max() > upper:
            # As integers, so that a NaN times zero is zero too. `where` takes twice as long.
            is_member = _subtract_levels(self.levels, lower) < upper - lower
            values = (values.view(f"i{values.itemsize}") * is_member).view(values.dtype)
        exponent = frexp(float(self.xp.maximum(values.max(), -values.min())))[1]
        if is_moderate(exponent, values.dtype):
            return values, 0
        return self.xp.ldexp(values, -exponent), exponent
