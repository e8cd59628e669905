"""Pooling by whole slices, one axis at a time: a window of k by k costs 2k passes, not k*k."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from convdispatch.backend import POOLINGS, Algorithm, Array, Axis, Problem, get_accumulator_dtype

Index = tuple[slice, ...]

#: Longer running sums are kept in double precision.
_MAX_SHORT_SUM_TERMS = 32


class Pool(Algorithm):
    name = "pool"
    operations = POOLINGS
    native = frozenset({"channels_last"})

    def cost(self, problem: Problem) -> float:
        taps = sum(problem.kernel_size)
        pass_count = {"max_pool": 1, "avg_pool": 2, "avg_pool_grad": 2}.get(problem.operation, 8)
        accessed_elements = prod(problem.x_shape) + taps * prod(problem.y_shape)
        return pass_count * (2e-5 + 0.5e-9 * accessed_elements)

    def scratch(self, problem: Problem) -> int:
        largest = prod(map(max, problem.x_shape, problem.y_shape))
        return largest * (48 if problem.operation in ("max_pool_grad", "max_pool_gather") else 32)

    def run(self, problem: Problem, a: Array, b: Array, out: Array, bias: Array | None) -> None:
        axes = list(enumerate(problem.axes, 1 if problem.channels_last else 2))
        if problem.operation == "max_pool":
            for dim, axis in axes:
                a = _find_maxima(a, dim, axis)
            out[...] = a
        elif problem.operation == "max_pool_gather":
            out[...] = a.ravel()[_find_argmax(b, axes)]
        elif problem.operation == "max_pool_grad":
            total = np.zeros(out.size, _get_sum_dtype(out, problem.windows_per_input))
            np.add.at(
                total, _find_argmax(b, axes).ravel(), a.ravel().astype(total.dtype, copy=False)
            )
            out[...] = total.reshape(out.shape)
        elif problem.operation == "avg_pool":
            for dim, axis in axes:
                a = _reduce(np.add, a, dim, axis, 0, _get_sum_dtype(a, axis.kernel_size))
            np.divide(a, _compute_divisors(problem, a), out=out)
        else:
            a = a / _compute_divisors(problem, a)
            for dim, axis in reversed(axes):
                a = _distribute(a, dim, axis)
            out[...] = a


def _iter_slices(dim: int, axis: Axis) -> Iterator[tuple[Index, Index]]:
    """Slices of outputs with their inputs: one pair per tap, or per output if those are fewer."""
    leading = (slice(None),) * dim
    by_tap = axis.kernel_size <= max(axis.output_size, 8)
    taps, outputs = (axis.kernel_size, axis.dilation), (axis.output_size, axis.stride)
    (count, spacing), (length, stride) = (taps, outputs) if by_tap else (outputs, taps)
    for i in range(count):
        origin = i * spacing - axis.before
        start = max(-(origin // stride), 0)
        stop = min(-((origin - axis.input_size) // stride), length)
        if start < stop:
            inputs = slice(origin + start * stride, origin + (stop - 1) * stride + 1, stride)
            yield (*leading, slice(start, stop) if by_tap else slice(i, i + 1)), (*leading, inputs)


def _allocate_resized(array: Array, dim: int, size: int, fill: Any, dtype: Any) -> Array:
    return np.full((*array.shape[:dim], size, *array.shape[dim + 1 :]), fill, dtype)


def _accumulate(combine: np.ufunc, into: Array, part: Array, dim: int) -> None:
    if part.shape != into.shape:
        part = combine.reduce(part, axis=dim, dtype=into.dtype, keepdims=True)
    combine(into, part, out=into)


def _reduce(combine: np.ufunc, x: Array, dim: int, axis: Axis, initial: Any, dtype: Any) -> Array:
    result = _allocate_resized(x, dim, axis.output_size, initial, dtype)
    for outputs, inputs in _iter_slices(dim, axis):
        _accumulate(combine, result[outputs], x[inputs], dim)
    return result


def _find_maxima(x: Array, dim: int, axis: Axis) -> Array:
    kind = x.dtype.kind
    lowest = -np.inf if kind == "f" else False if kind == "b" else np.iinfo(x.dtype).min
    return _reduce(np.maximum, x, dim, axis, lowest, x.dtype)


def _find_argmax(x: Array, axes: list[tuple[int, Axis]]) -> Array:
    """The flat index in `x` of each window's maximum. Going last axis first keeps ties in order."""
    missing_index = x.size
    indices = np.arange(missing_index, dtype=np.min_scalar_type(missing_index)).reshape(x.shape)
    for dim, axis in reversed(axes):
        maxima, is_nan = _find_maxima(x, dim, axis), x != x
        argmax = np.full(maxima.shape, missing_index, indices.dtype)
        for outputs, inputs in _iter_slices(dim, axis):
            is_maximum = (x[inputs] == maxima[outputs]) | is_nan[inputs]
            _accumulate(
                np.minimum,
                argmax[outputs],
                np.where(is_maximum, indices[inputs], missing_index),
                dim,
            )
        x, indices = maxima, argmax
    return indices.astype(np.intp)


def _distribute(y: Array, dim: int, axis: Axis) -> Array:
    """The transpose of summing windows along one axis."""
    x = _allocate_resized(y, dim, axis.input_size, 0, _get_sum_dtype(y, axis.kernel_size))
    for outputs, inputs in _iter_slices(dim, axis):
        x[inputs] += y[outputs]
    return x


def _get_sum_dtype(array: Array, terms: int) -> Any:
    return array.dtype if terms <= _MAX_SHORT_SUM_TERMS else get_accumulator_dtype(array.dtype)


def _compute_divisors(problem: Problem, like: Array) -> Array:
    divisors = reduce(np.multiply.outer, problem.tap_counts).astype(like.real.dtype)
    return divisors[..., None] if problem.channels_last else divisors
