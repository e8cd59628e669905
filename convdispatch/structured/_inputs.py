"""Checking images, labels and settings as users give them."""

from __future__ import annotations

from math import inf
from numbers import Real
from typing import Any

import numpy as np

from .._core.operands import as_array
from .._frontend.options import as_int
from ..backend import Array


class NotFittedError(ValueError, AttributeError):
    """A model was used before `fit`. It has the base classes of scikit-learn's namesake."""


def as_images(name: str, value: Any) -> Array:
    """A finite, real `(N, C, *spatial)` array, in its own dtype."""
    images = np.asarray(as_array(name, value))
    if images.dtype.kind not in "biuf":
        raise TypeError(f"{name} has dtype {images.dtype}, but must hold real numbers")
    if images.ndim < 3 or 0 in images.shape[1:]:
        raise ValueError(
            f"{name} has shape {images.shape}, but must be (N, channels, *spatial), with only N "
            f"empty; for one grey image, pass {name}[None, None]"
        )
    for index, image in enumerate(images if images.dtype.kind == "f" else ()):
        if not np.isfinite(image).all():
            raise ValueError(
                f"{name}[{index}] holds NaN or infinity, but every value must be finite; replace "
                "them first, as with np.nan_to_num"
            )
    return images


def as_labels(value: Any, images: Array) -> Array:
    """An integer or boolean label for each pixel of `images`."""
    if hasattr(value, "filled"):
        raise TypeError("labels is a masked array; pass labels.filled(ignore_label)")
    labels = np.asarray(as_array("labels", value))
    if labels.shape != (expected := (len(images), *images.shape[2:])):
        hint = ""
        if labels.shape == images.shape:
            hint = "; if images has no channel axis, pass images[:, None]"
            hint = "; pass labels[:, 0]" if images.shape[1] == 1 else hint
        elif labels.shape == images.shape[:-1]:
            hint = "; if the channels are last, pass np.moveaxis(images, -1, 1)"
        raise ValueError(
            f"labels has shape {labels.shape}, but images of shape {images.shape} are "
            f"(N, channels, *spatial) and need labels of shape {expected}{hint}"
        )
    if labels.dtype.kind not in "biu":
        raise TypeError(
            f"labels has dtype {labels.dtype}, but must hold integers; pass labels.astype(int)"
        )
    return labels


def as_count(name: str, value: Any, minimum: int = 1) -> int:
    if (count := as_int(name, value)) < minimum:
        raise ValueError(f"{name} is {count}, but must be at least {minimum}")
    return count


def as_positive(name: str, value: Any, *, allow_zero: bool = False) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, but got {value!r}")
    if not (0 < float(value) < inf or (allow_zero and value == 0)):
        raise ValueError(
            f"{name} is {value}, but must be finite and positive{' or 0' * allow_zero}"
        )
    return float(value)
