"""The positions of the tiles of one phase of a block. All offsets count packed positions.

One or two axes are transformed. The batch adds more tiles, and any other axes give *outer slices*,
whose taps are summed directly in the transformed domain. A *pair* is the tiles that one transform
takes: two for FFT, and for Winograd the same one twice.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from ...offsets import (
    ORIGIN,
    Offsets,
    get_row_major_strides,
    make_grid,
    make_range,
    make_strided_grid,
    make_table,
)
from ..packing import BlockPhase, PackedBlock
from .weights import TransformedWeights


class TileGrid:
    """Pairs are indexed by outer slice, then sample, then tile.

    Attributes:
        pair_count: The pairs in one outer slice.
        dst_origins: Each pair's two origins in the destination.
        src_strides, dst_strides: On each transformed axis, the stride within a tile.
        packed_slices: The offset of each outer slice of the packed source.
        first_slices, tap_slices: Indices into those: each output slice's first, each tap's shift.
    """

    def __init__(self, block: PackedBlock, phase: BlockPhase, weights: TransformedWeights) -> None:
        self._phase, self._weights = phase, weights
        inner, outer, parts = weights.inner_axes, weights.outer_axes, weights.transform.parts
        origins = [axis.origins for axis in phase.axes]

        tile_count = prod(len(origins[axis]) for axis in (0, *inner))
        firsts = np.arange(0, tile_count, parts)
        pairs = make_table(firsts, np.minimum(firsts + parts, tile_count) - 1)
        self.pair_count = len(pairs)
        self._src_origins = _make_subgrid((0, *inner), origins, block.strides)[pairs]
        dst_origins = phase.first + _make_subgrid((0, *inner), origins, phase.strides)[pairs]
        self.dst_origins = _shift_pairs(_make_subgrid(outer, origins, phase.strides), dst_origins)

        along = list(zip(inner, weights.transform.tilings, strict=True))
        self.src_strides = [tiling.tap_stride * block.strides[axis] for axis, tiling in along]
        self.dst_strides = [tiling.tap_stride * phase.strides[axis] for axis, tiling in along]
        starts = [
            axis.taps[[taps[0] for taps in axis.tiling.subfilters]] if axis.tiling else axis.taps
            for axis in phase.axes
        ]
        self._subfilters = _make_subgrid(inner, starts, block.strides)

        self.packed_slices = _make_subgrid(outer, [*map(make_range, block.shape)], block.strides)
        self._slices = _make_subgrid(outer, origins, block.strides)
        self.first_slices = self.packed_slices.searchsorted(self._slices)
        self.tap_slices = self.packed_slices.searchsorted(
            _make_subgrid(outer, starts, block.strides)
        )

    def get_src_origins(self) -> Offsets:
        """The two origins of each input transform, by sub-filter, packed slice and pair."""
        return _shift_pairs(make_grid(self._subfilters, self.packed_slices), self._src_origins)

    def get_footprint(self) -> tuple[Offsets, Offsets]:
        """Each pair's two origins in the source, and the offsets that a tile reads of one slice."""
        in_tile = map(make_range, self._weights.transform.shape, self.src_strides)
        return _shift_pairs(self._slices, self._src_origins), make_grid(self._subfilters, *in_tile)

    def locate_outputs(self) -> tuple[Offsets, Offsets]:
        """For each real output, the index of its pair, and its row-major index in its tile."""
        axes, weights = self._phase.axes, self._weights
        order = [*weights.outer_axes, 0, *weights.inner_axes]
        counts = [len(axes[axis].origins) for axis in order]
        strides = dict(zip(order, get_row_major_strides(counts), strict=True))
        tiles, indices_in_tile = [], ORIGIN
        for index, axis in enumerate(axes):
            outputs, tiling = make_range(len(axis.dst_indices)), axis.tiling
            size, stride = (tiling.output_count, tiling.tap_stride) if tiling else (1, 1)
            indices_in_tile = make_grid(indices_in_tile * size, outputs // stride % size)
            tiles.append((outputs // (size * stride) * stride + outputs % stride) * strides[index])
        slices, tile_indices = np.divmod(make_grid(*tiles), strides[0] * len(axes[0].origins))
        return slices * self.pair_count + tile_indices // weights.transform.parts, indices_in_tile


def _make_subgrid(
    axes: Sequence[int], indices: Sequence[Offsets], strides: Sequence[int]
) -> Offsets:
    return make_strided_grid([indices[axis] for axis in axes], [strides[axis] for axis in axes])


def _shift_pairs(offsets: Offsets, pairs: Offsets) -> Offsets:
    """All `pairs`, shifted by each of the `offsets` in turn."""
    return (offsets[:, None, None] + pairs).reshape(-1, 2)
