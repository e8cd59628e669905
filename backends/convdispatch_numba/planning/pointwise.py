"""The configuration of a pointwise layer as a matrix product in place on channels-first images."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from convdispatch.backend import Problem, ceil_div

from ..hardware import L1_BYTES
from .config import TASK_BYTES, Config
from .cost_model import NOMINAL_THREADS, REDUCTION_CHUNK, estimate_igemm
from .descriptor import ConvDescriptor
from .in_place import InPlaceConfig


class PointwiseConfig(InPlaceConfig):
    executable = "convolution.in_place.pointwise:PointwiseExecutable"

    def supports(self, feature: str) -> bool:
        """Sums of several chunks accumulate in the result, which must then not be converted."""
        return feature != "storage_dtypes" or self.descriptor.src_channels <= REDUCTION_CHUNK


def is_pointwise(problem: Problem) -> bool:
    """Whether each output reads the input at its own position, and no other."""
    is_shared = problem.sharing == "shared"
    return is_shared and all(
        a.kernel_size * a.stride == 1 and a.before == a.after == 0 for a in problem.axes
    )


def _estimate_slowdown(descriptor: ConvDescriptor, size: int) -> float:
    """Nothing is packed, so the micro-kernel's loads are neither consecutive nor aligned."""
    itemsize, slowdown = descriptor.problem.dtype.itemsize, 1.0
    if descriptor.src_channels * descriptor.dst_channels * itemsize > L1_BYTES:
        slowdown *= 1.5 if descriptor.is_transposed else 1.25
    if size * itemsize % 1024 == 0 and max(descriptor.src_channels, descriptor.dst_channels) > 96:
        slowdown *= 1.35  # The planes compete for the same cache sets.
    return slowdown * (1.15 if size % descriptor.lane_count else 1.0)


def iter_pointwise_configs(problem: Problem) -> Iterator[Config]:
    if problem.channels_last or problem.operation == "kernel_grad" or not is_pointwise(problem):
        return
    descriptor, size = ConvDescriptor.from_problem(problem), prod(problem.output_size)
    if size >= descriptor.lane_count:
        vector_count, matrix_count = (
            ceil_div(size, descriptor.lane_count),
            problem.batch * problem.groups,
        )
        cycles = estimate_igemm(
            descriptor.dst_channels, vector_count, descriptor.src_channels, False
        )
        cycles *= _estimate_slowdown(descriptor, size)
        estimate = descriptor.fixed_cycles + matrix_count * cycles / NOMINAL_THREADS
        yield PointwiseConfig(descriptor, estimate, TASK_BYTES * matrix_count * (1 + size // 256))
