"""Refit the Numba backend's cost rates: time several configurations of many random layers.

`python -m benchmarks.fit_rates --shapes 20` prints the fields of `planning.cost_model.Rates`, and
how much slower than the fastest timed configuration the chosen one is, with the old and new rates.
"""

from __future__ import annotations

import argparse
import json
import time
from collections import defaultdict
from dataclasses import asdict, astuple
from pathlib import Path
from random import Random
from typing import Any
from unittest.mock import patch

import numpy as np
from scipy.optimize import least_squares

import convdispatch as cd
from convdispatch.backend import Problem
from convdispatch_numba.algorithms import Winograd
from convdispatch_numba.convolution.executable import run_config
from convdispatch_numba.hardware import CYCLES_PER_SECOND
from convdispatch_numba.planning import channel_blocked
from convdispatch_numba.planning.config import Config
from convdispatch_numba.planning.cost_model import RATES
from convdispatch_numba.planning.search import iter_configs

from .random_shapes import DRAWS, draw_workloads
from .workload import TRAINING_OPERATIONS, Workload

_RELATIVE_STEP = 1e-7


def list_configs(problem: Problem) -> list[Config]:
    """With more block shapes and tilings than a call searches, so that poor ones are timed too."""
    cd.clear_caches()
    transforms = (None,) if Winograd().refusal(problem) else (None, "winograd", "fft")
    with patch.multiple(channel_blocked, _CANDIDATE_SHAPES=6, _START_BYTES=2e6, _PRUNE_RATIO=1.2):
        return [config for transform in transforms for config in iter_configs(problem, transform)]


def count_work(problem: Problem) -> dict[Config, dict[str, float]]:
    """Each configuration's units of work by rate: the derivatives of its linear estimate."""
    work: dict[Config, dict[str, float]] = {config: {} for config in list_configs(problem)}
    for name, rate in asdict(RATES).items():
        setattr(RATES, name, rate * (1 + _RELATIVE_STEP))
        for config, perturbed in zip(work, list_configs(problem), strict=True):
            increase = perturbed.estimated_cycles - config.estimated_cycles
            work[config][name] = increase / (rate * _RELATIVE_STEP)
        setattr(RATES, name, rate)
    return work


def time_configs(workload: Workload, operation: str, rng: Random) -> list[dict[str, Any]]:
    """The best estimate of each kind and a few others, interleaved so that they share noise."""
    call = workload.make_call(operation, workload.make_arrays())
    problem = cd.explain(call.func, *call.args, **call.keywords).problem
    work, kinds, selected = count_work(problem), defaultdict(list), []
    ranked = sorted(work, key=lambda config: config.estimated_cycles)
    for config in ranked:
        if config.estimated_cycles < 1.8 * ranked[0].estimated_cycles:
            traits = (getattr(config, name, None) for name in ("transform", "vectorize_groups"))
            kinds[type(config), *traits].append(config)
    for best, *others in kinds.values():
        selected += [best, *rng.sample(others, min(len(others), 3))]

    seconds = np.empty((6, len(selected)))
    for repeat, index in np.ndindex(seconds.shape):
        start = time.perf_counter()
        run_config(
            selected[index], *call.args[:2], np.empty(problem.shapes[2], problem.dtype), None
        )
        seconds[repeat, index] = time.perf_counter() - start
    return [{"work": work[c], "seconds": s} for c, s in zip(selected, seconds.min(0), strict=True)]


def fit_rates(cases: list[list[dict[str, Any]]]) -> None:
    rows = [row for case in cases for row in case]
    counts = np.array([[row["work"].get(kind, 0) for kind in asdict(RATES)] for row in rows])
    cycles = np.array([row["seconds"] for row in rows]) * CYCLES_PER_SECOND
    case_of = np.repeat(np.arange(len(cases)), [len(case) for case in cases])
    old = np.array(astuple(RATES), float)

    def compute_residuals(logs: Any) -> Any:
        """Errors within a case count most, since they change the choice. The rest regularises."""
        errors = np.log(counts @ (old * np.exp(logs)) / cycles)
        shared = (np.bincount(case_of, errors) / np.bincount(case_of))[case_of]
        return np.concatenate([errors - 0.7 * shared, 0.15 * logs])

    new = old * np.exp(least_squares(compute_residuals, 0 * old, loss="soft_l1", f_scale=0.1).x)
    for kind, rate in zip(asdict(RATES), new, strict=True):
        print(f"    {kind}: float = {float(f'{rate:.3g}')}")
    for name, rates in ("old", old), ("new", new):
        parts = [case_of == case for case in range(len(cases))]
        loss = np.array([cycles[p][(counts[p] @ rates).argmin()] / cycles[p].min() for p in parts])
        within = (loss < 1.15).mean()
        print(f"{name}: {loss.mean():.3f}x the best on average, {within:.0%} within 1.15x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=20, help="layers per family")
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--log", type=Path, default=Path("output/rates.jsonl"), help="adds to it")
    arguments = parser.parse_args()
    arguments.log.parent.mkdir(exist_ok=True)
    rng = Random(arguments.seed)
    with arguments.log.open("a") as log:
        for family in DRAWS:
            count = arguments.shapes * (3 if family == "dense" else 1)  # The most common layers.
            for workload in draw_workloads(family, count, arguments.seed):
                for operation in TRAINING_OPERATIONS:
                    print(json.dumps(time_configs(workload, operation, rng)), file=log)
    fit_rates([json.loads(line) for line in arguments.log.read_text().splitlines()])


if __name__ == "__main__":
    main()
