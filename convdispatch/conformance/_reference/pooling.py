"""Pooling straight from its definition, one window at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from math import ceil, floor, prod
from typing import Any, NamedTuple

import numpy as np

from .convolution import to_64_bits
from .layer import Array, Shape, get_pad_widths


class Window(NamedTuple):
    """An output position, the inputs under it in row-major order, and its average's divisor."""

    output: Shape
    inputs: list[Shape]
    divisor: int


class Windows:
    """All the windows of one call. `to_planes` arranges an image as `(*spatial, N and C)`."""

    def __init__(
        self,
        shape: Shape,
        window: Any,
        *,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        channels_last: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        rank = len(shape) - 2 if isinstance(window, int) else len(window)
        first = len(shape) - rank - channels_last
        self.spatial = tuple(range(first, first + rank))
        broadcast_per_axis: list[Any] = [
            [value] * rank if isinstance(value, int | str) else value
            for value in (window, stride or window, dilation, padding)
        ]
        #: For each axis and output on it, the inputs that it reads and the taps that it counts.
        self.axis_windows: list[list[tuple[list[int], int]]] = []
        for n, k, s, d, p in zip(shape[first : first + rank], *broadcast_per_axis, strict=True):
            span = (k - 1) * d + 1
            before, after = get_pad_widths(p, n, span, s)
            end = min(n, n + after)
            outputs = (ceil if ceil_mode else floor)((before + n + after - span) / s) + 1
            if ceil_mode and outputs > 1 and (outputs - 1) * s - before >= end:
                outputs -= 1
            line = []
            for j in range(outputs):
                taps = [j * s + m * d - before for m in range(k)]
                inputs = [i for i in taps if 0 <= i < end]
                padded = [i for i in taps if i < n + after]
                line.append((inputs, len(padded if count_include_pad else inputs)))
            self.axis_windows.append(line)
        self.y_shape = (*shape[:first], *map(len, self.axis_windows), *shape[first + rank :])

    @property
    def is_valid(self) -> bool:
        return all(line and all(inputs for inputs, _ in line) for line in self.axis_windows)

    def __iter__(self) -> Iterator[Window]:
        for output in np.ndindex(*map(len, self.axis_windows)):
            inputs, counts = zip(*map(list.__getitem__, self.axis_windows, output), strict=True)
            yield Window(output, list(itertools.product(*inputs)), prod(counts))

    def to_planes(self, image: Array) -> Array:
        return np.moveaxis(image, self.spatial, range(len(self.spatial)))

    def gather(self, window: Window, image: Array) -> Array:
        """The window's values, along a new first axis."""
        return np.asarray(self.to_planes(image)[*np.transpose(window.inputs)])


def max_pool(x: Any, window: Any, *, return_indices: bool = False, **options: Any) -> Any:
    x = np.asarray(x)
    windows = Windows(x.shape, window, **options)
    y, indices = (np.zeros(windows.y_shape, d) for d in (x.dtype.newbyteorder("="), np.int64))
    size = [x.shape[axis] for axis in windows.spatial]
    for each in windows:
        values = windows.gather(each, x)
        positions = np.ravel_multi_index(tuple(np.transpose(each.inputs)), size)
        windows.to_planes(y)[each.output] = values.max(axis=0)
        # NumPy's argmax finds the first NaN, or else the first maximum.
        windows.to_planes(indices)[each.output] = np.take(positions, values.argmax(axis=0))
    return (y, indices) if return_indices else y


def max_pool_grad(grad: Any, x: Any, window: Any, *, indices: Any = None, **options: Any) -> Array:
    grad, windows = to_64_bits(grad), Windows(np.shape(x), window, **options)
    if indices is None:
        indices = max_pool(x, window, return_indices=True, **options)[1]
    dx = np.zeros(np.shape(x), grad.dtype)
    size = [dx.shape[axis] for axis in windows.spatial]
    positions = np.unravel_index(windows.to_planes(np.asarray(indices)), size)
    planes = np.indices(positions[0].shape)[len(size) :]
    np.add.at(windows.to_planes(dx), (*positions, *planes), windows.to_planes(grad))
    return dx


def avg_pool(x: Any, window: Any, **options: Any) -> Array:
    x = 1.0 * to_64_bits(x)
    windows = Windows(x.shape, window, **options)
    y = np.zeros(windows.y_shape, x.dtype)
    for each in windows:
        windows.to_planes(y)[each.output] = windows.gather(each, x).sum(axis=0) / each.divisor
    return y


def avg_pool_grad(grad: Any, input_shape: Shape, window: Any, **options: Any) -> Array:
    grad = 1.0 * to_64_bits(grad)
    windows = Windows(input_shape, window, **options)
    dx = np.zeros(input_shape, grad.dtype)
    for each in windows:
        contribution = windows.to_planes(grad)[each.output] / each.divisor
        windows.to_planes(dx)[*np.transpose(each.inputs)] += contribution
    return dx
