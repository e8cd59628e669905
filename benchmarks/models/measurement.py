"""Checking and timing the implementations of one model, and the table of the results."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import geometric_mean, median
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.reporting import format_milliseconds, format_table
from convdispatch.cli.timing import time_interleaved

from .implementations import Call, make_inference_factories, make_training_calls
from .networks import NETWORKS

TASKS = ("training", "inference-1", "inference-8")
#: The largest relative error, in the 2-norm, of the output and of all gradients together. Rounding
#: flips some ReLUs and maxima, so the gradients of PyTorch's two layouts also differ by percents.
OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 0.1


class Row(NamedTuple):
    """`seconds` has the best time of each implementation, over its layouts."""

    model: str
    task: str
    batch: int
    seconds: dict[str, float]

    def get_speedup(self, implementation: str) -> float:
        return self.seconds["PyTorch"] / self.seconds[implementation]


def get_relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    differences = [torch.dist(a, e) for a, e in zip(actual, expected, strict=True)]
    return float(torch.stack(differences).norm() / torch.stack([e.norm() for e in expected]).norm())


def check_results(calls: dict[str, Call]) -> None:
    """Run each call once, which also warms it up, and compare it with PyTorch in its layout."""
    results = {name: call() for name, call in calls.items()}
    for name, actual in results.items():
        expected = results[f"PyTorch, {name.partition(', ')[2] or 'channels last'}"]
        for part, tolerance in ((slice(1), OUTPUT_TOLERANCE), (slice(1, None), GRADIENT_TOLERANCE)):
            error = get_relative_error(actual[part], expected[part]) if expected[part] else 0
            if not error <= tolerance:
                raise AssertionError(f"{name} has a relative error of {error:.2g} > {tolerance}")


def time_calls(calls: dict[str, Call], rounds: int) -> dict[str, float]:
    """After the first round, each implementation continues only in its faster layout."""
    check_results(calls)
    first = time_interleaved(calls, rounds=1)
    best_names = {name.split(",")[0]: name for name in sorted(first, key=first.get, reverse=True)}
    later = time_interleaved({name: calls[name] for name in best_names.values()}, rounds=rounds - 1)
    return {label: min(first[name], later[name]) for label, name in best_names.items()}


def measure_model(name: str, tasks: list[str], peers: list[str], rounds: int) -> Iterator[Row]:
    network = NETWORKS[name]
    model = network.make_model()
    if "training" in tasks:
        x = network.make_input(network.training_batch)
        yield Row(
            name, "training", len(x), time_calls(make_training_calls(model, x, peers), rounds)
        )
    if batches := [int(task.removeprefix("inference-")) for task in tasks if task != "training"]:
        factories = make_inference_factories(model, network.make_input(2), peers)
        for batch in batches:
            x = network.make_input(batch)
            calls = {label: make_call(x) for label, make_call in factories.items()}
            yield Row(name, "inference", batch, time_calls(calls, rounds))
    torch.compiler.reset()


def format_cells(row: Row, implementations: list[str]) -> list[str]:
    times = (
        f"{format_milliseconds(row.seconds[name])} ({row.get_speedup(name):.2f}x)"
        if name in row.seconds
        else ""
        for name in implementations
    )
    return [
        row.model,
        row.task,
        str(row.batch),
        format_milliseconds(row.seconds["PyTorch"]),
        *times,
    ]


def format_report(rows: list[Row], implementations: list[str]) -> str:
    """The summary of speedups over eager PyTorch, and then every row."""
    summary = []
    for task in dict.fromkeys(row.task for row in rows):
        for name in implementations:
            if ratios := [
                r.get_speedup(name) for r in rows if r.task == task and name in r.seconds
            ]:
                statistics = geometric_mean(ratios), median(ratios), min(ratios)
                summary.append([task, name, *(f"{value:.2f}x" for value in statistics)])
    header = ["model", "task", "batch", *(f"{name}, ms" for name in ("PyTorch", *implementations))]
    return "\n\n".join(
        [
            format_table(["task", "implementation", "geometric mean", "median", "worst"], summary),
            format_table(header, [format_cells(row, implementations) for row in rows]),
        ]
    )
