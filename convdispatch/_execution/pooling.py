"""Running a pooling block by block, converting the arrays of each as needed."""

from __future__ import annotations

import itertools
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from .._core.arrays import convert, get_namespace, is_ready
from .._core.overflow import find_max_magnitude
from .._core.partition import as_slices, shrink_extent, slice_pooling, split_range
from .._core.problem import Array, Problem, Shape
from .lowering import SUBPROBLEM_BYTES, Lowering, Operands


class SlicedPooling(Lowering):
    """Channels are independent, so the extent of a subproblem is the whole shape of its `y`."""

    @property
    def full_extent(self) -> Shape:
        return self.lowered_problem.y_shape

    @cached_property
    def algorithm_problems(self) -> list[Problem]:
        return [self.lowered_problem]

    def estimate_seconds(self) -> float:
        return self.algorithm.cost(self.lowered_problem)

    def execute(self, operands: Operands, out: Array) -> None:
        self.avoid_double_rounding()._run_blocks(operands, out)

    def _run_blocks(self, operands: Operands, out: Array) -> None:
        problem, dtype = self.lowered_problem, self.lowered_problem.dtype
        xp, is_gradient = get_namespace(out), problem.result_role == "x"
        if out.shape != self.problem.shapes[2]:
            out[...] = 0
        x = None if operands.b is None else _preserve_order(operands.b)
        a, b, out = map(self._as_lowered_view, (operands.a, x, out), self.problem.shapes)
        are_ready = all(v is None or is_ready(v, dtype) for v in (a, b, out))
        extent = self.get_extent(not are_ready)
        if are_ready and extent == problem.y_shape:
            self.algorithm.run(problem, a, b, out, None)
            return

        # Blocks that split a spatial axis may share inputs, or skip some.
        first_part = slice_pooling(problem, tuple(map(range, extent)))[0]
        is_summed = is_gradient and first_part.output_size != problem.output_size
        total = out
        if is_summed:
            total = xp.empty(out.shape, np.float32) if out.dtype.itemsize == 2 else out
            total[...] = 0
        for outputs in itertools.product(*map(split_range, problem.y_shape, extent)):
            part, inputs = slice_pooling(problem, outputs)
            x_index, y_index = as_slices(inputs), as_slices(outputs)
            source = convert(a[y_index if is_gradient else x_index], dtype)
            target = total[x_index if is_gradient else y_index]
            is_in_place = is_ready(target, dtype) and not is_summed
            result = target if is_in_place else xp.empty(target.shape, dtype)
            x_part: Any = None if b is None else convert(b[x_index], dtype)
            self.algorithm.run(part, source, x_part, result, None)
            if is_summed:
                target += result
            elif not is_in_place:
                target[...] = result
        if total is not out:
            out[...] = total

    def _as_lowered_view(self, images: Array | None, shape: Shape) -> Any:
        """`images` in the algorithm's layout, without the inputs that negative padding crops."""
        if images is None:
            return None
        images = images[tuple(map(slice, shape))]
        is_moved = self.lowered_problem.channels_last != self.problem.channels_last
        return get_namespace(images).moveaxis(images, -1, 1) if is_moved else images

    def _find_extent(self, copies_arrays: bool) -> Shape:
        problem = self.lowered_problem

        def count_scratch_bytes(extent: Shape) -> int:
            # A block from the middle has no padding, and so the most inputs.
            starts = ((size - n) // 2 for size, n in zip(problem.y_shape, extent, strict=True))
            block = tuple(range(start, start + n) for start, n in zip(starts, extent, strict=True))
            part = slice_pooling(problem, block)[0]
            is_copied = copies_arrays or part != problem
            copied_bytes = sum(map(prod, part.shapes)) * part.dtype.itemsize * is_copied
            return self.algorithm.scratch(part) + copied_bytes

        return shrink_extent(problem.y_shape, count_scratch_bytes, SUBPROBLEM_BYTES)


def _preserve_order(x: Array) -> Array:
    """`x`, or its ranks if converting it to the gradient's dtype could change an argmax."""
    if x.dtype.kind in "iu" and x.dtype.itemsize == 8 and find_max_magnitude(x) > 2**53:
        x = get_namespace(x).unique(x, return_inverse=True)[1].reshape(x.shape)
    return x
