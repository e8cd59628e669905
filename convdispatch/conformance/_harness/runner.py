"""Runs cases on each algorithm of each backend."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import convdispatch as cd

from ..._dispatch.preference import get_entry
from ...backend import Backend, BackendError, UnsupportedProblemError
from .call import Call
from .case import Case, Declined, Error, Target


def list_targets(
    backend: str | Backend | None = None, algorithm: str | None = None
) -> list[Target]:
    """Each algorithm of one backend, or of every available one; or only the one named."""
    if backend is not None and (load_error := get_entry(backend).load()):
        raise BackendError(f"cannot use backend {get_entry(backend).name!r}: {load_error}")
    choices = [backend] if backend else [each.name for each in cd.list_backends() if each.available]
    targets = [
        Target(choice, each.name)
        for choice in choices
        if (described := get_entry(choice).describe())
        for each in described.algorithms
    ]
    chosen = [target for target in targets if algorithm in (None, target.algorithm)]
    if algorithm is not None and not chosen:
        raise BackendError(
            f"unknown algorithm {algorithm!r}; there are: {', '.join(map(str, targets))}"
        )
    return chosen


@dataclass(frozen=True)
class Outcome:
    """The result of one case on one target. `message` says why it failed or was declined."""

    case: Case
    target: Target
    status: Literal["passed", "failed", "declined"]
    error: Error | None = None
    message: str = ""

    def reproducer(self, seed: int) -> str:
        """A program that repeats this case of the suite drawn with `seed`."""
        backend = repr(self.target.backend) if isinstance(self.target.backend, str) else "backend"
        target = f"Target({backend}, {self.target.algorithm!r})"
        if isinstance(self.case.check, Call):
            imports, check = "Call", repr(self.case.check)
        else:
            imports, check = "cases", f"cases({seed}, match={self.case.id!r}, size='huge')[0].check"
        return (
            f"from convdispatch.conformance import Target, {imports}\n"
            f"check = {check}\n"
            f"check({target})"
        )


def run_case(case: Case, target: Target) -> Outcome:
    try:
        error = case.check(target)
    except Declined as reason:
        return Outcome(case, target, "declined", message=str(reason))
    except UnsupportedProblemError as refusal:
        return Outcome(case, target, "declined", message="; ".join(refusal.reasons.values()))
    except Exception as failure:  # Also any other BackendError, which comes from inside `run`.
        kind = "" if isinstance(failure, AssertionError) else f"{type(failure).__name__}: "
        return Outcome(case, target, "failed", message=f"{kind}{failure}")
    return Outcome(case, target, "passed", error)


def run_cases(cases: Iterable[Case], targets: Sequence[Target]) -> Iterator[Outcome]:
    """Lazily run each case on each target that implements one of its operations."""
    return (
        run_case(case, target)
        for case in cases
        for target in targets
        if case.operations & target.operations
    )
