"""Integer and complex convolutions as real ones, for algorithms that compute only in floats."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from functools import cache
from math import prod

import numpy as np

from .._core.cache import memoize
from .._core.overflow import find_max_magnitude
from .._core.problem import CONVOLUTIONS, Array, Problem
from .._core.protocol import Algorithm

#: A float64 result errs by at most 1e-12 of its terms' total size, which is then under a half.
_MAX_EXACT_SUM = 2**38
_NARROW_DTYPES = "uint8", "int8", "uint16", "int16"
_SECONDS_PER_CONVERTED_BYTE = 1.5e-10


class RealLowering(Algorithm):
    """Converts the operands, has `inner` run a real problem, and converts its result."""

    #: How many times the size of the problem's arrays its conversions may take.
    copy_count: int

    def __init__(self, inner: Algorithm) -> None:
        self.inner, self.name = inner, inner.name
        self.operations = inner.operations & CONVOLUTIONS

    @staticmethod
    @abstractmethod
    def get_real_problem(problem: Problem) -> Problem:
        """What `inner` runs."""

    def handles(self, feature: str, problem: Problem) -> bool:
        is_read_padding = feature == "padding_mode" and problem.operation != "input_grad"
        is_delegated = is_read_padding or feature == "channels_last"
        return is_delegated and self.inner.handles(feature, self.get_real_problem(problem))

    def refusal(self, problem: Problem) -> str | None:
        if problem.sharing == "local":
            return "converting a kernel for each position would take longer than using it"
        return self.inner.refusal(self.get_real_problem(problem))

    def cost(self, problem: Problem) -> float:
        converted = sum(map(prod, problem.shapes)) * problem.dtype.itemsize
        return (
            self.inner.cost(self.get_real_problem(problem))
            + _SECONDS_PER_CONVERTED_BYTE * converted
        )

    def scratch(self, problem: Problem) -> int:
        images = (prod(problem.x_shape) + prod(problem.y_shape)) * problem.dtype.itemsize
        return self.inner.scratch(self.get_real_problem(problem)) + self.copy_count * images


class IntegerAsReal(RealLowering):
    """Integers in float64. Values too large to round exactly are split into high and low bits.

    Narrow images are read in place, and summed in float32 where that is exact.
    """

    copy_count = 3

    @staticmethod
    @memoize()
    def get_real_problem(problem: Problem) -> Problem:
        return replace(problem, dtype=np.dtype(np.float64))

    def handles(self, feature: str, problem: Problem) -> bool:
        if feature != "storage_dtypes":
            return super().handles(feature, problem)
        source, _, result = problem.storage_dtypes
        is_narrow = problem.operation == "forward" and source in _NARROW_DTYPES
        real_problems = (_as_stored_real(problem, name) for name in ("float32", "float64"))
        return (
            is_narrow
            and result in (*_NARROW_DTYPES, "int32", "int64")
            and all(self.inner.handles(feature, real) for real in real_problems)
        )

    def scratch(self, problem: Problem) -> int:
        if problem.storage_dtypes:
            return self.inner.scratch(_as_stored_real(problem, "float64"))
        return super().scratch(problem)

    def run(self, problem: Problem, a: Array, b: Array, out: Array, bias: Array | None) -> None:
        if problem.storage_dtypes:
            real = _as_stored_real(problem, "float32")
            if _bound_sums(a, b) > 2**24 or not self.inner.handles("exact_sums", real):
                real = _as_stored_real(problem, "float64")
            self.inner.run(real, a, b.astype(real.dtype), out, None)
            return
        magnitudes = find_max_magnitude(a), find_max_magnitude(b)
        if prod(magnitudes) * _count_terms(problem) < _MAX_EXACT_SUM:
            sums = out.view(np.float64)
            self.inner.run(
                self.get_real_problem(problem), a.astype(float), b.astype(float), sums, None
            )
            np.rint(sums, out=sums)
            out.ravel()[:] = sums.ravel()
            return
        bits, splits_a = max(magnitudes).bit_length() // 2, magnitudes[0] >= magnitudes[1]
        high, mask = np.empty_like(out), 2**bits - 1
        if splits_a:
            self.run(problem, a >> bits, b, high, None)
            self.run(problem, a & mask, b, out, None)
        else:
            self.run(problem, a, b >> bits, high, None)
            self.run(problem, a, b & mask, out, None)
        high <<= bits  # This may wrap around, but then the sum wraps back.
        out += high


def has_exact_real_sums(image: Array, w: Array) -> bool:
    """Whether integer sums over an image of this dtype round exactly, whatever its values."""
    return image.dtype.name in _NARROW_DTYPES and _bound_sums(image, w) < _MAX_EXACT_SUM


def _bound_sums(image: Array, w: Array) -> float:
    weights = abs(w.astype(np.float64)).reshape(len(w), -1)
    return float(weights.sum(1).max()) * (1 << 8 * image.itemsize)


@memoize()
def _as_stored_real(problem: Problem, dtype_name: str) -> Problem:
    """The real problem that reads and writes the integer images of `problem` in place."""
    source, _, result = problem.storage_dtypes
    return replace(problem, dtype=np.dtype(dtype_name), storage_dtypes=(source, dtype_name, result))


def _count_terms(problem: Problem) -> int:
    """The largest number of products in one element of the result."""
    if problem.operation == "kernel_grad":
        return problem.batch * prod(problem.output_size)
    channels = problem.group_inputs if problem.operation == "forward" else problem.group_outputs
    return channels * prod(problem.w_shape[2:])


class ComplexAsReal(RealLowering):
    """Each complex channel as two real ones, and so each weight as a 2x2 matrix."""

    copy_count = 1

    @staticmethod
    @memoize()
    def get_real_problem(problem: Problem) -> Problem:
        return replace(
            problem,
            in_channels=2 * problem.in_channels,
            out_channels=2 * problem.out_channels,
            dtype=np.finfo(problem.dtype).dtype,
        )

    def run(self, problem: Problem, a: Array, b: Array, out: Array, bias: Array | None) -> None:
        real = self.get_real_problem(problem)
        a_shape, b_shape, out_shape = real.shapes
        a = _split_parts(a, problem).reshape(a_shape)
        if problem.operation == "kernel_grad":
            sums = np.empty((len(out), 2, out.shape[1], 2, *out.shape[2:]), real.dtype)
            b = _split_parts(b, problem).reshape(b_shape)
            self.inner.run(real, a, b, sums.reshape(out_shape), None)
            np.subtract(sums[:, 0, :, 0], sums[:, 1, :, 1], out=out.real)
            np.add(sums[:, 0, :, 1], sums[:, 1, :, 0], out=out.imag)
            return

        # The input gradient transposes each matrix, which would conjugate its weight.
        matrices = np.empty((len(b), 2, b.shape[1], 2, *b.shape[2:]), real.dtype)
        imaginary = b.imag if problem.operation == "forward" else -b.imag
        matrices[:, 0, :, 0] = matrices[:, 1, :, 1] = b.real
        matrices[:, 0, :, 1], matrices[:, 1, :, 0] = -imaginary, imaginary
        if problem.channels_last:
            self.inner.run(real, a, matrices.reshape(b_shape), out.view(real.dtype), None)
        else:
            pairs = np.empty((*out.shape[:2], 2, *out.shape[2:]), real.dtype)
            self.inner.run(real, a, matrices.reshape(b_shape), pairs.reshape(out_shape), None)
            out.real, out.imag = pairs[:, :, 0], pairs[:, :, 1]


def _split_parts(images: Array, problem: Problem) -> Array:
    if problem.channels_last:
        return images.view(images.real.dtype)
    return np.stack((images.real, images.imag), axis=2)


@cache
def lower_to_real(algorithm: Algorithm, kind: str) -> RealLowering:
    """`algorithm` for dtypes of the `kind` "i" or "c"."""
    return {"i": IntegerAsReal, "c": ComplexAsReal}[kind](algorithm)
