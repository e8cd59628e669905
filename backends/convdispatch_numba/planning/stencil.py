"""Stencils: filters that treat each channel alone, at stride 1, on planes with long rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from convdispatch.backend import Axis, NativeFeature, Problem, Shape, ceil_div, memoize

from .config import Config, get_fastest
from .cost_model import RATES, estimate_thread_share, estimate_traffic
from .descriptor import ConvDescriptor

#: The register tiles `(mr, nr)` with and without reuse of inputs between rows.
TALL_TILE, FLAT_TILE = (4, 3), (1, 8)
#: Longer sums would need a second accumulator to keep the accuracy guarantee.
_MAX_TAPS_PER_PASS = 1024
_MIN_ROW_LENGTH = 48
_MAX_BLOCK_BYTES = 4 * 2**20
#: Cycles for a vector: packed; multiplied and added in each tile; and written by a pass.
_PACK_CYCLES, _MULTIPLY_ADD_CYCLES, _RESULT_CYCLES = 1.6, {TALL_TILE: 0.42, FLAT_TILE: 0.6}, 1.0
_ROW_CYCLES = 60


class StencilPass(NamedTuple):
    """It sums over the taps of `axes`. Those of `sliding_axis` are its innermost loop."""

    axes: Shape
    sliding_axis: int
    tile: tuple[int, int]


@dataclass(frozen=True, eq=False)
class StencilConfig(Config):
    """Each block of outputs is packed with its halo and padding, and then goes through `passes`.

    Attributes:
        is_separable: Whether the kernel is given as each group's factors, side by side.
        interleaved_count: The channels that are interleaved in a row. They share one kernel.
    """

    executable = "convolution.stencil:StencilExecutable"

    block_shape: Shape
    passes: tuple[StencilPass, ...]
    is_separable: bool
    interleaved_count: int

    def supports(self, feature: NativeFeature) -> bool:
        return True


def is_filter(problem: Problem) -> bool:
    """Whether each output channel is one input channel under one shared kernel."""
    is_depthwise = problem.in_channels == problem.groups == problem.out_channels
    return is_depthwise and problem.sharing == "shared" and problem.operation != "kernel_grad"


def iter_stencil_configs(problem: Problem) -> Iterator[StencilConfig]:
    """The configuration for any kernel values, if there is one."""
    is_planar = problem.groups == 1 or not problem.channels_last
    if is_filter(problem) and is_planar and (config := find_stencil_config(problem, False)):
        yield config


@memoize()
def find_stencil_config(problem: Problem, is_separable: bool) -> StencilConfig | None:
    """For a problem that `is_filter`. If its channels are last, they all use the first kernel."""
    if problem.channels_last and problem.groups >= _MIN_ROW_LENGTH:
        axes = *problem.axes, Axis(problem.groups, problem.groups, 1)
        problem = replace(problem, in_channels=1, out_channels=1, groups=1, axes=axes)
    axes, sizes = problem.axes, problem.kernel_size
    if any(a.stride > 1 or max(a.before, a.after) > 2 * a.span for a in axes):
        return None
    filtered = tuple(i for i, size in enumerate(sizes) if size > 1)
    groups = [(i,) for i in filtered] if is_separable else [filtered]
    if len(filtered) <= is_separable or any(
        prod(sizes[i] for i in g) > _MAX_TAPS_PER_PASS for g in groups
    ):
        return None
    descriptor = ConvDescriptor.from_problem(problem)
    shape = tuple(axis.dst_size for axis in descriptor.axes[1:])
    interleaved_count = problem.groups if problem.channels_last else 1
    if shape[-1] * interleaved_count < _MIN_ROW_LENGTH:
        return None
    passes = tuple(_make_pass(problem, group) for group in groups)
    configs = (
        _estimate(descriptor, block_shape, passes, is_separable, interleaved_count)
        for block_shape in _iter_block_shapes(descriptor, shape, interleaved_count)
    )
    return get_fastest(config for config in configs if config.scratch_bytes <= 2 * _MAX_BLOCK_BYTES)  # type: ignore[return-value]


def _make_pass(problem: Problem, axes: Shape) -> StencilPass:
    for i in reversed(axes):
        axis = problem.axes[i]
        if i < problem.rank - 1 and axis.kernel_size >= TALL_TILE[0] - 1 and axis.dilation == 1:
            return StencilPass(axes, i, TALL_TILE)
    return StencilPass(axes, axes[-1], FLAT_TILE)


def _iter_block_shapes(
    descriptor: ConvDescriptor, shape: Shape, interleaved_count: int
) -> Iterator[Shape]:
    """Ever smaller blocks: each halves the axis that is longest relative to its halo."""
    problem, block = descriptor.problem, list(shape)
    units = [TALL_TILE[0]] * (problem.rank - 1) + [
        ceil_div(24 * descriptor.lane_count, interleaved_count)
    ]
    halos = [axis.span - 0.9 for axis in problem.axes]
    halos[-1] += 16 * descriptor.lane_count / interleaved_count  # Long rows stream better.
    while True:
        if prod(block) * interleaved_count * problem.dtype.itemsize <= _MAX_BLOCK_BYTES:
            yield tuple(block)
        ratios = [(n > unit) * n / halo for n, unit, halo in zip(block, units, halos, strict=True)]
        if not any(ratios) or prod(block) * interleaved_count <= 2**13:
            return
        i = ratios.index(max(ratios))
        block[i] = ceil_div(block[i], 2 * units[i]) * units[i]


def _estimate(
    descriptor: ConvDescriptor,
    block_shape: Shape,
    passes: tuple[StencilPass, ...],
    is_separable: bool,
    interleaved_count: int,
) -> StencilConfig:
    problem, lanes = descriptor.problem, descriptor.lane_count
    shape = [n + axis.span - 1 for n, axis in zip(block_shape, problem.axes, strict=True)]
    row_count, row_vectors = prod(shape[:-1]), shape[-1] * interleaved_count / lanes
    size_bytes = prod(shape) * interleaved_count * problem.dtype.itemsize
    cycles = row_count * (_ROW_CYCLES + row_vectors * _PACK_CYCLES) + 3 * RATES.instruction
    cycles += estimate_traffic((1 + len(passes)) * row_count * row_vectors, size_bytes)
    for axes, sliding_axis, (mr, nr) in passes:
        for i in axes:
            shape[i] = block_shape[i]
        padded = [*shape[:-1], ceil_div(shape[-1] * interleaved_count, nr * lanes) * nr]
        padded[sliding_axis] = ceil_div(padded[sliding_axis], mr) * mr
        taps = prod(problem.kernel_size[i] for i in axes)
        cycles += prod(padded) * (taps * _MULTIPLY_ADD_CYCLES[mr, nr] + _RESULT_CYCLES)
    plane_count = problem.batch * problem.groups // interleaved_count
    sizes = [axis.dst_size for axis in descriptor.axes[1:]]
    task_count = plane_count * prod(map(ceil_div, sizes, block_shape))
    cycles *= plane_count * prod(sizes) / prod(block_shape) * estimate_thread_share(task_count)
    cycles += descriptor.fixed_cycles
    fields = block_shape, passes, is_separable, interleaved_count
    return StencilConfig(descriptor, cycles, 2 * size_bytes + 64 * task_count, *fields)
