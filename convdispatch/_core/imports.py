"""Lazy imports that neither Ctrl-C nor `fork` can leave half done."""

from __future__ import annotations

import os
import signal
import threading
from functools import cache
from importlib import import_module
from typing import Any

from .fork import fork_lock

_imported: dict[str, Any] = {}


def import_atomically(name: str) -> Any:
    """Import a module. A Ctrl-C, or a `fork` in another thread, takes effect once it is done."""
    if name in _imported:
        return _imported[name]
    interrupts: list[int] = []
    handler = signal.getsignal(signal.SIGINT)
    # A host program's own handler stays: it may have a part in C that could not be restored.
    is_main_thread = threading.current_thread() is threading.main_thread()
    is_deferred = is_main_thread and handler is signal.default_int_handler
    if is_deferred:
        signal.signal(signal.SIGINT, lambda number, frame: interrupts.append(number))
    try:
        if not name.startswith("convdispatch_"):  # A backend's description imports no library.
            _wait_for_imports_before_logging()
        with fork_lock:
            return _imported.setdefault(name, import_module(name))
    finally:
        if is_deferred:
            signal.signal(signal.SIGINT, handler)
        if interrupts:
            signal.raise_signal(signal.SIGINT)


@cache
def _wait_for_imports_before_logging() -> None:
    """Make `fork` take `fork_lock` before the lock of `logging`, which many imports need.

    The hook that is registered last runs first.
    """
    with fork_lock:
        import_module("logging")
    if hasattr(os, "register_at_fork"):
        release = fork_lock.release
        os.register_at_fork(
            before=fork_lock.acquire, after_in_parent=release, after_in_child=release
        )
