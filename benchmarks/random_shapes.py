"""Fresh shapes from each family, to show that algorithms were tuned and not the table."""

from __future__ import annotations

from collections.abc import Callable
from math import exp, log, prod
from random import Random
from typing import Any

from .workload import Convolution, Shape, Workload

# Big enough to time the algorithm and not the call; small enough for a quick run.
MULTIPLY_ADDS = range(10**7, 2 * 10**9)
MAX_ELEMENTS = 12 * 10**6


def draw_workloads(family: str, count: int, seed: int) -> list[Workload]:
    """The first `count` shapes of `family` for this seed; none if it has no entry in `DRAWS`."""
    rng = Random(f"{family} {seed}")
    workloads: list[Workload] = []
    while family in DRAWS and len(workloads) < count:
        workload = DRAWS[family](rng)
        if _is_moderate(workload):
            workloads.append(workload)
    return workloads


def _is_moderate(workload: Workload) -> bool:
    if max(map(prod, workload.shapes.values())) > MAX_ELEMENTS:
        return False
    if not isinstance(workload, Convolution):
        return True
    window = workload.in_channels // workload.groups * prod(workload.kernel_size)
    return prod(workload.shapes["grad"]) * window in MULTIPLY_ADDS


def _draw_log_uniform(rng: Random, low: int, high: int) -> int:
    """Uniform in the logarithm."""
    return round(exp(rng.uniform(log(low), log(high))))


def _draw_size(rng: Random, rank: int, low: int, high: int) -> Shape:
    side = _draw_log_uniform(rng, low, high)
    return tuple(max(low, round(side * rng.uniform(0.75, 1.25))) for _ in range(rank))


def _draw_layer(
    rng: Random, family: str, channels: tuple[int, int], size: Shape, kernel: int, **options: Any
) -> Convolution:
    batch = rng.choice([1, 1, 2, 3, 5, 8, 13, 32])
    return Convolution(family, batch, *channels, size, kernel, **options, tier="random")


def _draw_channels(rng: Random, low: int, high: int) -> tuple[int, int]:
    inputs = _draw_log_uniform(rng, low, high)
    return inputs, _draw_log_uniform(rng, max(low, inputs // 2), min(high, inputs * 2))


def _draw_dense(rng: Random) -> Convolution:
    size = _draw_size(rng, 3, 10, 40) if rng.random() < 0.2 else _draw_size(rng, 2, 7, 128)
    dtype = "float64" if rng.random() < 0.2 else "float32"
    return _draw_layer(rng, "dense", _draw_channels(rng, 24, 512), size, 3, dtype=dtype)


def _draw_large_kernel(rng: Random) -> Convolution:
    if rng.random() < 0.4:
        size, kernel = _draw_size(rng, 1, 2000, 20000), _draw_log_uniform(rng, 31, 257) | 1
    else:
        size, kernel = _draw_size(rng, 2, 20, 96), rng.choice([5, 5, 7, 9, 11])
    return _draw_layer(rng, "large-kernel", _draw_channels(rng, 8, 128), size, kernel)


def _draw_grouped(rng: Random) -> Convolution:
    if rng.random() < 0.7:
        width, groups, kernel = 1, _draw_log_uniform(rng, 24, 400), rng.choice([3, 3, 5, 7, 13, 21])
    else:
        width, groups, kernel = rng.randint(2, 8), _draw_log_uniform(rng, 8, 48), 3
    channels, size = (width * groups, width * groups), _draw_size(rng, 2, 14, 112)
    stride = rng.choice([1, 1, 1, 2])
    return _draw_layer(rng, "grouped", channels, size, kernel, stride=stride, groups=groups)


def _draw_few_channels(rng: Random) -> Convolution:
    few, many = rng.randint(1, 4), _draw_log_uniform(rng, 4, 96)
    channels, stride = rng.choice([((few, many), 1), ((few, many), 2), ((many, few), 1)])
    size, kernel = _draw_size(rng, 2, 28, 300), rng.choice([3, 5, 7])
    return _draw_layer(rng, "few-channels", channels, size, kernel, stride=stride)


def _draw_pointwise_strided(rng: Random) -> Convolution:
    rank, kernel, stride = rng.choice([(2, 1, 1), (2, 3, 2), (1, 3, 1)])
    size = _draw_size(rng, 2, 14, 96) if rank == 2 else _draw_size(rng, 1, 300, 4000)
    return _draw_layer(
        rng, "pointwise-strided", _draw_channels(rng, 32, 512), size, kernel, stride=stride
    )


def _draw_local(rng: Random) -> Convolution:
    size, kernel = _draw_size(rng, 2, 16, 64), rng.choice([3, 5, 7, 9])
    return _draw_layer(rng, "local", _draw_channels(rng, 4, 32), size, kernel, sharing="local")


def _draw_tiled(rng: Random) -> Convolution:
    size, tiles = _draw_size(rng, 2, 20, 96), rng.choice([2, 2, 3, 4])
    return _draw_layer(
        rng, "tiled", _draw_channels(rng, 16, 128), size, 3, sharing="tiled", tiles=tiles
    )


DRAWS: dict[str, Callable[[Random], Workload]] = {
    "dense": _draw_dense,
    "large-kernel": _draw_large_kernel,
    "grouped": _draw_grouped,
    "few-channels": _draw_few_channels,
    "pointwise-strided": _draw_pointwise_strided,
    "local": _draw_local,
    "tiled": _draw_tiled,
}
