"""Restricted connectivity as a few grouped convolutions, so that work follows the connections.

Where most channels are connected, one dense layer with zero weights for the others is faster.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.arrays import get_accumulator_dtype, get_namespace
from .._core.cache import memoize
from .._core.problem import Array, Connections, Problem

type RunProblem = Callable[[Problem, Array, Array, Array], None]


@dataclass(frozen=True)
class GroupedSubproblem:
    """Groups of equal size. A group is the output channels that read the same input channels.

    Attributes:
        inputs: The input channels of each group, `(groups, group_inputs)`.
        outputs: The output channels, group after group.
        weight_indices: For each of `outputs`, the index in its kernel of each of its inputs.
    """

    inputs: NDArray[np.int64]
    outputs: NDArray[np.int64]
    weight_indices: NDArray[np.int64]

    def get_problem(self, problem: Problem) -> Problem:
        return replace(
            problem,
            in_channels=self.inputs.size,
            out_channels=self.outputs.size,
            groups=len(self.inputs),
            connections=None,
        )


@memoize(lambda parts: sum(3 * part.weight_indices.nbytes for part in parts))
def find_grouped_subproblems(connections: Connections) -> list[GroupedSubproblem]:
    outputs_by_inputs = defaultdict(list)
    for output, row in enumerate(connections):
        if inputs := tuple(sorted(channel for channel in row if channel >= 0)):
            outputs_by_inputs[inputs].append(output)
    groups_by_size = defaultdict(list)
    for inputs, outputs in outputs_by_inputs.items():
        groups_by_size[len(inputs), len(outputs)].append(inputs)

    parts = []
    for (width, _), groups in groups_by_size.items():
        members = [output for inputs in groups for output in outputs_by_inputs[inputs]]
        indices = np.argsort([connections[output] for output in members], axis=1)[:, -width:]
        parts.append(GroupedSubproblem(np.array(groups), np.array(members), indices.copy()))
    return parts


def as_dense_problem(problem: Problem) -> Problem:
    return replace(problem, connections=None)


@memoize(lambda columns: columns.nbytes)
def _list_connections(connections: Connections) -> NDArray[np.intp]:
    """Each connection's output channel, index in that channel's kernel, and input channel."""
    table = np.array(connections)
    return np.stack((*np.nonzero(table >= 0), table[table >= 0]))


def run_as_dense(problem: Problem, a: Array, b: Array, out: Array, run: RunProblem) -> bool:
    """Like `run_as_groups`, on the CPU. False if a zero weight may have met a non-finite value."""
    dense, by_channels = as_dense_problem(problem), partial(_move_channels_first, problem)
    assert problem.connections is not None
    outputs, weight_indices, inputs = _list_connections(problem.connections)
    if problem.operation == "kernel_grad":
        sums = np.empty(dense.shapes[2], out.dtype)
        run(dense, a, b, sums)
        out[...] = 0
        by_channels(out)[outputs, weight_indices] = by_channels(sums)[outputs, inputs]
        return True
    w = np.zeros(dense.w_shape, b.dtype)
    by_channels(w)[outputs, inputs] = by_channels(b)[outputs, weight_indices]
    run(dense, a, w, out)
    return bool(np.isfinite(out).all())


def run_as_groups(problem: Problem, a: Array, b: Array, out: Array, run: RunProblem) -> None:
    """Compute a channels-first problem with connections, by calling `run` on grouped ones."""
    assert problem.connections is not None
    xp, by_channels = get_namespace(out), partial(_move_channels_first, problem)
    # An input channel's gradient sums over many groups, so it needs a wide accumulator.
    is_summed = problem.operation == "input_grad"
    total = xp.zeros(out.shape, get_accumulator_dtype(out.dtype)) if is_summed else out
    out[...] = 0
    for part in find_grouped_subproblems(problem.connections):
        grouped = part.get_problem(problem)
        inputs, outputs = xp.asarray(part.inputs), xp.asarray(part.outputs)
        weights = outputs[:, None], xp.asarray(part.weight_indices)
        result = xp.empty(grouped.shapes[2], out.dtype)
        if problem.operation == "kernel_grad":
            run(grouped, a.take(outputs, axis=1), b.take(inputs.ravel(), axis=1), result)
            by_channels(out)[weights] = by_channels(result)
            continue
        w = xp.empty(grouped.w_shape, b.dtype)
        by_channels(w)[...] = by_channels(b)[weights]
        run(grouped, a.take(outputs if is_summed else inputs.ravel(), axis=1), w, result)
        if is_summed:
            by_group = result.reshape(problem.batch, *inputs.shape, *problem.input_size)
            for group, channels in enumerate(inputs):
                total[:, channels] += by_group[:, group]
        else:
            out[:, outputs] = result
    if is_summed:
        out[...] = total


def _move_channels_first(problem: Problem, w: Array) -> Any:
    """A view of a kernel with its output and input channel axes first."""
    input_axis = -1 - problem.rank * (2 if problem.sharing in ("tiled", "interpolated") else 1)
    return get_namespace(w).moveaxis(w, (-len(problem.w_shape), input_axis), (0, 1))
