"""From the shapes, dtypes and options of a convolution to its `Problem`, or to a clear error."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import get_result_dtype
from .._core.problem import Axis, Problem, Shape
from .functions import Function, ResolvedCall
from .geometry import resolve_forward_axes, resolve_transposed_axes
from .options import SHARINGS, Options, as_choice, expand_padding_modes


def resolve_convolution(
    function: Function,
    shapes: tuple[Shape, Shape | None, Shape | None],
    dtypes: tuple[np.dtype[Any], ...],
    bias_shape: Shape | None,
    options: Options,
) -> ResolvedCall:
    dtype = get_result_dtype(dict(zip((*function.names[:2], "bias"), dtypes, strict=False)))
    sharing = as_choice("sharing", options.sharing, SHARINGS)
    name = dict(zip(function.roles, function.names, strict=True))
    shape = {r: s for r, s in zip(function.roles, shapes, strict=True) if s is not None}

    kernel = _parse_kernel_shape(name["w"], shape["w"], sharing)
    modes = expand_padding_modes(options.padding_mode, len(kernel.size))
    options = options._replace(sharing=sharing, padding_mode=modes)
    in_channels = _count_in_channels(name["w"], kernel, options)
    # One image sets the sizes, and the other has to agree with it.
    primary, secondary = ("y", "x") if function.is_transposed else ("x", "y")
    channels = {"x": in_channels, "y": kernel.out_channels}
    batch, size = _parse_image_shape(
        name[primary], shape[primary], channels[primary], kernel, name["w"], options
    )
    if function.is_transposed:
        grad_size = None
        if "x" in shape:
            grad_size = _parse_image_shape(
                name["x"], shape["x"], in_channels, kernel, name["w"], options
            )[1]
        axes = resolve_transposed_axes(size, kernel.size, options, grad_size)
    else:
        axes = resolve_forward_axes(size, kernel.size, options)

    used_modes = [mode for mode, axis in zip(modes, axes, strict=True) if axis.is_padded]
    problem = Problem(
        function.operation,
        1 if batch is None else batch,
        in_channels,
        kernel.out_channels,
        _set_periods(axes, name["w"], kernel, options.sharing),
        _get_compute_dtype(dtype, options),
        sharing,
        options.groups,
        next((mode for mode in used_modes if mode != "zeros"), "zeros"),
        options.channels_last,
        options.connections and options.connections.rows,
        options.per_sample,
        mixed_padding_modes=modes if len(set(used_modes)) > 1 else (),
        nodes=_resolve_nodes(axes, name["w"], kernel, options),
    )
    first = int(batch is None)
    expected = {"x": problem.x_shape[first:], "y": problem.y_shape[first:]}
    if shape.get(secondary, expected[secondary]) != expected[secondary]:
        raise ValueError(
            f"{name[secondary]} has shape {shape[secondary]}, but with {name[primary]} "
            f"{shape[primary]}, {name['w']} {shape['w']} and these options the forward result has "
            f"shape {expected[secondary]}; pass the same options as to the forward call"
        )
    if bias_shape is not None:
        _check_bias(bias_shape, problem)

    result_shape = problem.shapes[2]
    if function.operation != "kernel_grad" or options.per_sample:
        result_shape = result_shape[first:]
    is_swapped = function.roles == "xyw"
    conjugate = function.is_gradient and dtypes[1].kind == "c"
    conjugates = (conjugate and is_swapped, conjugate and not is_swapped)
    needs_conversion = conjugate or batch == 0 or len(bias_shape or ()) > 1
    needs_conversion = needs_conversion or any(operand != problem.dtype for operand in dtypes)
    needs_conversion = needs_conversion or (
        options.dtype is not None and options.dtype != problem.dtype
    )
    return ResolvedCall(
        problem,
        result_shape,
        batch is not None,
        is_swapped,
        conjugates,
        needs_conversion,
        options.dtype,
    )


class _KernelLayout(NamedTuple):
    shape: Shape
    out_channels: int
    group_inputs: int
    size: Shape
    periods: Shape


def _parse_kernel_shape(name: str, shape: Shape, sharing: str) -> _KernelLayout:
    rank, remainder = divmod(len(shape) - 2, 1 if sharing == "shared" else 2)
    if rank < 1 or remainder:
        layout = {
            "shared": "(out_channels, in_channels/groups, *kernel). To filter a bare array with a "
            "bare kernel, use correlate",
            "tiled": "(out_channels, in_channels/groups, *kernel, *tiles)",
            "interpolated": "(out_channels, in_channels/groups, *kernel, *grid)",
            "local": "(out_channels, *output_size, in_channels/groups, *kernel)",
        }[sharing]
        raise ValueError(f"{name} has shape {shape}, but a {sharing} kernel's is {layout}")
    if 0 in shape:
        raise ValueError(f"{name} has shape {shape}, but a kernel must not be empty")
    if sharing == "local":
        return _KernelLayout(
            shape, shape[0], shape[rank + 1], shape[rank + 2 :], shape[1 : rank + 1]
        )
    return _KernelLayout(
        shape, shape[0], shape[1], shape[2 : rank + 2], shape[rank + 2 :] or (1,) * rank
    )


def _count_in_channels(name: str, kernel: _KernelLayout, options: Options) -> int:
    groups, table = options.groups, options.connections
    if groups < 1 or kernel.out_channels % groups:
        raise ValueError(
            f"groups is {groups}, but must be a positive divisor of the {kernel.out_channels} "
            f"output channels of {name}"
        )
    if table is None:
        return int(kernel.group_inputs * groups)
    if groups != 1:
        raise ValueError(f"groups is {groups}, but connections take the place of groups; drop one")
    rows, width = len(table.rows), len(table.rows[0])
    if (rows, width) != (kernel.out_channels, kernel.group_inputs):
        raise ValueError(
            f"connections is for {rows} output channels with up to {width} inputs each, but "
            f"{name} of shape {kernel.shape} has {kernel.out_channels} with {kernel.group_inputs}. "
            "A boolean table goes with a full kernel; lists with one as wide as the longest list"
        )
    return int(table.in_channels)


def _parse_image_shape(
    name: str,
    shape: Shape,
    channels: int,
    kernel: _KernelLayout,
    kernel_name: str,
    options: Options,
) -> tuple[int | None, Shape]:
    """An image's batch size, or None for a single sample, and its spatial size."""
    rank, channels_last = len(kernel.size), options.channels_last
    if len(shape) - rank not in (1, 2):
        layout, hint = "(N, *spatial, C)" if channels_last else "(N, C, *spatial)", ""
        if options.sharing == "shared" and len(shape) == rank:
            hint = ". Add a channel axis, or use correlate for a bare array and kernel"
        if options.sharing == "shared" and rank % 2 == 0 and len(shape) - rank // 2 in (1, 2):
            hint += ". For a tiled, local or interpolated kernel, pass sharing="
        raise ValueError(
            f"{name} has shape {shape}, but {kernel_name} of shape {kernel.shape} has {rank} "
            f"spatial axes, so it must be {layout} "
            f"with {rank + 2} axes, or {rank + 1} without N{hint}"
        )
    first = len(shape) - rank - 1
    axis, other_axis = (len(shape) - 1, first) if channels_last else (first, len(shape) - 1)
    if shape[axis] != channels:
        hint = ""
        if shape[other_axis] == channels:
            hint = f"; if they are on axis {other_axis}, pass channels_last={not channels_last}"
        elif options.connections:
            hint = ", which is what connections covers"
        elif shape[axis] % kernel.group_inputs == 0 and channels != kernel.out_channels:
            hint = f"; for a grouped convolution, pass groups={shape[axis] // kernel.group_inputs}"
        elif not first:
            hint = ". To filter a bare array with a bare kernel, use correlate"
        raise ValueError(
            f"{name} has {shape[axis]} channels on axis {axis} but {kernel_name} expects "
            f"{channels} (shapes {shape} and {kernel.shape}, groups={options.groups}){hint}"
        )
    size = shape[first:-1] if channels_last else shape[first + 1 :]
    if 0 in size:
        raise ValueError(f"{name} has shape {shape}, but only the batch axis may be empty")
    return shape[0] if first else None, size


