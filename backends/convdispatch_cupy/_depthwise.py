"""The sliding-window kernels of `kernels/depthwise.cu`."""

from __future__ import annotations

from math import prod

from convdispatch.backend import Problem, ceil_div

from ._geometry import Divisor, Geometry, get_output_step, get_tap_step
from ._launch import (
    RESIDENT_THREADS,
    WARP,
    Launch,
    LaunchConfig,
    Splits,
    TunedAlgorithm,
    estimate_seconds,
)
from ._separable import with_separable_path

STRIP = 8
SHORT_TAP_BLOCK, LONG_TAP_BLOCK = 3, 7
CHANNEL_BLOCK = 4
SAMPLES_PER_TERM = 8

#: With more channels than this on both sides of a group, GEMM tiles reuse more.
MAX_GROUP_CHANNELS = 16

#: The most steps that a thread sums, in blocks of 16.
MAX_SUM_STEPS = 16 * 1024


def count_interleaved_sets(size: int, step: int, length: int) -> int:
    """How many interleaved sets of `length` positions, `step` apart, start inside an axis."""
    quotient, remainder = divmod(size, step * length)
    return quotient * step + min(remainder, step)


class Depthwise(TunedAlgorithm):
    """For depthwise layers, narrow groups, and layers with few input or output channels."""

    name = "depthwise"

    def handles(self, feature: str, problem: Problem) -> bool:
        # A warp of the kernel gradient reads adjacent positions, which must be contiguous.
        is_strided = feature == "channels_last" and problem.operation == "kernel_grad"
        return super().handles(feature, problem) and not is_strided

    def refusal(self, problem: Problem) -> str | None:
        if problem.sharing != "shared":
            return f"it is for shared kernels, not {problem.sharing} ones"
        fewer, more = sorted((problem.group_inputs, problem.group_outputs))
        if fewer > MAX_GROUP_CHANNELS:
            return (
                f"it is for groups with at most {MAX_GROUP_CHANNELS} inputs or outputs, not {fewer}"
            )
        terms, max_terms = more * prod(problem.kernel_size), MAX_SUM_STEPS * LONG_TAP_BLOCK
        if terms > max_terms:
            return f"it sums at most {max_terms} terms accurately, not {terms}"
        return super().refusal(problem)

    def configure(self, problem: Problem) -> LaunchConfig:
        config = self.configure_fallback(problem)
        return with_separable_path(problem, config) if problem.operation == "forward" else config

    def configure_fallback(self, problem: Problem) -> LaunchConfig:
        geometry = Geometry(problem)
        axis, *other_axes = geometry.axes
        sources, channels = problem.group_inputs, problem.group_outputs
        size, *other_sizes = (each.output_size for each in geometry.axes)
        step, tap_step = get_output_step(axis), get_tap_step(axis)
        if is_transposed := problem.operation == "input_grad":
            sources, channels, step = channels, sources, step * axis.stride
            size, *other_sizes = (each.input_size for each in geometry.axes)

        is_short = axis.kernel_size <= SHORT_TAP_BLOCK * tap_step
        taps = SHORT_TAP_BLOCK if is_short else LONG_TAP_BLOCK
        block = 1 if channels == 1 else CHANNEL_BLOCK
        macros = {"STRIP": STRIP, "TAPS": taps, "CHANNELS": block}
        strip_count = count_interleaved_sets(size, step, STRIP)
        tap_blocks = count_interleaved_sets(axis.kernel_size, tap_step, taps)
        counts = strip_count, tap_blocks, ceil_div(channels, block)
        constants = [geometry.argument, geometry.pack_structure(*map(Divisor, counts))]

        channel_blocks, positions = problem.groups * counts[2], strip_count * prod(other_sizes)
        steps: float = sources * tap_blocks * prod(each.kernel_size for each in other_axes)
        # Without a second axis a warp's threads lie a strip apart, and its loads are scattered.
        run_length = channel_blocks if problem.channels_last else prod(other_sizes) * step
        load_work = 3 if run_length >= STRIP else 2 * STRIP
        step_work = 30 + load_work * (STRIP + taps) + block * taps * (STRIP + 3)
        if problem.operation != "kernel_grad":
            constants.append(geometry.pack_task_order(channel_blocks, positions))
            if is_transposed:
                constants.append(geometry.pack_structure(Divisor(step)))
                steps /= prod(map(get_tap_step, geometry.axes))
            thread_count = problem.batch * channel_blocks * positions
            program = geometry.make_program("depthwise.cu", **macros)
            arrays = ("a", "b", "bias", "out", "condition")
            launch = Launch(program, problem.operation, thread_count, arrays, *constants)
            return LaunchConfig((launch,), estimate_seconds(thread_count, 300 + steps * step_work))

        samples = min(problem.batch, SAMPLES_PER_TERM)
        terms = ceil_div(problem.batch, samples) * positions
        split_threads = channel_blocks * int(steps) * WARP
        splits = Splits.choose(
            geometry,
            terms,
            target_count=16 * RESIDENT_THREADS // split_threads,
            min_length=SAMPLES_PER_TERM // samples * WARP,
            max_length=MAX_SUM_STEPS // samples * WARP,
        )
        launch = Launch(
            geometry.make_program("depthwise.cu", **macros, **splits.macros),
            "kernel_grad",
            split_threads * splits.count,
            ("a", "b", splits.target, "condition"),
            *constants,
            splits.argument,
            geometry.index.type(samples),
        )
        term_work = 130 + samples * (step_work + 2 * (block - 1) * STRIP)
        work = 100 + 12 * block * taps + term_work * ceil_div(min(splits.length, terms), WARP)
        return splits.configure(launch, estimate_seconds(split_threads * splits.count, work))
