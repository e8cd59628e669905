"""Running a subproblem in a task: with the caller's backend choice, and on one thread."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from threadpoolctl import OpenBLASController, ThreadpoolController

from ..._core.problem import Array, Device, Problem
from ..._core.threads import use_num_threads
from ..._dispatch.preference import Preference, use_backend
from ..._frontend.call import run_resolved
from ..._frontend.functions import ResolvedCall


@dataclass(frozen=True)
class TaskContext:
    """What tasks inherit from the call, whatever is set where and when they run.

    Attributes:
        backend: The call's own argument.
        default_preference: What `use_backend` or `set_backend` had set at the call.
    """

    conjugates: tuple[bool, bool]
    device: Device
    backend: Preference | None
    algorithm: str | None
    default_preference: Preference


def run_subproblem(
    context: TaskContext, problem: Problem, bias: Array | None, a: Array, b: Array | None = None
) -> Array:
    resolved = ResolvedCall(problem, problem.shapes[2], conjugates=context.conjugates)
    choice = context.backend, context.algorithm
    with use_backend(context.default_preference or "auto"), use_num_threads(1), _limit_blas():
        return run_resolved(resolved, a, b, bias, None, context.device, *choice)


_lock = threading.Lock()
#: For each BLAS that is limited, and each thread if its setting is per thread: the number of
#: running tasks, and the thread count to restore after the last.
_limits: dict[tuple[Any, int | None], tuple[int, int]] = {}


@contextmanager
def _limit_blas() -> Iterator[None]:
    """Hold every BLAS at one thread, from the first task that starts to the last that ends."""
    _count_task(1)
    try:
        yield
    finally:
        _count_task(-1)


def _count_task(change: int) -> None:
    with _lock:
        for library in _find_blas_libraries():
            is_per_thread = library.internal_api == "mkl" or (
                library.internal_api == "openblas" and library.threading_layer == "openmp"
            )
            key = library, threading.get_ident() if is_per_thread else None
            task_count, original = _limits.pop(key, None) or (0, library.num_threads)
            if task_count + change:
                _limits[key] = task_count + change, original
            if 0 in (task_count, task_count + change) and original != 1:
                # threadpoolctl ignores every thread but the one that set the last limit.
                OpenBLASController.clear_controlling_thread(force=True)
                library.set_num_threads(1 if change > 0 else original)
                OpenBLASController.clear_controlling_thread(force=True)


@cache
def _find_blas_libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)
