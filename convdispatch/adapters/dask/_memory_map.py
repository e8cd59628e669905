"""Memory maps in a task graph, pickled as a position in their file and not as their contents."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..._core.overlap import find_memory_map
from ..._core.partition import Index
from ..._core.problem import Array, Shape


@dataclass(frozen=True, eq=False)
class MappedFile:
    """A view of a file that another process can map too. `offset` is in bytes."""

    view: Array
    path: str
    offset: int

    def __getitem__(self, index: Index) -> Array:
        return self.view[index]

    def __reduce__(self) -> tuple[Any, ...]:
        view = self.view
        return _map_file, (self.path, self.offset, view.shape, view.dtype, view.strides)


def _map_file(
    path: str, offset: int, shape: Shape, dtype: np.dtype[Any], strides: Shape
) -> MappedFile:
    view = np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)
    return MappedFile(view, path, offset)


def find_mapped_file(view: Array) -> MappedFile | None:
    """The file behind a view of a memory map, unless it is anonymous, deleted or copy-on-write."""
    address, root = view.ctypes.data, find_memory_map(view)
    if isinstance(root, np.memmap) and root.filename and root.mode != "c":
        mappings = [(os.fspath(root.filename), root.offset + address - root.ctypes.data)]
    else:
        mappings = _find_shared_mappings(address)
    return next((MappedFile(view, *m) for m in mappings if os.path.isfile(m[0])), None)


def _find_shared_mappings(address: int) -> list[tuple[str, int]]:
    """The path and file offset of `address`. `mmap.mmap` keeps neither, but Linux lists both."""
    try:
        lines = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return []
    mappings = []
    for bounds, permissions, offset, _, _, *path in (line.split(maxsplit=5) for line in lines):
        start, stop = (int(bound, 16) for bound in bounds.split(b"-"))
        if start <= address < stop and permissions.endswith(b"s") and path:
            mappings.append((os.fsdecode(path[0]), int(offset, 16) + address - start))
    return mappings
