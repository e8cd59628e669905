"""The cost model of the channel-blocked configurations."""

from __future__ import annotations

from math import inf, log2, prod
from operator import add
from typing import NamedTuple

from convdispatch.backend import Shape, ceil_div

from ..hardware import L2_BYTES, L3_BYTES, get_register_tiles
from .cost_model import (
    NOMINAL_THREADS,
    RATES,
    REDUCTION_CHUNK,
    estimate_igemm,
    estimate_miss_rate,
    estimate_sliding_window,
    estimate_thread_share,
    estimate_traffic,
)
from .descriptor import ConvDescriptor
from .polyphase import PolyphaseAxis
from .transform_tiling import AxisTilings, TransformName


class _Counts(NamedTuple):
    """The sizes of one axis of a block, over all phases. A block's are their products."""

    packed: int
    tiles: int
    outputs: int
    products: int
    input_points: int
    output_points: int
    filter_points: int


def _count_axis(axis: PolyphaseAxis, tilings: AxisTilings, length: int) -> tuple[int, ...]:
    padded, totals = length, [0] * 6
    for tiling in filter(None, tilings):
        tiles, points = tiling.count_tiles(length), tiling.point_count * len(tiling.subfilters)
        outputs, products = tiles * tiling.output_count, tiles * tiling.count_products()
        counts = tiles, outputs, products, tiles * points, tiles * tiling.point_count, points
        padded, totals = max(padded, outputs), list(map(add, totals, counts))
    packed = min(len(axis.residues) * (padded + axis.halo), max(axis.tap_count, 1) * padded)
    for phase, tiling_or_none in zip(axis.phases, tilings, strict=True):
        if not tiling_or_none:
            taps = len(phase.offsets)
            totals = list(map(add, totals, (length, length, length * taps, packed, length, taps)))
    return packed, *totals


class BlockEstimate(NamedTuple):
    """The estimates for one block shape. Cycles are for all blocks of one group block."""

    shape: Shape
    block_count: int
    image_bytes: float
    chunk_bytes: float
    slides: bool
    pack_cycles: float
    input_transform_cycles: float
    dst_cycles: float
    compute_cycles: float


