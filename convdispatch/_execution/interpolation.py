"""Interpolated kernels on algorithms that know only shared and local ones.

Convolution is linear in the kernel, so interpolating kernels equals blending their results. Each
node's kernel is convolved over that node's support alone, which takes `2**rank` times the work of
one shared kernel in all. A grid that is too fine to repay a call per node is expanded to local
kernels instead, one subproblem at a time.
"""

from __future__ import annotations

import itertools
from dataclasses import replace
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import convert, get_namespace
from .._core.cache import memoize
from .._core.interpolation import (
    as_local_problem,
    expand_kernels,
    iter_node_weights,
    reduce_kernels,
)
from .._core.partition import Index, as_slices, get_image_index, slice_axis
from .._core.problem import CONVOLUTIONS, Array, Axis, Problem
from .._core.protocol import Algorithm

_SECONDS_PER_NODE = 1.5e-4
_SECONDS_PER_BLENDED_ELEMENT = 1e-9
_SECONDS_PER_EXPANDED_WEIGHT = 6e-9


class InterpolationLowering(Algorithm):
    def __init__(self, inner: Algorithm) -> None:
        self.inner, self.name = inner, inner.name
        self.operations = inner.operations & CONVOLUTIONS

    def handles(self, feature: str, problem: Problem) -> bool:
        return feature == "channels_last" and all(
            self.inner.handles(feature, lower(problem))
            for lower in (_as_shared_problem, as_local_problem)
        )

    def refusal(self, problem: Problem) -> str | None:
        return self.inner.refusal(_as_shared_problem(problem))

    def cost(self, problem: Problem) -> float:
        if self._expands(problem):
            local = as_local_problem(problem)
            return self.inner.cost(local) + _SECONDS_PER_EXPANDED_WEIGHT * prod(local.w_shape)
        support = _get_largest_support(problem)
        elements = prod(support.x_shape) + 3 * prod(support.y_shape)
        seconds = self.inner.cost(support) + _SECONDS_PER_BLENDED_ELEMENT * elements
        return _count_nodes(problem) * (_SECONDS_PER_NODE + seconds)

    def scratch(self, problem: Problem) -> int:
        if self._expands(problem):
            part = as_local_problem(problem)
            elements = 6 * prod(part.w_shape)
        else:
            part = _get_largest_support(problem)
            elements = prod(part.x_shape) + 2 * prod(part.y_shape)
        return self.inner.scratch(part) + elements * problem.dtype.itemsize

    def run(self, problem: Problem, a: Array, b: Any, out: Array, bias: Array | None) -> None:
        if not self._expands(problem):
            self._run_nodes(problem, a, b, out)
        elif problem.operation == "kernel_grad":
            local = as_local_problem(problem)
            reduce_kernels(problem, self._run_inner(local, a, b), out)
        else:
            self.inner.run(as_local_problem(problem), a, expand_kernels(problem, b), out, None)

    @memoize()
    def _expands(self, problem: Problem) -> bool:
        local = as_local_problem(problem)
        expansion_seconds = _SECONDS_PER_EXPANDED_WEIGHT * prod(local.w_shape)
        is_cheaper = expansion_seconds < _SECONDS_PER_NODE * _count_nodes(problem)
        return is_cheaper and not self.inner.refusal(local)

    def _run_nodes(self, problem: Problem, a: Array, b: Array, out: Array) -> None:
        xp = get_namespace(out)
        out[...] = 0
        for part, x_index, w_index, y_index, axis_weights in _list_supports(problem):
            weights = xp.asarray(reduce(np.multiply.outer, axis_weights))
            if problem.operation == "forward":
                result = self._run_inner(part, a[x_index], b[w_index])
                result *= weights
                out[y_index] += result
            elif problem.operation == "input_grad":
                out[x_index] += self._run_inner(part, a[y_index] * weights, b[w_index])
            else:
                out[w_index] = self._run_inner(part, a[y_index] * weights, b[x_index])

    def _run_inner(self, problem: Problem, a: Array, b: Array) -> Array:
        result: Array = get_namespace(a).empty(problem.shapes[2], problem.dtype)
        self.inner.run(problem, convert(a, problem.dtype), convert(b, problem.dtype), result, None)
        return result


@memoize()
def lower_interpolation(algorithm: Algorithm) -> InterpolationLowering:
    return InterpolationLowering(algorithm)


def _as_shared_problem(problem: Problem) -> Problem:
    return replace(problem, sharing="shared", nodes=())


def _count_nodes(problem: Problem) -> int:
    return prod(map(len, problem.nodes))


class _Support(NamedTuple):
    """The shared convolution over one node's outputs, where its arrays lie, and its weights."""

    problem: Problem
    x_index: Index
    w_index: Index
    y_index: Index
    axis_weights: tuple[Array, ...]


def _slice_by_node(problem: Problem) -> list[list[tuple[Axis, range, int, range, Array]]]:
    """For each axis, and each node that meets some input: the fields of `_Support` on that axis."""
    by_axis = []
    for axis, coordinates in zip(problem.axes, problem.nodes, strict=True):
        nodes = []
        for index, outputs, weights in iter_node_weights(coordinates, axis.output_size):
            window = axis.reach(outputs)
            if inputs := range(max(window.start, 0), min(window.stop, axis.input_size)):
                weights = weights.astype(np.finfo(problem.dtype).dtype)
                nodes.append((slice_axis(axis, outputs, inputs), inputs, index, outputs, weights))
        by_axis.append(nodes)
    return by_axis


@memoize()
def _get_largest_support(problem: Problem) -> Problem:
    largest = (
        max((node[0] for node in nodes), key=lambda part: part.output_size, default=axis)
        for nodes, axis in zip(_slice_by_node(problem), problem.axes, strict=True)
    )
    return replace(_as_shared_problem(problem), axes=tuple(largest))


@memoize(
    lambda supports: 2048 * len(supports) + sum(w.nbytes for s in supports for w in s.axis_weights)
)
def _list_supports(problem: Problem) -> list[_Support]:
    supports = []
    for node in itertools.product(*_slice_by_node(problem)):
        axes, inputs, indices, outputs, weights = zip(*node, strict=True)
        x_index, y_index = (get_image_index(problem, as_slices(r)) for r in (inputs, outputs))
        if problem.channels_last:
            weights = (*weights[:-1], weights[-1][:, None])
        part = replace(_as_shared_problem(problem), axes=axes)
        supports.append(_Support(part, x_index, (..., *indices), y_index, weights))
    return supports
