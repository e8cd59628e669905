"""Running a CUDA backend on NumPy arrays. Each subproblem goes to the device and back, so neither
a memory map nor an array larger than the device is ever copied whole."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from .._core.cache import memoize
from .._core.problem import Array, Problem
from .._core.protocol import Algorithm, Backend


@memoize()
def add_host_transfers(backend: Backend) -> Backend:
    """The same backend, taking NumPy arrays."""
    return replace(backend, algorithms=tuple(map(HostTransfer, backend.algorithms)), device="cpu")


class HostTransfer(Algorithm):
    def __init__(self, inner: Algorithm) -> None:
        self.inner, self.name, self.operations = inner, inner.name, inner.operations

    def handles(self, feature: str, problem: Problem) -> bool:
        return self.inner.handles(feature, problem)

    def refusal(self, problem: Problem) -> str | None:
        return self.inner.refusal(problem)

    def cost(self, problem: Problem) -> float:
        return self.inner.cost(problem)

    def scratch(self, problem: Problem) -> int:
        elements = sum(map(prod, problem.shapes))
        if problem.sharing == "shared" and problem.w_shape in problem.shapes:
            elements -= prod(problem.w_shape)  # Slicing does not make it smaller.
        return self.inner.scratch(problem) + elements * problem.dtype.itemsize

    def run(self, problem: Problem, a: Array, b: Any, out: Array, bias: Array | None) -> None:
        import cupy

        a, b = cupy.asarray(a), cupy.asarray(b) if isinstance(b, np.ndarray) else b
        bias = None if bias is None else cupy.asarray(bias)
        result = cupy.empty(out.shape, out.dtype)
        self.inner.run(problem, a, b, result, bias)
        result.get(out=out)

    def pack(self, problem: Problem, w: Array) -> Any:
        import cupy

        return self.inner.pack(problem, cupy.asarray(w))

    def pack_key(self, problem: Problem) -> Hashable:
        import cupy

        return cupy.cuda.runtime.getDevice(), self.inner.pack_key(problem)
