"""Stacked matrix products whose long sums stay accurate."""

from __future__ import annotations

import numpy as np

from convdispatch.backend import Array, ceil_div, find_max_magnitude, get_accumulator_dtype

#: The limit on the partial products that are held at once.
_MAX_PARTIAL_ELEMENTS = 2**18


def multiply_matrices(lhs: Array, rhs: Array, out: Array | None = None) -> Array:
    """`left @ right`. BLAS may keep one running sum, so it gets the inner axis in blocks."""
    dtype, depth = lhs.dtype, lhs.shape[-1]
    if dtype.kind == "i":
        return _multiply_integers(lhs, rhs, out)
    if depth <= 256:
        # dot starts sooner, but takes a depth of 1 for a scaling, which skips zero times NaN.
        if lhs.ndim == 2 and depth > 1 and rhs.size <= 4096:
            return lhs.dot(rhs, out)
        return np.matmul(lhs, rhs, out=out)
    rows, columns = lhs.shape[-2], rhs.shape[-1]
    block = 16384 if dtype.char in "dD" else 256 if min(rows, columns) < 16 else 512
    if depth <= block:
        return np.matmul(lhs, rhs, out=out)

    count = ceil_div(depth, block)
    block = ceil_div(depth, count)
    stack = lhs.shape[:-2]
    blocks_per_call = _MAX_PARTIAL_ELEMENTS // (lhs.size // depth * columns)
    if count <= 64 and (count <= 4 or blocks_per_call < 2):
        out = np.matmul(lhs[..., :block], rhs[..., :block, :], out=out)
        partial = np.empty_like(out)
        for start in range(block, depth, block):
            part = slice(start, start + block)
            out += np.matmul(lhs[..., part], rhs[..., part, :], out=partial)
        return out

    whole = depth - depth % block
    total = np.matmul(lhs[..., whole:], rhs[..., whole:, :]).astype(get_accumulator_dtype(dtype))
    length = block * max(blocks_per_call, 1)
    for start in range(0, whole, length):
        part = slice(start, min(start + length, whole))
        lhs_blocks = lhs[..., part].reshape(*stack, rows, -1, block).swapaxes(-2, -3)
        rhs_blocks = rhs[..., part, :].reshape(*stack, -1, block, columns)
        total += np.matmul(lhs_blocks, rhs_blocks).sum(axis=-3, dtype=total.dtype)
    return _store_result(total, dtype, out)


def _multiply_integers(lhs: Array, rhs: Array, out: Array | None) -> Array:
    # NumPy's integer product is a plain loop, and BLAS is exact while sums stay under 2**53.
    if find_max_magnitude(lhs) * find_max_magnitude(rhs) * lhs.shape[-1] >= 2**53:
        return np.matmul(lhs, rhs, out=out)
    return _store_result(lhs.astype(np.float64) @ rhs.astype(np.float64), lhs.dtype, out)


def _store_result(result: Array, dtype: np.dtype[np.generic], out: Array | None) -> Array:
    if out is None:
        return result.astype(dtype, copy=False)
    out[...] = result
    return out
