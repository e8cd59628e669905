"""Time convdispatch's default call against the fastest other library."""

from __future__ import annotations

import argparse
import json
import re
import secrets
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import convdispatch as cd
from convdispatch.cli.timing import ROUNDS

from ..random_shapes import draw_workloads
from ..reporting import get_versions
from ..workload import Workload
from .measurement import Benchmark, Row, measure
from .report import Report, format_cells


def main(benchmark: Benchmark, program: str, argv: Sequence[str] | None = None) -> int:
    """Run `benchmark` and write its report. The exit code is 1 if our result is inaccurate."""
    argv = list(sys.argv[1:] if argv is None else argv)
    args = _make_parser(benchmark, program).parse_args(argv)
    if args.list:
        for workload in _select_rows(benchmark, args):
            print(f"{workload.family:18} {workload.name}")
        return 0
    report = run_benchmark(benchmark, program, argv)
    print(report.to_markdown())
    stem = args.output / benchmark.name
    stem.with_suffix(".md").write_text(report.to_markdown())
    report.save(stem.with_suffix(".json"))
    if not args.no_chart:
        report.draw_chart(stem.with_suffix(".png"))
    print(f"Wrote {stem}.*", file=sys.stderr)
    return int(not all(row.is_accurate for row in report.rows))


def run_benchmark(benchmark: Benchmark, program: str, argv: list[str]) -> Report:
    """Measure the rows that the command line `argv` selects."""
    parser = _make_parser(benchmark, program)
    args = parser.parse_args(argv)
    if args.random and args.seed is None:
        args.seed = secrets.randbelow(10**6)
        argv = [*argv, "--seed", str(args.seed)]
    if not (selection := _select_rows(benchmark, args)):
        parser.error("no row matches these filters; --list --tier headline odd small shows all")
    hardware = benchmark.hardware()
    args.output.mkdir(parents=True, exist_ok=True)
    rows = _measure_rows(benchmark, selection, hardware, args)
    command = f"{program} {shlex.join(argv)}".strip()
    return Report(
        command, hardware, get_versions(benchmark.packages), dict(benchmark.targets), rows
    )


def _make_parser(benchmark: Benchmark, program: str) -> argparse.ArgumentParser:
    families = list(dict.fromkeys(each.family for each in benchmark.workloads))
    operations = list(dict.fromkeys(name for w in benchmark.workloads for name in w.operations))
    parser = argparse.ArgumentParser(prog=program, description=__doc__)
    add = parser.add_argument_group("which rows").add_argument
    add("-t", "--tier", nargs="+", choices=["headline", "odd", "small"], default=["headline"])
    add("-f", "--family", nargs="+", choices=families, default=families)
    add("-w", "--workload", type=re.compile, default="", help="a regular expression for names")
    add("-o", "--operation", nargs="+", choices=operations, default=operations)
    add("--random", type=int, metavar="N", help="N random shapes per family, in place of the table")
    add("--seed", type=int, help="repeats the random shapes of an earlier run")
    add("--list", action="store_true", help="print the workloads and stop")
    add = parser.add_argument_group("how").add_argument
    add(
        "-r", "--reuse-peers", action="store_true", help="time only our side, where peers are saved"
    )
    add("--backend", help="force our backend")
    add("--algorithm", help="force its algorithm; rows that it declines are left out")
    add("--rounds", type=int, choices=range(1, 100), metavar="N", default=ROUNDS)
    add("--output", type=Path, default=Path("output"), help="the directory for results")
    add("--no-chart", action="store_true")
    return parser


def _select_rows(benchmark: Benchmark, args: argparse.Namespace) -> dict[Workload, list[str]]:
    """The chosen operations of each chosen workload."""
    if args.random:
        workloads = [
            w for name in args.family for w in draw_workloads(name, args.random, args.seed)
        ]
    else:
        workloads = [
            w for w in benchmark.workloads if w.tier in args.tier and w.family in args.family
        ]
    return {
        workload: operations
        for workload in map(benchmark.adapt, workloads)
        if args.workload.search(workload.name)
        and (operations := [name for name in workload.operations if name in args.operation])
    }


def _measure_rows(
    benchmark: Benchmark,
    selection: dict[Workload, list[str]],
    hardware: str,
    args: argparse.Namespace,
) -> list[Row]:
    # Peer times outlive filtered and interrupted runs, and are never used on other hardware.
    peer_times_path = args.output / "peer-times.json"
    stored = json.loads(peer_times_path.read_text()) if peer_times_path.exists() else {}
    saved = stored.setdefault(hardware, {})
    forced = {name: getattr(args, name) for name in ("backend", "algorithm") if getattr(args, name)}
    rows = []
    for workload, operations in selection.items():
        arrays = benchmark.arrays(workload)
        for operation in operations:
            key = f"{workload.name} {operation}"
            reused = saved.get(key) if args.reuse_peers else None
            try:
                row = measure(
                    benchmark,
                    workload,
                    operation,
                    arrays,
                    saved_peers=reused,
                    rounds=args.rounds,
                    **forced,
                )
            except cd.BackendError as refusal:
                if not forced:
                    raise
                print(f"left out {key}: {refusal}", file=sys.stderr)
                continue
            print("  ".join(format_cells(row)), file=sys.stderr)
            rows.append(row)
            # Keeping the best, a run on a busy machine cannot inflate later ratios.
            earlier = saved.get(key, {})
            saved[key] = {name: min(t, earlier.get(name, t)) for name, t in row.peers.items()}
            peer_times_path.write_text(json.dumps(stored, indent=1))
    if not rows:
        raise SystemExit("the forced backend or algorithm ran no row")
    return rows
