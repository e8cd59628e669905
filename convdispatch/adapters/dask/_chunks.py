"""How axes are split into chunks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import dask
from dask.utils import parse_bytes

from ..._core.partition import Region, shrink_extent, split_range
from ..._core.problem import Shape
from ._operands import Operand, get_chunks

#: The consecutive ranges that one axis is split into.
type Split = Sequence[range]


def get_splits(array: Operand) -> list[Split]:
    return [_as_ranges(itertools.accumulate(lengths, initial=0)) for lengths in get_chunks(array)]


def split_at(borders: Iterable[int], size: int) -> Split:
    """`range(size)` split at those of `borders` that are inside it."""
    return _as_ranges((0, *sorted({border for border in borders if 0 < border < size}), size))


def _as_ranges(borders: Iterable[int]) -> Split:
    return list(itertools.starmap(range, itertools.pairwise(borders)))


def iter_blocks(splits: Sequence[Split]) -> Iterator[tuple[Shape, Region]]:
    """Each chunk's index and range on every axis."""
    indices = itertools.product(*(range(len(split)) for split in splits))
    return zip(indices, itertools.product(*splits), strict=True)


def limit_chunk_size(
    splits: Sequence[Split], count_bytes: Callable[[Shape], int], operand_chunk_bytes: int
) -> list[Split]:
    """Split a result down to `array.chunk-size` if it exceeds both that and the operands' chunks.

    Args:
        count_bytes: The size of a chunk of the result, from the lengths of its ranges.
    """
    extent = tuple(max(map(len, split)) for split in splits)
    if count_bytes(extent) <= operand_chunk_bytes:
        return list(splits)
    lengths = shrink_extent(extent, count_bytes, parse_bytes(dask.config.get("array.chunk-size")))
    return [
        split if length == longest else split_range(split[-1].stop, length)
        for split, longest, length in zip(splits, extent, lengths, strict=True)
    ]
