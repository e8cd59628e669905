"""The recurrent network of figure 9.17, forwards and backwards.

    drive       = max_pool(U * image + hidden_bias)
    hidden[t]   = relu(drive + W * (probabilities[t-1] - 1/classes))     no W term at t = 0
    probabilities[t] = softmax(V * hidden[t] + class_bias)

Pooling commutes with the rectifier, so the first step is the usual convolve, rectify and pool,
and the later ones need not pool again. Centring the feedback makes a uniform prediction add zero.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import convdispatch as cd

from ..backend import Array, Shape, ceil_div


class Weights(NamedTuple):
    U: Array
    V: Array
    W: Array
    hidden_bias: Array
    class_bias: Array


def softmax(scores: Array) -> Array:
    """Probabilities along axis 1, in place of the scores."""
    scores -= scores.max(axis=1, keepdims=True)
    # A floor keeps subnormal numbers, which are very slow, out of all that follows.
    np.exp(np.maximum(scores, -30, out=scores), out=scores)
    scores /= scores.sum(axis=1, keepdims=True)
    return scores


@dataclass(frozen=True)
class Network:
    """The network's shape. Its hidden features and labels lie on a grid of `label_stride`."""

    steps: int
    dilation: int
    pool_size: int
    label_stride: int

    def run(self, weights: Weights, images: Array) -> Iterator[Array]:
        """Each step's class probabilities, on the label grid."""
        drive = self._compute_drive(weights, images)[1]
        return (probabilities for _, probabilities in self._unroll(weights, drive))

    def get_halo(self, weights: Weights) -> int:
        """A whole number of cells, in pixels, that covers a label's receptive radius."""
        context_cells = (2 * self.steps - 1) * ceil_div((weights.V.shape[2] - 1) * self.dilation, 2)
        drive_cells = ceil_div(weights.U.shape[2] // 2 + self.pool_size // 2, self.label_stride)
        return (context_cells + drive_cells) * self.label_stride

    def downsample(self, image: Array) -> Array:
        """The mean over each cell of the label grid, with zeros past the image's end."""
        if self.label_stride == 1:
            return image
        cell = (self.label_stride,) * (image.ndim - 2)
        padding = [(0, -n % cell[0]) for n in image.shape[2:]]
        return np.asarray(cd.avg_pool(image, cell, padding=padding))

    def upsample(self, grid: Array, size: Shape) -> Array:
        """Each cell's values, repeated for each of its pixels."""
        if self.label_stride == 1:
            return grid
        cells: Any = np.ix_(*(np.arange(n) // self.label_stride for n in size))
        return grid[..., *cells]

    def compute_loss_and_gradients(
        self, weights: Weights, images: Array, targets: Array
    ) -> tuple[float, Weights]:
        """The cross-entropy over pixels and steps, and its gradients by back-propagation.

        Args:
            targets: One-hot labels, `(N, classes, *spatial)`; all zero at an unlabelled pixel.
        """
        U, V, W = weights[:3]
        responses, drive = self._compute_drive(weights, images)
        history = list(self._unroll(weights, drive))
        targets = self.downsample(targets)
        targets = targets / targets.sum()
        labelled = targets.sum(axis=1, keepdims=True)

        loss, context = 0.0, self._context
        d_V, d_W, d_class_bias = map(np.zeros_like, (V, W, weights.class_bias))
        d_drive, d_feedback = np.zeros_like(drive), None
        for step in reversed(range(self.steps)):
            hidden, probabilities = history.pop()
            step_weight = (step + 1) / sum(range(self.steps + 1))  # Later steps matter more.
            loss -= step_weight * float((targets * np.log(probabilities)).sum())
            d_scores = step_weight * (probabilities * labelled - targets)
            if d_feedback is not None:
                mean = (d_feedback * probabilities).sum(axis=1, keepdims=True)
                d_scores += probabilities * (d_feedback - mean)
            d_V += cd.conv_kernel_grad(d_scores, hidden, V.shape, **context)
            d_class_bias += cd.bias_grad(d_scores, d_class_bias.shape)
            d_hidden = cd.conv_input_grad(d_scores, V, hidden.shape, **context)
            d_hidden *= hidden > 0
            d_drive += d_hidden
            if step:
                feedback = history[-1][1] - 1 / len(V)
                d_W += cd.conv_kernel_grad(d_hidden, feedback, W.shape, **context)
                d_feedback = cd.conv_input_grad(d_hidden, W, feedback.shape, **context)

        d_hidden_bias = cd.bias_grad(d_drive, weights.hidden_bias.shape)
        if pooling := self._get_pooling_options(images.shape[2:]):
            d_drive = cd.max_pool_grad(d_drive, responses, **pooling)
        d_U = cd.conv_kernel_grad(d_drive, images, U.shape, **_IMAGE_PADDING)
        return loss, Weights(d_U, d_V, d_W, d_hidden_bias, d_class_bias)

    def _compute_drive(self, weights: Weights, images: Array) -> tuple[Array, Array]:
        """The image's filter responses, before and after pooling."""
        responses = cd.conv(images, weights.U, weights.hidden_bias, **_IMAGE_PADDING)
        pooling = self._get_pooling_options(images.shape[2:])
        return responses, cd.max_pool(responses, **pooling) if pooling else responses

    def _unroll(self, weights: Weights, drive: Array) -> Iterator[tuple[Array, Array]]:
        """Each step's hidden features and class probabilities."""
        probabilities = None
        for _ in range(self.steps):
            if probabilities is None:
                hidden = np.maximum(drive, 0)
            else:
                hidden = cd.conv(probabilities - 1 / len(weights.V), weights.W, **self._context)
                hidden += drive
                np.maximum(hidden, 0, out=hidden)
            probabilities = softmax(cd.conv(hidden, weights.V, weights.class_bias, **self._context))
            yield hidden, probabilities

    @property
    def _context(self) -> dict[str, Any]:
        return {"padding": "same", "dilation": self.dilation}

    def _get_pooling_options(self, size: Shape) -> dict[str, Any]:
        """The options that centre one window on each cell of the label grid, if any are needed."""
        stride = self.label_stride
        window = max(self.pool_size, stride)
        if window == 1:
            return {}
        before = (window - stride) // 2
        padding = [(before, window - stride - before + -n % stride) for n in size]
        return {"window": (window,) * len(size), "stride": stride, "padding": padding}


#: Zeros would put a false edge around every image.
_IMAGE_PADDING: dict[str, Any] = {"padding": "same", "padding_mode": "reflect"}
