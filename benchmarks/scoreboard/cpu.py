"""The benchmarks on the CPU: against other libraries, our other algorithms and our plain call."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import convdispatch as cd

from ..reporting import describe_cpu
from ..table import CPU_WORKLOADS, OVERALL_TARGET, TARGETS, WORKLOADS
from ..variants import VARIANTS, Variant
from ..workload import Arrays, Workload, force_algorithm, list_algorithms
from .measurement import Benchmark, Peer


def _iter_library_peers(workload: Workload, operation: str, arrays: Arrays) -> Iterator[Peer]:
    # Imported late, so that a run on saved peer times starts at once.
    import torch

    from .peers import jax_peers, onnx_peers, torch_peers

    torch.set_num_threads(cd.get_num_threads())
    for library in (torch_peers, jax_peers, onnx_peers):
        yield from library.iter_peers(workload, operation, arrays)


def _iter_algorithms(workload: Workload, operation: str, arrays: Arrays) -> Iterator[Peer]:
    for label in list_algorithms("numpy", "numba"):  # The scipy backend is for checking only.
        with suppress(cd.BackendError):
            call = workload.make_call(operation, arrays, **force_algorithm(label))
            call()
            yield Peer(label, call)


def _iter_baselines(variant: Variant, operation: str, arrays: Arrays) -> Iterator[Peer]:
    yield Peer("baseline", variant.make_baseline_call(operation, arrays), restore=None)


CPU = Benchmark(
    name="scoreboard",
    hardware=describe_cpu,
    packages=("torch", "jax", "onnxruntime"),
    peers=_iter_library_peers,
    targets=TARGETS | {"all": OVERALL_TARGET},
    workloads=WORKLOADS + CPU_WORKLOADS,
)

#: The automatic choice against each of our algorithms. A ratio under 1 is a wrong choice.
ALGORITHM_CHOICE = replace(
    CPU, name="algorithms", packages=(), peers=_iter_algorithms, targets={}, workloads=WORKLOADS
)
VARIANT_COST = replace(ALGORITHM_CHOICE, name="variants", peers=_iter_baselines, workloads=VARIANTS)
