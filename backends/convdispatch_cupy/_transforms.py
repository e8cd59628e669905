"""What Winograd and FFT share: chunks of bounded size, and a fallback without a transform."""

from __future__ import annotations

from typing import Any

from convdispatch.backend import Array, Problem, ceil_div, memoize

from ._depthwise import Depthwise
from ._direct import Direct
from ._gemm import Gemm
from ._geometry import Geometry
from ._kernel import Program
from ._launch import (
    MAX_SPLIT_BYTES,
    WARP,
    Launch,
    LaunchConfig,
    TunedAlgorithm,
    get_config,
)

#: The transformed tiles of one chunk. They stay in the L2 cache of a large GPU.
CHUNK_BYTES = 24 << 20

#: The factor on a transform algorithm's operations and bytes, whose rates are not measured.
COST_MARGIN = 2


def balance_chunks(count: int, max_size: int) -> int:
    """The size of the fewest equal chunks of at most `max_size`, or 1, that cover `count`."""
    return ceil_div(count, ceil_div(count, max(max_size, 1)))


def launch_weight_maxima(geometry: Geometry, program: Program) -> Launch:
    thread_count = geometry.problem.out_channels * WARP
    arrays = ("b", "weight_keys")
    return Launch(program, "find_weight_maxima", thread_count, arrays, geometry.argument)


@memoize()
def configure_fallback(problem: Problem) -> LaunchConfig:
    """The fastest configuration without a transform that needs no slicing."""
    algorithms = (each for each in (Gemm(), Depthwise(), Direct()) if not each.refusal(problem))
    configs = (algorithm.configure_fallback(problem) for algorithm in algorithms)
    bounded = (config for config in configs if config.scratch_bytes <= MAX_SPLIT_BYTES)
    return min(bounded, key=lambda config: config.seconds)


class TransformAlgorithm(TunedAlgorithm):
    def refusal(self, problem: Problem) -> str | None:
        if problem.sharing != "shared":
            return f"it is for shared kernels, not {problem.sharing} ones"
        for axis in problem.axes:
            if axis.stride > 1 or axis.dilation > 1:
                return f"it needs stride and dilation 1, not {axis.stride} and {axis.dilation}"
        return super().refusal(problem)

    def run(self, problem: Problem, a: Array, b: Any, out: Array, bias: Array | None) -> None:
        import cupy

        # While a CUDA graph is captured, CuPy refuses to call cuBLAS and cuFFT cannot make a plan.
        is_capturing = cupy.cuda.get_current_stream().is_capturing()
        config = configure_fallback(problem) if is_capturing else get_config(self, problem)
        config.run({"a": a, "b": b, "bias": bias, "out": out})
