"""Running our kernels on PyTorch's OpenMP threads.

Those spin for a while after each of PyTorch's operations, on the cores that our own would need.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..._core.threads import IMPORTING_PROCESS_ID, host_thread_limit, host_thread_team

_PROC_DIRECTORY = Path("/proc")
#: Linux's flag for a process that was forked and has not called `exec` since.
_PF_FORKNOEXEC = 0x40


def run_on_threads[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` with at most PyTorch's thread count, which in a `DataLoader` worker is 1."""
    team_token = host_thread_team.set(_find_openmp_team())
    limit_token = host_thread_limit.set(torch.get_num_threads())
    try:
        return function(*arguments)
    finally:
        host_thread_limit.reset(limit_token)
        host_thread_team.reset(team_token)


@cache
def _find_openmp_team() -> Callable[[int, Any], None] | None:
    """The OpenMP runtime that PyTorch calls, where it is safe to enter."""
    if sys.platform != "linux" or _may_be_forked():
        return None
    # The dynamic linker's order: a preloaded runtime, such as Intel's, replaces PyTorch's own.
    scopes = ctypes.CDLL(None), ctypes.CDLL(torch._C.__file__)
    parallel = next((s.GOMP_parallel for s in scopes if hasattr(s, "GOMP_parallel")), None)
    if parallel is None:
        return None
    parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    parallel.restype = None

    def run_team(function: int, argument: Any) -> None:
        # Always the whole team: a smaller one ends the other threads, for PyTorch to start again.
        parallel(function, argument, torch.get_num_threads(), 0)

    return run_team


def _may_be_forked() -> bool:
    """A forked child would wait forever for its parent's OpenMP threads."""
    if os.getpid() != IMPORTING_PROCESS_ID:
        return True
    # Only the kernel knows of a fork before convdispatch was imported.
    own, parent = _PROC_DIRECTORY / "self", _PROC_DIRECTORY / str(os.getppid())
    try:
        if flags := int((own / "stat").read_bytes().rpartition(b")")[2].split()[6]):
            return bool(flags & _PF_FORKNOEXEC)
        # gVisor reports no flags.
        return os.getppid() != 0 and (
            (own / "cmdline").read_bytes() == (parent / "cmdline").read_bytes()
        )
    except OSError:
        return True


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_find_openmp_team.cache_clear)
