"""Configurations with channels or groups in the vector lanes: direct, Winograd and FFT."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, prod

from convdispatch.backend import Problem, ceil_div

from ..hardware import L3_BYTES
from .channel_blocked_model import BlockEstimate, BlockModel
from .config import TASK_BYTES, BlockedConfig, Config, choose_split_k_count
from .cost_model import (
    NOMINAL_THREADS,
    RATES,
)
from .descriptor import ConvDescriptor
from .transform_tiling import AxisTilings, TransformName, list_candidate_tilings

_MAX_SCRATCH_BYTES = 12 * 2**20
_MAX_TRANSFORMED_WEIGHTS_BYTES = 40 * 2**20
#: The search estimates this many block shapes, from the first whose working set is at most the
#: larger of `_START_BYTES` and a multiple of the weights that each block reads.
_CANDIDATE_SHAPES = 3
_START_BYTES, _START_BYTES_PER_WEIGHT_BYTE = 450e3, 1.5
_ROW_LENGTH = 64
#: Tasks divide the source channels in multiples of this, and the guard checks as many together.
TASK_CHANNELS = 16
#: Tilings whose arithmetic alone takes this share of the best estimate are not searched.
_PRUNE_RATIO = 0.8
#: Transformed weights are kept with prepared ones if there is a tile to hide so many bytes' reads.
_PREPARED_BYTES_PER_TILE = 800_000


@dataclass(frozen=True, eq=False)
class ChannelBlockedConfig(BlockedConfig):
    """A forward pass or an input gradient.

    Attributes:
        vectorize_groups: Whether a lane is a group, rather than one of a group's channels.
        transform: None if every phase is computed directly.
        tilings: For each axis and phase, its tiling.
        channel_block_vectors: The vectors of destination channels that are computed together.
        shares_weights: Whether the weights are packed once, or by each task before use.
        shares_transformed_weights: The same for their transform.
        uses_sliding_window: Whether direct phases run that kernel, along the last axis.
        channel_partitions: The tasks that the channel blocks of one cache block are divided among.
        group_blocks_per_task: The group blocks that one task of a kernel gradient computes.
        src_partitions: The tasks that a kernel gradient's source channels are divided among.
        is_packed: Whether the weights arrive packed, which fixes their layout.
    """

    executable = "convolution.channel_blocked.executable:DataExecutable"

    vectorize_groups: bool
    transform: TransformName | None
    tilings: tuple[AxisTilings, ...]
    channel_block_vectors: int
    shares_weights: bool
    shares_transformed_weights: bool
    uses_sliding_window: bool
    channel_partitions: int
    group_blocks_per_task: int
    src_partitions: int = 1
    is_packed: bool = False

    @property
    def pack_key(self) -> Hashable:
        descriptor, problem = self.descriptor, self.descriptor.problem
        taps = [(p.taps, p.offsets.start % a.period) for a in descriptor.axes for p in a.phases]
        layer = problem.operation, problem.dtype, problem.groups, problem.sharing, problem.w_shape
        lanes = self.vectorize_groups, self.channel_block_vectors
        return *layer, *lanes, self.transform, self.tilings, self.shares_transformed_weights, *taps

    @cached_property
    def with_packed_weights(self) -> Config:
        if not self.transform or self.shares_transformed_weights:
            return replace(self, is_packed=True, shares_weights=True)
        search = self._make_search()
        max_bytes = search.whole.tiles / self.descriptor.phase_count * _PREPARED_BYTES_PER_TILE
        is_small = search.transformed_bytes <= min(max_bytes, _MAX_TRANSFORMED_WEIGHTS_BYTES)
        return replace(
            self, is_packed=True, shares_weights=True, shares_transformed_weights=is_small
        )

    def partition(self, thread_count: int) -> Config:
        vectors = self.channel_block_vectors
        widths = {vectors} if self.is_packed else {vectors, ceil_div(vectors, 2), 1}
        variants = (
            self._make_search(width).partition(self, thread_count) for width in sorted(widths)
        )
        return min(variants, key=lambda variant: variant[0])[1]

    def _make_search(self, max_vectors: int = 0) -> _Search:
        return _Search(
            self.descriptor, self.vectorize_groups, self.transform, self.tilings, max_vectors
        )


class KernelGradConfig(ChannelBlockedConfig):
    """Here `shares_weights` says whether partial sums go through shared memory."""

    executable = "convolution.channel_blocked.executable:KernelGradExecutable"


class _Search(BlockModel):
    """The configurations with one choice of lanes and tilings."""

    def iter_configs(self) -> Iterator[ChannelBlockedConfig]:
        """The best way to share the weights and to divide the channels, for a few block shapes."""
        descriptor, is_kernel_grad = self.descriptor, self.descriptor.is_kernel_grad
        may_share = (
            not is_kernel_grad and 0 < self.transformed_bytes <= _MAX_TRANSFORMED_WEIGHTS_BYTES
        )
        # With channels last, adjacent group blocks share cache lines, and so a task.
        groups_per_task = self.group_blocks if descriptor.problem.channels_last else 1
        for block in itertools.islice(self._iter_candidate_blocks(), _CANDIDATE_SHAPES):
            shares_weights = self._shares_weights(block)
            has_few_tasks = block.block_count * self.group_blocks < 4 * NOMINAL_THREADS
            max_partitions = min(
                self.channel_blocks, NOMINAL_THREADS if has_few_tasks or is_kernel_grad else 1
            )
            variants = []
            for shares_transformed in {False, may_share and shares_weights}:
                cycles, setup = self.estimate_work(block, shares_weights, shares_transformed)
                for partitions in range(1, max_partitions + 1):
                    split_k_count, task_count = 0, self.group_blocks * block.block_count
                    if is_kernel_grad:
                        task_count = self.group_blocks // groups_per_task
                        split_k_count = choose_split_k_count(
                            descriptor,
                            block.block_count,
                            task_count * partitions,
                            cycles,
                            self.group_blocks * self.weights,
                        )
                        task_count *= split_k_count
                    total = self.estimate_time(
                        block, cycles, task_count, partitions, NOMINAL_THREADS
                    )
                    reduction = shares_weights * split_k_count * self.weights * RATES.reduce
                    total += (setup + reduction) * self.group_blocks / NOMINAL_THREADS
                    variants.append((total, shares_transformed, partitions, split_k_count))
            total, shares_transformed, partitions, split_k_count = min(variants)

            scratch = (
                block.image_bytes
                + block.chunk_bytes
                + (not shares_weights) * self.channel_block_bytes
            )
            per_group = (
                shares_weights * max(split_k_count - 1, 0) * self.weights * self.vector_bytes
            )
            per_group += TASK_BYTES * block.block_count * (self.channel_blocks + partitions)
            yield (KernelGradConfig if is_kernel_grad else ChannelBlockedConfig)(
                descriptor=descriptor,
                estimated_cycles=total + descriptor.fixed_cycles,
                scratch_bytes=int(NOMINAL_THREADS * scratch) + per_group * self.group_blocks,
                block_shape=block.shape,
                split_k_count=split_k_count,
                vectorize_groups=self.vectorize_groups,
                transform=self.transform,
                tilings=self.tilings,
                channel_block_vectors=self.block_vectors,
                shares_weights=shares_weights,
                shares_transformed_weights=shares_transformed,
                uses_sliding_window=block.slides,
                channel_partitions=partitions,
                group_blocks_per_task=groups_per_task,
            )

    def partition(self, config: ChannelBlockedConfig, thread_count: int) -> tuple[float, Config]:
        """Divide the channels, and the blocks if their shape affects no sum. Also the estimate."""
        descriptor, shapes, variants = self.descriptor, [config.block_shape], []
        along = zip(self.unit_shape, self.tilings, strict=True)
        has_fixed_tiles = all(
            n % (t.output_count * t.tap_stride) == 0 for n, a in along for t in a if t
        )
        if has_fixed_tiles and self.parts == 1 and not descriptor.is_kernel_grad:
            for shape in descriptor.iter_block_shapes(self.unit_shape, _ROW_LENGTH):
                if descriptor.count_blocks(shapes[-1]) * self.group_blocks >= 4 * thread_count:
                    break
                shapes += [shape] * (prod(shape) < prod(shapes[-1]))
        groups_per_task = self.group_blocks * config.split_k_count // (2 * thread_count)
        groups_per_task = min(max(groups_per_task, 1), config.group_blocks_per_task)
        src_counts = [1]
        if descriptor.is_kernel_grad and not self.vectorize_groups:
            src_counts += [
                n for n in range(2, 9) if descriptor.src_channels % (n * TASK_CHANNELS) == 0
            ]
        dst_counts = {ceil_div(self.channel_blocks, n + 1) for n in range(self.channel_blocks)}
        for block in map(self.estimate_block, shapes):
            shares_weights = config.shares_weights or self._shares_weights(block)
            cycles, setup = self.estimate_work(
                block, shares_weights, config.shares_transformed_weights
            )
            task_count = config.split_k_count or block.block_count
            task_count *= ceil_div(self.group_blocks, groups_per_task)
            for dst, src in itertools.product(dst_counts, src_counts):
                total = self.estimate_time(block, cycles, task_count, dst, thread_count, src)
                total += setup * self.group_blocks / thread_count
                variants.append((total, dst, src, block.shape, shares_weights))
        total, dst, src, shape, shares_weights = min(variants)
        return total, replace(
            config,
            block_shape=shape,
            channel_block_vectors=self.block_vectors,
            shares_weights=shares_weights,
            channel_partitions=dst,
            group_blocks_per_task=groups_per_task,
            src_partitions=src,
        )

    def _iter_candidate_blocks(self) -> Iterator[BlockEstimate]:
        """Ever smaller blocks that fit in scratch, from a closed-form estimate of the largest."""
        descriptor = self.descriptor
        weight_bytes = max(self.weights, self.transformed) * self.vector_bytes
        start_bytes = max(_START_BYTES, _START_BYTES_PER_WEIGHT_BYTE * weight_bytes)
        fraction = min(start_bytes, _MAX_SCRATCH_BYTES) / self.estimate_working_set(self.whole)[0]
        max_size = fraction * prod(axis.outputs_per_phase for axis in descriptor.axes)
        for shape in descriptor.iter_block_shapes(self.unit_shape, _ROW_LENGTH):
            if prod(shape) <= max(max_size, prod(self.unit_shape)):
                block = self.estimate_block(shape)
                is_last_resort = not self.transform and prod(shape) == 1
                if block.image_bytes + block.chunk_bytes <= _MAX_SCRATCH_BYTES or is_last_resort:
                    yield block

    def _shares_weights(self, block: BlockEstimate) -> bool:
        has_many_blocks = block.block_count > (1 if self.descriptor.is_kernel_grad else 2)
        return has_many_blocks or self.channel_block_bytes > 2 * L3_BYTES


def iter_channel_blocked_configs(
    problem: Problem, transform: TransformName | None = None
) -> Iterator[ChannelBlockedConfig]:
    """Those that fit in scratch. Without a `transform` there is always one."""
    descriptor, groups = ConvDescriptor.from_problem(problem), problem.groups
    lane_count = descriptor.lane_count
    group_occupancy = groups / ceil_div(groups, lane_count) / lane_count
    channel_occupancy = (
        min(descriptor.src_channels, descriptor.dst_channels, lane_count) / lane_count
    )
    layouts = [False] * (groups == 1 or group_occupancy < 3 * channel_occupancy)
    is_full = channel_occupancy == 1 and not descriptor.is_kernel_grad
    layouts += [True] * (groups > 1 and group_occupancy > 0.45 * channel_occupancy and not is_full)
    candidates = list_candidate_tilings(descriptor.axes, transform)
    for vectorize_groups in layouts:
        searches = [_Search(descriptor, vectorize_groups, transform, each) for each in candidates]
        best = inf
        for search in sorted(searches, key=lambda search: search.min_cycles):
            if search.min_cycles > _PRUNE_RATIO * best:
                break
            for config in search.iter_configs():
                best = min(best, config.estimated_cycles)
                yield config
