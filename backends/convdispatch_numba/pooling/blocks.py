"""Partitioning a pooling's axes into cache blocks that no two threads both write."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from convdispatch.backend import Array, Axis, Shape, ceil_div, split_range


class BlockRun(NamedTuple):
    """Consecutive blocks of equal geometry along one axis.

    A gradient's block owns some inputs and computes every window that reads them, so the windows
    on a border are computed twice and no reduction follows.

    Attributes:
        axis: One block, as a pooling of its own.
        owned: Those of its inputs that a gradient writes.
        input_starts: The index of each block's first input.
        output_starts: The index of each block's first output.
    """

    axis: Axis
    owned: range
    input_starts: list[int]
    output_starts: list[int]


class _Block(NamedTuple):
    inputs: range
    outputs: range
    owned: range


def partition_axis(axis: Axis, extent: int, is_gradient: bool) -> list[BlockRun]:
    """Blocks of `extent` outputs."""
    blocks = (_iter_gradient_blocks if is_gradient else _iter_forward_blocks)(axis, extent)
    runs = []
    for (part, owned), run in itertools.groupby(blocks, lambda block: _get_geometry(axis, block)):
        inputs, outputs, _ = zip(*run, strict=True)
        runs.append(BlockRun(part, owned, [r.start for r in inputs], [r.start for r in outputs]))
    return runs


def partition_range(size: int, extent: int) -> list[BlockRun]:
    """Blocks of `extent` elements, or of one if `extent` is 0."""
    return partition_axis(Axis(size, size, 1), max(extent, 1), is_gradient=False)


def compute_offsets(indices: Sequence[Sequence[int]], shape: Shape) -> Array:
    """The offset of each combination of `indices` in a C-contiguous array."""
    offsets = (index * prod(shape[i + 1 :]) for i, index in enumerate(np.ix_(*indices)))
    return np.asarray(sum(offsets))


def _get_geometry(axis: Axis, block: _Block) -> tuple[Axis, range]:
    inputs, outputs, owned = block
    before = inputs.start - outputs.start * axis.stride + axis.before
    part = replace(axis, input_size=len(inputs), output_size=len(outputs), before=before)
    return part, range(owned.start - inputs.start, owned.stop - inputs.start)


def _get_input_range(axis: Axis, outputs: range) -> range:
    reach = axis.reach(outputs)
    return range(max(reach.start, 0), min(reach.stop, axis.input_size))


def _iter_forward_blocks(axis: Axis, extent: int) -> Iterator[_Block]:
    # Packing a few unread inputs costs less than a gap in every row.
    is_whole = extent >= axis.output_size and axis.padded_size > axis.input_size - axis.stride
    for outputs in split_range(axis.output_size, extent):
        inputs = range(axis.input_size) if is_whole else _get_input_range(axis, outputs)
        yield _Block(inputs, outputs, inputs)


def _iter_gradient_blocks(axis: Axis, extent: int) -> Iterator[_Block]:
    size = extent * axis.stride
    if extent == axis.output_size:
        size = max(size, min(axis.input_size, size + axis.span))
    for owned in split_range(axis.input_size, size):
        first = max(ceil_div(owned.start + axis.before - axis.span + 1, axis.stride), 0)
        stop = min(ceil_div(owned.stop + axis.before, axis.stride), axis.output_size)
        inputs, outputs = owned, range(first, stop)
        if outputs:
            read = _get_input_range(axis, outputs)
            inputs = range(min(read.start, owned.start), max(read.stop, owned.stop))
        yield _Block(inputs, outputs, owned)
