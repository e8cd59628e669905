"""NumPy's functions, with those that Dask lacks under `array.query-planning` replaced."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np

from ..._core.problem import ArrayLike, Shape


def __getattr__(name: str) -> Any:
    return getattr(np, name)


def moveaxis(array: ArrayLike, source: int | Shape, destination: int | Shape) -> ArrayLike:
    order = np.moveaxis(np.empty(range(array.ndim)), source, destination).shape
    return array.transpose(order)


def broadcast_to(array: ArrayLike, shape: Shape) -> ArrayLike:
    """For an `array` that has all the axes of `shape`."""
    if not isinstance(array, da.Array):
        return np.broadcast_to(array, shape)
    for axis, length in enumerate(shape):
        if array.shape[axis] != length:
            array = da.concatenate([array] * length, axis)
    return array


def flip(array: ArrayLike, axes: Shape) -> ArrayLike:
    return array[tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(array.ndim))]


def where(*arguments: ArrayLike) -> ArrayLike:
    return _apply_elementwise(np.where, *arguments)


def isnan(array: ArrayLike) -> ArrayLike:
    return _apply_elementwise(np.isnan, array)


def full_like(array: ArrayLike, value: complex) -> ArrayLike:
    return _apply_elementwise(np.full_like, array, value)


def concatenate(arrays: list[ArrayLike], axis: int) -> ArrayLike:
    return (da if isinstance(arrays[0], da.Array) else np).concatenate(arrays, axis)


def reshape(array: ArrayLike, shape: Shape) -> ArrayLike:
    if not hasattr(array, "reshape"):
        raise TypeError(
            "image has several batch axes on one side of the filtered axes, and Dask cannot merge "
            "them under array.query-planning; give the kernel an axis of length 1 for each instead"
        )
    return array.reshape(shape)


def _apply_elementwise(function: Any, *arguments: ArrayLike) -> ArrayLike:
    if da.array_expr_enabled() and any(isinstance(argument, da.Array) for argument in arguments):
        return da.elemwise(function, *arguments)
    return function(*arguments)
