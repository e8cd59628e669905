"""Asking the dispatcher what it would do, and why.

The explained function runs as usual until it reaches the dispatcher, whose observer then aborts it.
So `explain` needs to know nothing of `correlate`, adapters or any other way to get there.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import isfinite
from typing import Any

from .._core.problem import Problem
from .._dispatch.preference import get_entry
from .._dispatch.registry import list_entries
from .._dispatch.selection import Candidate, Request, list_candidates, observer, select_lowering


@dataclass(frozen=True)
class Explanation:
    """The choice for one call. Printing it shows every candidate with its `verdicts` entry."""

    backend: str
    algorithm: str
    problem: Problem
    verdicts: dict[str, str]

    def __repr__(self) -> str:
        problem, width = self.problem, max(map(len, self.verdicts))
        lines = [f"  {label:{width}}  {verdict}" for label, verdict in self.verdicts.items()]
        heading = f"{problem.operation} of {problem.x_shape} in {problem.dtype}"
        return "\n".join([f"{heading}: {self.backend}/{self.algorithm}", *lines])


class _Dispatched(BaseException):
    """Stops the explained call at the dispatcher, before any work."""


def _abort_call(problem: Problem, request: Request) -> None:
    raise _Dispatched(problem, request)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Say which backend and algorithm `function(*args, **kwargs)` would use, without running it.

    >>> import convdispatch as cd, numpy as np
    >>> choice = explain(cd.conv, np.ones((1, 1, 8, 8)), np.ones((1, 1, 3, 3)))
    >>> choice.backend, choice.algorithm
    ('numpy', 'im2col')
    """
    token = observer.set(_abort_call)
    try:
        function(*args, **kwargs)
    except _Dispatched as stopped:
        problem, request = stopped.args
    else:
        raise TypeError(
            f"{getattr(function, '__name__', function)} dispatched nothing with these arguments; "
            "explain takes a function such as conv, with NumPy or CuPy arrays"
        )
    finally:
        observer.reset(token)

    lowering = select_lowering(problem, request)
    named = [get_entry(choice) for choice in request.preference]
    verdicts: dict[str, str] = {}
    for entry in (*named, *list_entries()):
        for candidate in list_candidates(entry, problem, request._replace(algorithm=None)):
            is_chosen = candidate.lowering is not None and (
                (candidate.lowering.backend, candidate.algorithm)
                == (lowering.backend, lowering.algorithm)
            )
            reason = (
                "chosen"
                if is_chosen
                else _get_rejection_reason(candidate, request, lowering.backend.name)
            )
            milliseconds = candidate.estimate_seconds() * 1e3
            estimate = f" (estimated {milliseconds:,.3f} ms)" if isfinite(milliseconds) else ""
            verdicts.setdefault(candidate.label, reason + estimate)
    return Explanation(lowering.backend.name, lowering.algorithm.name, problem, verdicts)


def _get_rejection_reason(candidate: Candidate, request: Request, selected_backend: str) -> str:
    entry = candidate.entry
    if candidate.unsupported_reason:
        return candidate.unsupported_reason
    if load_error := entry.load_error:
        return f"unavailable: {load_error}"
    if request.algorithm or (request.preference and entry.name != selected_backend):
        return "not the one asked for"
    if not (request.preference or entry.is_builtin or request.device != "cpu"):
        return "a plug-in, used only when named"
    return "slower"