class BlockModel:
    """The estimates for one choice of lanes and tilings. Sizes are in vectors.

    Attributes:
        weights, transformed: One group block's packed and transformed weights.
        whole: The counts of a block that covers the whole problem.
        min_cycles: The arithmetic alone, which is a lower bound for every block shape.
    """

    def __init__(
        self,
        descriptor: ConvDescriptor,
        vectorize_groups: bool,
        transform: TransformName | None,
        tilings: tuple[AxisTilings, ...],
        max_vectors: int = 0,
    ) -> None:
        self.descriptor, self.vectorize_groups = descriptor, vectorize_groups
        self.transform, self.tilings = transform, tilings
        lane_count, problem = descriptor.lane_count, descriptor.problem
        self.vector_bytes = lane_count * problem.dtype.itemsize
        channels_per_vector = 1 if vectorize_groups else lane_count
        self.src_vectors = ceil_div(descriptor.src_channels, channels_per_vector)
        self.dst_vectors = ceil_div(descriptor.dst_channels, channels_per_vector)
        self.group_blocks = ceil_div(problem.groups, lane_count // channels_per_vector)

        self.parts = 2 if transform == "fft" else 1  # Two real tiles are one complex one.
        max_nr = max_vectors or max(get_register_tiles(vectorize_groups)) // self.parts
        self.channel_blocks = ceil_div(self.dst_vectors, max_nr)
        self.block_vectors = ceil_div(self.dst_vectors, self.channel_blocks)
        self.weights = descriptor.filter_size * descriptor.src_channels * self.dst_vectors
        self.unit_shape = tuple(
            max(t.output_count * t.tap_stride if t else 1 for t in axis) for axis in tilings
        )

        sizes = [n for axis in tilings if (n := max(t.point_count if t else 0 for t in axis))]
        self.point_count, self.cycles_per_point = prod(sizes), 0.0
        if transform == "fft":
            self.cycles_per_point = len(sizes) * RATES.fft_load
            self.cycles_per_point += log2(self.point_count) * RATES.fft_level
        elif transform:
            self.cycles_per_point = RATES.winograd + (len(sizes) - 1) * RATES.winograd_second_axis

        self.whole = self._count(tuple(axis.outputs_per_phase for axis in descriptor.axes))
        filters = self.whole.filter_points * descriptor.src_channels * self.dst_vectors
        self.transformed = filters * (2 * self.parts - 1) * bool(transform)
        self.transformed_bytes = self.transformed * self.group_blocks * self.vector_bytes
        self.transform_cycles = 0.8 * filters * self.parts * self.cycles_per_point
        self.channel_block_bytes = self.weights / self.channel_blocks * self.vector_bytes

        whole = self.whole
        multiply_adds = whole.products * descriptor.src_channels * self.dst_vectors * self.parts
        points = whole.input_points * self.src_vectors + whole.output_points * self.dst_vectors
        cycles = multiply_adds * RATES.multiply_add + points * self.cycles_per_point
        cycles += self.transform_cycles
        self.min_cycles = self.group_blocks * cycles / NOMINAL_THREADS + descriptor.fixed_cycles

    def _count(self, shape: Shape) -> _Counts:
        by_axis = map(_count_axis, self.descriptor.axes, self.tilings, shape)
        return _Counts._make(map(prod, zip(*by_axis, strict=True)))

    def estimate_working_set(self, counts: _Counts) -> tuple[float, float]:
        """The bytes of a block's images, and of one chunk of transformed weights."""
        phase_count = self.descriptor.phase_count
        images: float = counts.packed * self.src_vectors + counts.outputs * self.block_vectors
        if self.transform:
            points: float = counts.input_points * self.src_vectors
            points /= phase_count if self.channel_blocks == 1 else 1
            points += counts.output_points * self.block_vectors / phase_count
            images += points * self._get_pairing_overhead(counts)
            images += 2 * counts.packed * self.vectorize_groups
        chunk = self.transformed / self.channel_blocks / phase_count
        chunk *= min(1, REDUCTION_CHUNK / self.descriptor.src_channels)
        return images * self.vector_bytes, chunk * self.vector_bytes

    def _get_pairing_overhead(self, counts: _Counts) -> float:
        """The factor by which an unpaired last tile increases the transformed data."""
        tile_count = ceil_div(counts.tiles, self.descriptor.phase_count)
        return ceil_div(tile_count, self.parts) * self.parts / tile_count

    def _estimate_packing(self, vector_count: float, shape: Shape, stride: int) -> float:
        """Between an image and scratch. An output of the last axis spans `stride` positions."""
        descriptor = self.descriptor
        if descriptor.problem.channels_last:
            # A group block takes a part of each position, and shares cache lines with the next.
            footprint = 2 * vector_count * self.group_blocks * self.vector_bytes
            misses = estimate_traffic(vector_count, footprint * (self.group_blocks > 1))
            return vector_count * (RATES.copy + 8 * RATES.run / shape[-1]) + misses
        run_length, lane_count = stride, descriptor.lane_count
        for size, axis in zip(shape[:0:-1], descriptor.axes[:0:-1], strict=True):
            run_length *= size
            if size < axis.outputs_per_phase:
                break
        per_run = ceil_div(run_length, lane_count) * RATES.transpose + RATES.run
        return vector_count * lane_count / run_length * per_run

    def estimate_block(self, shape: Shape) -> BlockEstimate:
        counts = self._count(shape)
        image_bytes, chunk_bytes = self.estimate_working_set(counts)
        descriptor, parts, phase_count = self.descriptor, self.parts, self.descriptor.phase_count
        *outer_axes, last_axis = descriptor.axes
        miss = estimate_traffic(1, image_bytes + chunk_bytes / 2)
        src, dst = counts.packed * self.src_vectors, counts.outputs * self.dst_vectors
        src_points = dst_points = guarded = 0.0
        if self.transform:
            overhead = self._get_pairing_overhead(counts)
            src_points = counts.input_points * self.src_vectors * overhead
            dst_points = counts.output_points * self.dst_vectors * overhead
            guarded = src + 3 * counts.packed * self.vectorize_groups * phase_count
            guarded += 3 * counts.outputs
        pack = self._estimate_packing(src, shape, last_axis.src_stride) + guarded * RATES.guard
        pack += 2 * src * miss

        tiles = ceil_div(ceil_div(counts.tiles, phase_count), parts)
        terms = counts.products / counts.tiles * descriptor.src_channels / self.point_count
        m, k = (max(round(terms), 1), tiles) if descriptor.is_kernel_grad else (tiles, terms)
        igemm = estimate_igemm(m, self.block_vectors * parts, k * parts, self.vectorize_groups)
        igemm *= phase_count * self.point_count * self.dst_vectors / self.block_vectors
        sliding = inf
        if self.vectorize_groups and not self.transform and not descriptor.is_kernel_grad:
            lines = self.dst_vectors * prod(shape[:-1]) * phase_count / len(last_axis.phases)
            terms = descriptor.src_channels * prod(a.tap_count / len(a.phases) for a in outer_axes)
            sliding = lines * estimate_sliding_window(last_axis, shape[-1], terms, True)
        # A kernel gradient reads its operands again for each block of rows.
        accesses = descriptor.is_kernel_grad * (m // 72) * (dst_points or dst)
        accesses += 2 * (dst + dst_points) + self.channel_blocks * (src_points or src) / 2
        store = self._estimate_packing(dst, shape, last_axis.dst_stride)
        store += dst_points * self.cycles_per_point
        compute = min(igemm, sliding) + store + accesses * miss
        full_blocks = descriptor.count_whole_blocks(shape, self.unit_shape)
        input_transform = src_points * (self.cycles_per_point + miss)
        cycles = (full_blocks * each for each in (pack, input_transform, store, compute))
        return BlockEstimate(
            shape,
            descriptor.count_blocks(shape),
            image_bytes,
            chunk_bytes,
            sliding < igemm,
            *cycles,
        )

    def estimate_work(
        self, block: BlockEstimate, shares_weights: bool, shares_transformed: bool
    ) -> tuple[float, float]:
        """The cycles of all compute programs, and of the shared weights of one group block."""
        read, size = self.transformed if shares_transformed else self.weights, self.vector_bytes
        per_phase = self.channel_blocks * (8 if self.transform else 2)
        per_block = (3 + per_phase * self.descriptor.phase_count) * RATES.instruction + read * (
            RATES.weights_l2_miss * estimate_miss_rate(read * size + block.image_bytes, L2_BYTES)
            + RATES.l3_miss * estimate_miss_rate(read * size, 2 * L3_BYTES) / 2
        )
        setup = shares_weights * self.weights * RATES.pack_weights
        per_block += (not shares_weights) * self.weights * RATES.pack_weights
        if shares_transformed:
            setup += self.transform_cycles + estimate_traffic(2 * read, self.transformed_bytes)
        elif self.transform:
            per_block += self.transform_cycles + estimate_traffic(
                self.transformed, block.chunk_bytes
            )
        return self.group_blocks * (block.compute_cycles + block.block_count * per_block), setup

    def estimate_time(
        self,
        block: BlockEstimate,
        compute_cycles: float,
        task_count: int,
        partitions: int,
        thread_count: int,
        src_partitions: int = 1,
    ) -> float:
        """The busiest thread's cycles, if each task packs its block for itself."""
        imbalance = ceil_div(self.channel_blocks, partitions) * partitions / self.channel_blocks
        src = block.pack_cycles * (src_partitions if self.transform else 1)
        repeated = partitions * (src + block.input_transform_cycles)
        repeated += (src_partitions - 1) * block.dst_cycles
        share = estimate_thread_share(task_count * partitions * src_partitions, thread_count)
        return (self.group_blocks * repeated + imbalance * compute_cycles) * share
