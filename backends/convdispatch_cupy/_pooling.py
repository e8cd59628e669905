"""Max and average pooling: the kernels of `kernels/max_pool.cu` and `kernels/avg_pool.cu`."""

from __future__ import annotations

from dataclasses import replace
from math import prod

import numpy as np

from convdispatch.backend import POOLINGS, Axis, Problem

from ._geometry import Geometry
from ._launch import WARP, ConfiguredAlgorithm, Launch, LaunchConfig, estimate_seconds

#: Windows with this many taps are read by a warp each, and smaller ones by a thread.
MIN_WARP_WINDOW_TAPS = 128


def as_channels_first(problem: Problem) -> Problem:
    """Trailing channels become one more spatial axis, with a window of one."""
    if not problem.channels_last:
        return problem
    channels = problem.in_channels
    return replace(
        problem,
        in_channels=1,
        out_channels=1,
        groups=1,
        channels_last=False,
        axes=(*problem.axes, Axis(channels, channels, 1)),
        counted=problem.counted and (*problem.counted, (0, channels)),
    )


class Pool(ConfiguredAlgorithm):
    name = "pool"
    operations = POOLINGS
    native = frozenset({"channels_last", "float16", "bfloat16"})

    def configure(self, problem: Problem) -> LaunchConfig:
        geometry, operation = Geometry(as_channels_first(problem)), problem.operation
        taps, window_count = prod(problem.kernel_size), prod(problem.y_shape)
        # With channels last, adjacent threads read adjacent channels already.
        is_scattered = not problem.channels_last or problem.in_channels < WARP
        lanes = np.int32(WARP if is_scattered and taps >= MIN_WARP_WINDOW_TAPS else 1)
        thread_count, g = window_count * int(lanes), geometry.argument
        program = geometry.make_program(f"{operation[:3]}_pool.cu")
        seconds = estimate_seconds(window_count, 20 * taps)

        if operation == "max_pool_grad":
            steps = (
                Launch(program, "store_max_indices", thread_count, ("b", "indices"), g, lanes),
                Launch(program, operation, geometry.out_size, ("a", "indices", "out"), g),
            )
            return LaunchConfig(steps, seconds, {"indices": (problem.y_shape, geometry.index)})
        if operation in ("max_pool", "max_pool_gather"):
            arrays = ("a", "a" if operation == "max_pool" else "b", "out")
            launch = Launch(program, "gather_at_argmax", thread_count, arrays, g, lanes)
            return LaunchConfig((launch,), seconds)
        starts, stops = zip(*geometry.select_axes(geometry.problem.counted, (0, 1)), strict=True)
        bounds = geometry.pack_structure(*starts, *stops)
        if operation == "avg_pool":
            launch = Launch(program, operation, thread_count, ("a", "out"), g, bounds, lanes)
        else:
            launch = Launch(program, operation, geometry.out_size, ("a", "out"), g, bounds)
        return LaunchConfig((launch,), seconds)
