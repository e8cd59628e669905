"""Max pooling that returns its argmax indices, and the gradient that takes them.

An algorithm may implement either as one of `OPTIONAL_OPERATIONS`. For the others they are computed
here, from the operations that every pooling algorithm has.
"""

from __future__ import annotations

import itertools
from math import prod

import numpy as np

from .._core.arrays import (
    convert,
    get_accumulator_dtype,
    get_common_device,
    get_namespace,
    is_ready,
    use_device_of,
)
from .._core.operands import as_array, check_out
from .._core.overflow import check_result_fits
from .._core.problem import Array, Problem
from .._dispatch.selection import dispatch
from .call import resolve_cached, run_call
from .functions import CallArguments
from .options import as_shape


def run_max_pool_argmax(call: CallArguments) -> tuple[Array, Array]:
    """The maxima of `call.a`, and their indices."""
    x, options = as_array("x", call.a), call.options.freeze()
    resolved = resolve_cached("max_pool", (x.shape, None, None), (x.dtype,), None, options)
    problem, xp = resolved.problem, get_namespace(x)
    lowering = dispatch(problem, get_common_device({"x": x}), call.backend, call.algorithm)
    variant = lowering.is_identity and lowering.find_variant(("operation", "max_pool_argmax"))
    with use_device_of(x):
        if variant and call.out is None and not resolved.needs_conversion and is_ready(x, x.dtype):
            y, indices = xp.empty(problem.y_shape, x.dtype), xp.empty(problem.y_shape, np.int64)
            lowering.algorithm.run(variant, x.reshape(problem.x_shape), indices, y, None)
            return y.reshape(resolved.result_shape), indices.reshape(resolved.result_shape)
        size = (
            x.shape[-problem.rank - 1 : -1] if problem.channels_last else x.shape[-problem.rank :]
        )
        dtype = np.float32 if prod(size) <= 2**24 else np.float64
        positions = xp.arange(prod(size), dtype=dtype).reshape(*size, *(1,) * problem.channels_last)
        gather = call._replace(
            function="max_pool_gather", a=xp.broadcast_to(positions, x.shape), b=x, out=None
        )
        indices = run_call(gather).astype(np.int64)
    return run_call(call._replace(function="max_pool", a=x)), indices


def run_max_pool_scatter(call: CallArguments) -> Array:
    """The gradient for an `x` of `call.result_shape`, given `grad` as `a` and indices as `b`."""
    grad, indices = as_array("grad", call.a), as_array("indices", call.b)
    device = get_common_device({"grad": grad, "indices": indices, "out": call.out})
    x_shape, options = as_shape("input_shape", call.result_shape), call.options.freeze()
    shapes, dtypes = (grad.shape, x_shape, None), (grad.dtype, grad.dtype)
    resolved = resolve_cached("max_pool_grad", shapes, dtypes, None, options)
    problem, xp = resolved.problem, get_namespace(grad)
    if indices.shape != grad.shape or indices.dtype.kind not in "iu":
        raise ValueError(
            f"indices has shape {indices.shape} and dtype {indices.dtype}, but must be the "
            f"integers of shape {grad.shape} that max_pool returned"
        )
    target = None if call.out is None else check_out(call.out, x_shape, problem.dtype)
    lowering = dispatch(problem, device, call.backend, call.algorithm)
    variant = lowering.is_identity and lowering.find_variant(("operation", "max_pool_scatter"))
    with use_device_of(grad), np.errstate(all="ignore"):
        if problem.dtype.kind == "i":
            check_result_fits(problem, grad, indices, None)
        grad = convert(grad, problem.dtype).reshape(problem.y_shape)
        indices = convert(indices, np.dtype(np.int64)).reshape(problem.y_shape)
        batched_shape = x_shape if resolved.is_batched else (1, *x_shape)
        if variant and not resolved.needs_conversion:
            result = xp.empty(batched_shape, problem.dtype)
            lowering.algorithm.run(variant, grad, indices, result, None)
        else:
            result = xp.zeros(batched_shape, get_accumulator_dtype(problem.dtype))
            _scatter_by_tap(problem, grad, indices, result)
        if target is None:
            return result.astype(problem.dtype, copy=False).reshape(x_shape)  # type: ignore[no-any-return]
        target[...] = result.reshape(x_shape)
    return call.out  # type: ignore[no-any-return]


def _scatter_by_tap(problem: Problem, grad: Array, indices: Array, result: Array) -> None:
    """Add each gradient at its index. One tap's inputs are distinct, so no sum needs atomics."""
    xp = get_namespace(grad)
    if problem.channels_last:
        grad, indices, result = (xp.moveaxis(v, -1, 1) for v in (grad, indices, result))
    positions = xp.arange(prod(result.shape[2:])).reshape(result.shape[2:])
    by_axis = [list(axis.iter_tap_slices()) for axis in problem.axes]
    for tap in itertools.product(*by_axis):
        outputs, inputs = ((..., *index) for index in zip(*tap, strict=True))
        result[inputs] += xp.where(indices[outputs] == positions[inputs], grad[outputs], 0)
