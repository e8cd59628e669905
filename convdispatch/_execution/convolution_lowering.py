"""Lowering a convolution: its padding mode, connections and per-sample gradients."""

from __future__ import annotations

from abc import ABC
from dataclasses import replace
from functools import cached_property
from math import inf, prod

from .._core.cache import memoize
from .._core.partition import Region, Subproblem, shrink_extent, slice_problem
from .._core.problem import Array, NativeFeature, Problem, Shape, ceil_div
from .connections import as_dense_problem, find_grouped_subproblems, run_as_dense, run_as_groups
from .lowering import SUBPROBLEM_BYTES, Lowering

_SECONDS_PER_COPIED_ELEMENT = 1e-9
#: The limit on one output position's inputs, over the groups of a subproblem.
_MAX_WINDOW_BYTES = 2**22


@memoize()
def _slice_cached(problem: Problem, samples: range, region: Region, keep_mode: bool) -> Subproblem:
    return slice_problem(problem, samples, region, keep_mode=keep_mode, close_gaps=True)


class ConvolutionLowering(Lowering, ABC):
    """The extent of a subproblem is its batch size and its output size."""

    @cached_property
    def splits_connections(self) -> bool:
        has_connections = bool(self.problem.connections)
        return has_connections and not self.algorithm.handles("connections", self.problem)

    def supports(self, feature: NativeFeature) -> bool:
        if self.splits_connections and feature in ("bias", "channels_last", "float16", "bfloat16"):
            return False
        if self.problem.per_sample and feature in ("bias", "channels_last"):
            return False
        return super().supports(feature)

    @cached_property
    def fuses_bias(self) -> bool:  # type: ignore[override]
        return self.supports("bias")

    @cached_property
    def _keeps_mode(self) -> bool:
        return self.supports("padding_mode") and not self.problem.mixed_padding_modes

    @cached_property
    def full_extent(self) -> Shape:
        return (self.lowered_problem.batch, *self.problem.output_size)

    @cached_property
    def algorithm_problems(self) -> list[Problem]:
        return self._lower_subproblem(self._slice_first(self.full_extent))

    @cached_property
    def groups_per_slice(self) -> int:
        """Groups are sliced first, where even one output position of all of them is large."""
        problem = self.lowered_problem
        window_bytes = problem.in_channels * prod(problem.kernel_size) * problem.dtype.itemsize
        return ceil_div(problem.groups, ceil_div(window_bytes, _MAX_WINDOW_BYTES))

    @cached_property
    def is_single_call(self) -> bool:
        return super().is_single_call and self.groups_per_slice == self.problem.groups

    def estimate_seconds(self) -> float:
        return min(self._grouped_seconds, self._dense_seconds)

    def get_subproblem(self, samples: range, region: Region) -> Subproblem:
        return _slice_cached(self.lowered_problem, samples, region, self._keeps_mode)

    def run_subproblem(
        self, problem: Problem, a: Array, b: Array, out: Array, bias: Array | None = None
    ) -> None:
        """Run a subproblem on contiguous arrays of its dtype."""
        run = self.run_subproblem
        if self.splits_connections and problem.connections:
            if not (self._prefers_dense and run_as_dense(problem, a, b, out, run)):
                run_as_groups(problem, a, b, out, run)
        elif problem.per_sample:
            grouped = _fold_samples_into_groups(problem)
            a, b, out = (v.reshape(s) for v, s in zip((a, b, out), grouped.shapes, strict=True))
            self.algorithm.run(grouped, a, b, out, None)
        else:
            self.algorithm.run(problem, a, b, out, bias)

    @cached_property
    def _grouped_seconds(self) -> float:
        problems = self.algorithm_problems
        costs = [self.algorithm.cost(problem) for problem in problems]
        copied_elements = self.splits_connections * sum(map(_count_sliced_elements, problems))
        # A group that is too small to estimate does not rule out the others.
        if costs and min(costs) == inf:
            return inf
        return sum(c for c in costs if c < inf) + _SECONDS_PER_COPIED_ELEMENT * copied_elements

    @cached_property
    def _dense_seconds(self) -> float:
        """The cost with zero weights for the missing connections, if the algorithm allows them."""
        if not (self.splits_connections and self.supports("zero_weights")):
            return inf
        (dense,) = self._lower_subproblem(as_dense_problem(self._slice_first(self.full_extent)))
        is_small = prod(dense.w_shape) * dense.dtype.itemsize <= SUBPROBLEM_BYTES // 4
        return self.algorithm.cost(dense) if is_small and dense.sharing != "local" else inf

    @property
    def _prefers_dense(self) -> bool:
        return self._dense_seconds < self._grouped_seconds

    def _slice_first(self, extent: Shape) -> Problem:
        part = self.get_subproblem(range(extent[0]), tuple(map(range, extent[1:]))).problem
        # The algorithm's caches compare the same object faster than an equal one.
        return self.problem if part == self.problem else part

    def _lower_subproblem(self, problem: Problem) -> list[Problem]:
        """The problems that `run_subproblem` passes to the algorithm."""
        parts = [problem]
        if self.splits_connections and problem.connections:
            parts = [g.get_problem(problem) for g in find_grouped_subproblems(problem.connections)]
        return [_fold_samples_into_groups(part) if part.per_sample else part for part in parts]

    def _find_extent(self, copies_arrays: bool) -> Shape:
        return shrink_extent(
            self.full_extent,
            lambda extent: self._count_scratch_bytes(extent, copies_arrays),
            SUBPROBLEM_BYTES,
            periods=(1, *self.problem.periods),
        )

    def _count_scratch_bytes(self, extent: Shape, copies_arrays: bool) -> int:
        problem = self._slice_first(extent)
        parts = self._lower_subproblem(problem)
        elements = 0
        if copies_arrays or problem != self.lowered_problem or self.splits_connections:
            elements = _count_sliced_elements(problem)
        if self.splits_connections:
            elements = 3 * elements + 2 * max(map(_count_sliced_elements, parts), default=0)
            if self._prefers_dense:
                parts += self._lower_subproblem(as_dense_problem(problem))
        scratch_bytes = max(map(self.algorithm.scratch, parts), default=0)
        return scratch_bytes + elements * problem.dtype.itemsize


def _count_sliced_elements(problem: Problem) -> int:
    """The size of those of a problem's arrays that slicing makes smaller."""
    weights = 0 if problem.sharing == "shared" else prod(problem.w_shape)
    if problem.operation == "kernel_grad":  # With an accumulator of twice the width.
        weights = 3 * (prod(problem.shapes[2]) if problem.per_sample else weights)
    return prod(problem.x_shape) + prod(problem.y_shape) + weights


def _fold_samples_into_groups(problem: Problem) -> Problem:
    """Per-sample kernel gradients are the kernel gradient of one sample, with a group for each."""
    batch, connections = problem.batch, problem.connections
    if connections:
        offsets = range(0, batch * problem.in_channels, problem.in_channels)
        connections = tuple(
            tuple(channel + offset if channel >= 0 else -1 for channel in row)
            for offset in offsets
            for row in connections
        )
    return replace(
        problem,
        batch=1,
        in_channels=batch * problem.in_channels,
        out_channels=batch * problem.out_channels,
        groups=1 if connections else batch * problem.groups,
        connections=connections,
        per_sample=False,
    )
