"""The three operations as sums, in 64 bits, and the scale of the error allowed in each entry.

Index letters: n sample, o output channel, c input channel, i its index in the kernel, j output
position, m tap, t tile or node. `f` is a node's interpolation factor, and otherwise 1.
"""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from .layer import PADDING, Array, Layer


def to_64_bits(array: Any) -> Array:
    """As int64, float64 or complex128."""
    array = np.asarray(array)
    return np.asarray(array, {"f": np.float64, "c": np.complex128}.get(array.dtype.kind, np.int64))


def forward(layer: Layer, x: Array, w: Array, padding_value: Any = 0) -> Array:
    return layer.restore_image(forward_at_positions(layer, x, w, padding_value), layer.output_size)


def forward_at_positions(layer: Layer, x: Array, w: Array, padding_value: Any = 0) -> Array:
    """`y[n, o, j]` for each of `layer.positions`."""
    windows, w = _gather_windows(layer, x, padding_value), layer.flatten_kernel(to_64_bits(w))
    y = np.zeros((len(windows), w.shape[1], windows.shape[2]), layer.get_dtype(windows, w))
    for o, i, c, t, j, f in layer.iter_blocks():
        y[_index(o, j)] += f * _contract("ncjm,ocm->noj", windows[_index(c, j)], w[t][o][:, i])
    return y


def input_grad(layer: Layer, y: Array, w: Array) -> Array:
    y, w = layer.flatten_image(to_64_bits(y)), layer.flatten_kernel(to_64_bits(w))
    windows = _allocate_windows(layer, layer.get_dtype(y, w))
    for o, i, c, t, j, f in layer.iter_blocks():
        windows[_index(c, j)] += _contract("noj,ocm->ncjm", f * y[_index(o, j)], w[t][o][:, i])
    return _scatter(layer, windows, np.add)


def kernel_grad(layer: Layer, y: Array, x: Array) -> Array:
    y, windows = layer.flatten_image(to_64_bits(y)), _gather_windows(layer, x)
    w = _allocate_kernels(layer, layer.get_dtype(y, windows))
    for o, i, c, t, j, f in layer.iter_blocks():
        operands = f * y[_index(o, j)], windows[_index(c, j)]
        w[:, t][_index(o, i)] = _contract("noj,ncjm->nocm", *operands)
    return layer.restore_kernel(w)


def get_forward_scale(layer: Layer, x: Array, w: Array) -> Array:
    """`sum(abs(its kernel)) * max(abs(its window))` for each output."""
    peaks, w = abs(_gather_windows(layer, x)).max(axis=3), abs(layer.flatten_kernel(to_64_bits(w)))
    scale = np.zeros((len(peaks), w.shape[1], peaks.shape[2]))
    for o, i, c, t, j, f in layer.iter_blocks():
        window_peaks = peaks[_index(c, j)].max(axis=1, keepdims=True)
        scale[_index(o, j)] += f * w[t][o][:, i].sum(axis=(1, 2))[:, None] * window_peaks
    return layer.restore_image(scale, layer.output_size)


def get_input_grad_scale(layer: Layer, y: Array, w: Array) -> Array:
    """The same for each input: its window is the outputs that read it.

    Its kernel is every weight on its channel, taking the largest across tiles; or, where padding
    makes that more, the weights through which it is read.
    """
    y, w = abs(to_64_bits(y)), abs(to_64_bits(w))
    read_through = input_grad(layer, np.ones(y.shape), w)
    y, largest = layer.flatten_image(y), layer.flatten_kernel(w).max(axis=0)
    peaks = _allocate_windows(layer, np.dtype(float))
    for o, _, c, _, j, _ in layer.iter_blocks():
        peak = y[_index(o, j)].max(axis=1)[:, None, :, None]
        peaks[_index(c, j)] = np.maximum(peaks[_index(c, j)], peak)
    on_channel = np.zeros((*peaks.shape[:2], prod(layer.input_size)))
    for output, kernel in enumerate(largest):
        for i, channel in layer.get_connections(output):
            on_channel[:, channel] += kernel[i].sum()
    weight = np.maximum(layer.restore_image(on_channel, layer.input_size), read_through)
    return np.asarray(weight * _scatter(layer, peaks, np.maximum))


def get_kernel_grad_scale(layer: Layer, y: Array, x: Array) -> Array:
    """The sum over positions of `abs(grad) * max(abs(window))` for each weight."""
    y, peaks = abs(layer.flatten_image(to_64_bits(y))), abs(_gather_windows(layer, x)).max(axis=3)
    scale = _allocate_kernels(layer, np.dtype(float))
    for o, i, c, t, j, f in layer.iter_blocks():
        sums = np.einsum("noj,nj->no", f * y[_index(o, j)], peaks[_index(c, j)].max(axis=1))
        scale[:, t][_index(o, i)] = sums[:, :, None, None]
    return layer.restore_kernel(scale)


def _index(rows: Array, columns: Array) -> Any:
    """An index for every sample, these entries of the next axis, and these of the one after."""
    return slice(None), rows[:, None], columns


def _contract(subscripts: str, a: Array, b: Array) -> Array:
    # Planning the contraction pays only for large blocks.
    return np.asarray(np.einsum(subscripts, a, b, optimize=a.size + b.size > 2000))


def _gather_windows(layer: Layer, x: Array, padding_value: Any = 0) -> Array:
    """`windows[n, c, j, m]`: what tap `m` of output `j` reads."""
    read = to_64_bits(layer.flatten_image(np.asarray(x))[:, :, layer.sources])
    return np.where(layer.sources == PADDING, padding_value, read)


def _scatter(layer: Layer, windows: Array, combine: np.ufunc) -> Array:
    """Combine each entry of `windows[n, c, j, m]` into the input that it was read from."""
    x = np.zeros((*windows.shape[:2], prod(layer.input_size)), windows.dtype)
    inside = layer.sources != PADDING
    targets = layer.sources[inside]
    for n, c in np.ndindex(*windows.shape[:2]):
        combine.at(x[n, c], targets, windows[n, c][inside])
    return layer.restore_image(x, layer.input_size)


def _allocate_windows(layer: Layer, dtype: np.dtype[Any]) -> Array:
    channels = layer.x_shape[-1 if layer.channels_last else -layer.rank - 1]
    return np.zeros((prod(layer.batch), channels, *layer.sources.shape), dtype)


def _allocate_kernels(layer: Layer, dtype: np.dtype[Any]) -> Array:
    one_kernel = (layer.w_shape[0], layer.group_inputs, prod(layer.kernel_size))
    return np.zeros((prod(layer.batch), prod(layer.periods), *one_kernel), dtype)
