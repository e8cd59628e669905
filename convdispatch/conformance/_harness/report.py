"""Outcomes aggregated by target and feature, as a table or as plain data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from .case import Error
from .runner import Outcome

_STATUSES = ("passed", "failed", "declined")


@dataclass(frozen=True)
class Report:
    """The outcomes of one run. `print` it for the table and a reproducer for each failure."""

    outcomes: tuple[Outcome, ...]
    seed: int

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == "failed"]

    @property
    def counts(self) -> dict[str, int]:
        return _count_statuses(self.outcomes)

    @property
    def ok(self) -> bool:
        """Whether something passed and nothing failed."""
        return self.counts["passed"] > 0 and not self.failures

    def rows(self) -> list[dict[str, Any]]:
        """One summary for each target and feature."""
        groups: dict[tuple[str, str], dict[str, list[Outcome]]] = {}
        for outcome in self.outcomes:
            features = groups.setdefault((outcome.target.name, outcome.target.algorithm), {})
            features.setdefault(outcome.case.feature, []).append(outcome)
        return [
            {"backend": backend, "algorithm": algorithm, "feature": feature, **_summarize(outcomes)}
            for (backend, algorithm), features in groups.items()
            for feature, outcomes in features.items()
        ]

    def as_dict(self) -> dict[str, Any]:
        """Everything that is printed, ready for `json.dumps`."""
        failures = [
            {
                "backend": failure.target.name,
                "algorithm": failure.target.algorithm,
                "case": failure.case.id,
                "message": failure.message,
                "reproducer": failure.reproducer(self.seed),
            }
            for failure in self.failures
        ]
        totals = {"ok": self.ok, "seed": self.seed, **self.counts}
        return {**totals, "rows": self.rows(), "failures": failures}

    def __str__(self) -> str:
        failures = [format_failure(failure, self.seed) for failure in self.failures]
        totals = ", ".join(f"{count} {status}" for status, count in self.counts.items())
        suffix = "" if self.ok or self.failures else "; nothing ran"
        summary = f"{totals} with seed {self.seed}{suffix}"
        return "\n\n".join([*failures, self._format_table(), summary])

    def _format_table(self) -> str:
        table = []
        for row in self.rows():
            worst, reasons = row["worst_error"], list(row["reasons"])
            more = f" (and {len(reasons) - 1} more)" if len(reasons) > 1 else ""
            table.append([
                f"{row['backend']}/{row['algorithm']}",
                row["feature"],
                *(row[status] or None for status in _STATUSES),
                worst if worst is None else f"{worst:.1e} of {row['limit']:.0e}",
                "".join(reasons[:1]) + more,
            ])  # fmt: skip
        headers = ["target", "feature", *_STATUSES, "worst error", "declined because"]
        alignment = ("left", "left", *["right"] * 4, "left") if table else None
        return tabulate(table, headers, "plain", missingval="-", colalign=alignment)


def format_failure(failure: Outcome, seed: int) -> str:
    heading = f"FAILED {failure.target} {failure.case.id}: {failure.message}"
    return f"{heading}\n{failure.reproducer(seed)}"


def _count_statuses(outcomes: Iterable[Outcome]) -> dict[str, int]:
    counts: Counter[str] = Counter(outcome.status for outcome in outcomes)
    return {status: counts[status] for status in _STATUSES}


def _summarize(outcomes: list[Outcome]) -> dict[str, Any]:
    errors: list[Error] = [outcome.error for outcome in outcomes if outcome.error]
    value, limit = max(errors, key=lambda error: error.fraction_of_limit, default=(None, None))
    reasons = Counter(outcome.message for outcome in outcomes if outcome.status == "declined")
    return {
        **_count_statuses(outcomes),
        "worst_error": value,
        "limit": limit,
        "reasons": dict(reasons.most_common()),
    }
