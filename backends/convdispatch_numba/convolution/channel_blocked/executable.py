"""The channel-blocked executables, whether they are direct, Winograd or FFT.

A task takes one cache block of one group block from the user's array, through all of its work, and
back while it is still in cache. Its *pack program* packs the source once. A *compute program* then
computes and stores each channel block; for a kernel gradient it loads the channel block and
multiplies it with the source.
"""

from __future__ import annotations

import itertools
from abc import abstractmethod
from functools import cache
from typing import Any

import numpy as np

from convdispatch.backend import Array, Shape, ceil_div

from ...kernels import pack
from ...planning.channel_blocked import ChannelBlockedConfig
from ...runtime.addresses import BIAS, OUT, SHARED, A, B
from ...runtime.memory import allocate_aligned, get_shared_memory
from ..blocks import BlockGrid
from ..executable import PackedWeights, ScheduledExecutable
from ..offsets import ORIGIN, Offsets, Program, convert_range, make_grid, make_range, split_evenly
from .compute import BlockCompute, get_block_compute, get_packed_axis
from .lanes import Channels
from .weights import ChannelBlock, get_weight_layout


class _ChannelBlockedExecutable(ScheduledExecutable):
    def __init__(self, config: ChannelBlockedConfig, is_packed: bool) -> None:
        super().__init__(config, is_packed)
        self.config, self.weights = config, get_weight_layout(config)
        self.shared_size = self.weights.shared_size * self.config.shares_weights
        weights, schedule, descriptor = self.weights, self.schedule, self.descriptor
        slides, is_kernel_grad = config.uses_sliding_window, descriptor.is_kernel_grad
        src_channels, stride = descriptor.src_channels, self.src_strides.channel
        self.src_range = range(0, src_channels, src_channels // config.src_partitions)

        @cache
        def add_compute_programs(shape: Shape) -> tuple[BlockCompute, list[int]]:
            padded_shape = tuple(map(self._round_to_tiles, range(len(shape)), shape))
            compute = get_block_compute(
                weights, padded_shape, self.src_range.step, config.shares_weights, slides
            )
            schedule.scratch_bytes = max(schedule.scratch_bytes, compute.scratch_bytes)
            offsets = compute.block.get_dst_offsets(shape, self.dst_strides.axes)
            programs = (
                self._emit_compute(compute, i, *offsets) for i in range(len(weights.blocks))
            )
            return compute, list(map(schedule.add_program, programs))

        grid = BlockGrid(
            config,
            lambda i, n: get_packed_axis(weights, i, self._round_to_tiles(i, n), slides).positions,
        )
        packs, computes = [], []
        for first, variant in itertools.product(self.src_range, grid.variants):
            compute, programs = add_compute_programs(variant.shape)
            by_group_count = {}
            for group_count in {block.group_count for block in weights.blocks}:
                channels = Channels(
                    compute.packed_channels, stride, group_count, src_channels * stride
                )
                rotation = first if compute.packed_channels == src_channels else 0
                src = (B if is_kernel_grad else A) + (first - rotation) * stride
                packing = compute.block.emit_pack(
                    variant, src, self.src_strides.axes, channels, rotation
                )
                by_group_count[group_count] = schedule.add_program([*packing, *compute.prologue])
            packs.append([by_group_count[block.group_count] for block in weights.blocks])
            computes.append(programs)

        partitions = make_range(len(self.src_range), len(grid.variants))
        variants = np.add.outer(partitions, grid.variant_indices)[:, :, None, None]
        src_offsets = grid.get_src_offsets(self.src_strides.axes)[:, None, None]
        src_offsets = src_offsets + weights.first_groups * (src_channels * stride)
        dst_offsets = grid.get_dst_offsets(self.dst_strides.axes)[:, None, None]
        dst_offsets = dst_offsets + weights.first_channels * self.dst_strides.channel
        self._add_stages(
            np.array(packs)[variants, weights.block_indices[:, :1]],
            src_offsets,
            np.array(computes)[variants, weights.block_indices],
            dst_offsets,
        )

    @abstractmethod
    def _emit_compute(
        self, compute: BlockCompute, index: int, offsets: Offsets, packed_offsets: Offsets
    ) -> Program:
        """The program of distinct channel block `index`, given the real outputs' offsets."""

    @abstractmethod
    def _add_stages(
        self, packs: Offsets, src_offsets: Offsets, computes: Offsets, dst_offsets: Offsets
    ) -> None:
        """Programs are by `[source partition, cache block, group block, channel block]`."""

    def _round_to_tiles(self, axis_index: int, length: int) -> int:
        """Blocks with the same tiles share their instructions."""
        tiling = self.config.tilings[axis_index][0]
        if tiling and tiling.tap_stride == self.axes[axis_index].dst_stride == 1:
            return ceil_div(length, tiling.output_count) * tiling.output_count
        return length

    def _get_dst_channels(self, index: int) -> Channels:
        (channel_count, group_count), stride = self.weights.blocks[index], self.dst_strides.channel
        return Channels(channel_count, stride, group_count, self.descriptor.dst_channels * stride)

    def _partition_channels(self, packs: Array, computes: Array) -> list[Array]:
        """For each channel partition, the pack invocation followed by its compute invocations."""
        partitions = split_evenly(computes.shape[-2], self.config.channel_partitions)
        return [np.concatenate([packs, computes[..., each, :]], axis=-2) for each in partitions]


class DataExecutable(_ChannelBlockedExecutable):
    """The forward pass and the input gradient."""

    def run(self, a: Array, b: Any, out: Array, bias: Array | None) -> bool:
        if self.config.shares_weights and not isinstance(b, PackedWeights):
            shared = get_shared_memory(self.shared_size * self.problem.dtype.itemsize)
            if not self.weights.packing.run(None, b, shared, None, shared):
                return False
            b = PackedWeights(b, shared)
        return super().run(a, b, out, bias)

    def pack(self, w: Array) -> PackedWeights | Array:
        shared = allocate_aligned(self.shared_size, self.problem.dtype)
        is_in_range = self.weights.packing.run(None, w, shared, None, shared)
        return PackedWeights(w, shared) if is_in_range else w

    def _emit_compute(
        self, compute: BlockCompute, index: int, offsets: Offsets, packed_offsets: Offsets
    ) -> Program:
        yield from compute.programs[index]
        channels, bias = self._get_dst_channels(index), None if compute.adds_bias else BIAS
        yield from self.weights.lanes.emit_scatter(
            OUT, offsets, compute.block.dst, packed_offsets, channels, bias
        )

    def _add_stages(
        self, packs: Offsets, src_offsets: Offsets, computes: Offsets, dst_offsets: Offsets
    ) -> None:
        weights, make_invocations = self.weights, self.schedule.make_invocations
        offsets = {
            "b": weights.w_offsets,
            "bias": weights.first_channels,
            "shared": weights.shared_offsets,
        }
        tasks = self._partition_channels(
            make_invocations(packs, a=src_offsets),
            make_invocations(computes, out=dst_offsets, **offsets),
        )
        invocations = np.concatenate(tasks, axis=-2)
        starts = np.cumsum([0, *(task.shape[-2] for task in tasks[:-1])])
        self.schedule.add_stage(
            invocations, make_grid(make_range(packs.size, invocations.shape[-2]), starts)
        )


class KernelGradExecutable(_ChannelBlockedExecutable):
    """The kernel gradient, by split-K.

    Consecutive cache blocks add to one partial sum in the layout of packed weights, and a last
    stage adds the partial sums in order. So the sums are short, and independent of which thread
    runs what. A single block needs no partial sum: its result stays in scratch until it is stored.
    """

    def _emit_compute(
        self, compute: BlockCompute, index: int, offsets: Offsets, packed_offsets: Offsets
    ) -> Program:
        block, channels = compute.block, self._get_dst_channels(index)
        if len(offsets) < block.output_count:  # The outputs that fill up tiles have no gradient.
            filler = np.delete(
                make_range(block.output_count, block.dst_pitch), packed_offsets // block.dst_pitch
            )
            yield pack.clear_rows(block.dst, filler, block.dst_pitch)
        yield from self.weights.lanes.emit_gather(A, offsets, block.dst, packed_offsets, channels)
        yield from compute.programs[index]

    def _add_stages(
        self, packs: Offsets, src_offsets: Offsets, computes: Offsets, dst_offsets: Offsets
    ) -> None:
        weights, schedule, config = self.weights, self.schedule, self.config
        starts = make_range(config.split_k_count, self.shared_size)
        self.shared_size *= config.split_k_count
        splits = split_evenly(len(src_offsets), config.split_k_count)
        firsts = convert_range(self.src_range)[:, None, None, None]
        in_w = weights.w_offsets + firsts * self.weight_strides.src_channel
        in_partials = weights.shared_offsets + firsts * weights.channel_stride * weights.widths
        in_partials = in_partials + starts[:, None, None]
        by_block = np.repeat(in_partials, [each.stop - each.start for each in splits], axis=1)
        clear_programs = [
            schedule.add_program(
                weights.emit_clear(SHARED, block, self.src_range.step)
                if config.shares_weights
                else ()
            )
            for block in weights.blocks
        ]
        clears = schedule.make_invocations(
            np.array(clear_programs)[weights.block_indices], shared=in_partials
        )
        sums = self._partition_channels(
            schedule.make_invocations(packs, b=src_offsets),
            schedule.make_invocations(computes, a=dst_offsets, out=in_w, shared=by_block),
        )
        tasks, lengths, (group_count, channel_count) = [], [ORIGIN], weights.w_offsets.shape
        for (partial, blocks), src, (dst, channels), (count, groups) in itertools.product(
            enumerate(splits),
            range(config.src_partitions),
            enumerate(split_evenly(channel_count, config.channel_partitions)),
            _split_groups(group_count, config.group_blocks_per_task),
        ):
            by_task = sums[dst][src, blocks, groups].reshape(blocks.stop - blocks.start, count, -1)
            parts = clears[src, partial, groups, channels], by_task.swapaxes(0, 1)
            task = np.concatenate([each.reshape(count, -1) for each in parts], axis=1)
            tasks.append(task.reshape(-1, clears.shape[-1]))
            lengths.append(np.full(count, len(tasks[-1]) // count))
        schedule.add_stage(np.concatenate(tasks), np.concatenate(lengths).cumsum()[:-1])

        def emit_reduction(block: ChannelBlock, channel_count: int) -> Program:
            width = weights.get_width(block)
            yield pack.sum_partials(
                SHARED, SHARED, width, starts, weights.get_rows(channel_count) * width
            )
            yield from weights.emit_unpack(SHARED, block, channel_count)

        if self.config.shares_weights:
            programs, in_w, in_packed, _ = weights.add_tasks(schedule, emit_reduction)
            reductions = schedule.make_invocations(programs, out=in_w, shared=in_packed)
            schedule.add_stage(reductions.reshape(programs.size, -1))


def _split_groups(count: int, per_task: int) -> list[tuple[int, slice]]:
    """The tasks with `per_task` of `count` group blocks, and any last one, with their blocks."""
    whole = count - count % per_task
    parts = (whole // per_task, slice(whole)), (int(whole < count), slice(whole, count))
    return [part for part in parts if part[0]]
