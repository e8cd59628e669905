"""Measure the figures of docs/performance.md and docs/measurements.md, and write them there."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from timeit import timeit

import convdispatch as cd
from convdispatch.cli.timing import time_interleaved

from .reporting import format_milliseconds, format_table
from .scoreboard.command import run_benchmark
from .scoreboard.cpu import CPU, VARIANT_COST
from .scoreboard.report import Report, format_rows
from .suite.startup import CYCLE_LENGTH, Dispatch, Planning, Startup
from .table import ROW_FLOOR

DOCS = Path(__file__).parents[1] / "docs"
SCOREBOARD = "python -m benchmarks.scoreboard"


def main() -> None:
    overheads = _format_overheads()  # First, while no other library's threads exist.
    layers = replace(CPU, targets={})
    common = run_benchmark(layers, SCOREBOARD, ["--rounds", "3"])
    random = run_benchmark(layers, SCOREBOARD, ["--rounds", "2", "--random", "2"])
    variants = run_benchmark(VARIANT_COST, f"{SCOREBOARD} variants", ["--rounds", "2"])
    if inaccurate := [r for r in common.rows + random.rows + variants.rows if not r.is_accurate]:
        raise SystemExit(
            f"Nothing was written, as results are inaccurate:\n{format_rows(inaccurate)}"
        )

    slow_rows = [row for row in common.rows + random.rows if row.speedup < ROW_FLOOR]
    figures = {
        "common": f"{common.format_summary()}\n\n{common.format_provenance()}",
        "random": f"{random.format_summary()}\n\nMeasured by `{random.command}`.",
        "slow rows": format_rows(slow_rows) if slow_rows else "There were none.",
        "variants": _format_variants(variants),
        "overheads": overheads,
    }
    replace_figures(DOCS / "performance.md", figures)
    reports = {"common": common, "random": random, "variants": variants}
    replace_figures(DOCS / "measurements.md", {n: format_rows(r.rows) for n, r in reports.items()})
    common.draw_chart(DOCS / "scoreboard.png")


def replace_figures(page: Path, figures: dict[str, str]) -> None:
    """Replace what lies between each `<!-- begin NAME -->` and the next `<!-- end -->`."""
    pattern = re.compile(r"(<!-- begin ([^>]+) -->\n).*?(<!-- end -->)", re.DOTALL)
    text = page.read_text(encoding="utf-8")
    text = pattern.sub(lambda match: f"{match[1]}\n{figures[match[2]]}\n\n{match[3]}", text)
    page.write_text(text, encoding="utf-8")


def _format_variants(report: Report) -> str:
    lines = []
    for family, rows in report.families.items():
        ratios = [1 / row.speedup for row in rows]
        lines.append([family, str(len(rows)), f"{min(ratios):.2f}x", f"{max(ratios):.2f}x"])
    return format_table(["variant", "rows", "minimum", "maximum"], lines)


def _format_overheads() -> str:
    startup, planning = Startup(), Planning()
    seconds = {
        "a process that imports NumPy": startup.track_import_numpy(),
        "a process that imports convdispatch": startup.track_import(),
        "a process that runs one large layer, with a warm cache": startup.track_warm_cache(),
        "the same with an empty cache": startup.track_empty_cache(),
        "a new image size, on top of the call (median)": planning.track_new_shape(),
        f"a small layer in a cycle of {CYCLE_LENGTH} sizes": planning.track_shape_cycle(),
        **_time_tiny_calls(),
    }
    return format_table(["what", "ms"], ([k, format_milliseconds(t)] for k, t in seconds.items()))


def _time_tiny_calls(repeat: int = 200) -> dict[str, float]:
    import torch

    arrays = Dispatch.x, Dispatch.w
    calls = {
        "a tiny call: 8x8 image, 3x3 kernel": partial(cd.conv, *arrays),
        "the same in PyTorch": partial(torch.conv2d, *map(torch.from_numpy, arrays)),
    }
    bursts = {name: partial(timeit, call, number=repeat) for name, call in calls.items()}
    return {name: seconds / repeat for name, seconds in time_interleaved(bursts).items()}


if __name__ == "__main__":
    main()
