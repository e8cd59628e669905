"""A layer's result and both gradients under `jax.jit`, against `lax` in its own layout."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import convdispatch as cd
from convdispatch.cli.timing import time_interleaved

from .reporting import (
    describe_cpu,
    format_milliseconds,
    format_provenance,
    format_table,
    get_versions,
)
from .scoreboard.measurement import PEER_TOLERANCES
from .scoreboard.peers.jax_peers import get_kernel_axes, jit_call, make_forward
from .workload import Convolution, get_relative_error

LAYERS = [
    Convolution("dense", 8, 64, 64, (56, 56), 3),
    Convolution("dense", 8, 128, 128, (28, 28), 3),
    Convolution("dense", 8, 256, 256, (14, 14), 3),
    Convolution("dense", 8, 48, 128, (27, 27), 5),
    Convolution("local", 32, 16, 16, (32, 32), 3, sharing="local"),
    Convolution("local", 8, 12, 12, (40, 40), 5, sharing="local"),
]


def _make_step(forward: Callable[..., Any], x: Any, w: Any, grad: Any) -> Callable[[], Any]:
    def step(x: Any, w: Any, grad: Any) -> Any:
        y, pull_back = jax.vjp(forward, x, w)
        return y, *pull_back(grad)

    return jit_call(step, *map(jnp.asarray, (x, w, grad)))


def measure_layer(layer: Convolution) -> dict[str, float]:
    """Both sides get channels-last images, and the kernel in their own layout."""
    arrays, kernel_axes = layer.make_arrays(), get_kernel_axes(layer)
    x, grad = (np.moveaxis(arrays[name], 1, -1) for name in ("x", "grad"))
    ours = _make_step(partial(cd.conv, **layer.options, channels_last=True), x, arrays["w"], grad)
    theirs = _make_step(make_forward(layer), x, arrays["w"].transpose(kernel_axes), grad)
    y, dx, dw = ours()
    for result, expected in zip((y, dx, dw.transpose(kernel_axes)), theirs(), strict=True):
        if not get_relative_error(result, expected) <= PEER_TOLERANCES[layer.dtype]:
            raise ArithmeticError(f"lax and convdispatch disagree on {layer.name}")
    return time_interleaved({"ours": ours, "lax": theirs})


def main() -> None:
    lines, speedups = [], {}
    for layer in LAYERS:
        ours, theirs = measure_layer(layer).values()
        speedups.setdefault(layer.family, []).append(theirs / ours)
        lines.append(
            [layer.name, *map(format_milliseconds, (ours, theirs)), f"{theirs / ours:.1f}x"]
        )
    for family, ratios in speedups.items():
        lines.append([f"{family}, geometric mean", "", "", f"**{geometric_mean(ratios):.1f}x**"])
    print(format_table(["layer", "ours, ms", "lax, ms", "speed-up"], lines), end="\n\n")
    print(
        format_provenance("python -m benchmarks.jax_layers", describe_cpu(), get_versions(["jax"]))
    )


if __name__ == "__main__":
    main()
