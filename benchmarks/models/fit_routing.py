"""`python -m benchmarks.models.fit_routing`: refit the rates by which `convert` and `freeze` route.

Random layers are timed on both sides. PyTorch's time is then expressed in the units of our own
estimate, so that the fit also absorbs that estimate's bias. Refit after changing a kernel.
On a shared machine, set OMP_PROC_BIND=true, so that two threads never share a core.
"""

from __future__ import annotations

import argparse
import json
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import least_squares, nnls

from benchmarks.reporting import format_table
from convdispatch._frontend.call import resolve
from convdispatch.adapters.torch import Call, Settings, apply_operator, get_gradients
from convdispatch.adapters.torch._threads import run_on_threads
from convdispatch.cli.timing import time_wall_clock
from convdispatch.torch import _cost_model, _pytorch_rates
from convdispatch.torch._freezing.layers import FrozenConvolution
from convdispatch.torch._freezing.workspace import Workspace
from convdispatch.torch._routing import Geometry, as_contiguous

KINDS = ("pointwise", "dense", "narrow", "grouped", "depthwise", "linear")
CHANNEL_COUNTS = (16, 24, 32, 48, 64, 96, 128, 144, 192, 256, 320, 384, 512, 672, 768, 1024, 2048)
MAX_MULTIPLY_ADDS, MAX_ELEMENTS = 6e8, 5e6
#: What a routed layer's Python code adds to a call on convdispatch.
ROUTING_SECONDS = 1e-5


class Sample(NamedTuple):
    key: str
    work: tuple[float, ...]
    estimated_seconds: float
    own_seconds: float
    pytorch_seconds: float


def draw_layer(kind: str, rng: random.Random) -> tuple[tuple[int, ...], tuple[int, ...], Geometry]:
    """The shapes of an input and a weight, and their geometry."""
    while True:
        inputs, outputs = rng.choices(CHANNEL_COUNTS, k=2)
        groups, taps, stride = 1, rng.choice([3, 3, 3, 5, 7]), rng.choice([1, 1, 1, 2])
        if kind in ("pointwise", "linear"):
            taps, stride = 1, 1 if kind == "linear" else rng.choice([1] * 7 + [2])
        elif kind == "narrow":
            inputs, outputs = rng.choice([1, 3, 3]), rng.choice(CHANNEL_COUNTS[:6])
        elif kind != "dense":
            outputs, groups = (
                inputs,
                inputs // (1 if kind == "depthwise" else rng.choice([4, 8, 16])),
            )
        sizes = (32, 64, 128, 224) if kind == "narrow" else (7, 10, 14, 20, 28, 56, 112)
        size = rng.choice((1, 1, *sizes) if taps == 1 else sizes)
        x_shape = rng.choice([1, 1, 4, 8, 16]), inputs, size, size
        weight_shape = outputs, inputs // groups, taps, taps
        positions = x_shape[0] * size**2
        if (
            inputs % groups == 0
            and 3e5 < positions * prod(weight_shape) / stride**2 < MAX_MULTIPLY_ADDS
            and max(positions * inputs, positions * outputs, prod(weight_shape)) < MAX_ELEMENTS
        ):
            padding = (taps // 2,) * 2
            return (
                x_shape,
                weight_shape,
                Geometry((stride,) * 2, padding, (1, 1), False, (0, 0), groups),
            )


def time_pair(*calls: Callable[[], object]) -> list[float]:
    times = [[], []]
    for _ in range(3):
        for call, results in zip(calls, times, strict=True):
            results.append(time_wall_clock(call))
    return [min(results) for results in times]


def measure_layer(kind: str, has_channels_last: bool, rng: random.Random) -> Iterator[Sample]:
    x_shape, weight_shape, geometry = draw_layer(kind, rng)
    x, weight = (as_contiguous(torch.rand(s), has_channels_last) for s in (x_shape, weight_shape))
    grad = torch.convolution(x, weight, None, *geometry)
    settings = Settings.freeze(geometry.as_options(), "numba")
    call = Call("conv", x, weight, None, None, settings)

    def run_forward() -> object:
        return torch.convolution(x, weight, None, *geometry)

    def run_backward(*mask: bool) -> object:
        return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, [*mask, False])

    # A frozen layer usually has an activation, and writes to a buffer that it reuses.
    frozen, workspace = FrozenConvolution(weight, torch.rand(len(weight)), geometry), Workspace()
    frozen.activation, frozen.slot = "relu", 0
    run_frozen = partial(run_on_threads, frozen._bind_algorithm(x), x, workspace)
    pairs = {"prepared": (run_frozen, partial(frozen._run_pytorch, x))}
    if kind == "linear":
        operands = x.movedim(1, -1), weight.flatten(1), frozen.bias
        pairs = {"linear": (run_frozen, lambda: torch.nn.functional.linear(*operands).relu_())}
    else:
        pairs["forward"] = lambda: apply_operator(call), run_forward
        pairs["input_grad"] = (
            lambda: get_gradients(call, grad, (x_shape, None, None)),
            lambda: run_backward(True, False),
        )
        pairs["kernel_grad"] = (
            lambda: get_gradients(call, grad, (None, weight_shape, None)),
            lambda: run_backward(False, True),
        )
    shapes, dtypes = (x_shape, weight_shape, None), (np.dtype(np.float32),) * 2
    problem = resolve("conv", shapes, dtypes, None, settings.options).problem
    for usage, calls in pairs.items():
        operation = usage if usage.endswith("_grad") else "forward"
        variant = replace(problem, operation=operation, channels_last=has_channels_last)
        key, work = _cost_model.get_rate_key(variant, usage), _cost_model.count_work(variant)
        yield Sample(key, work, _cost_model.estimate_own_seconds(variant), *time_pair(*calls))


