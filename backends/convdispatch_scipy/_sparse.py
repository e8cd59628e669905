"""Forward is the matrix times the samples, and the input gradient its transpose times them.

SciPy keeps one running sum per result, so the products are in double precision.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from convdispatch.backend import (
    CONVOLUTIONS,
    POOLINGS,
    Algorithm,
    Array,
    Operation,
    Problem,
    SparseStructure,
    build_sparse_structure,
    get_accumulator_dtype,
    memoize,
)

_build_structure_cached = memoize(lambda structure: structure.nbytes)(build_sparse_structure)
#: The core slices problems until a structure is about this large, and most slices are alike.
_MAX_CACHED_ENTRIES = 2**21


@memoize()
def _get_sample_problem(problem: Problem) -> Problem:
    """What the structure depends on."""
    return replace(problem, operation="forward", batch=1, dtype=np.dtype(np.float64))


def _get_structure(problem: Problem) -> SparseStructure:
    sample = _get_sample_problem(problem)
    is_small = sample.multiply_adds <= _MAX_CACHED_ENTRIES
    return (_build_structure_cached if is_small else build_sparse_structure)(sample)


class Sparse(Algorithm):
    name = "sparse"
    native = frozenset({"padding_mode"})
    operations = CONVOLUTIONS | POOLINGS

    def refusal(self, problem: Problem) -> str | None:
        is_maximum = problem.operation in ("max_pool", "max_pool_grad", "max_pool_gather")
        return "a maximum is not linear, so it has no matrix" if is_maximum else None

    def cost(self, problem: Problem) -> float:
        # Mostly the import and the structure: this backend is for checking, not for speed.
        return 0.1 + 4e-9 * problem.multiply_adds

    def scratch(self, problem: Problem) -> int:
        if problem.operation in POOLINGS:
            return self.scratch(_as_box_filter(problem)) + 32 * prod(problem.y_shape)
        itemsize = get_accumulator_dtype(problem.dtype).itemsize
        entries = _get_sample_problem(problem).multiply_adds
        images = prod(problem.x_shape) + prod(problem.y_shape)
        return entries * (itemsize + 8 + 32 // problem.out_channels) + 2 * images * itemsize

    def pack(self, problem: Problem, w: Array) -> Any:
        from scipy.sparse import csr_array

        structure = _get_structure(problem)
        values = structure.get_values(w.astype(get_accumulator_dtype(w.dtype)))
        return csr_array((values, structure.indices, structure.indptr), shape=structure.shape)

    def pack_key(self, problem: Problem) -> Problem:
        return _get_sample_problem(problem)

    def run(self, problem: Problem, a: Array, b: Any, out: Array, bias: Array | None) -> None:
        if problem.operation in POOLINGS:
            self._run_average(problem, a, out)
            return
        if problem.operation == "kernel_grad":
            out[...] = _compute_kernel_grad(problem, a, b)
            return
        matrix = self.pack(problem, b) if isinstance(b, np.ndarray) else b
        if problem.operation == "input_grad":
            matrix = matrix.T
        samples = a.reshape(problem.batch, -1).T.astype(matrix.dtype, order="C")
        out.reshape(problem.batch, -1)[...] = (matrix @ samples).T

    def _run_average(self, problem: Problem, a: Array, out: Array) -> None:
        box = _as_box_filter(problem)
        divisors = reduce(np.multiply.outer, problem.tap_counts)
        if problem.operation == "avg_pool_grad":
            self.run(box, a / divisors, np.ones(box.w_shape, a.dtype), out, None)
        else:
            sums = np.empty(out.shape, get_accumulator_dtype(out.dtype))
            self.run(box, a, np.ones(box.w_shape, a.dtype), sums, None)
            out[...] = sums / divisors


def _as_box_filter(average: Problem) -> Problem:
    """An average's sums as a convolution with ones, of which each channel is a sample."""
    operation: Operation = "forward" if average.operation == "avg_pool" else "input_grad"
    planes = average.batch * average.in_channels
    return Problem(operation, planes, 1, 1, average.axes, average.dtype)


def _compute_kernel_grad(problem: Problem, y: Array, x: Array) -> Array:
    """The result is linear in `w` too, by a matrix with inputs and weights in swapped roles."""
    from scipy.sparse import csc_array

    structure, dtype = _get_structure(problem), get_accumulator_dtype(problem.dtype)
    total = np.zeros(prod(problem.w_shape), dtype)
    first_weights = np.arange(0, total.size, total.size // problem.out_channels)
    weights = (first_weights[:, None] + structure.weight_indices).ravel()
    parts = np.empty(len(weights), dtype), weights, structure.indptr
    transposed = csc_array(parts, shape=(total.size, structure.shape[0]))
    for y_sample, x_sample in zip(y, x, strict=True):
        x_sample.astype(dtype).take(structure.indices, out=transposed.data, mode="clip")
        total += transposed @ y_sample.ravel().astype(dtype)
    return total.reshape(problem.w_shape)
