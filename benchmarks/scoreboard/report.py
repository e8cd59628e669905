"""A finished scoreboard, as Markdown, JSON and a chart."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from itertools import cycle
from pathlib import Path
from statistics import geometric_mean, median

from ..reporting import format_milliseconds, format_provenance, format_table
from ..table import CONVOLUTION_FAMILIES, ROW_FLOOR
from .measurement import Row

REUSED_NOTE = "Peer times marked * were saved by an earlier run: a guide, not a fair comparison."


@dataclass(frozen=True)
class Report:
    command: str
    hardware: str
    versions: dict[str, str]
    targets: dict[str, float]
    rows: list[Row]

    @property
    def has_reused_peers(self) -> bool:
        return any(row.peers_reused for row in self.rows)

    @property
    def families(self) -> dict[str, list[Row]]:
        """Each family's rows, and under "all" the rows of the convolution families."""
        families: dict[str, list[Row]] = {}
        for row in self.rows:
            families.setdefault(row.family, []).append(row)
        overall = [row for row in self.rows if row.family in CONVOLUTION_FAMILIES]
        return families | ({"all": overall} if overall else {})

    def format_summary(self) -> str:
        """Geometric means and medians, in one table for each set of operations."""
        tables: dict[tuple[str, ...], list[list[str]]] = {}
        for family, rows in self.families.items():
            operations = tuple(dict.fromkeys(row.operation for row in rows))
            parts = [[row for row in rows if row.operation == name] for name in operations]
            speedups = [row.speedup for row in rows]
            ratios = [*map(get_mean_speedup, parts), min(speedups), median(speedups)]
            line = [family, str(len(rows)), *(f"{ratio:.2f}x" for ratio in ratios)]
            line.append(f"**{get_mean_speedup(rows):.2f}x**")
            line += [self._compare_with_target(family, rows)] if self.targets else []
            tables.setdefault(operations, []).append(line)
        totals = ["worst row", "median", "geometric mean", *["target"] * bool(self.targets)]
        return "\n\n".join(
            format_table(["family", "rows", *names, *totals], lines)
            for names, lines in tables.items()
        )

    def format_provenance(self) -> str:
        return format_provenance(self.command, self.hardware, self.versions)

    def _compare_with_target(self, family: str, rows: list[Row]) -> str:
        if family not in self.targets:
            return ""
        if not all(row.is_accurate for row in rows):
            return "invalid: a result is inaccurate"
        targets = {f"{self.targets[family]:g}x": get_mean_speedup(rows) >= self.targets[family]}
        if family == "all":
            targets[f"no row under {ROW_FLOOR}x"] = all(row.speedup >= ROW_FLOOR for row in rows)
        return "; ".join(
            f"{target}: {'met' if met else 'missed'}" for target, met in targets.items()
        )

    def to_markdown(self) -> str:
        slow_count = sum(row.speedup < ROW_FLOOR for row in self.rows)
        parts = [
            format_rows(self.rows),
            self.format_summary(),
            f"Rows under {ROW_FLOOR}x: {slow_count} of {len(self.rows)}. "
            + self.format_provenance(),
        ]
        return "\n\n".join([*parts, REUSED_NOTE] if self.has_reused_peers else parts) + "\n"

    def save(self, path: Path) -> None:
        means = {family: get_mean_speedup(rows) for family, rows in self.families.items()}
        path.write_text(json.dumps(asdict(self) | {"geometric_means": means}, indent=1) + "\n")

    def draw_chart(self, path: Path) -> None:
        """One line per workload, worst first, with a mark for each operation."""
        from matplotlib.figure import Figure

        names = list(dict.fromkeys(_get_label(row) for row in sort_worst_first(self.rows)))
        figure = Figure(figsize=(10, 1.8 + 0.22 * len(names)), layout="constrained")
        axes = figure.subplots()
        operations = dict.fromkeys(row.operation for row in self.rows)
        for operation, marker in zip(operations, cycle("os^DvPX*"), strict=False):
            rows = [row for row in self.rows if row.operation == operation]
            lines = [names.index(_get_label(row)) for row in rows]
            speedups = [row.speedup for row in rows]
            axes.scatter(speedups, lines, marker=marker, label=operation, alpha=0.8, zorder=3)
        targets = {
            names.index(_get_label(row)): self.targets[row.family]
            for row in self.rows
            if row.family in self.targets
        }
        if targets:
            axes.scatter([*targets.values()], [*targets], 200, "gray", marker="|", label="target")
        axes.axvline(1, color="black", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.3g}x")
        axes.set_yticks(range(len(names)), names, fontsize=8)
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.grid(alpha=0.3)
        reused = " (peer times from an earlier run)" if self.has_reused_peers else ""
        axes.set_xlabel(f"fastest peer's time / our time{reused}")
        axes.set_title(self.hardware, fontsize=9)
        figure.legend(loc="outside lower center", ncols=5, frameon=False)
        figure.savefig(path, dpi=120)


def get_mean_speedup(rows: list[Row]) -> float:
    return geometric_mean(row.speedup for row in rows)


def sort_worst_first(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row.speedup)


def format_rows(rows: list[Row]) -> str:
    header = ["speed-up", "family", "workload", "operation", "ours, ms", "algorithm"]
    header += ["peer, ms", "fastest peer", "error"]
    return format_table(header, map(format_cells, sort_worst_first(rows)))


def format_cells(row: Row) -> list[str]:
    return [
        f"{row.speedup:.2f}x",
        row.family,
        row.workload,
        row.operation,
        format_milliseconds(row.seconds),
        row.algorithm,
        format_milliseconds(row.peers[row.fastest_peer]) + "*" * row.peers_reused,
        row.fastest_peer,
        f"{row.error:.0e}" if row.is_accurate else f"{row.error:.1e} WRONG",
    ]


def _get_label(row: Row) -> str:
    return f"{row.family}  {row.workload}"
