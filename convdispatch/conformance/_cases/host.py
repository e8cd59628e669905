"""Repeatability, and safety under a host program's threads, forks and interrupts."""

from __future__ import annotations

import _thread
import hashlib
import multiprocessing
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import convdispatch as cd

from ..._core.threads import use_num_threads
from .._harness.arrays import draw_normal
from .._harness.call import OPERATIONS
from .._harness.case import Case, Declined, Target, require
from .._reference.layer import Shape

_CALLER_COUNT = 8
_TIMEOUT_SECONDS = 600  # Seconds before a child process counts as hung; it may have to compile.
_LAYERS: dict[str, tuple[Shape, Shape, int]] = {
    "dense": ((4, 24, 30, 34), (20, 24, 3, 3), 1),
    "depthwise": ((4, 24, 30, 34), (24, 1, 5, 5), 24),
    "long": ((2, 3, 3000), (4, 3, 65), 1),
}


def _hash_result(function: str, layer: str, target: Target, seed: int = 0) -> str:
    """A hash of one call's result."""
    rng = np.random.default_rng(seed)
    x_shape, w_shape, groups = _LAYERS[layer]
    x, w = draw_normal(rng, x_shape), draw_normal(rng, w_shape)
    grad = draw_normal(rng, (len(x), len(w), *x_shape[2:]))
    arguments = {
        "conv": (x, w),
        "conv_input_grad": (grad, w, x_shape),
        "conv_kernel_grad": (grad, x, w_shape),
    }[function]
    result = target(getattr(cd, function), *arguments, padding="same", groups=groups)
    return hashlib.sha256(result.tobytes()).hexdigest()


def _run_concurrently(digest: Callable[[int], str], seeds: list[int]) -> list[str]:
    barrier = threading.Barrier(len(seeds))

    def call(seed: int) -> str:
        barrier.wait()
        return digest(seed)

    with ThreadPoolExecutor(len(seeds)) as pool:
        return list(pool.map(call, seeds))


def _check_repeatability(function: str, layer: str, target: Target) -> None:
    first = _hash_result(function, layer, target)
    _hash_result(function, layer, target, seed=1)  # Leaves other values in any reused scratch.
    require(_hash_result(function, layer, target) == first, "the same call gave different bits")
    for count in (1, 2, 5):
        with use_num_threads(count):
            require(
                _hash_result(function, layer, target) == first, f"different bits on {count} threads"
            )


def _check_concurrent_calls(function: str, target: Target) -> None:
    digest, seeds = partial(_hash_result, function, "dense", target), list(range(_CALLER_COUNT))
    alone = [digest(seed) for seed in seeds]
    require(
        _run_concurrently(digest, seeds) == alone, "concurrent callers changed each other's results"
    )


def _check_fork(target: Target) -> None:
    if target.device != "cpu" or "fork" not in multiprocessing.get_all_start_methods():
        raise Declined("this device or system cannot fork")
    digest = partial(_hash_result, "conv", "dense", target)
    expected = digest()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(digest() != expected)
    )
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    child.join(_TIMEOUT_SECONDS / 10)
    code = child.exitcode
    child.kill()
    child.join()
    require(code is not None, "the forked child hung")
    require(code == 0, f"the forked child failed or gave different bits (exit code {code})")


def print_first_call_hashes(name: str, algorithm: str) -> None:
    """In a new process: print the hashes of simultaneous first calls, or why there are none."""
    try:
        digest = partial(_hash_result, "conv", "dense", Target(name, algorithm))
        print(*set(_run_concurrently(digest, [0] * _CALLER_COUNT)))
    except cd.BackendError as error:
        print("unavailable:", error)


def _check_new_process(missing: tuple[str, ...], target: Target) -> None:
    expected = _hash_result("conv", "dense", target)
    if not isinstance(target.backend, str):
        raise Declined("a new process can find installed backends only")
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({missing!r}))\n"
        f"from {__name__} import print_first_call_hashes\n"
        f"print_first_call_hashes({target.backend!r}, {target.algorithm!r})"
    )
    child = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=_TIMEOUT_SECONDS
    )
    require(child.returncode == 0, f"the new process failed: {child.stderr}")
    output = child.stdout.strip()
    names_missing_library = output.startswith("unavailable:") and any(
        f"import of {name} halted" in output for name in missing
    )
    require(
        output == expected or names_missing_library, f"a new process gave different bits: {output}"
    )


def _check_interrupt(x_shape: Shape, w_shape: Shape, target: Target) -> None:
    if threading.current_thread() is not threading.main_thread():
        raise Declined("only the main thread gets Ctrl-C")
    x, w = np.ones(x_shape, np.float32), np.ones(w_shape, np.float32)
    target(cd.conv, x[:, :, : w_shape[2]], w)  # Compiles.
    delay = 0.2
    timer = threading.Timer(delay, _thread.interrupt_main)
    start = time.perf_counter()
    try:
        timer.start()
        while True:
            target(cd.conv, x, w)
    except KeyboardInterrupt:
        wait = time.perf_counter() - start - delay
    finally:
        timer.cancel()
    require(wait <= 1, f"Ctrl-C took {wait:.1f} s")


def iter_cases(seed: int) -> Iterator[Case]:
    for function in OPERATIONS:
        for layer in _LAYERS:
            yield Case(
                "repeatability",
                f"{layer}/{function}",
                partial(_check_repeatability, function, layer),
                "large",
            )
        yield Case(
            "host", f"concurrent/{function}", partial(_check_concurrent_calls, function), "large"
        )
    yield Case("host", "fork", _check_fork, "large")
    yield Case("host", "first-calls", partial(_check_new_process, ()), "large")
    yield Case("host", "broken-libraries", partial(_check_new_process, ("numba", "cupy")), "large")
    for name, x, w in (
        ("large-image", (1, 128, 900, 900), (256, 128, 5, 5)),
        ("large-kernel", (1, 1, 100, 100, 100), (64, 1, 25, 25, 25)),
    ):
        yield Case("host", f"interrupt-{name}", partial(_check_interrupt, x, w), "huge")