def fit_rates(samples: list[Sample]) -> np.ndarray:
    """Microseconds for each unit of work, with outliers weighing little."""
    targets = [
        1e6 * s.estimated_seconds * s.pytorch_seconds / (s.own_seconds + ROUTING_SECONDS)
        for s in samples
    ]
    relative_work = np.array([s.work for s in samples]) / np.array(targets)[:, None]
    start = nnls(relative_work, np.ones(len(samples)))[0] + 1e-3
    return least_squares(
        lambda rates: np.log(relative_work @ rates),
        start,
        bounds=(0, np.inf),
        loss="soft_l1",
        f_scale=0.2,
    ).x


def write_rates(samples: list[Sample]) -> None:
    """Rewrite the table, and print each class's speedup: always ours, as routed, and at best."""
    by_key, lines, rows = defaultdict(list), [], []
    for sample in samples:
        by_key[sample.key].append(sample)
    for key, members in sorted(by_key.items()):
        rates = fit_rates(members)
        lines.append(
            f'    "{key}": ({", ".join(f"{round(float(f'{r:.3g}'), 1):g}" for r in rates)}),\n'
        )
        ratios = np.array([s.pytorch_seconds / s.own_seconds for s in members])
        is_routed = [1e6 * s.estimated_seconds < rates @ s.work for s in members]
        routed = np.where(is_routed, ratios, 1)
        figures = *map(geometric_mean, (ratios, routed, np.maximum(ratios, 1))), routed.min()
        rows.append([key, str(len(members)), *(f"{figure:.2f}" for figure in figures)])
    path = Path(_pytorch_rates.__file__)
    path.write_text(path.read_text().partition("= {")[0] + "= {\n" + "".join(lines) + "}\n")
    print(format_table(["class", "layers", "ours", "routed", "best", "worst routed"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="how long to measure")
    parser.add_argument("--samples", type=Path, help="a file of measurements to extend")
    arguments = parser.parse_args()
    has_samples = arguments.samples and arguments.samples.exists()
    samples = [Sample(*s) for s in json.loads(arguments.samples.read_text())] if has_samples else []
    rng, deadline = random.Random(len(samples)), time.monotonic() + arguments.seconds
    while time.monotonic() < deadline:
        for kind in KINDS:
            for has_channels_last in (True, kind == "linear"):
                samples += measure_layer(kind, has_channels_last, rng)
    if arguments.samples:
        arguments.samples.write_text(json.dumps(samples))
    write_rates(samples)


if __name__ == "__main__":
    main()
