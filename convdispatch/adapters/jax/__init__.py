"""JAX arrays. Each call is normalised, then bound as the one primitive of `_primitive`.

Normalised means: images have a batch axis, nothing is conjugated, a transposed convolution is the
gradient that it equals, and there is no bias or `per_sample`. JAX itself differentiates those.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as xp
import numpy as np

from ..._core import operands
from ..._core.arrays import get_result_dtype, round_and_saturate
from ..._core.problem import POOLINGS, ArrayLike, Shape
from ..._dispatch.preference import as_preference, get_default_preference
from ..._dispatch.selection import dispatch
from ..._frontend import argmax
from ..._frontend import call as frontend
from ..._frontend.bias_grad import resolve_bias_grad
from ..._frontend.functions import FUNCTIONS, CallArguments, ResolvedCall
from ..._frontend.options import as_shape
from ..._frontend.prepared_kernel import PreparedKernel
from ._operation import Operation, broadcast_bias, narrow_dtype
from ._primitive import bind

__all__ = ["as_array", "fill", "prepare", "round_result", "run_call", "xp"]

_HOST_FUNCTIONS: dict[str, Any] = {
    "max_pool_argmax": argmax.run_max_pool_argmax,
    "max_pool_scatter": argmax.run_max_pool_scatter,
}


def as_array(name: str, value: ArrayLike) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    array = operands.as_array(name, value)
    get_result_dtype({name: array.dtype})
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    return xp.asarray(narrow_dtype(name, array, dtype))


def prepare(w: jax.Array) -> Any:
    """A traced kernel has no values to pack, so it stands for itself."""
    return w if isinstance(w, jax.core.Tracer) else PreparedKernel(np.asarray(w))


def fill(out: ArrayLike, result: jax.Array) -> ArrayLike:
    if isinstance(out, jax.Array):
        raise TypeError("out is a JAX array, which is immutable; leave it out and use the result")
    operands.check_out(out, result.shape, result.dtype)[...] = np.asarray(result)
    return out


def run_call(call: CallArguments) -> ArrayLike:
    if call.out is not None:
        if isinstance(call.out, jax.Array):
            return fill(call.out, call.a)
        a, b, bias = (np.asarray(v) if isinstance(v, jax.Array) else v for v in call[1:4])
        run = _HOST_FUNCTIONS.get(call.function, frontend.run_call)
        return run(call._replace(a=a, b=b, bias=bias))
    if call.function == "bias_grad":
        return _run_bias_grad(call)
    if call.function == "max_pool_argmax":
        return _run_max_pool_argmax(call)
    if call.function == "max_pool_scatter":
        return _run_max_pool_scatter(call)

    signature, options = FUNCTIONS[call.function], call.options.freeze()
    a_name, b_name, shape_name = signature.names
    arrays = [as_array(a_name, call.a), *([as_array(b_name, call.b)] if b_name else [])]
    bias = None if call.bias is None else as_array("bias", call.bias)
    typed = arrays if bias is None else [*arrays, bias]
    is_pooling = signature.operation in POOLINGS
    dtypes = [array.dtype for array in typed]
    if not is_pooling and xp.issubdtype(common := xp.result_type(*typed), xp.inexact):
        dtypes = [common] * len(typed)
    shape = as_shape(shape_name, call.result_shape) if shape_name else None
    resolved = frontend.resolve_cached(
        call.function,
        (arrays[0].shape, arrays[1].shape if b_name else None, shape),
        tuple(dtypes),
        None if bias is None else bias.shape,
        options,
    )
    problem = resolved.problem
    dispatch(problem, "cpu", call.backend, call.algorithm)  # Raises now, and not inside XLA.

    operation = _make_operation(call, options, (), problem.dtype)
    if isinstance(call.b, PreparedKernel) and signature.roles[1] == "w":
        operation = operation._replace(prepared=None if problem.dtype.kind == "c" else call.b)
    arrays = [array.astype(dtype) for array, dtype in zip(arrays, dtypes, strict=False)]
    result = _bind_normalised(operation, resolved, arrays)
    if bias is not None:
        result += broadcast_bias(bias.astype(result.dtype), result.shape, problem.channels_last)
    return result.reshape(resolved.result_shape)


def round_result(values: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    """`round_and_saturate` on the host, where it can raise for a NaN."""
    result_type = jax.ShapeDtypeStruct(values.shape, jax.dtypes.canonicalize_dtype(dtype))
    if not isinstance(values, jax.core.Tracer):
        return xp.asarray(round_and_saturate(xp, values, result_type.dtype))
    result: jax.Array = jax.pure_callback(
        lambda values: round_and_saturate(np, np.asarray(values), result_type.dtype),
        result_type,
        jax.lax.stop_gradient(values),
        vmap_method="expand_dims",
    )
    return result


def _make_operation(
    call: CallArguments, options: Any, result_shape: Shape, dtype: np.dtype[Any]
) -> Operation:
    is_named = call.backend is not None
    preference = as_preference(call.backend) if is_named else get_default_preference()
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return Operation(
        call.function, options, result_shape, dtype, preference, is_named, call.algorithm
    )


def _bind_normalised(
    operation: Operation, resolved: ResolvedCall, arrays: list[jax.Array]
) -> jax.Array:
    problem, options = resolved.problem, operation.options
    arrays = arrays[::-1] if resolved.is_swapped else arrays
    arrays = [v.conj() if c else v for v, c in zip(arrays, resolved.conjugates, strict=False)]
    if problem.operation in POOLINGS:
        arrays = arrays if resolved.is_batched else [array[None] for array in arrays]
        shape = resolved.result_shape if resolved.is_batched else (1, *resolved.result_shape)
        options = options._replace(window=problem.kernel_size)
        return bind(operation._replace(options=options, result_shape=shape), *arrays)

    padding = tuple((axis.before, axis.after) for axis in problem.axes)
    operation = operation._replace(
        function={"forward": "conv"}.get(problem.operation, f"conv_{problem.operation}"),
        options=options._replace(
            padding=padding, per_sample=False, output_size=None, output_padding=0
        ),
        result_shape=problem.shapes[2][problem.per_sample :],
    )
    a, b = (array.reshape(shape) for array, shape in zip(arrays, problem.shapes, strict=False))
    if not problem.per_sample:
        return bind(operation, a, b)
    return jax.vmap(lambda grad, x: bind(operation, grad[None], x[None]))(a, b)


def _run_bias_grad(call: CallArguments) -> jax.Array:
    grad, options = call.a, call.options.freeze()
    shape, dtype = resolve_bias_grad(grad.shape, grad.dtype, call.result_shape, options)
    operation = _make_operation(call, options._replace(per_sample=False), shape, dtype)
    if not options.per_sample:
        return bind(operation, grad)
    return jax.vmap(lambda sample: bind(operation, sample[None]))(grad)


def _run_max_pool_argmax(call: CallArguments) -> tuple[jax.Array, jax.Array]:
    """Two calls, since only the maxima have a derivative. XLA drops one whose result is unused."""
    x, options = as_array("x", call.a), call.options.freeze()
    y = run_call(call._replace(function="max_pool"))
    spatial_axes = _get_spatial_axes(x.shape, options)
    is_batched = x.ndim == len(spatial_axes) + 2
    shape = y.shape if is_batched else (1, *y.shape)
    operation = _make_operation(call, options, shape, np.dtype(np.int64))
    indices = bind(operation, jax.lax.stop_gradient(x if is_batched else x[None]))
    return y, indices.reshape(y.shape)


def _run_max_pool_scatter(call: CallArguments) -> jax.Array:
    grad, indices = as_array("grad", call.a), as_array("indices", call.b)
    x = jax.ShapeDtypeStruct(as_shape("input_shape", call.result_shape), grad.dtype)
    searching = call._replace(function="max_pool_grad", result_shape=None)
    result = jax.eval_shape(lambda grad, x: run_call(searching._replace(a=grad, b=x)), grad, x)
    if indices.shape != grad.shape or not xp.issubdtype(indices.dtype, xp.integer):
        raise ValueError(
            f"indices has shape {indices.shape} and dtype {indices.dtype}, but must be the "
            f"integers of shape {grad.shape} that max_pool returned"
        )
    spatial_axes = _get_spatial_axes(x.shape, call.options)
    index = list(xp.indices(grad.shape, sparse=True))
    size = x.shape[spatial_axes.start : spatial_axes.stop]
    index[spatial_axes.start : spatial_axes.stop] = xp.unravel_index(indices, size)
    sum_dtype = xp.promote_types(result.dtype, xp.float32 if result.dtype.itemsize == 2 else bool)
    sums = xp.zeros(x.shape, sum_dtype).at[tuple(index)].add(grad.astype(sum_dtype))
    return sums.astype(result.dtype)


def _get_spatial_axes(shape: Shape, options: Any) -> range:
    window, stop = options.freeze().window, len(shape) - options.channels_last
    return range(stop - (len(shape) - 2 if isinstance(window, int) else len(window)), stop)
