"""The JAX primitive, with the rules that JAX's guide to primitives lists.

`jax.custom_vjp` would rule out forward mode, and `jax.custom_jvp` needs a transposable tangent. A
primitive with a transpose rule gives both, to any order.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..derivatives import GRADIENTS
from ._batching import bind_mapped
from ._operation import Operation, broadcast_bias

_primitive = Primitive("convdispatch")


def bind(operation: Operation, *arrays: jax.Array) -> jax.Array:
    # Inside `shard_map`, the transpose of this cast sums a replicated kernel's gradient.
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    operands = [
        jax.lax.pcast(array, tuple(frozenset().union(*varying) - axes), to="varying")
        for array, axes in zip(arrays, varying, strict=True)
    ]
    result: jax.Array = _primitive.bind(*operands, operation=operation)
    return result


def _get_result_type(a: Any, *others: Any, operation: Operation) -> Any:
    """The result is not partitioned, and varies over the manual mesh axes that the operands do."""
    sharding = a.sharding.update(spec=jax.P())
    return a.update(operation.result_shape, operation.dtype, weak_type=False, sharding=sharding)


def _run_eagerly(*arrays: jax.Array, operation: Operation) -> jax.Array:
    """Without XLA, so that a new shape compiles nothing and an error keeps its type."""
    result: jax.Array = jax.device_put(operation.evaluate(*map(np.asarray, arrays)))
    return result


def _call_in_place(*arrays: jax.Array, operation: Operation) -> Any:
    """On the CPU the algorithm reads and writes XLA's own buffers."""

    def run(context: object, out: Any, *buffers: Any) -> None:
        operation.evaluate(*map(np.asarray, buffers), out=np.asarray(out))

    return buffer_callback(run, jax.ShapeDtypeStruct(operation.result_shape, operation.dtype))(
        *arrays
    )


def _call_on_host(*arrays: jax.Array, operation: Operation) -> Any:
    """JAX copies the arrays of any other device to the host and back."""

    def run(*copies: Any) -> Any:
        return operation.evaluate(*map(np.asarray, copies))

    return jax.pure_callback(
        run, jax.ShapeDtypeStruct(operation.result_shape, operation.dtype), *arrays
    )


def _push_forward(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, operation: Operation
) -> tuple[jax.Array, Any]:
    """Each function is linear in each array that it has a gradient for, but for `max_pool`."""
    result = bind(operation, *primals)
    if operation.function == "max_pool":
        operation, primals = operation._replace(function="max_pool_gather"), [*primals, *primals]
    terms = [
        bind(operation, *primals[:index], tangent, *primals[index + 1 :])
        for index, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero and (index == 0 or GRADIENTS[operation.function][index])
    ]
    if not terms:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, sum(terms[1:], terms[0])


def _transpose(cotangent: Any, *arrays: Any, operation: Operation) -> list[jax.Array | None]:
    cotangents: list[jax.Array | None] = [None] * len(arrays)
    if type(cotangent) is ad.Zero:
        return cotangents
    (index,) = [index for index, array in enumerate(arrays) if ad.is_undefined_primal(array)]
    operand = arrays[index].aval
    if operation.function == "bias_grad":
        result = broadcast_bias(cotangent, operand.shape, operation.options.channels_last)
    else:
        gradient = GRADIENTS[operation.function][index]
        assert gradient is not None, "`_push_forward` binds no tangent for this array"
        sources = {"cotangent": cotangent, **dict(zip("ab", arrays, strict=False))}
        transposed = operation._replace(function=gradient.function, result_shape=operand.shape)
        result = bind(transposed, *(sources[name] for name in (gradient.a, gradient.b) if name))
    if any(operand.sharding.spec):
        result = jax.reshard(result, operand.sharding)
    cotangents[index] = result.astype(operand.dtype)
    return cotangents


def _batch(arrays: Any, mapped_axes: Any, *, operation: Operation) -> tuple[jax.Array, int]:
    return bind_mapped(bind, operation, arrays, mapped_axes)


_lower = partial(mlir.lower_fun, multiple_results=False)

_primitive.def_impl(_run_eagerly)
_primitive.def_abstract_eval(_get_result_type)
mlir.register_lowering(_primitive, _lower(_call_in_place), platform="cpu")
mlir.register_lowering(_primitive, _lower(_call_on_host))
ad.primitive_jvps[_primitive] = _push_forward
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
