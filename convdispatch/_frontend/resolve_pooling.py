"""From the shapes, dtypes and options of a pooling call to its `Problem`, or to a clear error."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._core.arrays import get_result_dtype
from .._core.problem import Operation, Problem, Shape
from .functions import Function, ResolvedCall
from .geometry import resolve_pooling_axes
from .options import PoolingOptions, expand_per_axis

_AVERAGES = ("avg_pool", "avg_pool_grad")


def resolve_pooling(
    function: Function,
    shapes: tuple[Shape, Shape | None, Shape | None],
    dtypes: tuple[np.dtype[Any], ...],
    options: PoolingOptions,
) -> ResolvedCall:
    operation, first_shape = function.operation, shapes[0]
    dtype = _get_dtype(operation, dict(zip(function.names, dtypes, strict=False)))
    # The last of the arguments that the function has is shaped like `x`.
    name, x_shape = [(n, s) for n, s in zip(function.names, shapes, strict=True) if s is not None][
        -1
    ]
    window = _expand_window(options.window, name, x_shape, options.channels_last)
    is_batched = len(x_shape) == len(window) + 2
    batch, *sample = x_shape if is_batched else (1, *x_shape)
    if 0 in sample:
        raise ValueError(f"{name} has shape {x_shape}, but only the batch axis may be empty")
    channels = sample.pop(-1 if options.channels_last else 0)

    padded_axes = resolve_pooling_axes(tuple(sample), window, options)
    divisor_bounds = tuple(
        (-axis.before, size + after) if options.count_include_pad else (0, axis.input_size)
        for (axis, after), size in zip(padded_axes, sample, strict=True)
    )
    problem = Problem(
        operation,
        batch,
        channels,
        channels,
        tuple(axis for axis, _ in padded_axes),
        dtype,
        groups=channels,
        channels_last=options.channels_last,
        counted=divisor_bounds if operation in _AVERAGES else (),
    )

    y_shape = problem.y_shape[not is_batched :]
    if first_shape != (expected := y_shape if function.is_gradient else x_shape):
        raise ValueError(
            f"{function.names[0]} has shape {first_shape}, but with {name} {x_shape} and "
            f"these options it must be {expected}; pass the same options as to the forward call"
        )
    result_shape = x_shape if function.is_gradient else y_shape
    needs_conversion = not batch or problem.input_size != tuple(sample)
    needs_conversion = needs_conversion or any(operand != dtype for operand in dtypes)
    return ResolvedCall(problem, result_shape, is_batched, needs_conversion=needs_conversion)


def _get_dtype(operation: Operation, dtypes: dict[str, np.dtype[Any]]) -> np.dtype[Any]:
    dtype = get_result_dtype(dtypes)
    if operation in _AVERAGES:
        return np.dtype(np.float64) if dtype.kind == "i" else dtype
    for name, operand_dtype in dtypes.items():
        if operand_dtype.kind == "c":
            raise TypeError(
                f"{name} has dtype {operand_dtype}, but complex numbers have no maximum; pool "
                f"abs({name}) or {name}.real"
            )
    return dtypes["x"].newbyteorder("=") if operation == "max_pool" else dtype


def _expand_window(window: int | Shape, name: str, shape: Shape, channels_last: bool) -> Shape:
    layout = "(N, *spatial, C)" if channels_last else "(N, C, *spatial)"
    if isinstance(window, int):
        if len(shape) == 3:
            raise ValueError(
                f"window is {window}, but {name} of shape {shape} could be a batch of signals or "
                f"one image; pass ({window},) for the first, or ({window}, {window}) for the second"
            )
        rank = len(shape) - 2
    else:
        rank = len(window)
    if rank < 1 or len(shape) - rank not in (1, 2):
        raise ValueError(
            f"window is {window} and {name} has shape {shape}, but it must be {layout}, with one "
            "window length per spatial axis; N may be left out if window is a tuple. For a bare "
            f"array, add a channel axis, as in x[{'..., ' * channels_last}None]"
        )
    return expand_per_axis("window", window, rank)
