"""The path of every call on NumPy or CuPy arrays: resolve, dispatch, execute."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray

from .._core.arrays import (
    allocate,
    are_on_one_gpu,
    get_common_device,
    is_contiguous,
    is_device_current,
    is_ready,
    move_to_device,
    use_device_of,
)
from .._core.cache import memoize
from .._core.operands import as_array, check_out
from .._core.overflow import check_result_fits
from .._core.overlap import may_overlap
from .._core.problem import POOLINGS, Array, Device, Shape
from .._dispatch.preference import BackendChoice
from .._dispatch.selection import dispatch
from .._execution.lowering import Lowering, Operands
from .._execution.weight_cache import PackedWeightCache
from .bias_grad import run_bias_grad
from .functions import FUNCTIONS, CallArguments, ResolvedCall
from .options import as_shape
from .prepared_kernel import PreparedKernel
from .resolve_convolution import resolve_convolution
from .resolve_pooling import resolve_pooling


def run_call(call: CallArguments) -> Array:
    """Run a call whose arrays need no adapter."""
    function, a, b, bias, result_shape, options, out, backend, algorithm = call
    if function == "bias_grad":
        return run_bias_grad(call)
    _, roles, (a_name, b_name, shape_name), _ = FUNCTIONS[function]
    weight_cache = None
    if type(b) is PreparedKernel and roles[1] == "w":
        weight_cache, b = b.weight_cache, b.array

    device: Device = "cpu"
    if not (
        type(a) is ndarray
        and (type(b) is ndarray or not b_name)
        and (bias is None or type(bias) is ndarray)
        and (out is None or type(out) is ndarray)
    ):
        if are_on_one_gpu(a, b if b_name else a, bias, out):
            device = "cuda"
        else:
            a, b = as_array(a_name, a), as_array(b_name, b) if b_name else None
            bias = None if bias is None else as_array("bias", bias)
            device = get_common_device({a_name: a, b_name: b, "bias": bias, "out": out})
    if shape_name:
        result_shape = as_shape(shape_name, result_shape)

    if b is None:
        b_shape, dtypes = None, (a.dtype,)
    else:
        b_shape = b.shape
        dtypes = (a.dtype, b.dtype) if bias is None else (a.dtype, b.dtype, bias.dtype)  # type: ignore[assignment]
    bias_shape = None if bias is None else bias.shape
    resolved = resolve_cached(
        function, (a.shape, b_shape, result_shape), dtypes, bias_shape, options.freeze()
    )
    if out is None:
        return run_resolved(resolved, a, b, bias, None, device, backend, algorithm, weight_cache)
    target = check_out(out, resolved.result_shape, resolved.result_dtype)
    run_resolved(resolved, a, b, bias, target, device, backend, algorithm, weight_cache)
    return out  # type: ignore[no-any-return]


def resolve(
    function: str,
    shapes: tuple[Shape, Shape | None, Shape | None],
    dtypes: tuple[np.dtype[Any], ...],
    bias_shape: Shape | None,
    options: Any,
) -> ResolvedCall:
    """Validate a call of one of `FUNCTIONS`, and describe it.

    Args:
        shapes: Those of the function's two arrays, and its shape argument; None where it has none.
        dtypes: Those of the arrays that it has, the bias last.
        options: As their `freeze` method returns them.
    """
    signature = FUNCTIONS[function]
    if signature.operation in POOLINGS:
        return resolve_pooling(signature, shapes, dtypes, options)
    return resolve_convolution(signature, shapes, dtypes, bias_shape, options)


resolve_cached = memoize(lambda resolved: resolved.problem.table_bytes)(resolve)


def run_resolved(
    resolved: ResolvedCall,
    a: Array,
    b: Array | None,
    bias: Array | None,
    out: Array | None,
    device: Device,
    backend: BackendChoice,
    algorithm: str | None,
    weight_cache: PackedWeightCache | None = None,
) -> Array:
    """Dispatch and run a resolved call on arrays that are on `device`. `out` may overlap them."""
    problem = resolved.problem
    lowering = dispatch(problem, device, backend, algorithm)
    if resolved.is_swapped and b is not None:
        a, b = b, a
    if problem.dtype.kind == "i":
        check_result_fits(problem, a, b, bias)
    target_device = lowering.backend.device
    if out is None and device == target_device and (device == "cpu" or is_device_current(a)):
        return compute_result(resolved, lowering, a, b, bias, weight_cache, None)

    with use_device_of(a):
        arrays: list[Any] = [a, b, bias]
        is_in_place = target_device == device and out is not None
        if target_device != device:
            arrays = [v if v is None else move_to_device(v, target_device) for v in arrays]
        elif out is not None:
            is_in_place = not any(v is not None and may_overlap(out, v) for v in arrays)
        a, b, bias = arrays
        target = out if is_in_place else None
        result = compute_result(resolved, lowering, a, b, bias, weight_cache, target)
        if is_in_place:
            return result
        if out is None:
            return move_to_device(result, device)
        out[...] = move_to_device(result, device)
        return out


@np.errstate(all="ignore")  # NaN and infinity are data, and reach the result on every backend.
def compute_result(
    resolved: ResolvedCall,
    lowering: Lowering,
    a: Array,
    b: Any,
    bias: Array | None,
    weight_cache: PackedWeightCache | None,
    result: Array | None,
) -> Array:
    """Fill `result`, or a new array, from the problem's `a` and `b`, which it does not overlap."""
    problem = lowering.problem
    is_direct = lowering.is_identity and not resolved.needs_conversion
    if result is None:
        result = allocate(a, resolved.result_shape, resolved.result_dtype, resolved.result_bytes)
    else:
        is_direct = is_direct and is_ready(result, problem.dtype)
    out = result
    if not resolved.is_batched:
        _, b_shape, out_shape = problem.shapes
        a = a[None]
        b = b if b is None or b.ndim == len(b_shape) else b[None]
        out = out if out.ndim == len(out_shape) else out[None]

    if (
        is_direct
        and is_contiguous(a)
        and (b is None or is_contiguous(b))
        and (bias is None or (lowering.fuses_bias and is_contiguous(bias)))
    ):
        algorithm = lowering.algorithm
        w = b if weight_cache is None else weight_cache.get_packed(algorithm, problem, lambda: b)
        algorithm.run(problem, a, w, out, bias)
    elif problem.batch:
        lowering.execute(Operands(a, b, bias, resolved.conjugates, weight_cache), out)
    else:
        result[...] = 0
    return result
