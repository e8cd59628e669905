"""How many threads our own kernels use."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .machine import count_usable_cores

_process_count: int | None = None
_context_count: ContextVar[int | None] = ContextVar("convdispatch_threads", default=None)

#: Calls the C function at an address, with one pointer, on each of a host program's threads and on
#: the caller's, and returns when all have finished.
type HostThreadTeam = Callable[[int, Any], None]

#: Set while a host's idle threads spin on the cores that a backend's own threads would need.
host_thread_team: ContextVar[HostThreadTeam | None] = ContextVar("convdispatch_host", default=None)

#: Set while a host program allows fewer threads than this library's own settings may.
host_thread_limit: ContextVar[int | None] = ContextVar("convdispatch_host_limit", default=None)

#: A process with another ID is a forked child, which has none of the host's threads.
IMPORTING_PROCESS_ID = os.getpid()


def set_process_thread_count(count: int | None) -> None:
    global _process_count
    _process_count = count


def get_num_threads() -> int:
    """The threads per call: as set, else `OMP_NUM_THREADS`, else the cores that we may use."""
    count = _context_count.get() or _process_count or _get_default_count()
    return min(count, host_thread_limit.get() or count)


def _get_default_count() -> int:
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        return int(outermost)
    return count_usable_cores()


@contextmanager
def use_num_threads(count: int) -> Iterator[None]:
    """Override the count in this thread or task only, for hosts that run calls side by side."""
    token = _context_count.set(count)
    try:
        yield
    finally:
        _context_count.reset(token)
