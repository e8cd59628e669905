"""The pooling algorithm, as the dispatcher sees it."""

from __future__ import annotations

from functools import cache
from math import inf, prod
from typing import Any

from convdispatch.backend import (
    OPTIONAL_OPERATIONS,
    POOLINGS,
    Algorithm,
    Array,
    Problem,
    get_vector_bits,
    import_atomically,
)

from ..planning.pooling import count_min_block_pixels, estimate_seconds, is_channel_sum, is_global

_CALL_SECONDS = 3e-5
#: A smaller input does not amortise loading and compiling the kernels.
_MIN_INPUT_ELEMENTS = 20_000
#: Each thread's scratch holds a few packed copies of one whole window.
_MAX_WINDOW_BYTES = 2**22
_MAX_PLANE_PIXELS = 2**30
_MAX_TERMS = 1024


class Pool(Algorithm):
    name = "pool"
    operations = POOLINGS | OPTIONAL_OPERATIONS

    def handles(self, feature: str, problem: Problem) -> bool:
        return feature == "channels_last" and (problem.in_channels >= 3 or is_channel_sum(problem))

    def refusal(self, problem: Problem) -> str | None:
        if problem.dtype.char not in "fd":
            return f"it pools float32 and float64, not {problem.dtype}"
        if problem.operation == "max_pool_argmax" and prod(problem.input_size) > _MAX_PLANE_PIXELS:
            return f"an index into a plane of {problem.input_size} does not fit a vector lane"
        if problem.operation == "max_pool_scatter" and problem.windows_per_input > _MAX_TERMS:
            return f"a running sum of {problem.windows_per_input} windows would lose accuracy"
        if is_global(problem) or is_channel_sum(problem):
            return None
        window_bytes = count_min_block_pixels(problem) * get_vector_bits() // 8
        if window_bytes > _MAX_WINDOW_BYTES:
            return f"a window of {problem.kernel_size} does not fit its scratch"
        return None

    def cost(self, problem: Problem) -> float:
        if prod(problem.x_shape) < _MIN_INPUT_ELEMENTS:
            return inf
        return _CALL_SECONDS + estimate_seconds(problem)

    def scratch(self, problem: Problem) -> int:
        if is_channel_sum(problem):  # Each sample's partial sums.
            return (prod(problem.x_shape) // 64 + prod(problem.y_shape)) * problem.dtype.itemsize
        return 0  # The block size bounds it, whatever the problem's size.

    def run(self, problem: Problem, a: Array, b: Array, out: Array, bias: Array | None) -> None:
        if is_channel_sum(problem):
            _import_module("channel_sums").run_channel_sums(problem, a, out)
        else:
            _import_module("schedule").build_schedule(problem).run(a, b, out)


@cache
def _import_module(name: str) -> Any:
    """Kernels are imported only to run one."""
    return import_atomically(f"{__package__}.{name}")
