"""Locally connected layers: streamed weights for a few samples, matrix products for many."""

from __future__ import annotations

from functools import partial
from math import prod

import numpy as np

from convdispatch.backend import Problem, ceil_div

from ._direct import Direct
from ._gemm import configure_gemm
from ._geometry import Divisor, Geometry
from ._launch import (
    LAUNCH_SECONDS,
    WARP,
    Buffers,
    Launch,
    LaunchConfig,
    TunedAlgorithm,
    estimate_seconds,
)

CHANNELS = 8

#: From this batch size on, each position is a matrix product of its own.
MIN_GEMM_BATCH = 8

#: The streaming kernel sums no more terms than this accurately.
MAX_SUM_TERMS = 1 << 20


class Local(TunedAlgorithm):
    """For `sharing="local"`."""

    name = "local"

    def refusal(self, problem: Problem) -> str | None:
        if problem.sharing != "local":
            return f"it is for local kernels, not {problem.sharing} ones"
        return super().refusal(problem)

    def configure(self, problem: Problem) -> LaunchConfig:
        terms = problem.group_inputs * prod(problem.kernel_size)
        if problem.batch >= MIN_GEMM_BATCH or terms > MAX_SUM_TERMS:
            return _configure_batch_last(problem)
        if problem.operation == "input_grad":
            # An input's weights are scattered over many positions, so they cannot be streamed.
            return Direct().configure(problem)

        geometry = Geometry(problem)
        blocks = ceil_div(problem.group_outputs, CHANNELS)
        block_count = problem.groups * blocks * prod(problem.output_size)
        constants: list[object] = [geometry.argument, geometry.pack_structure(Divisor(blocks))]
        if problem.operation == "kernel_grad":
            thread_count, work = block_count * terms, 80 + 4 * CHANNELS * problem.batch
            arrays: tuple[str, ...] = ("a", "b", "out")
        else:
            lanes = min(WARP, 1 << (terms // 8).bit_length())
            thread_count = problem.batch * block_count * lanes
            work = 120 + (30 + 3 * CHANNELS) * ceil_div(terms, lanes)
            arrays = ("a", "b", "bias", "out")
            constants += geometry.index.type(terms), np.int32(lanes)
        program = geometry.make_program("local.cu", CHANNELS=CHANNELS)
        launch = Launch(program, problem.operation, thread_count, arrays, *constants)
        return LaunchConfig((launch,), estimate_seconds(thread_count, work))


def _configure_batch_last(problem: Problem) -> LaunchConfig:
    """Implicit GEMM on copies of the images in which the samples of a position are contiguous."""
    gemm = configure_gemm(Geometry(problem, batch_last=True))
    names = ("a", "b" if problem.operation == "kernel_grad" else "out")
    shapes = dict(zip(("a", "b", "out"), problem.shapes, strict=True))
    copies = {f"batch_last_{n}": ((*shapes[n][1:], problem.batch), problem.dtype) for n in names}
    steps = [partial(_substitute_copy, name) for name in names] + list(gemm.steps)
    if "out" in names:
        steps.append(_copy_result)
    return LaunchConfig(tuple(steps), gemm.seconds + 2 * LAUNCH_SECONDS, {**gemm.scratch, **copies})


def _substitute_copy(name: str, buffers: Buffers, device_id: int) -> None:
    import cupy

    view, copy = cupy.moveaxis(buffers[name], 0, -1), buffers[f"batch_last_{name}"]
    if name != "out":
        copy[...] = view
    buffers[name], buffers[f"original_{name}"] = copy, view


def _copy_result(buffers: Buffers, device_id: int) -> None:
    buffers["original_out"][...] = buffers["out"]
