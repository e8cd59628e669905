"""Whether two arrays share memory, also through separate maps of one file."""

from __future__ import annotations

import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np

from .arrays import get_device
from .problem import Array

_MAPS_FILE = Path("/proc/self/maps")


def may_overlap(lhs: Array, rhs: Array) -> bool:
    """Whether writing to one array could change the other."""
    if get_device(lhs) == "cuda":
        # CuPy's own check takes two imports of one DLPack buffer for different memory.
        return _do_intersect(_get_address_range(lhs), _get_address_range(rhs))
    if np.may_share_memory(lhs, rhs):
        return True
    owners = _find_owner(lhs), _find_owner(rhs)
    if owners[0] is owners[1] or any(isinstance(owner, np.ndarray | bytes) for owner in owners):
        return False
    if not any(isinstance(owner, mmap.mmap) for owner in owners):
        return False
    try:
        mappings = _MAPS_FILE.read_bytes().splitlines()
    except OSError:  # Not Linux. Only two existing file names can show that the files differ.
        paths = [getattr(find_memory_map(array), "filename", None) for array in (lhs, rhs)]
        if all(path and os.path.exists(path) for path in paths):
            return os.path.samefile(str(paths[0]), str(paths[1]))
        return all(isinstance(owner, mmap.mmap) for owner in owners)
    return any(
        lhs_file == rhs_file and _do_intersect(lhs_offsets, rhs_offsets)
        for lhs_file, lhs_offsets in _find_file_ranges(lhs, mappings)
        for rhs_file, rhs_offsets in _find_file_ranges(rhs, mappings)
    )


def find_memory_map(array: Any) -> Array | None:
    """The array that directly wraps the memory map of which `array` is a view, if there is one."""
    if not isinstance(array, np.ndarray) or not isinstance(_find_owner(array), mmap.mmap):
        return None
    root: Array = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    return root


def _find_owner(view: Any) -> Any:
    """The object that owns a view's memory, through buffers and `as_strided` wrappers too."""
    while (
        base := view.obj if type(view) is memoryview else getattr(view, "base", None)
    ) is not None:
        view = base
    return view


def _get_address_range(array: Any) -> range:
    extents = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    first = array.data.ptr if get_device(array) == "cuda" else array.ctypes.data
    lowest = first + sum(extent for extent in extents if extent < 0)
    return range(lowest, lowest + sum(map(abs, extents)) + array.itemsize if array.size else lowest)


def _do_intersect(lhs: range, rhs: range) -> bool:
    return max(lhs.start, rhs.start) < min(lhs.stop, rhs.stop)


def _find_file_ranges(array: Array, mappings: list[bytes]) -> list[tuple[object, range]]:
    """The files that `array` lies in, by device and inode, each with its range of bytes."""
    addresses = _get_address_range(array)
    ranges: list[tuple[object, range]] = []
    for mapping in mappings:
        bounds, _, offset, device, inode = mapping.split()[:5]
        start, stop = (int(bound, 16) for bound in bounds.split(b"-"))
        if inode != b"0" and _do_intersect(range(start, stop), addresses):
            shift = int(offset, 16) - start
            used = range(max(start, addresses.start) + shift, min(stop, addresses.stop) + shift)
            ranges.append(((device, inode), used))
    return ranges
