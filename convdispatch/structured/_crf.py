"""Mean-field inference in a local, contrast-sensitive Potts model."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import convdispatch as cd

from ..backend import Array, split_range
from ._inputs import as_count, as_images, as_positive
from ._network import softmax

#: The approximate limit on pairwise weights in memory. Larger images run in blocks of rows.
_MAX_WEIGHT_COUNT = 2**23

#: The colour affinity of two pixels across an infinitely sharp edge.
_MIN_AFFINITY = 0.02


def crf_refine(
    probabilities: Array,
    images: Array,
    *,
    iterations: int = 5,
    radius: int | None = None,
    strength: float = 8.0,
    contrast: float | None = None,
) -> Array:
    """Make neighbouring pixels agree on their class, unless the image has an edge between them.

    >>> image = np.repeat([0, 255], 4).reshape(1, 1, 8)
    >>> bright = np.array([0.1, 0.7, 0.2, 0.4, 0.6, 0.9, 0.3, 0.8])
    >>> crf_refine([[1 - bright, bright]], image).argmax(axis=1)
    array([[0, 0, 0, 0, 1, 1, 1, 1]])

    Each iteration sets `q[i]` in proportion to `p[i] * exp(sum over j of k[i, j] * q[j])`. The
    weight `k[i, j]` is a Gaussian of the two pixels' distance times a Gaussian of their difference
    in colour. It differs at each pixel, so the sum is a locally connected convolution.

    Args:
        probabilities: `(N, classes, *spatial)`, as from `RecurrentLabeler.predict_proba`.
        images: `(N, C, *spatial)`, in any units.
        iterations: The number of mean-field updates.
        radius: How far apart two pixels may be on each axis. By default 5, or 2 for volumes.
        strength: The sum of a pixel's weights where the image is flat: the most, in nats, that its
            neighbours can move it.
        contrast: The width of the colour Gaussian, in the image's units. By default, each image's
            root-mean-square difference between pixels that are `radius` apart.

    Returns:
        The refined probabilities; float32 unless they came as float64.
    """
    probabilities, images = as_images("probabilities", probabilities), as_images("images", images)
    if len(probabilities) != len(images) or probabilities.shape[2:] != images.shape[2:]:
        raise ValueError(
            f"probabilities has shape {probabilities.shape} and images {images.shape}, but they "
            "must be (N, classes, *spatial) and (N, channels, *spatial), alike in N and size"
        )
    if probabilities.min(initial=0) < 0 or not probabilities.any(axis=1).all():
        raise ValueError(
            "probabilities has negative values, or a pixel where all are 0; if these are scores "
            "or logarithms, apply a softmax first"
        )
    iterations = as_count("iterations", iterations, minimum=0)
    radius = as_count("radius", (5 if images.ndim < 5 else 2) if radius is None else radius)
    strength = as_positive("strength", strength, allow_zero=True)
    contrast = None if contrast is None else as_positive("contrast", contrast)

    refined = np.empty(probabilities.shape, "d" if probabilities.dtype.char == "d" else "f")
    for n, image in enumerate(images):
        colours = _normalize_contrast(image, radius, contrast).astype(refined.dtype)
        prior = probabilities[n].astype(refined.dtype)
        get_weights = partial(_compute_pairwise_weights, colours, radius, strength)
        refined[n] = _run_mean_field(prior / prior.sum(axis=0), get_weights, radius, iterations)
    return refined


def _run_mean_field(
    prior: Array, get_weights: Callable[[range], Array], radius: int, iterations: int
) -> Array:
    """Update all pixels `iterations` times, holding the weights of only a few blocks of rows.

    The iterations run as a wavefront, each one block behind the previous.
    """
    length, *others = prior.shape[1:]
    per_row = prod(others) * (2 * radius + 1) ** (prior.ndim - 1)
    row_blocks = split_range(
        length, max(_MAX_WEIGHT_COUNT // (per_row * max(iterations, 1)), radius)
    )
    get_weights = lru_cache(iterations + 1)(get_weights)
    unary, beliefs = np.log(np.maximum(prior, 1e-12)), np.stack([prior, prior])
    for wavefront in range(len(row_blocks) + iterations - 1):
        for iteration in range(
            max(wavefront - len(row_blocks) + 1, 0), min(wavefront + 1, iterations)
        ):
            rows = row_blocks[wavefront - iteration]
            scores = _compute_messages(beliefs[iteration % 2], get_weights(rows), rows, radius)
            scores += unary[:, rows.start : rows.stop]
            beliefs[1 - iteration % 2, :, rows.start : rows.stop] = softmax(scores[None])[0]
    return np.asarray(beliefs[iterations % 2])


def _normalize_contrast(image: Array, radius: int, contrast: float | None) -> Array:
    """The image, centred and in units of the colour Gaussian's width."""
    image = image - image.mean(dtype=np.float64)
    if contrast is None:
        squares = []
        for axis in range(1, image.ndim):
            lines = np.moveaxis(image, axis, 0)
            if offset := min(radius, len(lines) - 1):
                squares.append(np.square(lines[offset:] - lines[:-offset]).mean() * len(image))
        contrast = np.sqrt(np.mean(squares or 0.0)) or 1
    return image / contrast


def _compute_pairwise_weights(colours: Array, radius: int, strength: float, rows: range) -> Array:
    """The local kernel, `(1, rows, ..., 1, *window)`, for some rows of an image."""
    rank = colours.ndim - 1
    window = (2 * radius + 1,) * rank
    input_rows = np.arange(rows.start - radius, rows.stop + radius)
    # The colour outside the image is irrelevant, as the beliefs are padded with zeros.
    margins = [(0, 0), (0, 0), *[(radius, radius)] * (rank - 1)]
    centre: Any = [slice(radius, radius + 1)] * rank
    weights = np.zeros((len(rows), *colours.shape[2:], *window), colours.dtype)
    for channel in np.pad(colours.take(input_rows, axis=1, mode="clip"), margins):
        windows: Array = sliding_window_view(channel, window)
        differences = windows - windows[..., *centre]
        weights += np.square(differences, out=differences)
    weights *= -0.5
    np.exp(np.maximum(weights, -30, out=weights), out=weights)

    distances = np.square(np.indices(window) - radius).sum(axis=0)
    spatial_weights = np.exp(-distances / radius**2) * (distances > 0)
    weights += _MIN_AFFINITY
    weights *= (strength / (1 + _MIN_AFFINITY) * spatial_weights / spatial_weights.sum()).astype(
        colours.dtype
    )
    return np.expand_dims(weights, (0, rank + 1))


def _compute_messages(beliefs: Array, weights: Array, rows: range, radius: int) -> Array:
    """The mean-field messages to `rows`. The classes are the convolution's batch axis."""
    above, below = min(radius, rows.start), min(radius, beliefs.shape[1] - rows.stop)
    inputs = beliefs[:, None, rows.start - above : rows.stop + below]
    padding = [(radius - above, radius - below), *[(radius, radius)] * (beliefs.ndim - 2)]
    return np.asarray(cd.conv(inputs, weights, sharing="local", padding=padding))[:, 0]
