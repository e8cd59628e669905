"""Configurations that run a convolution as several smaller or differently shaped ones."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

from convdispatch.backend import Problem, ceil_div, split_range

from ..hardware import get_lane_count
from .config import Config
from .cost_model import RATES
from .descriptor import ConvDescriptor

#: A kernel is split if it has more taps and more terms per output vector than these.
_MAX_UNSPLIT_TAPS, _MAX_UNSPLIT_TERMS = 2**12, 2**17
#: The partitions' executables are too large to cache. Building costs so many scalars per tap.
_BUILD_COST_PER_TAP = 500


@dataclass(frozen=True, eq=False)
class SplitKernelConfig(Config):
    """`partitions` has a configuration for each range of taps on the spatial axis `axis_index`."""

    executable = "convolution.decomposed.split_kernel:SplitKernelExecutable"

    partitions: dict[range, Config]
    axis_index: int

    @staticmethod
    def from_partitions(problem: Problem, partitions: dict[range, Config]) -> SplitKernelConfig:
        configs = partitions.values()
        result_size = prod(next(iter(configs)).descriptor.problem.shapes[2])
        scalars = _count_kernel_partitions(problem) * result_size
        scalars += _BUILD_COST_PER_TAP * prod(problem.kernel_size)
        return SplitKernelConfig(
            ConvDescriptor.from_problem(problem),
            sum(config.estimated_cycles for config in configs) + scalars * RATES.scalar,
            max(config.scratch_bytes for config in configs) + 16 * result_size,
            partitions,
            _find_split_axis(problem),
        )


def _count_kernel_partitions(problem: Problem) -> int:
    taps = prod(problem.kernel_size)
    terms = taps * problem.group_inputs * min(problem.group_outputs, get_lane_count(problem.dtype))
    return ceil_div(taps, max(taps * _MAX_UNSPLIT_TERMS // terms, _MAX_UNSPLIT_TAPS))


def _find_split_axis(problem: Problem) -> int:
    return next(i for i, size in enumerate(problem.kernel_size) if size > 1)


def split_kernel(problem: Problem) -> dict[range, Problem]:
    """The problem for each range of taps, if the whole kernel's tables would not fit in scratch."""
    if problem.sharing == "local" or (count := _count_kernel_partitions(problem)) == 1:
        return {}
    index, partitions = _find_split_axis(problem), {}
    axis, axes = problem.axes[index], list(problem.axes)
    for taps in split_range(axis.kernel_size, max(axis.kernel_size // count, 1)):
        before = axis.before - taps.start * axis.dilation
        axes[index] = replace(axis, kernel_size=len(taps), before=before)
        partitions[taps] = replace(problem, axes=tuple(axes))
    return partitions
