"""Sizes and strides for the kernels: the Python side of `kernels/geometry.cu`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd, prod
from typing import Any

import numpy as np

from convdispatch.backend import Array, Axis, Problem, Shape, ceil_div

from ._kernel import Program, get_value_dtype

#: Sizes and coordinates under this are indexed with 32 bits, so that a sum of two cannot overflow.
INDEX32_LIMIT = 1 << 30


UNIT_AXIS = Axis(input_size=1, output_size=1, kernel_size=1)


def get_output_step(axis: Axis) -> int:
    """The outputs that advance the input index as far as `get_tap_step` taps do."""
    return axis.dilation // gcd(axis.stride, axis.dilation)


def get_tap_step(axis: Axis) -> int:
    return axis.stride // gcd(axis.stride, axis.dilation)


class Divisor(int):
    """A number that kernels divide by. It is passed with a multiplier and a shift."""

    def get_fields(self) -> tuple[int, int, int]:
        """`n // self == ((n * multiplier >> 32) + n) >> shift`, for `0 <= n < 2**31`."""
        shift = (self - 1).bit_length()
        return int(self), (((1 << shift) - self) << 32) // self + 1, shift


def as_structure(fields: Array) -> Array:
    """A vector as the one-element array that CuPy passes to a kernel by value."""
    return fields.view([("fields", fields.dtype, len(fields))])


def fits_index32(problem: Problem) -> bool:
    """Whether 32 bits hold every offset and coordinate, even of idle threads past the edges."""

    def get_extent(axis: Axis) -> int:
        overhang = axis.stride * (axis.period + 32 * axis.dilation)
        return axis.input_size + axis.padded_size + abs(axis.before) + overhang

    return max(*map(get_extent, problem.axes), *map(prod, problem.shapes)) < INDEX32_LIMIT


@dataclass(frozen=True)
class Geometry:
    """A problem on contiguous arrays. With `batch_last`, the batch axis of x and y is last."""

    problem: Problem
    batch_last: bool = False
    #: Whether `problem` is the forward form of an input gradient, and so reads `w` flipped.
    is_transposed: bool = False

    @classmethod
    def as_forward(cls, problem: Problem) -> Geometry:
        """Turn an input gradient with stride 1 and shared kernels into a forward convolution."""
        if problem.operation != "input_grad":
            return cls(problem)
        axes = tuple(
            replace(
                a, input_size=a.output_size, output_size=a.input_size, before=a.span - 1 - a.before
            )
            for a in problem.axes
        )
        channels = {"in_channels": problem.out_channels, "out_channels": problem.in_channels}
        forward = replace(problem, operation="forward", axes=axes, **channels)  # type: ignore[arg-type]
        return cls(forward, is_transposed=True)

    def select_axes[T](self, values: Iterable[T], unit_axis_value: T) -> tuple[T, ...]:
        """Drop unit axes, then pad to two axes, so that one program serves ranks 1 and 2."""
        selected = [
            v for v, axis in zip(values, self.problem.axes, strict=True) if axis != UNIT_AXIS
        ]
        return (*selected, *[unit_axis_value] * (2 - len(selected)))

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return self.select_axes(self.problem.axes, UNIT_AXIS)

    @cached_property
    def index(self) -> np.dtype[Any]:
        return np.dtype(np.int32 if fits_index32(self.problem) else np.int64)

    @property
    def value_dtype(self) -> np.dtype[Any]:
        return get_value_dtype(self.problem.dtype)

    @property
    def out_size(self) -> int:
        return prod(self.problem.shapes[2])

    def count_phases(self, axis: Axis) -> int:
        """Positions this far apart use the same weights."""
        if self.problem.operation != "input_grad":
            return axis.period
        if self.problem.sharing == "local":
            return axis.input_size
        return min(axis.stride * axis.period, axis.input_size)

    def count_repeats(self, axis: Axis) -> int:
        """The most positions that one phase has."""
        size = axis.input_size if self.problem.operation == "input_grad" else axis.output_size
        return ceil_div(size, self.count_phases(axis))

    def make_program(self, file: str, **macros: int | str) -> Program:
        mode = self.problem.padding_mode
        padding = mode.upper() if mode in ("zeros", "replicate") else "PERIODIC"
        macros = {"RANK": len(self.axes), "PADDING": padding, **macros}
        return Program(file, self.problem.dtype, self.index, tuple(macros.items()))

    def pack_task_order(self, channel_count: int, position_count: int) -> Array:
        """The structure `TaskOrder`, for so many tasks along the channels and the positions."""
        counts = (channel_count, position_count) if self.problem.channels_last else (1, 1)
        return self.pack_structure(*map(Divisor, counts))

    def pack_structure(self, *numbers: int) -> Array:
        """A C pack_structure of indices and divisors."""
        fields = [f for n in numbers for f in (n.get_fields() if isinstance(n, Divisor) else (n,))]
        return as_structure(np.array(fields, np.int64).astype(self.index))

    @cached_property
    def argument(self) -> Array:
        """The pack_structure `Geometry`."""
        problem = self.problem
        x_sample, x_channel, *x = self._get_image_strides(problem.x_shape)
        y_sample, y_channel, *y = self._get_image_strides(problem.y_shape)
        w_output, w_input, taps, periods = self._get_weight_strides()
        w_origin, w_group = 0, problem.group_outputs * w_output
        if self.is_transposed:
            w_output, w_input = w_input, problem.group_outputs * w_input
            w_origin, taps = w_output - 1, [-stride for stride in taps]
        strides = self.select_axes(zip(x, y, taps, periods, strict=True), (0, 0, 0, 0))

        fields: list[int] = []
        for axis, axis_strides in zip(self.axes, strides, strict=True):
            sizes = axis.input_size, axis.output_size, axis.kernel_size, axis.stride, axis.dilation
            steps = (
                axis.period,
                get_output_step(axis),
                get_tap_step(axis),
                self.count_phases(axis),
                self.count_repeats(axis),
                self._get_padding_period(axis),
            )
            fields += *map(Divisor, sizes + steps), axis.before, *axis_strides
        channels = problem.groups, problem.group_inputs, problem.group_outputs
        fields += map(Divisor, (problem.batch, *channels))
        fields += x_sample, x_channel, y_sample, y_channel, w_origin, w_group, w_output, w_input
        return self.pack_structure(*fields, self.out_size)

    def _get_padding_period(self, axis: Axis) -> int:
        """The period of the padded input in the modes that have one."""
        size = axis.input_size
        periods = {"circular": size, "symmetric": 2 * size, "reflect": max(2 * size - 2, 1)}
        return periods.get(self.problem.padding_mode, 1)

    def _get_image_strides(self, shape: Shape) -> list[int]:
        """Between samples, channels and each axis's positions."""
        if self.batch_last:
            *strides, sample = get_row_major_strides((*shape[1:], shape[0]))
        else:
            sample, *strides = get_row_major_strides(shape)
        if self.problem.channels_last:
            strides.insert(0, strides.pop())
        return [sample, *strides]

    def _get_weight_strides(self) -> tuple[int, int, list[int], list[int]]:
        """Between output channels, input channels, each axis's taps and each axis's kernels."""
        problem, rank = self.problem, self.problem.rank
        one_kernel = (problem.group_inputs, *problem.kernel_size)
        if problem.sharing == "local":
            output, *rest = get_row_major_strides(
                (problem.out_channels, *problem.periods, *one_kernel)
            )
            return output, rest[rank], rest[rank + 1 :], rest[:rank]
        output, channel, *rest = get_row_major_strides(
            (problem.out_channels, *one_kernel, *problem.periods)
        )
        return output, channel, rest[:rank], rest[rank:]


def get_row_major_strides(shape: Shape) -> list[int]:
    return [prod(shape[d + 1 :]) for d in range(len(shape))]
