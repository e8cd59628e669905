"""The optimiser that the examples share."""

import numpy as np


def run_adam(weights, compute_gradients, updates, rate):
    """Change `weights` in place, along `gradients_of()`, at a rate that falls to zero."""
    means, squares = ([np.zeros_like(w) for w in weights] for _ in range(2))
    for t in range(1, updates + 1):
        step = rate * (1 - (t - 1) / updates) * (1 - 0.99**t) ** 0.5 / (1 - 0.9**t)
        for w, gradient, mean, square in zip(
            weights, compute_gradients(), means, squares, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            w -= step * mean / (np.sqrt(square) + 1e-8)