def _set_periods(
    axes: tuple[Axis, ...], name: str, kernel: _KernelLayout, sharing: str
) -> tuple[Axis, ...]:
    if sharing == "interpolated":
        return axes
    outputs = tuple(axis.output_size for axis in axes)
    if sharing == "local" and kernel.periods != outputs:
        raise ValueError(
            f"{name} of shape {kernel.shape} has kernels for {kernel.periods} positions, but this "
            f"convolution has {outputs}; output_size() gives the size to use"
        )
    return tuple(replace(axis, period=t) for axis, t in zip(axes, kernel.periods, strict=True))


def _resolve_nodes(
    axes: tuple[Axis, ...], name: str, kernel: _KernelLayout, options: Options
) -> tuple[tuple[float, ...], ...]:
    nodes: tuple[tuple[float, ...], ...] | None = options.nodes
    if options.sharing != "interpolated":
        if nodes is not None:
            raise ValueError(
                f"nodes is given, but sharing is {options.sharing!r}, not 'interpolated'"
            )
        return ()
    if nodes is None:  # A single output takes the first kernel.
        ends = (max(axis.output_size - 1, 1) for axis in axes)
        return tuple(
            tuple(np.linspace(0, end, n).tolist())
            for end, n in zip(ends, kernel.periods, strict=True)
        )
    if (counts := tuple(map(len, nodes))) != kernel.periods:
        raise ValueError(
            f"nodes has {counts} coordinates per axis, but {name} of shape {kernel.shape} has a "
            f"grid of {kernel.periods}"
        )
    return nodes


def _get_compute_dtype(promoted: np.dtype[Any], options: Options) -> np.dtype[Any]:
    """A requested floating dtype, else the operands' own. Interpolation is never in integers."""
    if options.dtype is not None and options.dtype.kind in "fc":
        return options.dtype
    is_fractional = options.sharing == "interpolated" and promoted.kind == "i"
    return np.dtype(np.float64) if is_fractional else promoted


def _check_bias(shape: Shape, problem: Problem) -> None:
    if problem.operation == "forward":
        channels = problem.out_channels
        allowed = [{1, axis.period, axis.output_size} for axis in problem.axes]
    else:
        channels = problem.in_channels
        allowed = [{1, axis.period * axis.stride, axis.input_size} for axis in problem.axes]
    fits_space = len(shape) == problem.rank + 1 and all(map(set.__contains__, allowed, shape[1:]))
    if shape[:1] != (channels,) or not (len(shape) == 1 or fits_space):
        lengths = ", ".join(" or ".join(map(str, sorted(choices))) for choices in allowed)
        raise ValueError(
            f"bias has shape {shape}, but must be ({channels},), one per channel of the result, or "
            f"({channels}, {lengths}): on each axis 1, the tile period or the result's size"
        )
