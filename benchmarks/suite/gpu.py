"""Time and error on CuPy arrays. Only `make asv-gpu` runs these, as they need a device."""

from __future__ import annotations

import os
from itertools import product
from typing import Any

from benchmarks.suite import operations
from benchmarks.table import WORKLOADS, get_one_per_family
from benchmarks.workload import get_relative_error

# Asking CuPy instead would start CUDA in a process that asv goes on to fork.
IS_ENABLED = bool(os.environ.get("CONVDISPATCH_ASV_GPU"))

ALGORITHMS = [
    f"cupy/{name}" for name in ("direct", "gemm", "depthwise", "local", "winograd", "fft", "pool")
]


def list_skipped(params: tuple[list[str], list[str]]) -> list[tuple[str, str]]:
    return operations.list_skipped(params) if IS_ENABLED else list(product(*params))


class OnDevice(operations.Case):
    def operands(self) -> dict[str, Any]:
        import cupy

        self.device = cupy.cuda.Device()
        return {name: cupy.asarray(array) for name, array in super().operands().items()}

    def call_and_wait(self) -> None:
        """A call returns once its kernels are queued, so the clock must wait for them."""
        self.call()
        self.device.synchronize()

    warm_up = call_and_wait


class Automatic(OnDevice):
    """The default call, on the whole table."""

    param_names = ("case",)
    params = (operations.list_cases(WORKLOADS),)
    skip_params = [] if IS_ENABLED else list(product(*params))

    def time_call(self, case: str) -> None:
        self.call_and_wait()


class Forced(OnDevice):
    """Every algorithm, on a large workload of each family."""

    params = (operations.list_cases(get_one_per_family("headline")), ALGORITHMS)
    skip_params = list_skipped(params)

    def time_call(self, case: str, algorithm: str) -> None:
        self.call_and_wait()


class Accuracy(OnDevice):
    params = (operations.list_cases(get_one_per_family("small")), ALGORITHMS)
    skip_params = list_skipped(params)
    unit = "relative error"

    def track_error(self, case: str, algorithm: str) -> float:
        exact = self.workload.compute_exact(self.operation, self.workload.make_arrays())
        return get_relative_error(self.call().get(), exact)
