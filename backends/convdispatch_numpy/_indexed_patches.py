"""Patches so small that each call into NumPy costs more than its work."""

from __future__ import annotations

from dataclasses import replace
from math import prod

import numpy as np

from convdispatch.backend import Array, Problem, slice_problem

from ._patches import Patches

_MAX_ELEMENTS = 4096


def is_small(problem: Problem) -> bool:
    sizes = (max(axis.input_size, axis.padded_size) for axis in problem.axes)
    images = problem.batch * problem.in_channels * prod(sizes)
    return max(problem.patch_elements, images) <= _MAX_ELEMENTS


class IndexedPatches(Patches):
    """Patches with a table of the input behind each element, so that moving them is one call.

    The table covers every padding mode of a shared kernel.
    """

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.size = prod(problem.x_shape)
        self.sources = _compute_patch_indices(replace(problem, dtype=np.dtype(np.intp))) - 1
        self.zeros = np.flatnonzero(self.sources < 0)
        self.sources.put(self.zeros, self.size)
        self.nbytes = self.sources.nbytes + self.zeros.nbytes
        self.zero = np.zeros(1, problem.dtype) if self.zeros.size else None

    def im2col(self, x: Array) -> Array:
        patches = x.take(self.sources, None, None, "clip")
        if self.zero is not None:
            patches.put(self.zeros, self.zero)
        return patches

    def col2im(self, patches: Array, out: Array) -> None:
        if out.dtype.kind == "f":
            total = np.bincount(self.sources.ravel(), patches.ravel(), self.size + 1)
        else:
            total = np.zeros(self.size + 1, np.promote_types(out.dtype, np.int64))
            np.add.at(total, self.sources.ravel(), patches.ravel().astype(total.dtype))
        out.ravel()[:] = total[:-1]


def _compute_patch_indices(problem: Problem) -> Array:
    """The patches of an input that counts from 1."""
    indices = np.arange(1, prod(problem.x_shape) + 1, dtype=problem.dtype).reshape(problem.x_shape)
    if problem.padding_mode == "zeros":
        return Patches(problem).im2col(indices)
    part = slice_problem(problem, range(problem.batch), tuple(map(range, problem.output_size)))
    return Patches(part.problem).im2col(np.ascontiguousarray(part.gather(indices)))
