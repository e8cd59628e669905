"""Finding from a kernel's values that a stencil is faster than the general configuration."""

from __future__ import annotations

from functools import reduce
from math import frexp, ldexp, prod

import numpy as np

from convdispatch.backend import Array, Cache, Shape

from .config import Config
from .stencil import StencilConfig, find_stencil_config, is_filter

#: How far an outer product may be from the kernel, in units of the dtype's epsilon.
_MAX_ROUNDINGS = 6

_factors: Cache[tuple[bytes, Shape], Array | None] = Cache()


def specialize_for_kernel(
    config: Config, w: Array, has_bias: bool
) -> tuple[StencilConfig, Array] | None:
    """A faster stencil and its weights, if `w` is separable or interleaved channels share it."""
    problem = config.descriptor.problem
    if problem.activation or not is_filter(problem):
        return None
    is_interleaved = problem.channels_last and problem.groups > 1
    if is_interleaved and (has_bias or w.item(0) != w.item(w[0].size) or (w != w[0]).any()):
        return None

    def find_faster(is_separable: bool) -> StencilConfig | None:
        stencil = find_stencil_config(problem, is_separable)
        return stencil if stencil and stencil.estimated_cycles < config.estimated_cycles else None

    if _may_be_separable(w) and (stencil := find_faster(True)):
        factors = _get_factors(w[:1] if is_interleaved else w)
        if factors is not None:
            return stencil, factors
    return (stencil, w) if is_interleaved and (stencil := find_faster(False)) else None


def _may_be_separable(w: Array) -> bool:
    """A quick test of the first kernel: its central 2 by 2 determinant must vanish."""
    sizes = [size for size in w.shape[2:] if size > 1]
    if len(sizes) < 2:
        return False
    index = sum((size - 1) // 2 * prod(sizes[i + 1 :]) for i, size in enumerate(sizes))
    a, b, c, d = (w.item(index + offset) for offset in (0, 1, sizes[-1], sizes[-1] + 1))
    return bool(abs(a * d - b * c) <= 1e-3 * (a * a + b * b + c * c + d * d))


def _get_factors(w: Array) -> Array | None:
    """For each group, the factors of the axes with more than one tap, side by side."""
    key = w.tobytes(), w.shape
    try:
        return _factors.entries[key]
    except KeyError:
        pass
    rows = [factorize(kernel.squeeze()) for kernel in (w[:1] if (w == w[0]).all() else w)]
    factors = None
    if all(rows):
        stacked = np.array([np.concatenate(row) for row in rows])
        factors = np.repeat(stacked, len(w) // len(rows), 0)
    _factors.put(key, factors, 2 * w.nbytes)
    return factors


@np.errstate(all="ignore")
def factorize(kernel: Array) -> list[Array]:
    """One vector for each axis, whose outer product is `kernel`; or none if it is not separable.

    A kernel of integers has to be exactly separable. Its factors are integers times powers of two,
    so that sums of integers stay exact.
    """
    exact = kernel.astype(np.float64)
    pivot = np.unravel_index(abs(exact).argmax(), exact.shape)
    peak = float(exact[pivot])
    if peak == 0 or not np.isfinite(peak):
        return []
    lines = [np.moveaxis(exact, i, -1)[pivot[:i] + pivot[i + 1 :]] for i in range(exact.ndim)]
    is_integral = abs(peak) < 2**24 and bool((exact == np.rint(exact)).all())
    lines = [v / (np.gcd.reduce(v.astype(np.int64)) if is_integral else peak) for v in lines]
    # No pass but the first amplifies, and none but the last attenuates by more than half. So the
    # intermediate sums overflow or underflow only where the result does.
    lines = [v * ldexp(1, -frexp(abs(v).sum() * (1 - 1e-9))[1]) for v in lines]
    gain = peak / prod(v[i] for v, i in zip(lines, pivot, strict=True))
    lines[0 if abs(exact).sum() > 1.5 else -1] *= gain
    factors = [v.astype(kernel.dtype) for v in lines]

    product = reduce(np.multiply.outer, [v.astype(np.float64) for v in factors])
    errors, values = ((product - exact) / peak).ravel(), (exact / peak).ravel()
    tolerance = 0 if is_integral else _MAX_ROUNDINGS * np.finfo(kernel.dtype).eps
    is_close = abs(errors).sum() <= tolerance * abs(values).sum()
    is_close = is_close and np.square(errors).sum() <= tolerance**2 * np.square(values).sum()
    return factors if is_close else []
