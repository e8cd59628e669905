"""Scheduling prefetches: a copy's memory is prefetched during the preceding arithmetic."""

from collections.abc import Iterable, Sequence

import numpy as np

from convdispatch.backend import Array

from ..kernels import layout
from ..kernels.jit import Instruction
from ..kernels.prefetch import WORDS_PER_CURSOR, enqueue_prefetch
from .addresses import PREFETCH_CURSORS, Address

_LINE_BYTES = 64
#: More lines would evict each other from the cache.
_MAX_LINES = 24_000
_CURSOR_INDICES = {layout.A: 0, layout.B: 1, layout.OUT: 2, layout.SHARED: 3}


class PrefetchPlanner:
    def __init__(self, item_sizes: Sequence[int]) -> None:
        """`item_sizes` has the bytes per element of each register."""
        self._item_sizes = item_sizes
        #: The `offsets` of each memory access, so that its id is not reused, and its lines.
        self._lines: dict[tuple[int, ...], tuple[Array, Array | None]] = {}

    def plan(
        self, instructions: Iterable[Instruction]
    ) -> tuple[list[Instruction], list[Instruction], bool]:
        """The program with its prefetches, its prologue, and whether any kernel of it prefetches.

        The prologue has the prefetches for the copies that precede all of the arithmetic. The
        interpreter runs it during the previous invocation.
        """
        program: list[Instruction] = []
        prologue: list[Instruction] = []
        compute_start, follows_copy = None, True
        for instruction in instructions:
            if follows_copy and id(PREFETCH_CURSORS) in map(id, instruction.arguments):
                compute_start, follows_copy = len(program), False
            access = instruction.memory_access
            if access and access[0].register in _CURSOR_INDICES:
                follows_copy = True
                if compute_start is None:
                    prologue += self._emit_prefetch(*access)
                else:
                    program[compute_start:compute_start] = self._emit_prefetch(*access)
            program.append(instruction)
        return program, prologue, compute_start is not None

    def _emit_prefetch(
        self, address: Address, offsets: Array, channel_count: int, channel_stride: int
    ) -> list[Instruction]:
        item_size = self._item_sizes[address.register]
        key = id(offsets), channel_count, channel_stride, item_size
        if key not in self._lines:
            self._lines[key] = offsets, _list_lines(offsets, *key[1:])
        lines = self._lines[key][1]
        cursor_bytes = 8 * WORDS_PER_CURSOR * _CURSOR_INDICES[address.register]
        cursor = PREFETCH_CURSORS + cursor_bytes // self._item_sizes[layout.SCRATCH]
        return [] if lines is None else [enqueue_prefetch(cursor, address, lines)]


def _list_lines(
    offsets: Array, channel_count: int, channel_stride: int, item_size: int
) -> Array | None:
    """A byte offset in each cache line of a memory access, or None if there are too many."""
    positions = offsets * item_size
    positions.sort()
    positions = _thin_to_lines(positions)
    stride_bytes = channel_stride * item_size
    if stride_bytes < _LINE_BYTES:
        last_channel = (channel_count - 1) * stride_bytes
        outer, inner = positions, np.array([*range(0, last_channel, _LINE_BYTES), last_channel])
    else:
        outer, inner = np.arange(0, channel_count * stride_bytes, stride_bytes), positions
    return outer[:, None] + inner if len(outer) * len(inner) <= _MAX_LINES else None


def _thin_to_lines(byte_offsets: Array) -> Array:
    """Of ascending offsets, the first in each line and the last of each contiguous run."""
    lines, is_kept = byte_offsets // _LINE_BYTES, np.empty(len(byte_offsets), bool)
    np.not_equal(lines[1:], lines[:-1], out=is_kept[1:])
    is_kept[:-1] |= byte_offsets[1:] - byte_offsets[:-1] > _LINE_BYTES
    is_kept[:1] = is_kept[-1:] = True
    return byte_offsets[is_kept]
