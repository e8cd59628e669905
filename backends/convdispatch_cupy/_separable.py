"""Separable filters, detected on the device: the launches of `kernels/separable.cu`."""

from __future__ import annotations

from convdispatch.backend import Problem

from ._geometry import Geometry
from ._launch import INT32, LAUNCH_SECONDS, WARP, Launch, LaunchConfig, make_clear_step
from ._tiles import Tiling

TILE_ROWS, BLOCK_SIZE = 64, 256
#: The range of taps along each axis. Below it two passes do not halve the instructions.
MIN_TAPS, MAX_TAPS = 11, 65
#: Faster calls are not worth the test's three extra launches.
MIN_SECONDS = 20 * LAUNCH_SECONDS


def with_separable_path(problem: Problem, general: LaunchConfig) -> LaunchConfig:
    """Make a forward configuration the fallback of the separable kernels, where those apply."""
    geometry = Geometry(problem)
    if not (
        general.seconds >= MIN_SECONDS
        and problem.group_inputs == problem.group_outputs == 1
        and len(geometry.axes) == 2
        and all(
            MIN_TAPS <= axis.kernel_size <= MAX_TAPS and axis.stride == axis.dilation == 1
            for axis in geometry.axes
        )
    ):
        return general
    height, width = (axis.kernel_size for axis in geometry.axes)
    tiling = Tiling(geometry, (TILE_ROWS + height - 1, WARP + width - 1))
    program = geometry.make_program("separable.cu", TILE_ROWS=TILE_ROWS, MAX_TAPS=MAX_TAPS)
    arrays = ("b", "factors", "condition")
    steps = (
        make_clear_step("condition", 4),
        Launch(program, "factor_kernels", problem.groups * WARP, arrays, geometry.argument),
        Launch(
            program,
            "filter_separably",
            tiling.tile_count * problem.groups * BLOCK_SIZE,
            ("a", "factors", "bias", "out", "condition"),
            geometry.argument,
            tiling.pack_argument(),
            block_size=BLOCK_SIZE,
        ),
    )
    factors = (problem.groups, height + width), geometry.value_dtype
    scratch = {"condition": ((1,), INT32), "factors": factors}
    return LaunchConfig(
        (*steps, *general.steps), general.seconds + len(steps) * LAUNCH_SECONDS, scratch
    )
