"""`correlate` and `convolve`, from the forward sum of `convolution`."""

from __future__ import annotations

from typing import Any

import numpy as np

from .convolution import forward, to_64_bits
from .layer import Array, Layer, get_pad_widths


def correlate(image: Any, kernel: Any, **options: Any) -> Array:
    return _filter(to_64_bits(image), to_64_bits(kernel), False, **options)


def convolve(image: Any, kernel: Any, **options: Any) -> Array:
    return _filter(to_64_bits(image), to_64_bits(kernel), True, **options)


def _filter(
    image: Array,
    kernel: Array,
    is_flipped: bool,
    *,
    axes: Any = None,
    channel_axis: int | None = None,
    padding: Any = "same",
    padding_value: Any = 0,
    nan_policy: str = "propagate",
    dtype: Any = None,
    **options: Any,
) -> Array:
    if axes is None:
        axes = np.delete(range(image.ndim), [] if channel_axis is None else channel_axis)
    axes = np.atleast_1d(axes).tolist()
    rank, last_axes = len(axes), range(-len(axes), 0)
    image = np.moveaxis(image, axes, last_axes)
    x = image.reshape(-1, 1, *image.shape[-rank:])
    first_tap = rank if options.get("sharing") == "local" else 0
    if is_flipped:
        kernel = np.flip(kernel, tuple(range(first_tap, first_tap + rank)))
    w = np.expand_dims(kernel, (0, first_tap + 1))
    layer = Layer(x.shape, w.shape, padding=padding, **options)
    if is_flipped and isinstance(padding, str) and padding.lower() == "same":
        geometry = layer.input_size, layer.kernel_size, layer.dilations, layer.strides
        padding = [
            get_pad_widths("same", n, (k - 1) * d + 1, s)[::-1]
            for n, k, d, s in zip(*geometry, strict=True)
        ]
        layer = Layer(x.shape, w.shape, padding=padding, **options)

    is_omitted = np.isnan(x) & (nan_policy == "omit")
    y = forward(layer, np.where(is_omitted, 0, x), w, padding_value)
    if nan_policy == "omit":
        total = forward(layer, np.ones(x.shape), w, 1)
        used = forward(layer, 1.0 - is_omitted, w, 1)
        y = y * total / np.where(used == 0, np.nan, used)
    if dtype is not None and np.dtype(dtype).kind in "iu":
        y = np.clip(np.rint(y), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(np.int64)
    return np.moveaxis(y.reshape(*image.shape[:-rank], *y.shape[2:]), last_axes, axes)
