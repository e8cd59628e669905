"""The general kernels of `kernels/direct.cu`."""

from __future__ import annotations

from math import prod

import numpy as np

from convdispatch.backend import Problem

from ._geometry import Geometry
from ._launch import (
    RESIDENT_THREADS,
    WARP,
    ConfiguredAlgorithm,
    Launch,
    LaunchConfig,
    Splits,
    estimate_seconds,
)


class Direct(ConfiguredAlgorithm):
    """A thread or a warp for each element of the result. It runs every convolution."""

    name = "direct"

    def configure(self, problem: Problem) -> LaunchConfig:
        geometry = Geometry(problem)
        if problem.operation == "kernel_grad":
            return _configure_kernel_grad(geometry)
        is_forward, size = problem.operation == "forward", geometry.out_size
        channel_count = problem.out_channels if is_forward else problem.in_channels
        launch = Launch(
            geometry.make_program("direct.cu"),
            problem.operation,
            size,
            ("a", "b", "bias", "out", "condition"),
            geometry.argument,
            geometry.pack_task_order(channel_count, size // (problem.batch * channel_count)),
        )
        instructions = 150 + (30 if is_forward else 36) * problem.multiply_adds / size
        return LaunchConfig((launch,), estimate_seconds(size, instructions))


def _configure_kernel_grad(geometry: Geometry) -> LaunchConfig:
    problem = geometry.problem
    terms = problem.batch * prod(map(geometry.count_repeats, geometry.axes))
    lanes = WARP if terms >= WARP and problem.sharing != "local" else 1
    split_threads = geometry.out_size * lanes
    splits = Splits.choose(
        geometry,
        terms,
        target_count=8 * RESIDENT_THREADS // split_threads,
        min_length=32 * lanes,
        max_length=terms,
    )
    launch = Launch(
        geometry.make_program("direct.cu", **splits.macros),
        "kernel_grad",
        split_threads * splits.count,
        ("a", "b", splits.target, "condition"),
        geometry.argument,
        splits.argument,
        np.int32(lanes),
    )
    instructions = 150 + 50 * min(splits.length, terms) / lanes
    return splits.configure(launch, estimate_seconds(split_threads * splits.count, instructions))
