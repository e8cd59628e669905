"""Fitting the network: its initial weights, batches of random crops, and Adam."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod, sqrt
from typing import Any

import numpy as np
from numpy.random import Generator
from tqdm import trange

from ..backend import Array, Shape
from ._network import Network, Weights

_BETAS = 0.9, 0.99
_WARMUP_FRACTION = 0.05


def initialize_weights(rng: Generator, U_shape: Shape, V_shape: Shape) -> Weights:
    classes, hidden, *context = V_shape

    def kernel(shape: Shape, gain: float) -> Array:
        return rng.standard_normal(shape, np.float32) * (gain / sqrt(prod(shape[1:])))

    U = kernel(U_shape, 1.0)
    if prod(U_shape[2:]) > 1:
        # Brightness would dominate texture, so most filters start with zero mean.
        zero_mean = U[hidden // 4 :]
        zero_mean -= zero_mean.mean(axis=tuple(range(2, U.ndim)), keepdims=True)
    V, W = kernel(V_shape, 0.1), kernel((hidden, classes, *context), 0.5)
    return Weights(U, V, W, np.zeros(hidden, np.float32), np.zeros(classes, np.float32))


def iter_crops(rng: Generator, is_labelled: Array, size: int) -> Iterator[tuple[int, Any]]:
    """Endless random images and regions, each around a labelled pixel however few those are."""
    counts = np.count_nonzero(is_labelled, axis=-1)
    totals = np.cumsum(counts)
    while True:
        pixel_index = rng.integers(totals[-1])
        row = np.searchsorted(totals, pixel_index, side="right")
        image, *pixel = np.unravel_index(row, counts.shape)
        pixel.append(np.flatnonzero(is_labelled[image, *pixel])[pixel_index - totals[row]])
        starts = [
            np.clip(index - rng.integers(size), 0, max(n - size, 0))
            for index, n in zip(pixel, is_labelled.shape[1:], strict=True)
        ]
        yield int(image), tuple(slice(start, start + size) for start in starts)


def train(
    network: Network,
    weights: Weights,
    batches: Iterator[tuple[Array, Array]],
    updates: int,
    learning_rate: float,
    verbose: bool,
) -> list[float]:
    """Change `weights` in place by Adam, and return each update's loss."""
    means, squares = ([np.zeros_like(array) for array in weights] for _ in range(2))
    # Adam moves all entries alike, so a kernel with more of them per output needs smaller steps.
    gains = [min(1, 5 / sqrt(array[0].size)) for array in weights]
    losses = []
    progress = trange(1, updates + 1, disable=not verbose, unit="update")
    for update in progress:
        loss, gradients = network.compute_loss_and_gradients(weights, *next(batches))
        if not np.isfinite(loss):
            raise FloatingPointError(f"training diverged; lower learning_rate ({learning_rate})")
        rate = learning_rate * min(
            update / (_WARMUP_FRACTION * updates), 1 - (update - 1) / updates
        )
        rate *= sqrt(1 - _BETAS[1] ** update) / (1 - _BETAS[0] ** update)
        for array, gradient, mean, square, gain in zip(
            weights, gradients, means, squares, gains, strict=True
        ):
            mean += (1 - _BETAS[0]) * (gradient - mean)
            square += (1 - _BETAS[1]) * (gradient**2 - square)
            array -= rate * gain * mean / (np.sqrt(square) + 1e-8)
        losses.append(loss)
        progress.set_postfix_str(f"loss {np.mean(losses[-20:]):.3f}", refresh=False)
    return losses
