"""Cache blocks: the parts of the destination that tasks compute. Most share their programs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convdispatch.backend import Shape, ceil_div, get_source_indices

from ..planning.config import BlockedConfig
from ..planning.polyphase import PolyphaseAxis
from .offsets import Offsets, get_row_major_strides, make_grid, make_range, make_strided_grid

#: Padding is resolved over a whole range only if that is at most so many times its positions.
_MAX_SPARSITY = 64


class AxisVariant(NamedTuple):
    """The blocks on one axis that have the same length and padding.

    Attributes:
        block_indices: Which blocks along the axis these are.
        length: Their destination positions.
        src_indices: For each packed position, the source's, relative to the block's origin.
        is_zero: For each packed position, whether it is zero padding.
        has_repeats: Whether the padding may repeat a source position.
    """

    block_indices: range
    length: int
    src_indices: Offsets
    is_zero: NDArray[Any]
    has_repeats: bool = False


class BlockVariant(NamedTuple):
    """Blocks that differ only in their position."""

    axes: tuple[AxisVariant, ...]

    @property
    def shape(self) -> Shape:
        return tuple(axis.length for axis in self.axes)

    def get_src_offsets(self, strides: Shape) -> tuple[Offsets, Offsets]:
        """Each packed position's offset in the source, and whether it is zero padding."""
        offsets = make_strided_grid([axis.src_indices for axis in self.axes], strides)
        return offsets, make_grid(*(axis.is_zero for axis in self.axes))


class BlockGrid:
    """All blocks of a configuration, in row-major order.

    `get_packed_positions(axis_index, length)` gives the source positions that a block with `length`
    destination positions packs.

    Attributes:
        variant_indices: For each block, its index in `variants`.
    """

    def __init__(
        self, config: BlockedConfig, get_packed_positions: Callable[[int, int], Offsets]
    ) -> None:
        descriptor, self._shape = config.descriptor, config.block_shape
        self._axes, mode = descriptor.axes, descriptor.problem.padding_mode
        self.counts = descriptor.count_blocks_by_axis(self._shape)
        by_axis, indices = [], []
        for i, (axis, size) in enumerate(zip(self._axes, self._shape, strict=True)):
            by_axis.append(_find_variants(axis, size, mode, partial(get_packed_positions, i)))
            indices.append(np.empty(self.counts[i], np.int64))
            for index, variant in enumerate(by_axis[i]):
                indices[i][variant.block_indices.start : variant.block_indices.stop] = index
        self.variants = list(map(BlockVariant, itertools.product(*by_axis)))
        self.variant_indices = make_strided_grid(
            indices, get_row_major_strides([*map(len, by_axis)])
        )

    def get_offsets(self, strides: Sequence[int]) -> Offsets:
        """Each block's offset in an array that has `strides` between the outputs of a phase."""
        along = zip(self.counts, self._shape, strides, strict=True)
        return make_grid(*(make_range(count, size * stride) for count, size, stride in along))

    def get_src_offsets(self, strides: Shape) -> Offsets:
        return self.get_offsets(
            [a.src_stride * n for a, n in zip(self._axes, strides, strict=True)]
        )

    def get_dst_offsets(self, strides: Shape) -> Offsets:
        return self.get_offsets(
            [a.dst_stride * n for a, n in zip(self._axes, strides, strict=True)]
        )


def _find_variants(
    axis: PolyphaseAxis, size: int, mode: str, get_packed_positions: Callable[[int], Offsets]
) -> list[AxisVariant]:
    length, stride = size * axis.dst_stride, size * axis.src_stride
    count, positions = (
        ceil_div(axis.dst_size, length),
        get_packed_positions(min(length, axis.dst_size)),
    )
    stop = min(axis.dst_size // length, ceil_div(axis.src_size - int(positions.max()), stride))
    start = max(ceil_div(-int(positions.min()), stride), 0)
    interior, variants = range(start, stop) or range(0), []
    if interior:
        variants.append(AxisVariant(interior, length, positions, np.zeros(len(positions), bool)))
    for index in (*range(interior.start), *range(interior.stop, count)):
        used_length = min(length, axis.dst_size - index * length)
        sources = _apply_padding(
            get_packed_positions(used_length) + index * stride, axis.src_size, mode
        )
        variants.append(
            AxisVariant(
                range(index, index + 1),
                used_length,
                sources - index * stride,
                sources < 0,
                mode != "zeros",
            )
        )
    return variants


def _apply_padding(positions: Offsets, size: int, mode: str) -> Offsets:
    """The source index of each position, negative for a zero. The positions may be far apart."""
    if mode == "zeros":
        return np.where(positions < size, positions, -1)
    padded = range(int(positions.min()), int(positions.max()) + 1)
    if len(padded) <= _MAX_SPARSITY * len(positions):
        return get_source_indices(padded, size, mode)[positions - padded.start]
    is_low = positions < padded[len(padded) // 2]
    sources = np.empty_like(positions)
    for half in is_low, ~is_low:
        sources[half] = _apply_padding(positions[half], size, mode)
    return sources
