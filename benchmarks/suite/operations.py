"""Time, scratch memory and error, per workload, operation and algorithm."""

from __future__ import annotations

import tracemalloc
from contextlib import suppress
from itertools import product
from math import ceil
from typing import Any

import numpy as np

import convdispatch as cd
from benchmarks.table import BY_NAME, CPU_WORKLOADS, WORKLOADS, get_one_per_family
from benchmarks.variants import VARIANTS
from benchmarks.workload import Workload, force_algorithm, get_algorithm_label, get_relative_error

# Written out because asv numbers parameters once, and uses those numbers on every commit.
ALGORITHMS = [
    "numpy/im2col",
    "numpy/pool",
    "scipy/sparse",
    "numba/direct",
    "numba/winograd",
    "numba/fft",
    "numba/pool",
]

_WORKLOADS = BY_NAME | {variant.name: variant for variant in VARIANTS}


def list_cases(workloads: list[Workload], *, inference: bool = False) -> list[str]:
    """asv's parameter for each operation of each workload."""
    return [
        f"{workload.name} {operation}"
        for workload in workloads
        for operation in workload.operations
        if inference or operation != "inference"
    ]


def list_skipped(params: tuple[list[str], list[str]]) -> list[tuple[str, str]]:
    """The pairs whose algorithm is unavailable in the installed commit, or declines the case."""
    return [pair for pair in product(*params) if not _can_run(*pair)]


def _can_run(case: str, algorithm: str) -> bool:
    name, operation = case.split()
    workload = BY_NAME[name]
    if algorithm == "scipy/sparse" and workload.tier != "small":
        return False  # Its matrix would take gigabytes.
    arrays = {name: np.empty(shape, workload.dtype) for name, shape in workload.shapes.items()}
    try:
        return (
            get_algorithm_label(workload.make_call(operation, arrays, **force_algorithm(algorithm)))
            == algorithm
        )
    except cd.BackendError:
        return False


# Numba's first use takes half a second. Spent here, it is inherited by every forked case.
with suppress(cd.BackendError):
    cd.conv(np.ones((1, 1, 8), np.float32), np.ones((1, 1, 3), np.float32), backend="numba")


class Case:
    """Sets up `call`, and runs it once."""

    param_names: tuple[str, ...] = ("case", "algorithm")
    timeout = 300  # The first use of an algorithm compiles it.
    rounds = 2
    repeat = (5, 200, 0.25)
    warmup_time = 0.02

    def setup(self, case: str, algorithm: str | None = None) -> None:
        if hasattr(self, "call"):
            return  # asv sets up again before every sample, but a process measures one case.
        name, self.operation = case.split()
        self.workload = _WORKLOADS[name]
        self.arrays = self.operands()
        forced = force_algorithm(algorithm) if algorithm else {}
        self.call = self.workload.make_call(self.operation, self.arrays, **forced)
        self.warm_up()

    def operands(self) -> dict[str, Any]:
        return self.workload.make_arrays()

    def warm_up(self) -> None:
        self.call()


class Automatic(Case):
    """The default call, on the whole table and on the variants."""

    param_names = ("case",)
    params = (list_cases(WORKLOADS + CPU_WORKLOADS + VARIANTS, inference=True),)

    def time_call(self, case: str) -> None:
        self.call()


class Forced(Case):
    """Every algorithm, on a large workload of each family and on one small workload."""

    params = (
        list_cases(get_one_per_family("small")[:1] + get_one_per_family("headline")),
        ALGORITHMS,
    )
    skip_params = list_skipped(params)

    def time_call(self, case: str, algorithm: str) -> None:
        self.call()


class Accuracy(Case):
    params = (list_cases(get_one_per_family("small")), ALGORITHMS)
    skip_params = list_skipped(params)
    unit = "relative error"

    def track_error(self, case: str, algorithm: str) -> float:
        return get_relative_error(
            self.call(), self.workload.compute_exact(self.operation, self.arrays)
        )


class Scratch(Case):
    params = (list_cases(get_one_per_family("headline")), ALGORITHMS)
    skip_params = list_skipped(params)
    unit = "MiB"

    def warm_up(self) -> None:
        tracemalloc.start()
        self.call()

    def teardown(self, case: str, algorithm: str) -> None:
        tracemalloc.stop()

    def track_scratch(self, case: str, algorithm: str) -> int:
        """Arrays kept from the first call, plus the next call's peak, less its result."""
        arrays_only = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        cached_bytes = sum(
            trace.size for trace in tracemalloc.take_snapshot().filter_traces([arrays_only]).traces
        )
        tracemalloc.clear_traces()
        result = self.call()
        _, peak = tracemalloc.get_traced_memory()
        return max(1, ceil((cached_bytes + peak - result.nbytes) / 2**20))
