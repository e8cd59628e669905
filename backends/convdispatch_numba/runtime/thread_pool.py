"""Running a job on the native worker threads, or on a host program's thread team.

Numba's own `parallel=True` would not do: its threading layers fail after a fork or under concurrent
callers. Here a second caller works alone until the pool is free.
"""

import ctypes
import os
import threading
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from convdispatch.backend import Array, fork_lock, get_usable_cpus, host_thread_team

from ..compilation.loader import link
from ..kernels import interpreter, layout
from ..kernels.system import c_library
from . import memory

_WORD, _POINTER = ctypes.c_int64, ctypes.c_void_p
_run_job, _serve_pool, _join_job = [
    kernel.specialize("float32")
    for kernel in (interpreter.run_job, interpreter.serve_pool, interpreter.join_job)
]


def _declare_python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_allocate_zeroed = _declare_python_function("PyMem_RawCalloc", _POINTER, *[ctypes.c_size_t] * 2)
_allocate_lock = _declare_python_function("PyThread_allocate_lock", _POINTER)
_acquire_lock = _declare_python_function("PyThread_acquire_lock", _POINTER, _POINTER, ctypes.c_int)
_start_thread = _declare_python_function(
    "PyThread_start_new_thread", ctypes.c_long, *[_POINTER] * 2
)
_raise_exception = _declare_python_function("PyErr_SetRaisedException", None, _POINTER)
_save_float_environment = ctypes.CFUNCTYPE(ctypes.c_int, _POINTER)(("fegetenv", c_library))


class _ThreadPool:
    """Its memory is never freed, since workers may still spin on it while Python exits."""

    def __init__(self) -> None:
        self.address: int = _allocate_zeroed(layout.POOL_WORDS, 8)
        self._words = (_WORD * layout.POOL_WORDS).from_address(self.address)
        self._words[layout.POOL_SLEEP_LOCK] = _create_held_lock()
        #: The calling thread counts as one.
        self.thread_count = 1

    def grow(self, thread_count: int) -> None:
        """Start workers. If the system refuses one, the other threads take its tasks."""
        link([_serve_pool])
        with fork_lock, _use_all_cpus():
            while (index := self.thread_count) < thread_count:
                self.thread_count += 1  # First, so that Ctrl-C cannot cause a duplicate worker.
                worker = layout.POOL_WORKERS + index * layout.LINE_WORDS
                self._words[worker + layout.WORKER_POOL] = self.address
                self._words[worker + layout.WORKER_INDEX] = index
                self._words[worker + layout.WORKER_LOCK] = _create_held_lock()
                _start_thread(_serve_pool.pointer.value, self.address + 8 * worker)


def _create_held_lock() -> int:
    lock: int = _allocate_lock()
    _acquire_lock(lock, 0)
    return lock


@contextmanager
def _use_all_cpus() -> Iterator[None]:
    """New threads inherit this thread's affinity, which OpenMP may have reduced to one core."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    own_cpus = os.sched_getaffinity(0)
    try:
        with suppress(OSError):
            os.sched_setaffinity(0, get_usable_cpus())
        yield
    finally:
        if os.sched_getaffinity(0) != own_cpus:
            os.sched_setaffinity(0, own_cpus)


_get_pool = cache(_ThreadPool)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)


@cache
def load_interpreter() -> Any:
    """`interpreter.run_job` as a ctypes function, which releases the GIL."""
    link([_run_job, _serve_pool])
    return ctypes.CFUNCTYPE(None, _POINTER)(_run_job.pointer.value)


def run_job(
    schedule_fields: tuple[int, int, int],
    scratch_bytes: int,
    thread_count: int,
    arrays: tuple[Array | None, ...],
) -> bool:
    """Run a schedule to completion or to an exception from a signal handler.

    Args:
        schedule_fields: The job's JOB_STAGES, JOB_STAGE_COUNT and JOB_ITEM_SIZES.
        scratch_bytes: The scratch of each thread, a multiple of the alignment.
        thread_count: The number of threads, with the caller.
        arrays: The arrays of the registers A to SHARED.

    Returns:
        Whether a kernel set FALLBACK_FLAG.
    """
    pool, caller_id = _get_pool(), threading.get_ident()
    scratch = memory.get_buffer("scratch", thread_count * scratch_bytes)
    # The widest stride, so that consecutive jobs give a thread the same, still cached, addresses.
    stride = len(scratch.array) // thread_count & -memory.ALIGNMENT_BYTES
    is_main_thread = caller_id == threading.main_thread().ident
    header = [0, pool.address, thread_count, caller_id, is_main_thread, scratch.address, stride]
    header += schedule_fields
    header += [0 if operand is None else id(operand) for operand in arrays]
    job = array("Q", header)
    job.frombytes(bytes(8 * (layout.JOB_THREADS + thread_count * layout.LINE_WORDS - len(job))))
    job[layout.JOB_ADDRESS] = address = job.buffer_info()[0]

    depth = memory.call_stack.depth
    try:
        memory.call_stack.depth = depth + 1
        if thread_count > 1 and (run_on_host_team := host_thread_team.get()):
            if not _join_job.pointer.value:
                link([_join_job])
            _save_float_environment(address + 8 * layout.JOB_FLOAT_ENVIRONMENT)
            run_on_host_team(_join_job.pointer.value, _POINTER(address))
        else:
            if pool.thread_count < thread_count:
                pool.grow(thread_count)
            load_interpreter()(address)
    finally:
        memory.call_stack.depth = depth
    if job[layout.JOB_EXCEPTION]:
        _raise_exception(job[layout.JOB_EXCEPTION])
    return job[layout.JOB_FALLBACK_FLAG] != 0
