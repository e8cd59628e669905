"""Whether convdispatch or PyTorch's own operator is expected to be faster on the CPU.

Both times are estimates from the problem alone, so the same call always takes the same route.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod, sumprod
from typing import Literal

from .._core.machine import get_vector_bits
from .._core.problem import Operation, Problem
from .._dispatch.selection import dispatch
from ._pytorch_rates import PYTORCH_RATES

#: "prepared" is the result of a frozen layer, and "linear" that of a frozen `nn.Linear`.
type Usage = Literal["forward", "input_grad", "kernel_grad", "prepared", "linear"]

#: PyTorch has no oneDNN path for float64, and runs its slower fallback.
_FLOAT64_FACTOR = 4
#: The rates come from single layers with warm caches. Within a model PyTorch also waits for its
#: weights and for fresh pages, which a frozen layer's packed weights and reused buffers avoid.
_FROZEN_FACTOR = 1.5
#: A converted layer must expect a clear gain: the estimates err, and within a model its Python code
#: runs with cold caches.
_CONVERTED_FACTOR, _CONVERTED_OVERHEAD_SECONDS = 0.9, 5e-5
#: A call with fewer multiply-adds is all overhead, and is not worth loading a backend for.
_MIN_MULTIPLY_ADDS = 200_000


def get_layer_kind(problem: Problem) -> str:
    """The classes of layers for which PyTorch has separate kernels."""
    if problem.groups > 1:
        return "depthwise" if problem.group_inputs == 1 else "grouped"
    if min(problem.in_channels, problem.out_channels) < 8:
        return "narrow"
    return "pointwise" if prod(problem.kernel_size) == 1 else "dense"


def get_rate_key(problem: Problem, usage: Usage) -> str:
    if usage == "linear":
        return usage
    layout = "channels_last" if problem.channels_last else "channels_first"
    return f"{get_layer_kind(problem)} {usage} {layout}"


def count_work(problem: Problem) -> tuple[float, ...]:
    """The units of `PYTORCH_RATES`: calls, and millions of multiply-adds, activations, weights."""
    activation_count = prod(problem.x_shape) + prod(problem.y_shape)
    multiply_adds = problem.multiply_adds * 256 / get_vector_bits()
    return 1, multiply_adds / 1e6, activation_count / 1e6, prod(problem.w_shape) / 1e6


def estimate_own_seconds(problem: Problem) -> float:
    return dispatch(problem, "cpu", "auto", None).estimate_seconds()


def expects_gain(problem: Problem, operation: Operation, usage: Usage) -> bool:
    """Whether to run `operation` of the layer that `problem` describes on convdispatch."""
    if problem.multiply_adds < _MIN_MULTIPLY_ADDS:
        return False
    microseconds = sumprod(PYTORCH_RATES[get_rate_key(problem, usage)], count_work(problem))
    pytorch_seconds = 1e-6 * microseconds * (_FLOAT64_FACTOR if problem.dtype.itemsize > 4 else 1)
    own_seconds = estimate_own_seconds(replace(problem, operation=operation))
    if usage in ("prepared", "linear"):
        return own_seconds < _FROZEN_FACTOR * pytorch_seconds
    return own_seconds + _CONVERTED_OVERHEAD_SECONDS < _CONVERTED_FACTOR * pytorch_seconds
