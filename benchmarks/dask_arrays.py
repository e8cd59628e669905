"""Convolve Dask arrays: a Zarr volume far larger than the workers' memory, and arrays in memory."""

from __future__ import annotations

import argparse
import itertools
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import zarr
from distributed import Client, LocalCluster

import convdispatch as cd
from convdispatch.cli.timing import time_interleaved

from .reporting import (
    describe_cpu,
    format_milliseconds,
    format_provenance,
    format_table,
    get_versions,
)
from .workload import get_relative_error

MIB = 2**20
TOLERANCE = 8e-6  # Both sides are float32, each within 4e-6 of the truth.

#: The shapes of `x`, its chunks and `w`.
IN_MEMORY = {
    "32 channels, 96³, 3³": ((1, 32, 96, 96, 96), (1, 32, 24, 48, 96), (32, 32, 3, 3, 3)),
    "128 images, 64 channels, 56², 3²": ((128, 64, 56, 56), (16, 64, 56, 56), (64, 64, 3, 3)),
    "16 channels, 1024 by 2048, 7²": ((1, 16, 1024, 2048), (1, 16, 512, 512), (16, 16, 7, 7)),
    "1 channel, 256³, 5³": ((1, 1, 256, 256, 256), (1, 1, 64, 128, 256), (1, 1, 5, 5, 5)),
}
OPERATIONS = ("forward", "input gradient", "kernel gradient")


def measure_in_memory(rounds: int) -> str:
    """Dask's threaded scheduler against the plain call, on as many threads, graph included."""
    rng, rows = np.random.default_rng(0), []
    for name, (shape, chunks, kernel_shape) in IN_MEMORY.items():
        x, w = (rng.standard_normal(s, np.float32) for s in (shape, kernel_shape))
        lazy = da.from_array(x, chunks=chunks, name=False)
        for operation in OPERATIONS:
            calls = {"plain": partial(_call_operation, operation, x, w)}
            calls |= {sink: partial(_run_on_chunks, sink, operation, lazy, w) for sink in SINKS}
            _require_close(calls["store"](), calls["plain"]())
            plain, *others = time_interleaved(calls, rounds=rounds).values()
            rows.append([name, operation, format_milliseconds(plain)])
            rows[-1] += [f"{seconds / plain:.2f}x" for seconds in others]
            print(*rows[-1], sep=", ", file=sys.stderr)
    return format_table(["layer", "operation", "plain, ms", *(f"`{sink}`" for sink in SINKS)], rows)


def _run_on_chunks(sink: str, operation: str, x: da.Array, w: np.ndarray) -> object:
    with dask.config.set(scheduler="threads", num_workers=cd.get_num_threads()):
        return SINKS[sink](_call_operation(operation, x, w))


def _store(lazy: da.Array) -> np.ndarray:
    result = np.empty(lazy.shape, lazy.dtype)
    da.store(lazy, result, lock=False)
    return result


SINKS = {"persist": da.Array.persist, "store": _store, "compute": da.Array.compute}


def _call_operation(operation: str, x: da.Array, w: np.ndarray) -> da.Array:
    """Every layer here keeps its shape, so `x` serves as the gradient too."""
    if operation == "forward":
        return cd.conv(x, w, padding="same")
    if operation == "input gradient":
        return cd.conv_input_grad(x, w, x.shape, padding="same")
    return cd.conv_kernel_grad(x, x, w.shape, padding="same")


def measure_zarr_to_zarr(side: int, chunk: int, workers: int, limit: int, directory: Path) -> str:
    """Filter a cube on disk with a 5 by 5 by 5 kernel, and check its corners and its centre."""
    source, target = directory / "volume.zarr", directory / "filtered.zarr"
    kernel = np.random.default_rng(0).standard_normal((5, 5, 5), np.float32)
    volume = da.random.default_rng(0).random((side,) * 3, np.float32, chunks=chunk) - 0.5
    stored = [
        zarr.create_array(
            path, shape=volume.shape, chunks=(chunk,) * 3, dtype="f4", compressors=None
        )
        for path in (source, target)
    ]
    da.store(volume, stored[0], lock=False)

    settings = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(directory)}
    settings["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers=workers, threads_per_worker=1, memory_limit=limit, **settings
        ) as cluster,
        Client(cluster) as client,
    ):
        before = client.run(_read_peak_memory)
        start = time.perf_counter()
        filtered = cd.correlate(da.from_zarr(source), kernel, padding_mode="reflect")
        da.store(filtered, stored[1], lock=False)
        seconds = time.perf_counter() - start
        peaks = client.run(_read_peak_memory)

    probe, margin = min(chunk + 8, side // 2), 2
    for corner in [*itertools.product((0, side - probe), repeat=3), ((side - probe) // 2,) * 3]:
        block = tuple(slice(i, i + probe) for i in corner)
        expected = cd.correlate(stored[0][block], kernel, padding_mode="reflect")
        inside = tuple(slice(margin * (i > 0), probe - margin * (i + probe < side)) for i in corner)
        _require_close(stored[1][block][inside], expected[inside])

    figures = {
        "volume": f"{side}³ float32 in {chunk}³ chunks, {volume.nbytes / MIB:.0f} MiB",
        "workers' memory limit": f"{workers} of {limit / MIB:.0f} MiB",
        "volume over total limit": f"{volume.nbytes / (workers * limit):.1f}x",
        "largest peak of a worker": f"{max(peaks.values()) / MIB:.0f} MiB",
        "workers lost": str(len(before.keys() - peaks.keys())),
        "time": f"{seconds:.1f} s",
    }
    return format_table(["what", "measured"], map(list, figures.items()))


def _read_peak_memory() -> int:
    """The most that this process has held. Linux only: `ru_maxrss` would count its parent's too."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _require_close(result: np.ndarray, expected: np.ndarray) -> None:
    if not (error := get_relative_error(result, expected)) <= TOLERANCE:
        raise ArithmeticError(f"a chunked result is {error:.1e} from the plain call's")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dask_arrays", description=__doc__)
    add = parser.add_argument
    add("part", choices=["zarr", "memory"])
    add("--rounds", type=int, default=3, help="for memory")
    add("--side", type=int, default=1024, help="of the cube; needs twice its size in TMPDIR")
    add("--chunk", type=int, default=128)
    add("--workers", type=int, default=2)
    add("--limit", type=int, default=512, help="each worker's memory, in MiB")
    args = parser.parse_args(argv)
    hardware = describe_cpu()  # Before a cluster sets OMP_NUM_THREADS in this process.
    if args.part == "memory":
        print(measure_in_memory(args.rounds))
    else:
        with tempfile.TemporaryDirectory() as directory:
            print(
                measure_zarr_to_zarr(
                    args.side, args.chunk, args.workers, args.limit * MIB, Path(directory)
                )
            )
    command = " ".join([parser.prog, *argv])
    print(
        f"\n{format_provenance(command, hardware, get_versions(['dask', 'distributed', 'zarr']))}"
    )


if __name__ == "__main__":
    main(sys.argv[1:])
