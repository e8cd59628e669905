"""Global pooling by vector reduction: each plane is one window of `size` consecutive values.

The kernels read the arrays in place, and reduce across lanes once per plane.
"""

from __future__ import annotations

import numpy as np

from .jit import Kernel, inlined
from .pooling import fill, sum_consecutive
from .pooling_lanes import (
    find_argmax_lane,
    max_ignoring_nan,
    reduce_max,
    reduce_sum,
    select_first,
    select_if_nan,
)
from .simd import Table, Values, Vector, get_lane_count, load, load_first, store_first, zeros


@inlined
def _find_maximum(plane: Values, size: int) -> tuple[Vector, Vector]:
    """The maximum, in every lane, and the last partial vector, padded with minus infinity."""
    lanes = get_lane_count(plane)
    whole = size - size % lanes
    rest = select_first(
        load_first(plane + whole, size - whole), zeros(plane) - np.inf, size - whole
    )
    best, nans, index = rest, select_if_nan(rest, rest, zeros(plane)), 0
    while index < whole:
        value = load(plane + index)
        best, nans = max_ignoring_nan(best, value), select_if_nan(value, value, nans)
        index += lanes
    return reduce_max(best) + reduce_sum(nans), rest


@inlined
def _find_argmax(plane: Values, size: int) -> int:
    lanes = get_lane_count(plane)
    best, rest = _find_maximum(plane, size)
    index = size - size % lanes
    argmax: int = index + find_argmax_lane(rest, best)
    while index > 0:
        index -= lanes
        lane = find_argmax_lane(load(plane + index), best)
        argmax = index + lane if lane < lanes else argmax
    return argmax


@Kernel
def max_pool(x: Values, _: Values, y: Values, plane_count: int, size: int) -> None:
    for plane in range(plane_count):
        store_first(y + plane, _find_maximum(x + plane * size, size)[0], 1)


@Kernel
def max_pool_argmax(x: Values, indices: Table, y: Values, plane_count: int, size: int) -> None:
    for plane in range(plane_count):
        indices[plane] = _find_argmax(x + plane * size, size)
        y[plane] = x[plane * size + indices[plane]]


@Kernel
def max_pool_grad(grad: Values, x: Values, dx: Values, plane_count: int, size: int) -> None:
    for plane in range(plane_count):
        fill(dx + plane * size, size, zeros(x))
        dx[plane * size + _find_argmax(x + plane * size, size)] = grad[plane]


@Kernel
def avg_pool(x: Values, _: Values, y: Values, plane_count: int, size: int) -> None:
    for plane in range(plane_count):
        store_first(y + plane, reduce_sum(sum_consecutive(x + plane * size, size)), 1)
    for plane in range(plane_count):
        y[plane] /= size


@Kernel
def avg_pool_grad(grad: Values, _: Values, dx: Values, plane_count: int, size: int) -> None:
    for plane in range(plane_count):
        fill(dx + plane * size, size, zeros(dx) + grad[plane] / size)
