"""Operands for the suite: their values and their memory layout."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from numpy.random import Generator

from .._reference.layer import Array, Shape
from .compare import require_equal

#: The length of the guard region on each side of an array. It is odd, to misalign vector loads.
GUARD_ELEMENTS = 67


def draw_normal(rng: Generator, shape: Shape, dtype: Any = "float32") -> Array:
    """Standard normal values, or for an integer dtype uniform ones up to 1000."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        return rng.integers(max(info.min, -1000), min(info.max, 1000), shape, dtype, endpoint=True)
    real = rng.standard_normal(shape)
    return (real + 1j * rng.standard_normal(shape) if dtype.kind == "c" else real).astype(dtype)


def _make_outlier_fill(*values: float) -> Callable[[Generator, Array], Array]:
    def fill(rng: Generator, array: Array) -> Array:
        array.flat[rng.integers(array.size, size=len(values))] = values
        return array

    return fill


def _fill_corners(rng: Generator, array: Array) -> Array:
    array[...] = 0
    array.flat[[0, -1]] = 1e10
    return array


def _fill_zero_regions(rng: Generator, array: Array) -> Array:
    """Zero over part of each spatial axis."""
    for axis in range(2, array.ndim):
        start = rng.integers(array.shape[axis] // 2 + 1)
        array.swapaxes(0, axis)[start : start + array.shape[axis] // 2] = 0
    return array


def _make_ramp_fill(ratio: float) -> Callable[[Generator, Array], Array]:
    """Magnitudes that rise and fall by `ratio` per step along every spatial axis."""

    def fill(rng: Generator, array: Array) -> Array:
        steps = int(np.log(1e12) / np.log(ratio)) // (array.ndim - 2)
        for index in np.ix_(*map(range, array.shape))[2:]:
            array *= ratio ** abs((index + rng.integers(steps)) % (2 * steps) - steps)
        return array

    return fill


def _fill_exponential(rng: Generator, array: Array) -> Array:
    """Magnitudes that grow by twelve decades along the last axis, however long it is."""
    array *= np.logspace(0, 12, array.shape[-1])
    return array


def _fill_piecewise_constant(rng: Generator, array: Array) -> Array:
    """Random signs on patches of one magnitude each, with steps near a guard's threshold."""
    patches = [np.arange(n) // 6 for n in array.shape[2:]]
    magnitudes = 2 ** rng.uniform(0, 6, [len(array), 1, *(patch[-1] + 1 for patch in patches)])
    for axis, patch in enumerate(patches, start=2):
        magnitudes = magnitudes.take(patch, axis)
    return np.asarray(np.sign(array) * magnitudes, array.dtype)


def _make_graded_fill(axes: slice, decades: float) -> Callable[[Generator, Array], Array]:
    """Magnitudes that vary at random along `axes` alone."""

    def fill(rng: Generator, array: Array) -> Array:
        shape = [1] * array.ndim
        shape[axes] = array.shape[axes]
        return np.asarray(array * 10 ** rng.uniform(-decades, decades, shape), array.dtype)

    return fill


def _fill_single_tap(rng: Generator, array: Array) -> Array:
    """One weight for each output channel, the first two at the kernel's corners."""
    rows = array.reshape(len(array), -1)
    taps = rng.integers(rows.shape[1], size=len(rows))
    taps[:2] = [0, rows.shape[1] - 1][: len(rows)]
    rows *= np.arange(rows.shape[1]) == taps[:, None]
    return array


def _fill_separable(rng: Generator, array: Array) -> Array:
    """An outer product of one vector per spatial axis, for each pair of channels."""
    array[...] = 1
    for axis in range(2, array.ndim):
        shape = [n if i in (0, 1, axis) else 1 for i, n in enumerate(array.shape)]
        array *= rng.standard_normal(shape)
    return array


#: Each turns standard normal values of shape (N, C, *spatial) into an adversarial distribution.
FILLS: dict[str, Callable[[Generator, Array], Array]] = {
    "normal": lambda rng, array: array,
    "hot": _make_outlier_fill(30, 1e3, -1e4, 1e6, 1e9),
    "no-data": _make_outlier_fill(1e30, -1e30, 1e30),
    "non-finite": _make_outlier_fill(np.nan, np.inf, -np.inf),
    "corner": _fill_corners,
    "zero-regions": _fill_zero_regions,
    "gentle-ramp": _make_ramp_fill(1.25),
    "steep-ramp": _make_ramp_fill(4.0),
    "piecewise-constant": _fill_piecewise_constant,
    "exponential": _fill_exponential,
    "graded-pixels": _make_graded_fill(slice(2, None), 3),
    "graded-planes": _make_graded_fill(slice(0, 2), 6),
    "offset": lambda rng, array: array + 1000,
    "near-overflow": lambda rng, array: array * (np.finfo(array.dtype).max / 8),
    "tiny": lambda rng, array: array * 1e-25,
    "single-tap": _fill_single_tap,
    "separable": _fill_separable,
}


def get_poison(dtype: np.dtype[Any]) -> Any:
    """A value that corrupts a result if it is read, or is not overwritten."""
    return np.nan if dtype.kind in "fc" else 111


def allocate_guarded(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """A poisoned C-contiguous array, with more poison on either side in its `base`."""
    buffer = np.full(prod(shape) + 2 * GUARD_ELEMENTS, get_poison(dtype), dtype)
    return buffer[GUARD_ELEMENTS:-GUARD_ELEMENTS].reshape(shape)


def require_guards_intact(array: Array) -> None:
    """Require that nothing wrote to the guard regions of an `allocate_guarded` array."""
    buffer = np.asarray(array.base)
    guards = np.concatenate([buffer[:GUARD_ELEMENTS], buffer[-GUARD_ELEMENTS:]])
    require_equal(guards, np.full_like(guards, get_poison(array.dtype)))


def _allocate_sliced(shape: Shape, dtype: np.dtype[Any]) -> Array:
    whole = np.full([2 * n + 1 for n in shape], get_poison(dtype), dtype)
    return whole[(slice(1, None, 2),) * len(shape)]


def _allocate_unaligned(shape: Shape, dtype: np.dtype[Any]) -> Array:
    return np.zeros(prod(shape) * dtype.itemsize + 1, np.uint8)[1:].view(dtype).reshape(shape)


def allocate_mapped(shape: Shape, dtype: Any) -> Array:
    """A memory map of a temporary file, which is deleted with the array."""
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)


#: Allocators of writable arrays, by memory layout.
LAYOUTS: dict[str, Callable[[Shape, np.dtype[Any]], Array]] = {
    "plain": allocate_guarded,
    "reversed": lambda shape, dtype: np.flip(allocate_guarded(shape, dtype)),
    "fortran": lambda shape, dtype: allocate_guarded(shape[::-1], dtype).T,
    "sliced": _allocate_sliced,
    "unaligned": _allocate_unaligned,
    "mapped": allocate_mapped,
}
FORMS = (*LAYOUTS, "big-endian", "read-only", "broadcast", "list")


def copy_to_form(array: Array, form: str) -> Any:
    """A copy of `array` in one of `FORMS`. "broadcast" repeats its first entry along axis 0."""
    if form == "list":
        return array.tolist()
    if form == "broadcast":
        return np.broadcast_to(array[:1].copy(), array.shape)
    dtype = array.dtype.newbyteorder(">") if form == "big-endian" else array.dtype
    copy = LAYOUTS["plain" if form in ("big-endian", "read-only") else form](array.shape, dtype)
    copy[...] = array
    copy.flags.writeable = form != "read-only"
    return copy
