"""A layer's call as gathers, matrix products and plain convolutions, which ONNX can express.

The index tables are constants of the graph, so the batch size may be dynamic but the spatial size
may not.
"""

from __future__ import annotations

from math import prod

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .._core.padding import get_source_indices
from .._core.problem import Array, Axis, Problem, ceil_div
from .._frontend.call import resolve
from .._frontend.options import Options


def is_exporting_to_onnx() -> bool:
    is_traced = torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return is_traced and torch.onnx.is_in_onnx_export()


def run_standard_operators(
    function: str, x: Tensor, weight: Tensor, bias: Tensor | None, options: Options
) -> Tensor:
    """`conv` or `conv_transpose`, as `function` says, from PyTorch's own operators."""
    rank = (weight.ndim - 2) // (1 if options.sharing == "shared" else 2)
    is_batched = x.ndim == rank + 2
    shapes = tuple(map(int, x.shape[is_batched:])), tuple(map(int, weight.shape)), None
    problem = resolve(function, shapes, (np.dtype(float),) * 2, None, options.freeze()).problem
    x = x if is_batched else x[None]
    x = x.movedim(-1, 1) if options.channels_last else x

    if problem.sharing == "local":
        weight = weight.movedim(tuple(range(1, rank + 1)), tuple(range(-rank, 0)))
    if problem.connections:
        weight = _expand_connections(weight, problem)
    if function == "conv_transpose":
        y = _convolve_transposed(x, weight, problem)
    elif problem.sharing == "interpolated":
        y = _convolve_interpolated(x, weight, problem)
    elif problem.sharing == "shared" and rank <= 3:
        y = _convolve_shared(x, weight, problem)
    else:
        y = _convolve_periodic(x, weight, problem)

    if bias is not None:
        for dim in range(1, bias.ndim):
            bias = _select(bias, dim, np.arange(int(y.shape[dim + 1])) % int(bias.shape[dim]))
        y = y + bias[(..., *(None,) * (rank + 1 - bias.ndim))]
    y = y.movedim(1, -1) if options.channels_last else y
    return y if is_batched else y[0]


def _select(tensor: Tensor, dim: int, indices: Array) -> Tensor:
    """The slices at `indices` along `dim`, with zeros where an index is -1."""
    if indices.min() < 0:
        tensor = functional.pad(tensor, [0, 0] * (tensor.ndim - 1 - dim) + [1, 0])
        indices = indices + 1
    return tensor.index_select(dim, torch.tensor(indices.ravel().tolist(), device=tensor.device))


def _expand_connections(weight: Tensor, problem: Problem) -> Tensor:
    """The dense kernel, with zeros for the channel pairs that are not connected."""
    rows = np.array(problem.connections)
    outputs, columns = np.nonzero(rows >= 0)
    sources = np.full((problem.out_channels, problem.in_channels), -1)
    sources[outputs, rows[outputs, columns]] = outputs * rows.shape[1] + columns
    return _select(weight.flatten(0, 1), 0, sources).unflatten(0, sources.shape)  # type: ignore[no-any-return, no-untyped-call]


def _get_padded_sources(axis: Axis, mode: str) -> Array:
    return get_source_indices(axis.reach(range(axis.output_size)), axis.input_size, mode)


def _run_convolution(x: Tensor, weight: Tensor, problem: Problem, is_transposed: bool) -> Tensor:
    """PyTorch's convolution with the problem's strides and dilations, and no padding."""
    strides, dilations = zip(*((a.stride, a.dilation) for a in problem.axes), strict=True)
    zeros = (0,) * problem.rank
    return torch.convolution(
        x, weight, None, strides, zeros, dilations, is_transposed, zeros, problem.groups
    )


def _get_margins(problem: Problem) -> list[int]:
    """The padding in the order of `functional.pad`."""
    return [length for axis in reversed(problem.axes) for length in (axis.before, axis.after)]


