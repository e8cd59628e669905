"""Which input each padded position stands for, in every padding mode."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .arrays import get_accumulator_dtype, get_namespace
from .problem import Array, PaddingMode

#: Every accepted spelling, with the mode that it means.
PADDING_MODES: dict[str, PaddingMode] = {
    "zeros": "zeros",
    "reflect": "reflect",
    "symmetric": "symmetric",
    "replicate": "replicate",
    "circular": "circular",
    "constant": "zeros",
    "mirror": "reflect",
    "edge": "replicate",
    "nearest": "replicate",
    "wrap": "circular",
}


class Segment(NamedTuple):
    """`length` padded positions from `offset` on, which read the inputs `source + step*i`."""

    offset: int
    length: int
    source: int
    step: int

    @property
    def padded(self) -> slice:
        return slice(self.offset, self.offset + self.length)

    @property
    def inputs(self) -> slice:
        """One input only if `step` is 0, so that it broadcasts."""
        if self.step == 0:
            return slice(self.source, self.source + 1)
        stop = self.source + self.step * self.length
        return slice(self.source, stop if stop >= 0 else None, self.step)

    def clip(self, inputs: range) -> Segment | None:
        """The part that reads consecutive `inputs`, with its source counted from their start."""
        source = self.source - inputs.start
        if self.step == 0:
            return self._replace(source=source) if self.source in inputs else None
        first = -source if self.step > 0 else source - len(inputs) + 1
        start, stop = max(first, 0), min(first + len(inputs), self.length)
        if start >= stop:
            return None
        return Segment(self.offset + start, stop - start, source + self.step * start, self.step)


def iter_padding_segments(positions: range, size: int, mode: str) -> Iterator[Segment]:
    """Cover consecutive padded positions with segments. Those that none covers are zero."""
    position, stop = positions.start, positions.stop
    if mode == "zeros":
        position, stop = max(position, 0), min(stop, size)
    while position < stop:
        if mode == "replicate" or size == 1:
            source = min(max(position, 0), size - 1)
            step = int(0 <= position < size - 1)
            length = -position if position < 0 else (size - 1 if step else stop) - position
        elif mode in ("zeros", "circular"):
            source, step, length = position % size, 1, size - position % size
        else:
            mirror, period = _get_reflection(size, mode)
            phase = position % period
            source, step = (phase, 1) if phase < size else (mirror - phase, -1)
            length = (size if phase < size else period) - phase
        length = min(length, stop - position)
        yield Segment(position - positions.start, length, source, step)
        position += length


def get_source_indices(
    positions: range | NDArray[np.int64], size: int, mode: str
) -> NDArray[np.int64]:
    """The input behind each padded position, or -1 for a zero.

    >>> get_source_indices(range(-2, 5), 3, "reflect")
    array([2, 1, 0, 1, 2, 1, 0])
    """
    if isinstance(positions, range):
        positions = np.arange(positions.start, positions.stop, positions.step, dtype=np.int64)
    if mode == "zeros":
        return np.where((positions >= 0) & (positions < size), positions, -1)
    if mode == "replicate" or size == 1:
        return np.minimum(np.maximum(positions, 0), size - 1)
    if mode == "circular":
        return positions % size
    mirror, period = _get_reflection(size, mode)
    phases = positions % period
    return np.minimum(phases, mirror - phases)


def gather_axis(array: Array, axis: int, sources: NDArray[np.int64], fill: Any = 0) -> Array:
    """The slices of `array` at `sources` along `axis`, with `fill` where a source is negative."""
    xp, leading = get_namespace(array), (slice(None),) * axis
    result: Array = array[(*leading, xp.asarray(np.maximum(sources, 0)))]
    if len(zeros := np.flatnonzero(sources < 0)):
        result[(*leading, xp.asarray(zeros))] = fill
    return result


def sum_by_source(
    array: Array, axis: int, sources: NDArray[np.int64]
) -> tuple[NDArray[np.int64], Array]:
    """The transpose of `gather_axis`: the distinct sources, and the sum of the slices of each.

    Sources with equally many slices are summed together, in a fixed order and without atomics.
    """
    xp, leading = get_namespace(array), (slice(None),) * axis
    order = np.argsort(sources, kind="stable")[np.count_nonzero(sources < 0) :]
    distinct, starts, counts = np.unique(sources[order], return_index=True, return_counts=True)
    shape = (*array.shape[:axis], len(distinct), *array.shape[axis + 1 :])
    sums, accumulator = xp.empty(shape, array.dtype), get_accumulator_dtype(array.dtype)
    for count in np.unique(counts):
        (members,) = np.nonzero(counts == count)
        table: Any = xp.asarray(order[starts[members, None] + np.arange(count)])
        sums[(*leading, xp.asarray(members))] = array.take(table, axis).sum(axis + 1, accumulator)
    return distinct, sums


def _get_reflection(size: int, mode: str) -> tuple[int, int]:
    """The sum of two positions that mirror each other, and the period of the padded signal."""
    return (2 * size - 1, 2 * size) if mode == "symmetric" else (2 * size - 2, 2 * size - 2)
