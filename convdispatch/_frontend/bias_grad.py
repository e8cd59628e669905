"""The gradient of a bias per channel, per tile or per location."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._core.arrays import (
    convert,
    get_accumulator_dtype,
    get_device,
    get_namespace,
    get_result_dtype,
    is_broadcast,
    is_ready,
    use_device_of,
)
from .._core.cache import memoize
from .._core.operands import as_array
from .._core.overflow import check_sum_fits
from .._core.overlap import find_memory_map
from .._core.problem import Array, Problem, Shape
from .._dispatch.selection import dispatch
from .functions import FUNCTIONS, CallArguments
from .options import BiasOptions, PoolingOptions, as_shape
from .resolve_pooling import resolve_pooling

_MIN_NATIVE_ELEMENTS = 2**14


def run_bias_grad(call: CallArguments) -> Array:
    grad, options = as_array("grad", call.a), call.options.freeze()
    shape, dtype = resolve_bias_grad(grad.shape, grad.dtype, call.result_shape, options)
    xp, per_sample = get_namespace(grad), options.per_sample
    if dtype == np.int64:
        check_sum_fits(grad)

    with use_device_of(grad), np.errstate(all="ignore"):
        is_per_channel = len(shape) == 1 and not per_sample
        if is_per_channel and (sums := _run_native(grad, dtype, options)) is not None:
            return sums
        grad = xp.moveaxis(grad, -1 if options.channels_last else 1, 1)
        periods = shape[1:] or (1,) * (grad.ndim - 2)
        batch = len(grad) if per_sample else 1
        total: Array = xp.zeros((batch, shape[0], *periods), get_accumulator_dtype(dtype))
        _sum_periodic(grad, total, per_sample, 2)
        return total.astype(dtype).reshape((batch, *shape) if per_sample else shape)


def resolve_bias_grad(
    grad_shape: Shape, grad_dtype: np.dtype[Any], bias_shape: Any, options: BiasOptions
) -> tuple[Shape, np.dtype[Any]]:
    """Validate a call of `bias_grad`, and return the bias's shape and the result's dtype."""
    shape, dtype = as_shape("bias_shape", bias_shape), get_result_dtype({"grad": grad_dtype})
    if (
        len(grad_shape) < 3
        or len(shape) not in (1, len(grad_shape) - 1)
        or shape[0] != grad_shape[-1 if options.channels_last else 1]
        or 0 in shape
    ):
        layout = "(N, *spatial, C)" if options.channels_last else "(N, C, *spatial)"
        raise ValueError(
            f"grad has shape {grad_shape} and bias_shape is {shape}, but they must be {layout} "
            "and (C,) or (C, *b); for a single sample, pass grad[None]"
        )
    return shape, dtype


def _run_native(grad: Array, dtype: np.dtype[Any], options: BiasOptions) -> Array | None:
    """Each channel's sum, if the algorithm for global pooling offers that as an operation."""
    if grad.size < _MIN_NATIVE_ELEMENTS or dtype.char not in "fd" or get_device(grad) != "cpu":
        return None
    if not is_ready(grad, dtype) and (is_broadcast(grad) or find_memory_map(grad) is not None):
        return None
    pooling = _get_global_pooling(grad.shape, dtype, options.channels_last)
    lowering = dispatch(pooling, "cpu", "auto", None)
    if (variant := lowering.find_variant(("operation", "bias_grad"))) is None:
        return None
    sums = np.empty(pooling.in_channels, dtype)
    lowering.algorithm.run(variant, convert(grad, dtype), None, sums, None)
    return sums


@memoize()
def _get_global_pooling(shape: Shape, dtype: np.dtype[Any], channels_last: bool) -> Problem:
    window = shape[1:-1] if channels_last else shape[2:]
    options = PoolingOptions(window, channels_last=channels_last).freeze()
    return resolve_pooling(FUNCTIONS["avg_pool"], (shape, None, None), (dtype,), options).problem


def _sum_periodic(grad: Array, total: Array, per_sample: bool, axis: int) -> None:
    """Add `grad` to `total`, after splitting each axis from `axis` on into (repeat, phase).

    Only views are made, so a memory map is read once and never copied.
    """
    grad_axis = 2 * axis - 2  # Each earlier spatial axis has become two.
    if axis == total.ndim:
        repeats = tuple(range(2, grad_axis, 2))
        total += grad.sum(axis=repeats if per_sample else (0, *repeats), dtype=total.dtype)
        return
    period, length = total.shape[axis], grad.shape[grad_axis]
    full_length = length - length % period
    for start, stop, phases in ((0, full_length, period), (full_length, length, length % period)):
        if stop > start:
            part = grad[(slice(None),) * grad_axis + (slice(start, stop),)]
            split = (stop - start) // phases, phases
            part = part.reshape(*part.shape[:grad_axis], *split, *part.shape[grad_axis + 1 :])
            _sum_periodic(
                part, total[(slice(None),) * axis + (slice(phases),)], per_sample, axis + 1
            )
