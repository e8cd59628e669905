"""The recurrent network as an estimator with scikit-learn's interface."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, fields
from math import prod
from typing import Any, Self

import numpy as np
from numpy.random import Generator

from .._frontend.options import as_int
from ..backend import Array, Shape, ceil_div
from ._inputs import NotFittedError, as_count, as_images, as_labels, as_positive
from ._network import Network, Weights
from ._training import initialize_weights, iter_crops, train

#: Prediction runs on batches of about this many pixels.
_BATCH_PIXELS = 2**16

#: A larger image is split into blocks of about this many, which bounds the hidden features.
_BLOCK_PIXELS = 2**22

#: By the number of spatial axes; more than three are like three.
_CROP_SIZES = {1: 4096, 2: 64, 3: 16}


@dataclass(eq=False)
class RecurrentLabeler:
    """A recurrent convolutional network that labels every pixel, and refines its own labels.

    >>> labels = np.random.default_rng(0).choice([3, 7], (8, 4, 4)).repeat(4, 1).repeat(4, 2)
    >>> images = np.uint8(30 * labels[:, None])
    >>> model = RecurrentLabeler(updates=60, random_state=0, verbose=False).fit(images, labels)
    >>> model.classes_, model.predict_proba(images).shape, model.score(images, labels) > 0.9
    (array([3, 7]), (8, 2, 16, 16), True)

    Kernel `U_` maps the image to hidden features, `V_` maps those to class probabilities, and from
    the second step on `W_` feeds the previous probabilities back into the hidden features.

    Args:
        steps: How many times the labels are estimated.
        hidden_channels: The number of hidden features.
        filter_size: The width of `U_`.
        context_size: The width of `V_` and `W_`.
        dilation: The step between their taps, in cells of the label grid.
        pool_size: The width of the max pooling of the image's features; 1 for no pooling.
        label_stride: The pooling's stride. Above 1, cells of this width get one label each,
            which is faster. Results still have the image's size.
        updates: The number of Adam updates.
        batch_size: Crops per update.
        crop_size: Their width. By default 4096 for signals, 64 for images, 16 for volumes.
        learning_rate: The peak of a rate that rises briefly and then falls to zero.
        ignore_label: The label of unlabelled pixels, which is no class; None if there is none.
        random_state: A seed or `numpy.random.Generator`, for the first weights and the crops.
        verbose: Whether `fit` draws a progress bar on standard error.

    Attributes:
        classes_: The label values, sorted, in the order of `predict_proba`'s axis 1.
        U_, V_, W_, hidden_bias_, class_bias_: The fitted kernels and biases.
        mean_, scale_: Each channel is standardised with these before it meets `U_`.
        loss_curve_: The loss at each update.
    """

    steps: int = 4
    _: KW_ONLY
    hidden_channels: int = 32
    filter_size: int = 3
    context_size: int = 3
    dilation: int = 3
    pool_size: int = 3
    label_stride: int = 1
    updates: int = 1500
    batch_size: int = 2
    crop_size: int | None = None
    learning_rate: float = 0.02
    ignore_label: int | None = -1
    random_state: int | Generator | None = None
    verbose: bool = True

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def set_params(self, **params: Any) -> Self:
        """Change constructor arguments, for the next `fit`."""
        if unknown := params.keys() - self.get_params().keys():
            raise ValueError(f"{sorted(unknown)} are not among {list(self.get_params())}")
        vars(self).update(params)
        return self

    def fit(self, images: Array, labels: Array) -> Self:
        """Train from scratch on `(N, C, *spatial)` images and `(N, *spatial)` integer labels."""
        images = as_images("images", images)
        labels = as_labels(labels, images)
        rank = images.ndim - 2
        network = Network(*map(self._get_count, ("steps", "dilation", "pool_size", "label_stride")))
        hidden, context = (
            self._get_count("hidden_channels"),
            (self._get_count("context_size"),) * rank,
        )
        filters = (self._get_count("filter_size"),) * rank
        crop_size = self._get_count("crop_size", _CROP_SIZES[min(rank, 3)])
        batch_size, updates = self._get_count("batch_size"), self._get_count("updates")
        rate = as_positive("learning_rate", self.learning_rate)

        is_labelled = self._find_labelled(labels)
        classes = np.unique(labels[is_labelled])
        if len(classes) < 2:
            raise ValueError(
                f"labels holds the classes {classes.tolist()}, besides ignore_label="
                f"{self.ignore_label}, but training needs at least two"
            )
        mean, scale = _compute_statistics(images)
        rng = np.random.default_rng(self.random_state)
        U_shape, V_shape = (hidden, images.shape[1], *filters), (len(classes), hidden, *context)
        weights = initialize_weights(rng, U_shape, V_shape)

        def iter_batches() -> Iterator[tuple[Array, Array]]:
            regions = iter_crops(rng, is_labelled, crop_size)
            while batch := list(itertools.islice(regions, batch_size)):
                pixels = np.stack([images[n][:, *region] for n, region in batch])
                truth = np.stack([labels[n, None, *region] for n, region in batch])
                one_hot = truth == classes.reshape(-1, *[1] * rank)
                yield _standardize(pixels, mean, scale), one_hot.astype(np.float32)

        self.loss_curve_ = train(network, weights, iter_batches(), updates, rate, self.verbose)
        self.U_, self.V_, self.W_, self.hidden_bias_, self.class_bias_ = weights
        self.classes_, self.mean_, self.scale_, self._network = classes, mean, scale, network
        return self

    def predict(self, images: Array) -> Array:
        """The last step's `(N, *spatial)` labels, for images of any size."""
        return self._to_labels(self.predict_proba(images))

    def predict_proba(self, images: Array) -> Array:
        """The last step's `(N, classes, *spatial)` probabilities."""
        return self._predict_stages(images, 1)[0]

    def staged_predict(self, images: Array) -> list[Array]:
        """The labels after each step."""
        return [self._to_labels(stage) for stage in self.staged_predict_proba(images)]

    def staged_predict_proba(self, images: Array) -> list[Array]:
        """The probabilities after each step."""
        return self._predict_stages(images, None)

    def score(self, images: Array, labels: Array) -> float:
        """The fraction of labelled pixels that `predict` classifies correctly."""
        labels = as_labels(labels, as_images("images", images))
        is_correct = (self.predict(images) == labels)[self._find_labelled(labels)]
        if not is_correct.size:
            raise ValueError(f"labels holds nothing but ignore_label={self.ignore_label}")
        return float(is_correct.mean())

    def _predict_stages(self, images: Array, last_steps: int | None) -> list[Array]:
        if not hasattr(self, "_network"):
            raise NotFittedError("this RecurrentLabeler is not fitted; call fit(images, labels)")
        images, network = as_images("images", images), self._network
        if images.ndim != self.U_.ndim or images.shape[1] != self.U_.shape[1]:
            raise ValueError(
                f"images has shape {images.shape}, but the model was fitted on (N, "
                f"{self.U_.shape[1]}, *spatial), channels first, with {self.U_.ndim - 2} spatial "
                "axes; for one image, pass images[None]"
            )
        weights = Weights(self.U_, self.V_, self.W_, self.hidden_bias_, self.class_bias_)
        size = images.shape[2:]
        shape = (len(images), len(self.classes_), *size)
        stages = [np.empty(shape, np.float32) for _ in range(last_steps or network.steps)]
        batch_size = max(_BATCH_PIXELS // prod(size), 1)
        for start in range(0, len(images), batch_size):
            samples = slice(start, start + batch_size)
            for inputs, outputs, interior in _iter_blocks(size, network, weights):
                block = _standardize(images[samples, :, *inputs], self.mean_, self.scale_)
                grids = deque(network.run(weights, block), last_steps)
                for stage, grid in zip(stages, grids, strict=True):
                    probabilities = network.upsample(grid, block.shape[2:])
                    stage[samples, :, *outputs] = probabilities[..., *interior]
        return stages

    def _to_labels(self, probabilities: Array) -> Array:
        return np.asarray(self.classes_[probabilities.argmax(axis=1)])

    def _find_labelled(self, labels: Array) -> Array:
        if self.ignore_label is None:
            return np.ones(labels.shape, bool)
        return np.asarray(labels != as_int("ignore_label", self.ignore_label))

    def _get_count(self, name: str, default: int | None = None) -> int:
        value = getattr(self, name)
        return as_count(name, default if value is None else value)


def _iter_blocks(size: Shape, network: Network, weights: Weights) -> Iterator[tuple[Any, ...]]:
    """For each block, the slices of its input with halo, its output, and that within the input."""
    halo, stride = network.get_halo(weights), network.label_stride
    side = max(int(_BLOCK_PIXELS ** (1 / len(size))), 2 * halo)
    step = ceil_div(max(size) if prod(size) <= _BLOCK_PIXELS else side, stride) * stride
    for starts in itertools.product(*(range(0, length, step) for length in size)):
        yield (
            [slice(max(start - halo, 0), start + step + halo) for start in starts],
            [slice(start, start + step) for start in starts],
            [slice(min(start, halo), min(start, halo) + step) for start in starts],
        )


def _compute_statistics(images: Array) -> tuple[Array, Array]:
    """Each channel's mean and standard deviation, shaped to broadcast against an image."""
    axes = tuple(range(1, images.ndim - 1))
    mean = np.mean([image.mean(axes, np.float64, keepdims=True) for image in images], axis=0)
    variance = np.mean([np.square(image - mean).mean(axes, keepdims=True) for image in images], 0)
    is_constant = np.sqrt(variance) <= 1e-12 * abs(mean)
    return mean, np.where(is_constant, 1, np.sqrt(variance))


def _standardize(images: Array, mean: Array, scale: Array) -> Array:
    return np.asarray((images - mean) / scale, np.float32)
