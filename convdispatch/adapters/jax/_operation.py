"""A normalised call without its arrays, and its evaluation on the host."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.problem import Array, Shape
from ..._dispatch.preference import Preference, use_backend
from ..._frontend.argmax import run_max_pool_argmax
from ..._frontend.call import run_call
from ..._frontend.functions import FUNCTIONS, CallArguments
from ..._frontend.prepared_kernel import PreparedKernel

_TAKES_SHAPE = {"bias_grad", *(name for name, function in FUNCTIONS.items() if function.names[2])}


class Operation(NamedTuple):
    """The primitive's one parameter.

    Attributes:
        function: "conv", one of its gradients, a pooling function, "bias_grad", or
            "max_pool_argmax" for the indices alone.
        options: Frozen.
        dtype: The result's, which is 32 bits wide where JAX has no 64-bit types.
        preference: The backends in effect when the call was traced. XLA runs it on another thread.
        is_named: Whether the call itself named them.
        prepared: Stands in for the second array, which is its constant copy.
    """

    function: str
    options: Any
    result_shape: Shape
    dtype: np.dtype[Any]
    preference: Preference = ()
    is_named: bool = False
    algorithm: str | None = None
    prepared: PreparedKernel | None = None

    def evaluate(self, a: Array, b: Array | None = None, *, out: Array | None = None) -> Array:
        """Compute the result from NumPy arrays, in `out` if that is given."""
        if b is not None and b.dtype.kind == "c" and self.function != "conv":
            b = b.conj()  # The public gradients conjugate it again.
        dtypes = {array.dtype for array in (a, self.prepared or b) if array is not None}
        is_in_place = dtypes == {self.dtype} and self.dtype.kind not in "iu"
        backend = (self.preference or "auto") if self.is_named else None
        call = CallArguments(
            self.function,
            a,
            self.prepared or b,
            None,
            self.result_shape if self.function in _TAKES_SHAPE else None,
            self.options,
            out if is_in_place and self.function in FUNCTIONS else None,
            backend,
            self.algorithm,
        )
        with nullcontext() if self.is_named else use_backend(self.preference or None):
            is_argmax = self.function == "max_pool_argmax"
            result = run_max_pool_argmax(call)[1] if is_argmax else run_call(call)
        if result is out:
            return result
        result = narrow_dtype("the result", result, self.dtype)
        if out is not None:
            out[...] = result
        return result


def narrow_dtype(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    narrowed = array.astype(dtype, copy=False)
    if dtype.kind in "iu" and dtype != array.dtype and not np.array_equal(narrowed, array):
        raise OverflowError(
            f"{name} does not fit {dtype}, JAX's widest integer; set jax_enable_x64, or "
            "convert an operand to a floating-point dtype"
        )
    return narrowed


def broadcast_bias(bias: jax.Array, shape: Shape, channels_last: bool) -> jax.Array:
    """What `bias` adds to a batch of images of `shape`. It repeats along each spatial axis."""
    size = shape[1:-1] if channels_last else shape[2:]
    bias = bias.reshape(-1, *[1] * len(size)) if bias.ndim == 1 else bias
    for axis, length in enumerate(size, start=1):
        if (period := bias.shape[axis]) not in (1, length):
            bias = bias.take(np.arange(length) % period, axis)
    return jnp.broadcast_to(jnp.moveaxis(bias, 0, -1) if channels_last else bias, shape)
