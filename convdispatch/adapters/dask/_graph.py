"""Building a result's task graph: reads across chunks, tree sums, and the array itself."""

from __future__ import annotations

import itertools
import uuid
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from math import prod
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from ..._core.arrays import get_namespace
from ..._core.padding import iter_padding_segments
from ..._core.partition import Index
from ..._core.problem import Shape
from . import _tasks
from ._chunks import Split, get_splits
from ._memory_map import find_mapped_file
from ._operands import Operand, get_meta

_FAN_IN = 8


def make_task(function: Callable[..., Any], *arguments: Any) -> Task:
    """A call with no key, which runs inside the task that takes it as an argument."""
    return Task(None, function, *arguments)


class Graph:
    """The tasks of one result, which `operands` and `settings` alone determine."""

    def __init__(self, label: str, operands: Sequence[Operand], *settings: Any) -> None:
        # A token of a memory map's contents would read the whole file.
        names = [a.name if isinstance(a, da.Array) else uuid.uuid4().hex for a in operands]
        self._operands, self._label = operands, label
        self._token = tokenize(label, names, *settings)
        self._name = f"{label}-{self._token}"
        self._tasks: dict[Any, Task] = {}

    def add(self, label: str, task: Task) -> TaskRef:
        """Give a task a key of its own."""
        key = (f"{label}-{self._token}", len(self._tasks))
        self._tasks[key] = Task(key, task.func, *task.args)
        return TaskRef(key)

    def write(self, chunk_index: Sequence[int], task: Task) -> None:
        """Make `task` a chunk of the result."""
        key = (self._name, *chunk_index)
        self._tasks[key] = Task(key, task.func, *task.args)

    def write_sums(self, terms: dict[Shape, list[Task]], dtype: np.dtype[Any]) -> None:
        """Make each chunk a sum of tasks, by a tree whose shape does not depend on timing."""
        for chunk_index, tasks in terms.items():
            nodes: Sequence[Any] = (
                tasks if len(tasks) == 1 else [self.add("term", t) for t in tasks]
            )
            while len(nodes) > _FAN_IN:
                groups = itertools.batched(nodes, _FAN_IN)
                nodes = [self.add("sum", make_task(_tasks.sum_terms, None, *g)) for g in groups]
            self.write(chunk_index, make_task(_tasks.sum_terms, dtype, *nodes))

    def build_array(self, splits: Sequence[Split], dtype: np.dtype[Any]) -> da.Array:
        chunks = tuple(tuple(map(len, split)) for split in splits)
        meta = get_namespace(get_meta(self._operands[0])).empty((0,) * len(chunks), dtype)
        lazy = [operand for operand in self._operands if isinstance(operand, da.Array)]
        graph = HighLevelGraph.from_collections(self._name, self._tasks, lazy)
        if not da.array_expr_enabled():
            return da.Array(graph, self._name, chunks, meta=meta)
        # With `array.query-planning` on, Dask has no public constructor that takes a graph.
        from dask.array._array_expr._io import FromGraph

        expression = FromGraph(graph, meta, chunks, [], self._label, _determ_token=self._token)
        return da.Array(expression)


class _AxisRead(NamedTuple):
    """The segments that fill a range of padded positions; each field has one item per segment."""

    chunk_indices: Sequence[int]
    chunk_lengths: Sequence[int]
    source_lengths: Sequence[int]
    sources: Sequence[slice]
    targets: Sequence[slice]


class BlockReader:
    """Reads blocks of one operand, padded where they extend past it.

    A small part of a chunk is copied out where the chunk is, so that only that part is transferred.
    A chunk's thin edges share one such task: 26 for each chunk of a volume would overload Dask.
    """

    def __init__(self, graph: Graph, array: Operand, modes: Sequence[str] = ()) -> None:
        self.array, self._graph, self.meta = array, graph, get_meta(array)
        along = zip(get_splits(array), modes or ["zeros"] * array.ndim, strict=True)
        self._locators = [cache(partial(_locate, split, mode)) for split, mode in along]
        self._extractions: dict[Any, tuple[TaskRef, list[Index]]] = {}
        if isinstance(array, da.Array):
            self._name = next(flatten(array.__dask_keys__()))[0]
        else:
            self._file = find_mapped_file(array)

    @cached_property
    def whole_block(self) -> Task:
        return self.read(list(map(range, self.array.shape)))

    def read(self, block: Sequence[range]) -> Task:
        reads = [locate(positions) for locate, positions in zip(self._locators, block, strict=True)]
        chunk_indices, chunk_lengths, source_lengths, sources, targets = zip(*reads, strict=True)
        shape, indices = tuple(map(len, block)), itertools.product(*sources)
        parts: list[Any] = []
        if isinstance(self.array, da.Array):
            size = prod(shape)
            for chunk_index, chunk_size, part_size, index in zip(
                itertools.product(*chunk_indices),
                map(prod, itertools.product(*chunk_lengths)),
                map(prod, itertools.product(*source_lengths)),
                indices,
                strict=True,
            ):
                if 2 * part_size >= chunk_size:
                    parts.append(TaskRef((self._name, *chunk_index)))
                    continue
                is_edge = 8 * part_size <= chunk_size and 8 * part_size <= size
                key = chunk_index if is_edge else (chunk_index, index)
                task, extracted = self._extractions.get(key) or self._extract(key, chunk_index)
                extracted.append(index)
                parts.append(task)
        else:
            parts = [self._file or {index: self.array[index]} for index in indices]
        return make_task(_tasks.assemble_block, self.meta, shape, sources, targets, *parts)

    def _extract(self, key: Any, chunk_index: Shape) -> tuple[TaskRef, list[Index]]:
        indices: list[Index] = []
        task = make_task(_tasks.extract_parts, TaskRef((self._name, *chunk_index)), indices)
        return self._extractions.setdefault(key, (self._graph.add("halo", task), indices))


def _locate(split: Split, mode: str, positions: range) -> _AxisRead:
    rows = []
    for segment in iter_padding_segments(positions, split[-1].stop, mode):
        ends = sorted((segment.source, segment.source + segment.step * (segment.length - 1)))
        first, last = (bisect_right(split, end, key=lambda chunk: chunk.stop) for end in ends)
        for i in range(first, last + 1):
            if part := segment.clip(split[i]):
                length = part.length if part.step else 1
                rows.append((i, len(split[i]), length, part.inputs, part.padded))
    return _AxisRead(*(zip(*rows, strict=True) if rows else [()] * 5))
