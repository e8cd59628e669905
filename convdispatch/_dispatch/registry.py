"""Finding the built-in backends and the plug-ins, and loading each one at its first use."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from .._core.imports import import_atomically
from .._core.protocol import Backend

GROUP = "convdispatch.backends"

_lock = threading.RLock()


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)


class Entry:
    """A backend that may not be imported yet, and may turn out to be broken."""

    def __init__(
        self,
        name: str,
        find: Callable[[], object],
        *,
        is_builtin: bool = False,
        load_error: str = "",
    ) -> None:
        self.name = name
        self.is_builtin = is_builtin
        self._find = find
        self.load_error = load_error
        self._backend: Backend | None = None
        self._is_loaded = False

    def describe(self) -> Backend | None:
        """The backend, without its heavy imports; None if even that fails."""
        with _lock:
            if self._backend is None and not self.load_error:
                self._record_error(self._import_backend)
            return self._backend

    def load(self) -> str:
        """Load the backend. Why it cannot run on this machine, or "" if it can."""
        with _lock:
            backend = self.describe()
            if backend is not None and not self._is_loaded:
                self._record_error(backend.load)
                self._is_loaded = True
            return self.load_error

    def _import_backend(self) -> None:
        result = self._find()
        if not isinstance(result, Backend):
            raise TypeError(f"its entry point is a {type(result).__name__}, not a Backend")
        if result.name != self.name:
            raise ValueError(f"its entry point is {self.name!r} but it is named {result.name!r}")
        self._backend = result

    def _record_error(self, action: Callable[[], object]) -> None:
        try:
            action()
        except (Exception, SystemExit) as error:  # A third party's import may raise anything.
            self.load_error = f"{type(error).__name__}: {error}"


def _make_builtin_entry(name: str) -> Entry:
    return Entry(name, lambda: import_atomically(f"convdispatch_{name}").backend, is_builtin=True)


#: The backends of this distribution. They need no metadata, which takes longer to read than a
#: first call takes to run, and which a vendored copy lacks.
CPU_ENTRIES = tuple(map(_make_builtin_entry, ("numpy", "scipy", "numba")))
BUILTIN_ENTRIES = (*CPU_ENTRIES, _make_builtin_entry("cupy"))


def list_entries() -> tuple[Entry, ...]:
    """All installed backends, the built-in ones first. A repeated name is unavailable."""
    with _lock:
        return BUILTIN_ENTRIES + _discover_plugins()


@cache
def _discover_plugins() -> tuple[Entry, ...]:
    entry_points = import_atomically("importlib.metadata").entry_points(group=GROUP)
    points = [(point.dist.name if point.dist else "", point) for point in entry_points]
    owners = {"auto": "the automatic choice"} | {e.name: "convdispatch" for e in BUILTIN_ENTRIES}
    plugins = []
    for package, point in sorted(points, key=lambda item: item[0]):
        name, load_error = point.name, ""
        if name in owners:
            load_error = f"the name {name!r} is taken by {owners[name]}"
            name = f"{name} ({package})"
        owners[name] = package
        if package != "convdispatch":
            plugins.append(Entry(name, partial(_load_plugin, point), load_error=load_error))
    return tuple(plugins)


def _load_plugin(point: Any) -> object:
    import_atomically(point.module)
    return point.load()


@dataclass(frozen=True)
class BackendInfo:
    """One record of `list_backends`. `reason` says why it is unavailable, and is None otherwise."""

    name: str
    available: bool
    reason: str | None
    algorithms: tuple[str, ...]


def list_backends() -> list[BackendInfo]:
    """Every installed backend. This loads them all, to see which ones work.

    >>> [backend.algorithms for backend in list_backends() if backend.name == "scipy"]
    [('sparse',)]
    """
    records = []
    for entry in list_entries():
        load_error, backend = entry.load(), entry.describe()
        names = tuple(algorithm.name for algorithm in backend.algorithms) if backend else ()
        records.append(BackendInfo(entry.name, not load_error, load_error or None, names))
    return records
