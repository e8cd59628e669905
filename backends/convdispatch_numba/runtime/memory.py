"""Scratch and shared memory. Page faults on new memory cost more than a small layer, so each
calling thread's buffers are kept between calls, within the cache budget.
"""

import threading
from typing import Any, NamedTuple

import numpy as np

from convdispatch.backend import Array, Cache

#: The largest common cache line.
ALIGNMENT_BYTES = 128


class Buffer(NamedTuple):
    array: Array
    address: int


class _CallStack(threading.local):
    #: The number of jobs that this thread is running. A signal handler may start a second one.
    depth = 0


call_stack = _CallStack()
_buffers: Cache[tuple[str, int, int], Buffer] = Cache()


def allocate_aligned(count: int, dtype: Any) -> Array:
    """An uninitialised array that starts on a cache line."""
    size_bytes = count * np.dtype(dtype).itemsize
    raw = np.empty(size_bytes + ALIGNMENT_BYTES, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT_BYTES
    return np.ndarray(count, dtype, raw, start)


def get_buffer(role: str, size_bytes: int) -> Buffer:
    """At least `size_bytes` with undefined contents, until this thread next asks for `role`."""
    key = role, threading.get_ident(), call_stack.depth
    buffer = _buffers.entries.get(key)
    if buffer is None or len(buffer.array) < size_bytes:
        del buffer
        _buffers.pop(key)  # Free the old one first.
        array = allocate_aligned(size_bytes, np.uint8)
        _buffers.put(key, buffer := Buffer(array, array.ctypes.data), size_bytes)
    return buffer


def get_shared_memory(size_bytes: int) -> Array:
    """At least `size_bytes` for the SHARED register of this thread's next run."""
    return get_buffer("shared", size_bytes).array