def _convolve_shared(x: Tensor, weight: Tensor, problem: Problem) -> Tensor:
    if set(problem.padding_modes) == {"zeros"}:
        return _run_convolution(functional.pad(x, _get_margins(problem)), weight, problem, False)
    for dim, (axis, mode) in enumerate(zip(problem.axes, problem.padding_modes, strict=True), 2):
        x = _select(x, dim, _get_padded_sources(axis, mode))
    return _run_convolution(x, weight, problem, False)


def _convolve_interpolated(x: Tensor, weight: Tensor, problem: Problem) -> Tensor:
    """Convolve with every node's kernel, and blend the results one axis at a time."""
    grid, rank = weight.shape[-problem.rank :], problem.rank
    kernels = weight.flatten(-rank).movedim(-1, 1).flatten(0, 1)
    y = torch.unflatten(_convolve_shared(x, kernels, problem), 1, (problem.out_channels, *grid))
    for i, (nodes, length) in enumerate(zip(problem.nodes, problem.output_size, strict=True)):
        shares = [np.interp(range(length), nodes, row).tolist() for row in np.eye(len(nodes))]
        shape = len(nodes), *(1,) * (rank - 1), length, *(1,) * (rank - 1 - i)
        y = (y * y.new_tensor(shares).view(shape)).sum(2)
    return y


def _convolve_transposed(y: Tensor, weight: Tensor, problem: Problem) -> Tensor:
    x = _run_convolution(y, weight, problem, True)
    if set(problem.padding_modes) == {"zeros"}:
        return functional.pad(x, [-length for length in _get_margins(problem)])
    for dim, (axis, mode) in enumerate(zip(problem.axes, problem.padding_modes, strict=True), 2):
        # Each input is the sum of the padded positions that stand for it.
        sources = _get_padded_sources(axis, mode)
        groups = [np.flatnonzero(sources == index) for index in range(axis.input_size)]
        width = max(map(len, groups))
        table = np.array([[*group, *[-1] * (width - len(group))] for group in groups])
        x = torch.unflatten(_select(x, dim, table), dim, table.shape).sum(dim + 1)
    return x


def _convolve_periodic(x: Tensor, weight: Tensor, problem: Problem) -> Tensor:
    """One matrix product for each kernel of `weight`, which is `(O, C/groups, *kernel, *periods)`.

    Along each axis, output `repeat * period + phase` uses kernel `phase`.
    """
    rank, groups, periods = problem.rank, problem.groups, problem.periods
    repeats = [ceil_div(axis.output_size, axis.period) for axis in problem.axes]
    for i, axis in reversed(list(enumerate(problem.axes))):
        outputs = np.arange(repeats[i] * axis.period).reshape(repeats[i], axis.period, 1)
        positions = outputs * axis.stride + np.arange(axis.kernel_size) * axis.dilation
        sources = get_source_indices(
            positions - axis.before, axis.input_size, problem.padding_modes[i]
        )
        x = torch.unflatten(_select(x, 2 + i, sources), 2 + i, sources.shape)

    # From (N, group, channel, repeat, phase, tap, repeat, phase, tap, ...) to a stack of matrices.
    repeat_dims, phase_dims, tap_dims = (range(3 + j, 3 + 3 * rank, 3) for j in range(3))
    x = torch.unflatten(x, 1, (groups, -1)).permute(0, 1, *phase_dims, *repeat_dims, 2, *tap_dims)
    depth = problem.in_channels // groups * prod(problem.kernel_size)
    patches = x.reshape(-1, groups, prod(periods), prod(repeats), depth)
    kernels = weight.reshape(groups, problem.group_outputs, depth, prod(periods))
    y = (patches @ kernels.permute(0, 3, 2, 1)).reshape(
        -1, groups, *periods, *repeats, problem.group_outputs
    )

    spatial_dims = (dim for i in range(2, 2 + rank) for dim in (i + rank, i))
    sizes = (count * period for count, period in zip(repeats, periods, strict=True))
    y = y.permute(0, 1, 2 + 2 * rank, *spatial_dims).reshape(-1, problem.out_channels, *sizes)
    return y[tuple(map(slice, (None, None, *problem.output_size)))]
