"""The suite as pytest tests, for a backend's own test suite."""

from __future__ import annotations

import pytest

from ..backend import Backend
from ._cases import RANDOM_CASES, cases
from ._harness.case import Case, Size
from ._harness.report import format_failure
from ._harness.runner import list_targets, run_cases

__all__ = ["BackendSuite"]


class BackendSuite:
    """Subclass this as `Test...` and set `backend`, to get one test for each case.

    A test runs every algorithm, and is skipped if all decline. The other attributes are the
    arguments of `convdispatch.conformance.run`.
    """

    backend: str | Backend
    algorithm: str | None = None
    seed: int = 0
    match: str = ""
    size: Size = "large"
    random: int = RANDOM_CASES

    def cases(self) -> list[Case]:
        """Override this to add cases or to leave some out."""
        return cases(self.seed, match=self.match, size=self.size, random=self.random)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "case" in metafunc.fixturenames:
            metafunc.parametrize("case", self.cases(), ids=lambda case: case.id)

    def test_case(self, case: Case) -> None:
        results = list(run_cases([case], list_targets(self.backend, self.algorithm)))
        if failures := [each for each in results if each.status == "failed"]:
            messages = (format_failure(each, self.seed) for each in failures)
            pytest.fail("\n\n".join(messages), pytrace=False)
        if all(each.status == "declined" for each in results):
            pytest.skip("; ".join(each.message for each in results) or "no algorithm of this kind")

    def test_every_algorithm_accepts_some_case(self) -> None:
        suite = self.cases()
        for target in list_targets(self.backend, self.algorithm):
            if all(each.status == "declined" for each in run_cases(suite, [target])):
                pytest.fail(f"{target} declined every case", pytrace=False)
