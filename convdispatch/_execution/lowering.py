"""A problem paired with the algorithm that will run it, and what the core does in between."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from .._core.arrays import is_half
from .._core.problem import Array, NativeFeature, Problem, Shape
from .._core.protocol import Algorithm, Backend
from .weight_cache import PackedWeightCache

#: Half of the guaranteed 64 MiB, since NumPy's temporaries and the next subproblem overlap it.
SUBPROBLEM_BYTES = 32 * 2**20


class Operands(NamedTuple):
    """A problem's inputs, in any dtype and with any strides. Images have the batch axis.

    Attributes:
        conjugates: Whether the problem's `a` and `b` are the conjugates of these.
        weight_cache: That of `b`, if it is a prepared kernel.
    """

    a: Array
    b: Array | None
    bias: Array | None = None
    conjugates: tuple[bool, bool] = (False, False)
    weight_cache: PackedWeightCache | None = None


class Lowering(ABC):
    """How `algorithm` runs `problem`: in which dtype and layout, and in which subproblems."""

    #: Whether the algorithm adds a bias per channel itself.
    fuses_bias = False

    def __init__(self, backend: Backend, algorithm: Algorithm, problem: Problem) -> None:
        self.backend, self.algorithm, self.problem = backend, algorithm, problem
        self._extents: dict[bool, Shape] = {}
        self._variants: dict[object, Problem | None] = {}

    def supports(self, feature: NativeFeature) -> bool:
        """Whether the algorithm implements `feature` itself in this call."""
        return self.algorithm.handles(feature, self.problem)

    @cached_property
    def lowered_problem(self) -> Problem:
        """The problem in a dtype and layout that the algorithm supports."""
        problem = self.problem
        is_widened = is_half(problem.dtype) and not self.supports(
            "float16" if problem.dtype == np.float16 else "bfloat16"
        )
        return replace(
            problem,
            batch=max(problem.batch, 1),
            dtype=np.dtype(np.float32) if is_widened else problem.dtype,
            channels_last=problem.channels_last and self.supports("channels_last"),
        )

    @cached_property
    def is_identity(self) -> bool:
        """Whether the algorithm can run the whole problem unchanged."""
        return self.is_single_call and self.lowered_problem == self.problem

    @cached_property
    def is_single_call(self) -> bool:
        """Whether the algorithm can run `lowered_problem` at once."""
        return self.algorithm_problems == [self.lowered_problem] and (
            self.get_extent(copies_arrays=False) == self.full_extent
        )

    def avoid_double_rounding(self) -> Self:
        """This lowering, or one in float32 if it might add partial results of half precision."""
        if not is_half(self.lowered_problem.dtype) or self.problem.result_role == "y":
            return self
        if self.is_single_call and self.get_extent(copies_arrays=True) == self.full_extent:
            return self
        return self._in_float32

    @cached_property
    def _in_float32(self) -> Self:
        problem = replace(self.problem, dtype=np.dtype(np.float32))
        return type(self)(self.backend, self.algorithm, problem)

    def find_variant(self, *changes: tuple[str, Any]) -> Problem | None:
        """`lowered_problem` with other values for some fields, if the algorithm supports that.

        The fields are "operation", for one of `OPTIONAL_OPERATIONS`, and native features. They
        play no part in dispatch, so the form of the arrays cannot change the algorithm.
        """
        if changes not in self._variants:
            variant, algorithm = replace(self.lowered_problem, **dict(changes)), self.algorithm
            # Integer sums are exact, so they need not be sliced as the converted call would be.
            is_single_call = self.is_single_call or (
                variant.dtype.kind == "i"
                and self.algorithm_problems == [self.lowered_problem]
                and algorithm.scratch(variant) <= SUBPROBLEM_BYTES
            )
            is_supported = (
                is_single_call
                and variant.channels_last == self.problem.channels_last
                and variant.operation in algorithm.operations
                and all(
                    algorithm.handles(name, variant) for name, _ in changes if name != "operation"
                )
                and not algorithm.refusal(variant)
            )
            self._variants[changes] = variant if is_supported else None
        return self._variants[changes]

    def get_unsupported_reason(self) -> str | None:
        return next(filter(None, map(self.algorithm.refusal, self.algorithm_problems)), None)

    def get_extent(self, copies_arrays: bool) -> Shape:
        """The size of each subproblem, given whether its arrays have to be converted."""
        if copies_arrays not in self._extents:
            self._extents[copies_arrays] = self._find_extent(copies_arrays)
        return self._extents[copies_arrays]

    @property
    @abstractmethod
    def full_extent(self) -> Shape:
        """The extent of the whole problem."""

    @property
    @abstractmethod
    def algorithm_problems(self) -> list[Problem]:
        """What the algorithm would be given if the problem were not sliced."""

    @abstractmethod
    def _find_extent(self, copies_arrays: bool) -> Shape:
        """The largest extent whose scratch is within `SUBPROBLEM_BYTES`."""

    @abstractmethod
    def estimate_seconds(self) -> float: ...

    @abstractmethod
    def execute(self, operands: Operands, out: Array) -> None:
        """Run a problem with a non-empty batch. `out` overlaps no operand."""
