"""Multilinear interpolation of a grid of kernels over the output positions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import ceil, floor, inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import get_namespace
from .padding import gather_axis, sum_by_source
from .problem import Array, Problem


def iter_node_weights(
    coordinates: tuple[float, ...], size: int
) -> Iterator[tuple[int, range, NDArray[np.float64]]]:
    """Each node of one axis that has an effect: its index, its outputs, and its weight in each."""
    bounded = (-inf, *coordinates, inf)
    for i, (previous, node, following) in enumerate(
        zip(bounded, bounded[1:], bounded[2:], strict=False)
    ):
        outputs = range(floor(max(previous, -1)) + 1, ceil(min(following, size)))
        if outputs:
            knots = np.array([x for x in (previous, node, following) if abs(x) < inf])
            yield (
                i,
                outputs,
                np.interp(np.arange(outputs.start, outputs.stop), knots, knots == node),
            )


def as_local_problem(problem: Problem) -> Problem:
    """The locally connected problem that an interpolated one equals."""
    axes = tuple(replace(axis, period=axis.output_size) for axis in problem.axes)
    return replace(problem, axes=axes, sharing="local", nodes=())


def expand_kernels(problem: Problem, w: Array) -> Array:
    """The kernel of `as_local_problem`, given the grid `w`."""
    xp = get_namespace(w)
    w = xp.moveaxis(w, range(-problem.rank, 0), range(1, problem.rank + 1))
    for dim, sources, weights in _iter_neighbours(problem, w):
        lower, upper = (gather_axis(w, dim, sources[side]) * weights[side] for side in (0, 1))
        w = lower + upper
    return xp.ascontiguousarray(w)  # type: ignore[no-any-return]


def reduce_kernels(problem: Problem, local: Array, out: Array) -> None:
    """The transpose of `expand_kernels`: fill the grid `out` from a local kernel's gradient."""
    xp, used_nodes = get_namespace(local), []
    for dim, sources, weights in _iter_neighbours(problem, local):
        terms = xp.concatenate((local * weights[0], local * weights[1]), dim)
        nodes, local = sum_by_source(terms, dim, sources.ravel())
        used_nodes.append(nodes)
    out[...] = 0
    grid = xp.moveaxis(local, range(1, problem.rank + 1), range(-problem.rank, 0))
    out[(..., *map(xp.asarray, np.ix_(*used_nodes)))] = grid


def _iter_neighbours(problem: Problem, like: Array) -> Iterator[tuple[int, NDArray[np.int64], Any]]:
    """For each output dimension of a local kernel, each output's two nodes and their weights.

    A node of weight zero is -1, so that a NaN in it has no effect.
    """
    for dim, (coordinates, size) in enumerate(
        zip(problem.nodes, problem.output_size, strict=True), 1
    ):
        nodes, outputs = np.array(coordinates), np.arange(size)
        lower = np.maximum(np.searchsorted(nodes, outputs, "right") - 1, 0)
        fractions = np.maximum((outputs - nodes[lower]) / np.diff(nodes, append=inf)[lower], 0)
        weights = np.stack((1 - fractions, fractions)).astype(like.real.dtype)
        weights = weights.reshape(2, size, *(1,) * (like.ndim - dim - 1))
        sources = np.stack((lower, np.where(fractions > 0, lower + 1, -1)))
        yield dim, sources, get_namespace(like).asarray(weights)
