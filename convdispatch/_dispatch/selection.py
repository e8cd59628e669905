"""Selecting the backend and algorithm for a problem."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

from .._core.cache import memoize
from .._core.problem import CONVOLUTIONS, POOLINGS, Device, Problem
from .._core.protocol import Algorithm, Backend, BackendError, UnsupportedProblemError
from .._execution.convolution import SlicedConvolution
from .._execution.host_transfer import add_host_transfers
from .._execution.interpolation import lower_interpolation
from .._execution.lowering import Lowering
from .._execution.pooling import SlicedPooling
from .._execution.real_lowering import RealLowering, lower_to_real
from .preference import BackendChoice, Preference, as_preference, get_default_preference, get_entry
from .registry import CPU_ENTRIES, Entry, list_entries


class Request(NamedTuple):
    """What the caller asks of the dispatcher.

    Attributes:
        device: Where the arrays are.
        is_explicit: Whether the call itself names the backends, which may then move the arrays.
    """

    device: Device
    preference: Preference
    algorithm: str | None
    is_explicit: bool


@dataclass(frozen=True)
class Candidate:
    """One algorithm with its lowering, or with the reason why it cannot run."""

    entry: Entry
    algorithm: Algorithm | None = None
    lowering: Lowering | None = None
    unsupported_reason: str = ""

    def estimate_seconds(self) -> float:
        return self.lowering.estimate_seconds() if self.lowering else inf

    @property
    def label(self) -> str:
        return self.entry.name + (f"/{self.algorithm.name}" if self.algorithm else "")


#: While `explain` runs, this is called on each dispatch, and aborts the call.
observer: ContextVar[Callable[[Problem, Request], None] | None] = ContextVar(
    "convdispatch_observer", default=None
)


def dispatch(
    problem: Problem, device: Device, backend: BackendChoice, algorithm: str | None
) -> Lowering:
    """How a call runs, given its `backend=` and `algorithm=`."""
    if algorithm is not None and not isinstance(algorithm, str):
        raise TypeError(f"algorithm must be a name, but got {algorithm!r}")
    preference = get_default_preference() if backend is None else as_preference(backend)
    is_explicit = backend is not None and bool(preference)
    if (observe := observer.get()) is not None:
        observe(problem, Request(device, preference, algorithm, is_explicit))
    return _select_cached(problem, device, preference, algorithm, is_explicit)


@memoize(lambda lowering: lowering.problem.table_bytes)
def _select_cached(problem: Problem, *request: Any) -> Lowering:
    return select_lowering(problem, Request(*request))


def select_lowering(problem: Problem, request: Request) -> Lowering:
    """The cheapest algorithm of the first backend that can run, or of all if none is named."""
    if request.algorithm is not None and len(request.preference) != 1:
        raise BackendError(
            f"algorithm={request.algorithm!r} needs exactly one named backend, as in "
            "backend='numba'; list_backends() shows each one's algorithms"
        )
    if request.preference:
        rounds = [[get_entry(choice)] for choice in request.preference]
    else:
        rounds = [list(CPU_ENTRIES if request.device == "cpu" else list_entries())]

    reasons = {}
    for entries in rounds:
        candidates = [c for entry in entries for c in list_candidates(entry, problem, request)]
        for candidate in sorted(candidates, key=Candidate.estimate_seconds):
            # Loading comes last, so that a small problem imports no compiler.
            reason = candidate.unsupported_reason or candidate.entry.load()
            if candidate.lowering and not reason:
                return candidate.lowering
            reasons[candidate.label] = reason

    automatic = Request(request.device, (), None, False)
    # A default backend is chosen for convolutions, so a working one may leave pooling to others.
    may_fall_back = problem.operation in POOLINGS and not request.is_explicit
    if may_fall_back and not all(get_entry(choice).load() for choice in request.preference):
        return select_lowering(problem, automatic)
    alternatives = [
        candidate.label
        for entry in list_entries()
        for candidate in list_candidates(entry, problem, automatic)
        if candidate.lowering
        and not (entry.load() or isinstance(candidate.algorithm, RealLowering))
    ]
    listing = "; ".join(f"{label}: {reason}" for label, reason in reasons.items())
    raise UnsupportedProblemError(
        f"cannot run this call with {listing or 'no backend installed'}. "
        f"It can run with: {', '.join(alternatives) or 'nothing that is installed'}",
        reasons,
    )


def list_candidates(entry: Entry, problem: Problem, request: Request) -> list[Candidate]:
    """A backend's algorithms, or only the named one, without loading the backend."""
    backend = entry.describe()
    if backend is None:
        return [Candidate(entry, unsupported_reason=entry.load())]
    if backend.device != request.device and not request.is_explicit:
        reason = (
            f"it runs on {backend.device} and the arrays are on {request.device}; "
            "only backend= in the call moves them"
        )
        return [Candidate(entry, unsupported_reason=reason)]
    if (backend.device, request.device) == ("cuda", "cpu"):
        backend = add_host_transfers(backend)
    algorithms = [a for a in backend.algorithms if request.algorithm in (None, a.name)]
    if not algorithms:
        names = ", ".join(algorithm.name for algorithm in backend.algorithms)
        reason = f"unknown algorithm {request.algorithm!r} (has {names})"
        return [Candidate(entry, unsupported_reason=reason)]
    candidates = [_make_candidate(entry, backend, algorithm, problem) for algorithm in algorithms]
    kind, is_automatic = problem.dtype.kind, entry.is_builtin and not request.preference
    if is_automatic and kind in "ic" and backend.device == "cpu":
        for i, algorithm in enumerate(algorithms):
            if not candidates[i].lowering and problem.operation in CONVOLUTIONS:
                real_algorithm = lower_to_real(algorithm, kind)
                candidates[i] = _make_candidate(entry, backend, real_algorithm, problem)
    return candidates


def _make_candidate(
    entry: Entry, backend: Backend, algorithm: Algorithm, problem: Problem
) -> Candidate:
    if problem.operation not in algorithm.operations:
        reason = f"it does not implement the operation {problem.operation!r}"
        return Candidate(entry, algorithm, unsupported_reason=reason)
    if problem.sharing == "interpolated":
        algorithm = lower_interpolation(algorithm)
    lowering_type = SlicedPooling if problem.operation in POOLINGS else SlicedConvolution
    lowering = lowering_type(backend, algorithm, problem)
    if unsupported_reason := lowering.get_unsupported_reason():
        return Candidate(entry, algorithm, unsupported_reason=unsupported_reason)
    return Candidate(entry, algorithm, lowering)
