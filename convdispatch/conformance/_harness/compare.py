"""Checks of a result against the accuracy and locality guarantees."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from numpy.linalg import norm

from ...backend import ACCURACY_TOLERANCES, LOCALITY_TOLERANCES
from .._reference.convolution import to_64_bits
from .._reference.layer import Array
from ..oracle import Sum, broadcast_bias
from .case import Error, require

#: The norm of fewer random values than this can be near zero by chance.
MIN_NORM_SAMPLES = 100


def _get_accumulator_type(dtype: Any) -> np.dtype[Any]:
    return np.promote_types(np.finfo(dtype).dtype, np.float32)


def get_accuracy_tolerance(dtype: Any) -> float:
    return ACCURACY_TOLERANCES[_get_accumulator_type(dtype)]


def get_locality_tolerance(dtype: Any) -> float:
    return LOCALITY_TOLERANCES[_get_accumulator_type(dtype)]


def require_within(value: float, limit: float, what: str) -> Error:
    require(value <= limit, f"{what} is {value:.2e}, over the limit of {limit:.0e}")
    return Error(float(value), limit)


def require_close(result: Array, exact: Any, limit: float | None = None) -> Error:
    """Require the shape of `exact`, and a relative error within the accuracy guarantee."""
    require(result.shape == np.shape(exact), f"shape {result.shape}, not {np.shape(exact)}")
    exact = to_64_bits(exact)
    error = float(norm(result - exact) / (norm(exact) or 1))
    return require_within(
        error, limit or get_accuracy_tolerance(result.dtype), "the relative error"
    )


def require_equal(result: Array, exact: Any) -> None:
    require(result.shape == np.shape(exact), f"shape {result.shape}, not {np.shape(exact)}")
    mismatches = (result != exact) & ~(np.isnan(result) & np.isnan(exact))
    _require_none(mismatches, "differ", result, np.asarray(exact))


def require_same_bits(first: Array, second: Array, when: str) -> None:
    require(first.tobytes() == second.tobytes(), f"the result's bits changed {when}")


class Expected:
    """The oracle's result for one call, with the error bounds around it."""

    def __init__(self, terms: Sum, bias: Any, dtype: np.dtype[Any]) -> None:
        self.terms, self.dtype = terms, dtype
        self.unbiased = terms.evaluate()
        self.bias: Any = (
            0 if bias is None else broadcast_bias(terms.layer, bias, self.unbiased.shape)
        )
        self.exact = self.unbiased + self.bias

    def check(self, result: Array, standard_normal: bool) -> Error | None:
        """The error by the accuracy guarantee where that applies, else the locality error."""
        require(result.dtype == self.dtype, f"dtype {result.dtype}, not {self.dtype}")
        require(result.shape == self.exact.shape, f"shape {result.shape}, not {self.exact.shape}")
        if self.dtype.kind == "i" or not result.size:
            require_equal(result, self.exact)
            return None
        finite = np.isfinite(self.exact)
        _require_none(finite & ~np.isfinite(result), "are not finite", result, self.exact)
        if not finite.all():
            missed = self.terms.find_non_finite_terms() & np.isfinite(result)
            _require_none(missed, "missed a NaN or an infinity", result, self.exact)

        excess = self._get_excess_error(
            np.where(finite, result, 0), np.where(finite, self.exact, 0)
        )
        limit = get_locality_tolerance(self.dtype)
        _require_none(excess > limit * self._scale, "exceed the locality bound", result, self.exact)
        if not standard_normal:
            return Error(float((excess / np.where(self._scale, self._scale, 1)).max()), limit)
        return require_within(
            norm(excess) / self._norm, get_accuracy_tolerance(self.dtype), "the relative error"
        )

    def _get_excess_error(self, result: Array, exact: Array) -> Array:
        """Each entry's error, less what one last rounding and adding the bias may cost."""
        info = np.finfo(self.dtype)
        rounded = abs(exact) + np.where(self.bias, abs(exact) + 2 * abs(self.bias), 0)
        slack = float(info.eps) / 2 * rounded + float(info.smallest_subnormal) * (rounded > 0)
        return np.asarray(np.maximum(abs(result - exact) - slack, 0))

    @cached_property
    def _scale(self) -> Array:
        return self.terms.get_error_scale()

    @cached_property
    def _norm(self) -> float:
        size = float(norm(self.unbiased))
        if np.count_nonzero(self.unbiased) < MIN_NORM_SAMPLES:
            # Use the expected value of the norm instead.
            squares = self.terms.apply_to(abs(self.terms.a) ** 2, abs(self.terms.b) ** 2)
            size = max(size, float(np.sqrt(squares.sum())))
        return size or 1.0


def _require_none(mismatches: Array, what: str, result: Array, exact: Array) -> None:
    if mismatches.any():
        first = tuple(np.argwhere(mismatches)[0].tolist())
        raise AssertionError(
            f"{mismatches.sum()} of {mismatches.size} entries {what}; "
            f"at {first} the result is {result[first]}, not {exact[first]}"
        )
