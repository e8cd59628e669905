"""Which backends the user asks for: in the call, the block, the process or the environment."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from .._core.cache import memoize
from .._core.protocol import Backend, BackendError
from .registry import BUILTIN_ENTRIES, Entry, list_entries

#: What `backend=` takes. "auto" asks for the automatic choice, whatever the context sets.
type BackendChoice = str | Backend | Sequence[str | Backend] | None

#: Backends in order of preference; empty for automatic.
type Preference = tuple[str | Backend, ...]

_context_preference: ContextVar[Preference | None] = ContextVar(
    "convdispatch_backend", default=None
)
_process_preference: Preference | None = None


def as_preference(choice: BackendChoice) -> Preference:
    if choice is None or (isinstance(choice, str) and choice == "auto"):
        return ()
    if isinstance(choice, str | Backend):
        return (choice,)
    if not isinstance(choice, list | tuple) or not all(
        isinstance(c, str | Backend) for c in choice
    ):
        raise TypeError(f"backend must be a name or a list of names, but got {choice!r}")
    if not choice:
        raise BackendError("backend is an empty list; name one, or pass None for automatic")
    return tuple(choice)


def get_default_preference() -> Preference:
    """The preference of a call that names no backend."""
    preference = _context_preference.get()
    if preference is None:
        preference = _process_preference
    if preference is None:
        text = os.environ.get("CONVDISPATCH_BACKEND")
        if not text or text.strip() in ("", "auto"):
            return ()
        return tuple(name.strip() for name in text.split(","))
    return preference


@memoize()
def get_entry(choice: str | Backend) -> Entry:
    if isinstance(choice, Backend):
        return Entry(choice.name, lambda: choice)
    is_builtin = any(entry.name == choice for entry in BUILTIN_ENTRIES)
    for entry in BUILTIN_ENTRIES if is_builtin else list_entries():
        if entry.name == choice:
            return entry
    installed = ", ".join(entry.name for entry in list_entries()) or "none"
    return Entry(choice, lambda: None, load_error=f"unknown backend (installed: {installed})")


def _check_available(choice: BackendChoice) -> Preference:
    preference = as_preference(choice)
    named = [get_entry(item) for item in preference]
    if named and all(entry.load() for entry in named):
        reasons = "; ".join(f"{entry.name!r}: {entry.load()}" for entry in named)
        available = ", ".join(entry.name for entry in list_entries() if not entry.load())
        raise BackendError(f"cannot use backend {reasons}. Available: {available}")
    return preference


def set_backend(backend: BackendChoice) -> None:
    """Set the whole process's backend, or list of backends. None restores the default."""
    global _process_preference
    _process_preference = None if backend is None else _check_available(backend)


@contextmanager
def use_backend(backend: BackendChoice) -> Iterator[None]:
    """Choose the backend for a `with` block, in this thread or task only. None is automatic.

    >>> import convdispatch as cd
    >>> with use_backend("scipy"):
    ...     cd.explain(cd.correlate, [1.0, 2.0, 3.0], [1.0, 1.0]).backend
    'scipy'
    """
    token = _context_preference.set(_check_available(backend))
    try:
        yield
    finally:
        _context_preference.reset(token)
