"""The functions that reach a backend, and the two records of one call: as typed, and resolved."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from .._core.problem import ArrayLike, Operation, Problem, Shape
from .._dispatch.preference import BackendChoice


class Function(NamedTuple):
    """How a public function maps to an operation.

    Attributes:
        roles: Which of "x", "w" and "y" its two arrays and its result are shaped like; "-" if it
            has no second array.
        names: Its parameters for those two arrays and for the result's shape; "" for none.
    """

    operation: Operation
    roles: str
    names: tuple[str, str, str]
    is_transposed: bool = False

    @property
    def is_gradient(self) -> bool:
        return self.names[0] == "grad"


FUNCTIONS = {
    "conv": Function("forward", "xwy", ("x", "w", "")),
    "conv_input_grad": Function("input_grad", "ywx", ("grad", "w", "input_shape")),
    "conv_kernel_grad": Function("kernel_grad", "yxw", ("grad", "x", "kernel_shape")),
    "conv_transpose": Function("input_grad", "ywx", ("y", "w", ""), True),
    "conv_transpose_input_grad": Function("forward", "xwy", ("grad", "w", "input_shape"), True),
    "conv_transpose_kernel_grad": Function(
        "kernel_grad", "xyw", ("grad", "y", "kernel_shape"), True
    ),
    "max_pool": Function("max_pool", "x-y", ("x", "", "")),
    "max_pool_grad": Function("max_pool_grad", "yxx", ("grad", "x", "")),
    "max_pool_gather": Function("max_pool_gather", "xxy", ("values", "x", "")),
    "avg_pool": Function("avg_pool", "x-y", ("x", "", "")),
    "avg_pool_grad": Function("avg_pool_grad", "y-x", ("grad", "", "input_shape")),
}


class CallArguments(NamedTuple):
    """One call, with its arguments as the user passed them.

    Attributes:
        function: A key of `FUNCTIONS`, or one of `OPTIONAL_OPERATIONS`.
        a: The function's first array.
        b: Its second array, if it has one.
        result_shape: The shape argument of a gradient.
        options: `Options`, `PoolingOptions` or `BiasOptions`, as suits `function`.
    """

    function: str
    a: ArrayLike
    b: ArrayLike
    bias: ArrayLike
    result_shape: Any
    options: Any
    out: ArrayLike = None
    backend: BackendChoice = None
    algorithm: str | None = None


@dataclass(frozen=True, eq=False)
class ResolvedCall:
    """A validated call. The defaults describe a call on the problem's own arrays.

    Attributes:
        is_batched: Whether the caller's images have the batch axis, as the problem's always do.
        is_swapped: Whether the caller's first array is the problem's `b`.
        conjugates: Whether the problem's `a` and `b` are the conjugates of the caller's arrays.
        needs_conversion: Whether even contiguous operands may differ from the problem's arrays:
            by dtype, conjugation, cropping, an empty batch, or a bias that is not per channel.
    """

    problem: Problem
    result_shape: Shape
    is_batched: bool = True
    is_swapped: bool = False
    conjugates: tuple[bool, bool] = (False, False)
    needs_conversion: bool = True
    requested_dtype: np.dtype[Any] | None = None

    @cached_property
    def result_bytes(self) -> int:
        return prod(self.result_shape) * self.result_dtype.itemsize

    @cached_property
    def result_dtype(self) -> np.dtype[Any]:
        return self.problem.dtype if self.requested_dtype is None else self.requested_dtype
