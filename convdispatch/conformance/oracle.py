"""Slow reference versions of the public functions, in int64, float64 or complex128.

    >>> from convdispatch.conformance import oracle
    >>> oracle.conv([[1.0, 2.0, 3.0]], [[[1.0, 10.0]]], padding="causal")
    array([[10., 21., 32.]])

They take the same options, except `out`, `backend` and `algorithm`, and assume that these are
valid. They share no shape or index code with the functions that they check.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._reference import convolution as formula
from ._reference.convolution import to_64_bits
from ._reference.filters import convolve, correlate
from ._reference.layer import Array, Layer, Shape, make_transposed_layer
from ._reference.pooling import avg_pool, avg_pool_grad, max_pool, max_pool_grad

__all__ = [
    "avg_pool",
    "avg_pool_grad",
    "bias_grad",
    "conv",
    "conv_at",
    "conv_input_grad",
    "conv_kernel_grad",
    "conv_transpose",
    "conv_transpose_input_grad",
    "conv_transpose_kernel_grad",
    "convolve",
    "correlate",
    "max_pool",
    "max_pool_grad",
]


@dataclass(frozen=True)
class Sum:
    """One of the three operations with its operands."""

    operation: Callable[[Layer, Array, Array], Array]
    layer: Layer
    a: Array
    b: Array

    def evaluate(self) -> Array:
        return self.apply_to(self.a, self.b)

    def apply_to(self, a: Array, b: Array) -> Array:
        """The same operation on other operands."""
        with np.errstate(invalid="ignore"):
            return self.operation(self.layer, a, b)

    def get_error_scale(self) -> Array:
        """Each entry's error bound over the locality tolerance, from the finite values."""
        a, b = (np.where(np.isfinite(operand), operand, 0) for operand in (self.a, self.b))
        return _SCALES[self.operation](self.layer, a, b)

    def find_non_finite_terms(self) -> Array:
        """The entries that have a NaN or an infinity in a term; zero padding makes no term."""
        a, b = (1.0 * ~np.isfinite(operand) for operand in (self.a, self.b))
        return self.apply_to(a, np.ones(b.shape)) + self.apply_to(np.ones(a.shape), b) > 0


_SCALES: dict[Any, Callable[[Layer, Array, Array], Array]] = {
    formula.forward: formula.get_forward_scale,
    formula.input_grad: formula.get_input_grad_scale,
    formula.kernel_grad: formula.get_kernel_grad_scale,
}


def make_sum(function: str, a: Any, b: Any, shape: Shape = (), **options: Any) -> Sum:
    """What the public `function` computes from its first two arguments, before any bias."""
    a, b, shape = to_64_bits(a), to_64_bits(b), tuple(shape)
    match function:
        case "conv":
            return Sum(formula.forward, Layer(a.shape, b.shape, **options), a, b)
        case "conv_input_grad":
            return Sum(formula.input_grad, Layer(shape, b.shape, **options), a, b.conj())
        case "conv_kernel_grad":
            return Sum(formula.kernel_grad, Layer(b.shape, shape, **options), a, b.conj())
        case "conv_transpose":
            return Sum(formula.input_grad, make_transposed_layer(a.shape, b.shape, **options), a, b)
        case "conv_transpose_input_grad":
            layer = make_transposed_layer(shape, b.shape, a.shape, **options)
            return Sum(formula.forward, layer, a, b.conj())
        case "conv_transpose_kernel_grad":
            layer = make_transposed_layer(b.shape, shape, a.shape, **options)
            return Sum(formula.kernel_grad, layer, b.conj(), a)
    raise ValueError(f"the oracle has no function {function!r}")


def conv(x: Any, w: Any, bias: Any = None, **options: Any) -> Array:
    return _add_bias(make_sum("conv", x, w, **options), bias)


def conv_input_grad(grad: Any, w: Any, input_shape: Shape, **options: Any) -> Array:
    return make_sum("conv_input_grad", grad, w, input_shape, **options).evaluate()


def conv_kernel_grad(grad: Any, x: Any, kernel_shape: Shape, **options: Any) -> Array:
    return make_sum("conv_kernel_grad", grad, x, kernel_shape, **options).evaluate()


def conv_transpose(y: Any, w: Any, bias: Any = None, **options: Any) -> Array:
    return _add_bias(make_sum("conv_transpose", y, w, **options), bias)


def conv_transpose_input_grad(grad: Any, w: Any, input_shape: Shape, **options: Any) -> Array:
    return make_sum("conv_transpose_input_grad", grad, w, input_shape, **options).evaluate()


def conv_transpose_kernel_grad(grad: Any, y: Any, kernel_shape: Shape, **options: Any) -> Array:
    return make_sum("conv_transpose_kernel_grad", grad, y, kernel_shape, **options).evaluate()


def bias_grad(
    grad: Any, bias_shape: Shape, *, channels_last: bool = False, per_sample: bool = False
) -> Array:
    grad = np.moveaxis(to_64_bits(grad), -1, 1) if channels_last else to_64_bits(grad)
    periods = tuple(bias_shape[1:]) or (1,) * (grad.ndim - 2)
    sums = np.zeros((*grad.shape[:2], *periods), grad.dtype)
    for j in np.ndindex(*grad.shape[2:]):
        sums[:, :, *np.mod(j, periods)] += grad[:, :, *j]
    sums = sums.reshape(len(grad), *bias_shape)
    return sums if per_sample else np.asarray(sums.sum(axis=0))


def conv_at(x: Array, w: Array, positions: Any, **options: Any) -> Array:
    """`conv` at some output positions, given as rows; the result is `(N, O, len(positions))`."""
    layer = Layer(x.shape, w.shape, **options)
    layer.positions = np.transpose(positions)
    return formula.forward_at_positions(layer, x, w)


def broadcast_bias(layer: Layer, bias: Any, shape: Shape) -> Array:
    """What `bias` adds to each entry of a result of this shape."""
    rank, bias = layer.rank, to_64_bits(bias)
    size = shape[-rank - 1 : -1] if layer.channels_last else shape[-rank:]
    bias = bias.reshape(-1, *[1] * rank) if bias.ndim == 1 else bias
    repeated = bias[
        :, *np.ix_(*[np.arange(n) % b for n, b in zip(size, bias.shape[1:], strict=True)])
    ]
    return np.broadcast_to(np.moveaxis(repeated, 0, -1) if layer.channels_last else repeated, shape)


def _add_bias(terms: Sum, bias: Any) -> Array:
    result = terms.evaluate()
    return result if bias is None else result + broadcast_bias(terms.layer, bias, result.shape)
