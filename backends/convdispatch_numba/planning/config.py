"""The base class of configurations: all that is decided about a problem before code is built."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar

from convdispatch.backend import NativeFeature, Shape, ceil_div

from .cost_model import MAX_THREADS, NOMINAL_THREADS, RATES
from .descriptor import ConvDescriptor

#: The size of the invocations of one task, for estimates of scratch.
TASK_BYTES = 300
_MAX_REDUCTION_SHARE = 0.04
_MAX_PARTIAL_VECTORS = 2**17


@dataclass(frozen=True, eq=False)
class Config:
    """One way to run a problem.

    Attributes:
        executable: The "module:class" that runs it, relative to the backend's package.
        estimated_cycles: The time of the busiest of `NOMINAL_THREADS` threads.
        scratch_bytes: The estimate for as many threads, apart from packed weights.
    """

    executable: ClassVar[str]

    descriptor: ConvDescriptor
    estimated_cycles: float
    scratch_bytes: int

    @property
    def pack_key(self) -> Hashable:
        """Configurations with equal keys share packed weights. None if it does not pack them."""
        return None

    @property
    def with_packed_weights(self) -> Config:
        """The configuration that gives the same bits fastest, if packing costs nothing."""
        return self

    def supports(self, feature: NativeFeature) -> bool:
        """Whether it honours `Problem.kernel_channels_last` or `Problem.storage_dtypes`."""
        return False

    def partition(self, thread_count: int) -> Config:
        """A configuration that gives the same bits, with tasks for `thread_count` threads."""
        return self


@dataclass(frozen=True, eq=False)
class BlockedConfig(Config):
    """A configuration that computes one cache block of outputs at a time.

    Attributes:
        block_shape: A block's outputs per phase on each axis, the batch first.
        split_k_count: The partial sums that a kernel gradient's blocks are divided among.
    """

    block_shape: Shape
    split_k_count: int

    def supports(self, feature: str) -> bool:
        return True

    def shrink_blocks(self, unit_shape: Shape, row_length: int, thread_count: int) -> Config:
        """With smaller blocks, if that is needed to balance `thread_count` threads."""
        descriptor, shape = self.descriptor, self.block_shape
        min_count = ceil_div(4 * thread_count, descriptor.problem.groups)
        for smaller in descriptor.iter_block_shapes(unit_shape, row_length):
            if descriptor.count_blocks(shape) >= min_count:
                break
            shape = min(shape, smaller, key=prod)
        return replace(self, block_shape=shape)


def choose_split_k_count(
    descriptor: ConvDescriptor,
    block_count: int,
    tasks_per_partial: int,
    cycles: float,
    partial_vectors: int,
) -> int:
    """Enough partial sums to occupy the threads, and to keep each sum and each task short.

    They set the order of sums, so they cannot follow the thread count. Beyond those for the nominal
    threads, there are as many for `MAX_THREADS` as add little to the time.
    """
    affordable = int(_MAX_REDUCTION_SHARE * cycles / (partial_vectors * RATES.reduce))
    affordable = min(affordable, _MAX_PARTIAL_VECTORS // partial_vectors)
    for_threads = min(ceil_div(MAX_THREADS, tasks_per_partial), affordable)
    # A power of two divides evenly among common thread counts.
    for_threads = max(
        1 << (for_threads * 3 // 4).bit_length(), ceil_div(NOMINAL_THREADS, tasks_per_partial)
    )
    problem = descriptor.problem
    term_count = problem.batch * prod(problem.output_size) // descriptor.phase_count
    return min(
        block_count, max(for_threads, term_count >> 15, int(cycles / tasks_per_partial / 5e8))
    )


def get_fastest(configs: Iterable[Config]) -> Config | None:
    return min(configs, key=lambda config: config.estimated_cycles, default=None)
