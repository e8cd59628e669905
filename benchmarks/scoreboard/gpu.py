"""Time convdispatch on an NVIDIA GPU against cuDNN and CuPy's filters, and time every algorithm.

A row that fails is reported and skipped. The results are rewritten after each row.
"""

from __future__ import annotations

import argparse
import re
import shlex
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import torch

import convdispatch as cd
from convdispatch.cli.timing import Call
from convdispatch_cupy import backend

from ..reporting import format_table, get_versions
from ..table import WORKLOADS
from ..workload import Arrays, Convolution, Shape, Workload, get_relative_error
from .measurement import Benchmark, Peer, Row, get_tolerance, measure
from .peers import torch_peers
from .report import Report, format_cells

BATCH = 64
#: An algorithm whose estimate is longer than this is not timed.
MAX_ESTIMATED_SECONDS = 0.1

TARGETS = {
    "dense": 2.0,
    "pointwise-strided": 2.0,
    "float64": 1.5,
    "float16": 0.7,
    "large-kernel": 3.0,
    "grouped": 2.0,
    "few-channels": 2.0,
    "tiled": 2.0,
    "local": 5.0,
    "filter": 2.0,
    "pooling": 1.0,
}


@dataclass(frozen=True)
class Filter(Workload):
    """One image and a kernel that is not separable."""

    operations = ("correlate",)

    size: Shape
    kernel: int

    @property
    def name(self) -> str:
        return f"{'x'.join(map(str, self.size))}-k{self.kernel}"

    @property
    def shapes(self) -> dict[str, Shape]:
        return {"image": self.size, "kernel": (self.kernel,) * len(self.size)}

    def make_call(self, operation: str, arrays: Arrays, **options: Any) -> partial[Any]:
        return partial(cd.correlate, *arrays.values(), padding_mode="zeros", **options)


def adapt_workload(workload: Workload) -> Workload:
    """A batch that fills a GPU. Each dtype but float32 is a family of its own here."""
    family = workload.family if workload.dtype == "float32" else workload.dtype
    return replace(workload, family=family, batch=BATCH)


GPU_WORKLOADS = (
    *WORKLOADS,
    Convolution("dense", 1, 64, 64, (56, 56), 3, dtype="float16"),
    Convolution("dense", 1, 256, 256, (14, 14), 3, dtype="float16"),
    Convolution("grouped", 1, 96, 96, (56, 56), 7, groups=96, dtype="float16"),
    *(Filter("filter", 1, (4096, 4096), kernel) for kernel in (3, 7, 15, 31, 101)),
    Filter("filter", 1, (256, 256, 256), 5),
    Filter("filter", 1, (1 << 24,), 1025),
)


def make_device_arrays(workload: Workload) -> Arrays:
    rng, shapes = cupy.random.default_rng(0), workload.shapes.items()
    return {name: rng.standard_normal(shape).astype(workload.dtype) for name, shape in shapes}


