"""A kit that checks any backend against a slow, exact oracle and the library's guarantees.

>>> from convdispatch import conformance
>>> conformance.run("numpy", match="geometry/stride/").counts
{'passed': 3, 'failed': 0, 'declined': 0}
"""

from __future__ import annotations

from ..backend import Backend
from . import oracle
from ._cases import RANDOM_CASES, cases
from ._cases.pooling import PoolingCall
from ._cases.random_calls import draw_call
from ._harness.call import Call
from ._harness.case import SIZES, Case, Declined, Error, Size, Target
from ._harness.report import Report
from ._harness.runner import Outcome, list_targets, run_case, run_cases

__all__ = [
    "RANDOM_CASES",
    "SIZES",
    "Call",
    "Case",
    "Declined",
    "Error",
    "Outcome",
    "PoolingCall",
    "Report",
    "Target",
    "cases",
    "draw_call",
    "list_targets",
    "oracle",
    "run",
    "run_case",
    "run_cases",
]


def run(
    backend: str | Backend | None = None,
    algorithm: str | None = None,
    *,
    seed: int = 0,
    match: str = "",
    size: Size = "large",
    random: int = RANDOM_CASES,
) -> Report:
    """Run `cases(...)` on `list_targets(backend, algorithm)`."""
    targets = list_targets(backend, algorithm)
    suite = cases(seed, match=match, size=size, random=random)
    return Report(tuple(run_cases(suite, targets)), seed)
