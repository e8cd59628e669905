"""Images, kernels and windows as stacks of matrices, one for each group and tile phase.

Output `j` of an axis is number `j // period` of phase `j % period`. With a column for each sample
and such number, all three sharings are the same products:

    patches  (groups, phases, group_inputs * taps, columns)
    outputs  (groups, phases, group_outputs, columns)
    kernels  (groups, phases, group_outputs, group_inputs * taps)

A stack of one is a bare matrix.
"""

from __future__ import annotations

import itertools
from math import prod
from typing import Any

import numpy as np

from convdispatch.backend import Array, Problem, Shape, ceil_div, get_accumulator_dtype


class Patches:
    """The shapes, strides and slices of one problem, computed once."""

    nbytes = 0

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        axes, groups = problem.axes, problem.groups
        self.outputs_per_phase = tuple(ceil_div(axis.output_size, axis.period) for axis in axes)
        # Each phase is rounded up to the same length, with outputs that do not exist.
        self.rounded_size = tuple(
            n * axis.period for n, axis in zip(self.outputs_per_phase, axes, strict=True)
        )
        self.is_ragged = self.rounded_size != problem.output_size

        size, interior, source = [], [], []
        for axis, outputs in zip(axes, self.rounded_size, strict=True):
            inputs = axis.reach(range(outputs))
            start = max(inputs.start, 0)
            stop = max(min(inputs.stop, axis.input_size), start)
            is_whole = inputs.start == 0 and inputs.stop <= axis.input_size
            size.append(axis.input_size if is_whole else len(inputs))
            source.append(slice(None) if is_whole else slice(start, stop))
            interior.append(
                slice(None) if is_whole else slice(start - inputs.start, stop - inputs.start)
            )
        self.padded_shape = (problem.batch, problem.in_channels, *size)
        self.interior: tuple[Any, ...] = (..., *interior)
        self.source: tuple[Any, ...] = (..., *source)
        self.needs_padding = any(part != slice(None) for part in source)

        self.phases, columns = prod(problem.periods), problem.batch * prod(self.outputs_per_phase)
        stack = (groups, self.phases) if groups * self.phases > 1 else ()
        depth = problem.group_inputs * prod(problem.kernel_size)
        self.patches_shape = (*stack, depth, columns)
        self.outputs_shape = (*stack, problem.group_outputs, columns)
        self.kernels_shape = (*stack, problem.group_outputs, depth)
        self.bias_shape = (-1, *(1,) * problem.rank)
        self.outputs_need_no_copy = problem.batch == self.phases == 1
        self.windows_shape = (
            *(groups, *problem.periods),
            *(problem.group_inputs, *problem.kernel_size),
            *(problem.batch, *self.outputs_per_phase),
        )
        self.window_strides = self._get_window_strides(problem.dtype.itemsize)

    def _get_window_strides(self, itemsize: int) -> Shape:
        shape, axes = self.padded_shape, self.problem.axes
        sample, channel, *axis_strides = (
            itemsize * prod(shape[i + 1 :]) for i in range(len(shape))
        )
        along = list(zip(axes, axis_strides, strict=True))
        strides = (
            *(channel * self.problem.group_inputs, *(a.stride * stride for a, stride in along)),
            *(channel, *(a.dilation * stride for a, stride in along)),
            *(sample, *(a.period * a.stride * stride for a, stride in along)),
        )
        return tuple(s * (n > 1) for s, n in zip(strides, self.windows_shape, strict=True))

    def im2col(self, x: Array) -> Array:
        if self.needs_padding:
            padded = np.zeros(self.padded_shape, x.dtype)
            padded[self.interior] = x[self.source]
            x = padded
        patches = np.ndarray(self.windows_shape, x.dtype, x, 0, self.window_strides).copy()
        if self.is_ragged:
            self._clear_missing_outputs(patches)
        return patches.reshape(self.patches_shape)

    def col2im(self, patches: Array, out: Array) -> None:
        """The transpose of `im2col`: add each patch back where it came from."""
        rank = self.problem.rank
        patches = patches.reshape(self.windows_shape)
        self._clear_missing_outputs(patches)

        # Windows overlap, but not once either the tap or the position is fixed on every axis.
        looped_axes: list[int] = []
        for i, (taps, outputs) in enumerate(
            zip(self.problem.kernel_size, self.rounded_size, strict=True)
        ):
            looped_axes += [rank + 2 + i] if taps <= outputs else [1 + i, 2 * rank + 3 + i]
        lengths = [self.windows_shape[axis] for axis in looped_axes]
        dtype = get_accumulator_dtype(out.dtype) if prod(lengths) > 64 else out.dtype
        total = np.zeros(self.padded_shape, dtype)
        windows = np.ndarray(
            self.windows_shape, dtype, total, 0, self._get_window_strides(dtype.itemsize)
        )
        windows, patches = (
            np.moveaxis(v, looped_axes, range(len(looped_axes))) for v in (windows, patches)
        )
        for index in itertools.product(*map(range, lengths)):
            target = windows[index]
            target += patches[index]

        if self.needs_padding:
            out[...] = 0
        out[self.source] = total[self.interior]

    def _clear_missing_outputs(self, windows: Array) -> None:
        """They have a zero gradient, but zero times NaN would still spread."""
        rank = self.problem.rank
        for i, axis in enumerate(self.problem.axes):
            if phases := axis.output_size % axis.period:
                index: list[Any] = [slice(None)] * windows.ndim
                index[1 + i], index[2 * rank + 3 + i] = slice(phases, None), -1
                windows[tuple(index)] = 0

    def _view_by_phase(self, y: Array) -> Array:
        """A view of whole periods of outputs with the axes of the outputs' matrices."""
        problem = self.problem
        split = itertools.chain(*zip(self.outputs_per_phase, problem.periods, strict=True))
        y = y.reshape(problem.batch, problem.groups, problem.group_outputs, *split)
        return y.transpose(1, *range(4, y.ndim, 2), 2, 0, *range(3, y.ndim, 2))

    def _allocate_rounded(self, y: Array) -> tuple[Array, tuple[Any, ...]]:
        """Zeros for whole periods of outputs, and the index of the real ones."""
        rounded = np.zeros((*y.shape[:2], *self.rounded_size), y.dtype)
        return rounded, (..., *map(slice, self.problem.output_size))

    def read_outputs(self, y: Array) -> Array:
        if self.outputs_need_no_copy:
            return y.reshape(self.outputs_shape)
        if self.is_ragged:
            rounded, real = self._allocate_rounded(y)
            rounded[real] = y
            y = rounded
        return np.ascontiguousarray(self._view_by_phase(y)).reshape(self.outputs_shape)

    def write_outputs(self, outputs: Array, y: Array) -> None:
        rounded, real = self._allocate_rounded(y) if self.is_ragged else (y, ())
        view = self._view_by_phase(rounded)
        view[...] = outputs.reshape(view.shape)
        if self.is_ragged:
            y[...] = rounded[real]

    def view_kernels(self, w: Array) -> Array:
        """A view of `w`. A tiled one is strided in a way that BLAS does not take."""
        if self.phases == 1:
            return w.reshape(self.kernels_shape)
        groups, phases, rows, depth = self.kernels_shape
        if self.problem.sharing == "local":
            return w.reshape(groups, rows, phases, depth).swapaxes(1, 2)
        return np.moveaxis(w.reshape(groups, rows, depth, phases), 3, 1)