def iter_peers(workload: Workload, operation: str, arrays: Arrays) -> Iterator[Peer]:
    """cuDNN at its best, but without TF32, so that both sides have the same accuracy."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    if not isinstance(workload, Filter):
        yield from torch_peers.iter_peers(workload, operation, arrays)
        return
    from cupyx.scipy import ndimage, signal

    image, kernel = arrays.values()
    if kernel.size < 2000:  # Beyond that it is many times slower than the FFT.
        yield Peer(
            "ndimage", partial(ndimage.correlate, image, kernel, mode="constant"), cupy.asarray
        )
    flipped = cupy.flip(kernel).copy()
    yield Peer("fftconvolve", partial(signal.fftconvolve, image, flipped, "same"), cupy.asarray)


def time_with_events(call: Call) -> float:
    """Seconds between two events on the default stream, which CuPy and PyTorch both use."""
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    start.record()
    call()
    end.record()
    end.synchronize()
    return cupy.cuda.get_elapsed_time(start, end) / 1000


def time_fastest(call: Call) -> float:
    return min(time_with_events(call) for _ in range(5))


def describe_gpu() -> str:
    name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["name"].decode()
    return f"{name}, CuPy {cupy.__version__}, cuDNN {torch.backends.cudnn.version()}"


GPU = Benchmark(
    name="scoreboard-gpu",
    hardware=describe_gpu,
    packages=("torch",),
    peers=iter_peers,
    targets=TARGETS,
    workloads=GPU_WORKLOADS,
    adapt=adapt_workload,
    arrays=make_device_arrays,
    adopt=lambda tensor: cupy.from_dlpack(tensor),
    exact_backend="cupy",
    keeps_inexact_peers=True,  # as cuDNN's fastest kernel gradients often are
    clock=time_with_events,
)


def iter_algorithm_cells(
    benchmark: Benchmark, workload: Workload, operation: str, arrays: Arrays
) -> Iterator[list[str]]:
    """Name, microseconds, estimate and error of each algorithm, and of cuDNN with TF32."""
    exact = workload.compute_exact(operation, arrays, benchmark.exact_backend)
    for algorithm in backend.algorithms:
        call = workload.make_call(operation, arrays, backend="cupy", algorithm=algorithm.name)
        try:
            estimate = algorithm.cost(cd.explain(call.func, *call.args, **call.keywords).problem)
        except cd.BackendError:
            continue
        if estimate < MAX_ESTIMATED_SECONDS:
            error = get_relative_error(call(), exact)
            verdict = "" if error <= get_tolerance(workload.dtype) else " WRONG"
            times = (f"{1e6 * seconds:.0f}" for seconds in (time_fastest(call), estimate))
            yield [algorithm.name, *times, f"{error:.0e}{verdict}"]
    if isinstance(workload, Convolution) and workload.dtype == "float32":
        peers = list(benchmark.peers(workload, operation, arrays))
        torch.backends.cudnn.allow_tf32 = True
        seconds, index = min((time_fastest(peer.call), i) for i, peer in enumerate(peers))
        result = peers[index].call()
        restore = peers[index].restore or (lambda tensor: tensor)
        error = get_relative_error(benchmark.adopt(restore(result)), exact)
        yield ["PyTorch with TF32", f"{1e6 * seconds:.0f}", "", f"{error:.0e}"]


def measure_host_times() -> str:
    """A table of the host's time for a call whose kernel is shorter than that."""
    x, w = cupy.ones((1, 4, 8, 8), "float32"), cupy.ones((4, 4, 3, 3), "float32")
    calls = {"cd.conv on CuPy arrays": partial(cd.conv, x, w, padding=1)}
    if torch.cuda.is_available():
        tensors = torch.from_dlpack(x), torch.from_dlpack(w)
        calls["cd.conv on tensors"] = partial(cd.conv, *tensors, padding=1)
        calls["torch.conv2d"] = partial(torch.conv2d, *tensors, padding=1)

    def time_burst(call: Call, call_count: int = 100) -> float:
        cupy.cuda.Device().synchronize()
        start = time.perf_counter()
        for _ in range(call_count):
            call()
        return (time.perf_counter() - start) / call_count

    rows = [
        [name, f"{1e6 * min(time_burst(c) for _ in range(10)):.1f}"] for name, c in calls.items()
    ]
    return format_table(["call", "host, µs"], rows)


def main(benchmark: Benchmark = GPU, argv: Sequence[str] | None = None) -> int:
    """The exit code is 1 if a row failed or an algorithm was inaccurate."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser("python -m benchmarks.scoreboard.gpu", description=__doc__)
    add = parser.add_argument
    add("-t", "--tier", nargs="+", choices=["headline", "odd", "small"], default=["headline"])
    add("-m", "--match", type=re.compile, default="", help="a regex for 'family name operation'")
    add("--rounds", type=int, default=2)
    add("--output", type=Path, default=Path("output"), help="the directory for results")
    args = parser.parse_args(argv)
    args.output.mkdir(parents=True, exist_ok=True)

    rows: list[Row] = []
    command, versions = (
        f"{parser.prog} {shlex.join(argv)}".strip(),
        get_versions(benchmark.packages),
    )
    report = Report(command, benchmark.hardware(), versions, dict(benchmark.targets), rows)
    algorithm_rows: list[list[str]] = []
    failures: list[str] = []
    host_table = ""

    def write_results() -> None:
        header = ["workload", "operation", "algorithm", "µs", "estimate, µs", "error"]
        parts = [report.to_markdown(), format_table(header, algorithm_rows)] if rows else []
        stem = args.output / benchmark.name
        stem.with_suffix(".md").write_text("\n\n".join([*parts, host_table, *failures]))
        report.save(stem.with_suffix(".json"))

    @contextmanager
    def record_step(label: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            failures.append(f"{label} failed:\n\n```\n{traceback.format_exc()}```")
            print(failures[-1], file=sys.stderr)
        write_results()

    with record_step("The host time"):
        host_table = measure_host_times()
    for workload in map(benchmark.adapt, benchmark.workloads):
        for operation in workload.operations:
            label = f"{workload.family} {workload.name} {operation}"
            is_timed = workload.tier in args.tier and operation not in ("inference", "bias_grad")
            if not (is_timed and args.match.search(label)):
                continue
            with record_step(label):
                arrays = benchmark.arrays(workload)
                rows.append(measure(benchmark, workload, operation, arrays, rounds=args.rounds))
                print("  ".join(format_cells(rows[-1])), file=sys.stderr)
                for cells in iter_algorithm_cells(benchmark, workload, operation, arrays):
                    algorithm_rows.append([workload.name, operation, *cells])
    print(report.format_summary(), host_table, sep="\n\n")
    is_wrong = any(cells[-1].endswith("WRONG") for cells in algorithm_rows)
    return int(bool(failures) or is_wrong or not all(row.is_accurate for row in rows))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("the peer is cuDNN, but this PyTorch finds no CUDA device")
    raise SystemExit(main())
