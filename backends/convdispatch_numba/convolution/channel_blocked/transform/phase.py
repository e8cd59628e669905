"""One phase of a block by Winograd or FFT, under the guard.

The transformed arrays have a plane for each point, and the work at each point is one GEMM:

    inputs    [sub-filter][packed slice][pair][source channels]
    outputs   [slice][pair][destination channels]

Unless the transformed weights are shared, the source channels are processed in chunks, so that a
chunk of transformed weights is produced and consumed in cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from convdispatch.backend import split_range

from ....hardware import iter_panels
from ....kernels import pack
from ....planning.cost_model import REDUCTION_CHUNK
from ....runtime.addresses import Address
from ...offsets import Offsets, Program, make_grid, make_range, make_table
from ..direct import DirectPhase
from ..packing import BlockPhase, PackedBlock
from .guard import Guard, OutputLists, compute_safe_ratios
from .tiles import TileGrid
from .transforms import TileView
from .weights import TransformedWeights


class _Inputs(NamedTuple):
    """A chunk of the transformed source. `width` is one part of a pair, `pitch` a pair's stride."""

    channels: range
    address: Address
    width: int
    pitch: int
    plane_stride: int


class TransformPhase(DirectPhase):
    """If it `runs_once`, for a single channel block, it may overwrite its transformed inputs."""

    def __init__(
        self,
        block: PackedBlock,
        phase: BlockPhase,
        weight_rows: Offsets,
        weights: TransformedWeights,
        guard: Guard,
        chunk_size: int,
        *,
        runs_once: bool,
    ) -> None:
        super().__init__(block, phase, weight_rows)
        self._weights, self._guard, self._runs_once = weights, guard, runs_once
        self._transform = transform = weights.transform
        self._tiles = tiles = TileGrid(block, phase, weights)
        along = zip(transform.tilings, tiles.dst_strides, strict=True)
        self._dst = TileView(block.dst, [(t.output_count, n * block.dst_pitch) for t, n in along])

        self._chunks, schedule = [], block.schedule
        row_count = len(weights.subfilters) * len(tiles.packed_slices) * tiles.pair_count
        for channels in split_range(block.src_channels, chunk_size):
            width = self.layout.get_width(len(channels))
            pitch = self.layout.get_pitch(width * transform.parts)
            plane_stride = self.layout.get_plane_stride(row_count * pitch)
            schedule.reserve_scratch(plane_stride * runs_once)  # For the first point's outputs.
            address = schedule.reserve_scratch(transform.point_count * plane_stride)
            self._chunks.append(_Inputs(channels, address, width, pitch, plane_stride))
        self._lists = OutputLists(
            *(schedule.reserve_table(len(phase.src_positions)) for _ in range(3))
        )

    def emit_prologue(self) -> Program:
        block, tiles, transform = self.block, self._tiles, self._transform
        term_count = block.src_channels * len(self._weights.subfilters) * len(tiles.tap_slices)
        if self._guard.is_kernel_grad:
            term_count = len(tiles.dst_origins)
        ratios = compute_safe_ratios(block.schedule.dtype, transform, term_count)
        yield from self._guard.emit_classify(self.phase, tiles, ratios, self._lists)
        origins = tiles.get_src_origins().T * block.pitch
        axes = [
            (n, s * block.pitch) for n, s in zip(transform.shape, tiles.src_strides, strict=True)
        ]
        for channels, address, width, pitch, plane_stride in self._chunks:
            src = TileView(block.src + channels.start * self.layout.channel_stride, axes)
            points = transform.view_points(address, plane_stride)
            table = make_table(*origins, make_range(origins.shape[1], pitch))
            yield from transform.emit_input_transform(block.schedule, src, points, table, width)

    def emit_convolution(
        self, weights: Address, transformed: Address | None, width: int
    ) -> Program:
        transform, schedule, first = self._transform, self.block.schedule, self._chunks[0]
        pitch, filter_pitch = width * transform.parts, width * transform.filter_parts
        rows = make_range(len(self._tiles.dst_origins), pitch)
        plane_stride = self.layout.get_plane_stride(len(rows) * pitch)
        with schedule.reuse_scratch():
            if self._runs_once and self._is_one_igemm(pitch) and plane_stride <= first.plane_stride:
                # Each point's outputs overwrite the previous point's inputs, which are in cache.
                outputs, plane_stride = first.address + -first.plane_stride, first.plane_stride
            else:
                outputs = schedule.reserve_scratch(transform.point_count * plane_stride)
            filter_size = self._weights.get_size(len(first.channels), width)
            filters = transformed or schedule.reserve_scratch(filter_size)
            for inputs in self._chunks:
                if not transformed:
                    yield from self._weights.emit_filter_transform(
                        schedule, weights, filters, inputs.channels, width, len(inputs.channels)
                    )
                filter_stride = self._weights.get_plane_stride(len(inputs.channels), filter_pitch)
                for points, offsets, filter_rows in self._iter_point_sets(inputs):
                    yield from self._emit_igemm(
                        (inputs.address, filters, outputs),
                        (self._get_pair_offsets(inputs), rows),
                        self._add_parts(inputs, offsets, filter_rows * filter_pitch, width),
                        pitch,
                        batch=np.outer(points, (inputs.plane_stride, filter_stride, plane_stride)),
                        accumulates=inputs is not first,
                        chunk_size=REDUCTION_CHUNK,
                    )
            src, table = transform.view_points(outputs, plane_stride), self._make_dst_table(rows)
            yield from transform.emit_output_transform(schedule, src, self._dst, table, width)
        yield from self._emit_direct_sum(self._lists[:2], weights, width)
        yield pack.clear_rows(self.block.dst, self._lists.zero_dst, width)

    def emit_kernel_grad(self, weights: Address, width: int) -> Program:
        block, transform, schedule = self.block, self._transform, self.block.schedule
        yield from self._emit_direct_kernel_grad(self._lists[:2], weights, width)
        for excluded in self._lists[1:]:  # The transform must not include those outputs again.
            yield pack.clear_rows(block.dst, excluded, width)

        pitch, grad_pitch = width * transform.parts, width * transform.filter_parts
        pairs = make_range(len(self._tiles.dst_origins), grad_pitch)
        plane_stride = self.layout.get_plane_stride(len(pairs) * grad_pitch)
        max_sum_stride = self._weights.get_plane_stride(len(self._chunks[0].channels), pitch)
        with schedule.reuse_scratch():
            grads = schedule.reserve_scratch(transform.point_count * plane_stride)
            sums = schedule.reserve_scratch(transform.point_count * max_sum_stride)
            dst, table = transform.view_points(grads, plane_stride), self._make_dst_table(pairs)
            yield from transform.emit_filter_transform(schedule, self._dst, dst, table, width)
            for inputs in self._chunks:
                sum_stride = self._weights.get_plane_stride(len(inputs.channels), pitch)
                terms = self._add_parts(inputs, self._get_pair_offsets(inputs), pairs, width)
                for points, offsets, sum_rows in self._iter_point_sets(inputs):
                    batch = np.outer(points, (inputs.plane_stride, plane_stride, sum_stride))
                    operands, rows = (inputs.address, grads, sums), (offsets, sum_rows * pitch)
                    yield from self._emit_igemm(
                        operands, rows, terms, pitch, batch=batch, chunk_size=REDUCTION_CHUNK
                    )
                yield from self._weights.emit_gradient_transform(
                    schedule, sums, weights, inputs.channels, width
                )

    def _is_one_igemm(self, pitch: int) -> bool:
        """Whether one instruction computes all products, and so finishes each point in turn."""
        panels = list(iter_panels(pitch // self.layout.lane_count, self.layout.vectorize_groups))
        return len(self._chunks) == len(self._weights.point_sets) == len(panels) == 1

    def _make_dst_table(self, rows: Offsets) -> Offsets:
        return make_table(*self._tiles.dst_origins.T * self.block.dst_pitch, rows)

    def _get_pair_offsets(self, inputs: _Inputs) -> Offsets:
        pair_count = self._tiles.pair_count
        return (
            make_grid(self._tiles.first_slices * pair_count, make_range(pair_count)) * inputs.pitch
        )

    def _iter_point_sets(self, inputs: _Inputs) -> Iterator[tuple[Offsets, Offsets, Offsets]]:
        """Sets of points, with each term's offset from a pair and its transformed weights' row."""
        tiles, channel_count = self._tiles, len(inputs.channels)
        channels = make_range(channel_count, self.layout.channel_stride)
        for subfilters, points in self._weights.point_sets:
            slices = make_grid(subfilters * len(tiles.packed_slices), tiles.tap_slices)
            offsets = make_grid(slices * tiles.pair_count * inputs.pitch, channels)
            rows = self._weights.get_rows(subfilters, channel_count)
            if len(slices) > 1 and channel_count > REDUCTION_CHUNK:
                # By chunk of channels, so the sums are those of unshared transformed weights.
                chunks = np.tile(make_range(channel_count) // REDUCTION_CHUNK, len(slices))
                order = chunks.argsort(kind="stable")
                offsets, rows = offsets[order], rows[order]
            yield points, offsets, rows

    def _add_parts(
        self, inputs: _Inputs, a_terms: Offsets, b_terms: Offsets, width: int
    ) -> tuple[Offsets, Offsets]:
        """A complex product is a real one whose terms include both parts of the inputs."""
        parts = make_range(self._transform.parts, inputs.width)
        starts = np.array(self._transform.filter_starts) * width
        return make_grid(a_terms, parts), make_grid(b_terms, starts)
