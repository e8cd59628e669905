"""Integer results are exact or refused: the check that they fit int64."""

from __future__ import annotations

from math import prod

import numpy as np

from .arrays import move_to_device, use_device_of
from .padding import get_source_indices
from .problem import POOLINGS, Array, Axis, Problem

_INT64_LIMIT = 2**63


def find_max_magnitude(array: Array) -> int:
    """The largest absolute value of an integer array, as a Python int."""
    stored = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    with use_device_of(array):
        return max(int(stored.max()), -int(stored.min())) if array.size else 0


def check_sum_fits(terms: Array, factor: int = 1, offset: int = 0) -> None:
    """Raise unless `factor * sum(abs(terms)) + offset` is within int64."""
    if factor * find_max_magnitude(terms) * terms.size + offset < _INT64_LIMIT:
        return
    chunks = np.nditer(move_to_device(terms, "cpu"), ("external_loop", "buffered"))
    bound = factor * sum(sum(map(abs, np.asarray(chunk).tolist())) for chunk in chunks) + offset
    if bound >= _INT64_LIMIT:
        raise OverflowError(
            f"these integers could sum to {bound:.3e}, past what int64 holds ({_INT64_LIMIT:.3e}); "
            "convert an operand to float64, or scale it down"
        )


def check_result_fits(problem: Problem, a: Array, b: Array | None, bias: Array | None) -> None:
    if b is None:
        return
    if problem.operation in POOLINGS:
        check_sum_fits(np.asarray(find_max_magnitude(a)), problem.windows_per_input)
        return
    terms, multiplier = (a, b) if problem.operation == "kernel_grad" else (b, a)
    factor = find_max_magnitude(multiplier)
    if problem.operation == "input_grad":
        factor *= prod(map(_count_max_repeats, problem.axes, problem.padding_modes))
    check_sum_fits(terms, factor, 0 if bias is None else find_max_magnitude(bias))


def _count_max_repeats(axis: Axis, mode: str) -> int:
    """A bound on how often one weight meets one input, which padding may repeat."""
    if mode == "zeros":
        return 1
    if axis.padded_size > axis.input_size + axis.output_size * axis.kernel_size:
        return axis.output_size
    sources = get_source_indices(axis.reach(range(axis.output_size)), axis.input_size, mode)
    return int(np.bincount(sources).max())
