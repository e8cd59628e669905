"""Running a convolution subproblem by subproblem, converting the arrays of each as needed."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import numpy as np

from .._core.arrays import (
    convert,
    get_accumulator_dtype,
    get_namespace,
    is_broadcast,
    is_contiguous,
    is_ready,
    store_rounded,
)
from .._core.overlap import find_memory_map
from .._core.partition import (
    Region,
    Subproblem,
    as_slices,
    find_dependent_outputs,
    get_image_index,
    shrink_extent,
    slice_groups,
    split_range,
)
from .._core.problem import Array, Shape
from .bias import add_bias
from .convolution_lowering import ConvolutionLowering
from .lowering import Operands
from .real_lowering import has_exact_real_sums
from .weight_cache import PackedWeightCache

_MAX_SMALL_COPY_BYTES = 8 * 2**20
#: Up to this many partial results are summed accurately in the result's own dtype.
_MAX_SHORT_SUM_TERMS = 1000


class SlicedConvolution(ConvolutionLowering):
    def execute(self, operands: Operands, out: Array) -> None:
        if self._run_variant(operands, out):
            return
        if self.groups_per_slice < self.problem.groups:
            self._run_group_slices(operands, out)
            return
        _Executor(self.avoid_double_rounding(), operands).fill(out)

    def _run_group_slices(self, operands: Operands, out: Array) -> None:
        problem, lowerings = self.problem, {}
        a, b, bias, conjugates, _ = operands
        assert b is not None
        for groups in split_range(problem.groups, self.groups_per_slice):
            if len(groups) not in lowerings:
                part = slice_groups(problem, len(groups))
                lowerings[len(groups)] = SlicedConvolution(self.backend, self.algorithm, part)
            image_dim, kernel_dim = -1 if problem.channels_last else 1, int(problem.per_sample)
            dims = [image_dim] * 3
            dims[2 if problem.operation == "kernel_grad" else 1] = kernel_dim
            a_part, b_part, out_part = (
                _take_groups(array, dim, groups, problem.groups)
                for array, dim in zip((a, b, out), dims, strict=True)
            )
            bias_part = None if bias is None else _take_groups(bias, 0, groups, problem.groups)
            lowerings[len(groups)].execute(
                Operands(a_part, b_part, bias_part, conjugates), out_part
            )

    def _run_variant(self, operands: Operands, out: Array) -> bool:
        """Run on narrow images or a channels-last kernel without copies, if the algorithm can."""
        a, b, bias, conjugates, weight_cache = operands
        assert b is not None
        dtype, has_kernel = self.lowered_problem.dtype, self.problem.operation != "kernel_grad"
        kernel, images = (b, (a, out)) if has_kernel else (out, (a, b))
        if any(conjugates) or not all(is_contiguous(v) and v.dtype.isnative for v in images):
            return False
        if bias is not None and (bias.ndim > 1 or not self.fuses_bias):
            return False
        changes: list[tuple[str, Any]] = []
        if any(image.dtype != dtype for image in images):
            names = (dtype if v is kernel else v.dtype for v in (a, b, out))
            changes.append(("storage_dtypes", tuple(map(str, names))))
        variant = None
        if not is_contiguous(kernel) and self.problem.sharing == "shared":
            in_memory_order = kernel.transpose(0, *range(2, kernel.ndim), 1)
            if is_ready(in_memory_order, dtype):
                variant = self.find_variant(*changes, ("kernel_channels_last", True))
        is_kernel_ready = variant is not None or is_ready(kernel, dtype)
        variant = variant or (self.find_variant(*changes) if changes else None)
        if variant is None or not (is_kernel_ready or self._may_convert(kernel)):
            return False
        is_rounded = out.dtype.kind in "iu" and dtype.kind == "f"
        if is_rounded and (a.dtype.kind not in "biu" or not get_namespace(b).isfinite(b).all()):
            return False  # Only the core reports a NaN that an integer cannot hold.
        if dtype.kind == "i" and variant.storage_dtypes and not has_exact_real_sums(a, b):
            return False

        bias = None if bias is None else convert(bias, dtype)
        if has_kernel:

            def get_kernel() -> Array:
                return kernel if is_kernel_ready else convert(kernel, dtype)

            w = (
                weight_cache.get_packed(self.algorithm, variant, get_kernel)
                if weight_cache
                else get_kernel()
            )
            self.algorithm.run(variant, a, w, out, bias)
        else:
            buffer = out if is_kernel_ready else get_namespace(out).empty(out.shape, dtype)
            self.algorithm.run(variant, a, b, buffer, None)
            if not is_kernel_ready:
                out[...] = buffer
        return True

    def _may_convert(self, kernel: Array) -> bool:
        return self.problem.sharing == "shared" or kernel.nbytes <= _MAX_SMALL_COPY_BYTES


def _take_groups(array: Array, dim: int, groups: range, group_count: int) -> Array:
    width = array.shape[dim] // group_count
    channels = slice(groups.start * width, groups.stop * width)
    return array[(*(slice(None),) * (dim % array.ndim), channels)]


class _Executor:
    """One call's arrays, and the loops over its subproblems."""

    def __init__(self, lowering: ConvolutionLowering, operands: Operands) -> None:
        a, b, bias, conjugates, self.weight_cache = operands
        assert b is not None
        self.lowering, self.problem = lowering, lowering.lowered_problem
        self.xp, self.dtype = get_namespace(a), self.problem.dtype
        self.is_kernel_conjugate = conjugates[1]
        self.bias = None if bias is None else convert(bias, self.dtype)

        has_kernel = self.problem.operation != "kernel_grad"
        self.arrays = [self._as_lowered_layout(a), b if has_kernel else self._as_lowered_layout(b)]
        self.conjugates = list(conjugates)
        # A whole copy keeps the subproblems, and so the bits, the same as for a contiguous array.
        is_always_copied = (False, has_kernel and self.problem.sharing == "shared")
        for i, array in enumerate(self.arrays):
            if is_always_copied[i] or self._may_copy_whole(array):
                self.arrays[i] = convert(array, self.dtype, conjugates[i])
                self.conjugates[i] = False

    def fill(self, out: Array) -> None:
        if self.problem.operation != "kernel_grad":
            out = self._as_lowered_layout(out)
        if self._may_copy_whole(out):
            with self._write_through_buffer(out) as buffer:
                self._run_subproblems(buffer)
        else:
            self._run_subproblems(out)

    def _run_subproblems(self, out: Array) -> None:
        are_ready = all(is_ready(array, self.dtype) for array in (*self.arrays, out))
        extent = self.lowering.get_extent(not are_ready or any(self.conjugates))
        batches, *by_axis = map(split_range, self.lowering.full_extent, extent)
        regions = list(itertools.product(*by_axis))
        if self.weight_cache is None and len(batches) * len(regions) > 1:
            self.weight_cache = PackedWeightCache()

        if self.problem.operation == "forward":
            for samples, region in itertools.product(batches, regions):
                part = self.lowering.get_subproblem(samples, region)
                self._run_with_bias(part, self._read_x(0, part), out[part.y_index], region)
        elif self.problem.operation == "input_grad":
            for samples in batches:
                self._run_input_grad(samples, regions, out[samples.start : samples.stop])
        else:
            # Subproblems are summed where their results overlap, and written apart elsewhere.
            is_local = self.problem.sharing == "local"
            for summed_batches, summed_regions in itertools.product(
                [[samples] for samples in batches] if self.problem.per_sample else [batches],
                [[region] for region in regions] if is_local else [regions],
            ):
                self._run_kernel_grad(summed_batches, summed_regions, out)

    def _run_input_grad(self, samples: range, regions: list[Region], out: Array) -> None:
        all_inputs = tuple(map(range, self.problem.input_size))
        part = self.lowering.get_subproblem(samples, regions[0])
        if len(regions) == 1 and part.input_ranges == all_inputs and not part.has_gaps:
            self._run_with_bias(part, self._read_y(part), out, all_inputs)
        elif len(regions) == 1 and part.can_fold_in_place and self.dtype.itemsize > 2:
            out[...] = self._add_bias(part.fold(self._compute_padded_input_grad(part)), all_inputs)
        elif out.dtype.itemsize > 2:
            self._sum_input_grads(samples, regions, all_inputs, out)
        else:
            self._run_half_input_grad(samples, tuple(map(len, regions[0])), out)

    def _run_half_input_grad(self, samples: range, extent: Shape, out: Array) -> None:
        """Sum in float32, so as to round only once, but one small block at a time."""
        problem, size = self.problem, self.problem.input_size
        position_bytes = 4 * len(samples) * problem.in_channels
        block_size = shrink_extent(size, lambda s: position_bytes * prod(s), _MAX_SMALL_COPY_BYTES)
        for block in itertools.product(*map(split_range, size, block_size)):
            by_axis = [
                [
                    outputs[start : start + length]
                    for outputs in find_dependent_outputs(axis, inputs, mode)
                    for start in range(0, len(outputs), length)
                ]
                for axis, inputs, length, mode in zip(
                    problem.axes, block, extent, problem.padding_modes, strict=True
                )
            ]
            target = out[get_image_index(problem, as_slices(block))]
            total = self.xp.empty(target.shape, np.float32)
            self._sum_input_grads(samples, itertools.product(*by_axis), block, total)
            target[...] = total

    def _sum_input_grads(
        self, samples: range, regions: Iterable[Region], block: Region, total: Array
    ) -> None:
        """Fill `total`, a `block` of the result, from subproblems that overlap or are padded."""
        total[...] = 0
        for region in regions:
            part = self.lowering.get_subproblem(samples, region)
            part.scatter_add(self._compute_padded_input_grad(part), total, block)
        self._add_bias(total, block)

    def _compute_padded_input_grad(self, part: Subproblem) -> Array:
        result: Array = self.xp.empty(part.problem.x_shape, self.dtype)
        self.lowering.run_subproblem(part.problem, self._read_y(part), self._read_w(part), result)
        return result

    def _add_bias(self, images: Array, region: Region) -> Array:
        if self.bias is not None:
            add_bias(images, self.bias, region, self.problem.channels_last)
        return images

    def _run_kernel_grad(self, batches: list[range], regions: list[Region], out: Array) -> None:
        run, is_local = self.lowering.run_subproblem, self.problem.sharing == "local"
        part = self.lowering.get_subproblem(batches[0], regions[0])
        if self.problem.per_sample:
            out = out[batches[0].start : batches[0].stop]
        if is_local:
            out = out[(slice(None),) * self.problem.per_sample + part.w_index]
        if len(batches) == len(regions) == 1 and (is_local or part.has_whole_kernel):
            with self._write_through_buffer(out) as buffer:
                run(part.problem, self._read_y(part), self._read_x(1, part), buffer)
            return
        # A double-width accumulator for a large kernel would exceed the scratch limit.
        is_short = len(batches) * len(regions) <= _MAX_SHORT_SUM_TERMS and out.dtype.itemsize > 2
        is_in_place = is_short and out.nbytes > _MAX_SMALL_COPY_BYTES
        total = out if is_in_place else self.xp.empty(out.shape, get_accumulator_dtype(self.dtype))
        total[...] = 0
        for samples, region in itertools.product(batches, regions):
            part = self.lowering.get_subproblem(samples, region)
            term = self.xp.empty(part.problem.shapes[2], self.dtype)
            run(part.problem, self._read_y(part), self._read_x(1, part), term)
            total[... if is_local else part.w_index] += term
            del term  # Free it before the next one is allocated.
        if not is_in_place:
            out[...] = total

    def _run_with_bias(self, part: Subproblem, a: Array, out: Array, region: Region) -> None:
        is_fused = self.bias is not None and self.bias.ndim == 1 and self.lowering.fuses_bias
        with self._write_through_buffer(out) as buffer:
            fused_bias = self.bias if is_fused else None
            self.lowering.run_subproblem(part.problem, a, self._read_w(part), buffer, fused_bias)
            if not is_fused:
                self._add_bias(buffer, region)

    def _read_x(self, operand_index: int, part: Subproblem) -> Array:
        x, index = self.arrays[operand_index], part.x_index
        x = part.gather(x) if index is None else x[index]
        return convert(x, self.dtype, self.conjugates[operand_index])

    def _read_y(self, part: Subproblem) -> Array:
        return convert(self.arrays[0][part.y_index], self.dtype, self.conjugates[0])

    def _read_w(self, part: Subproblem) -> Any:
        def get_kernel() -> Array:
            return convert(self.arrays[1][part.w_index], self.dtype, self.conjugates[1])

        cache, lowering = self.weight_cache, self.lowering
        if cache is None or lowering.splits_connections or not part.has_whole_kernel:
            return get_kernel()
        return cache.get_packed(
            lowering.algorithm, part.problem, get_kernel, self.is_kernel_conjugate
        )

    def _as_lowered_layout(self, images: Array) -> Array:
        is_moved = self.lowering.problem.channels_last and not self.problem.channels_last
        return images.transpose(0, -1, *range(1, images.ndim - 1)) if is_moved else images

    def _may_copy_whole(self, array: Array) -> bool:
        if array.size * self.dtype.itemsize <= _MAX_SMALL_COPY_BYTES:
            return True
        would_grow = is_broadcast(array) or array.dtype.itemsize < self.dtype.itemsize
        return not would_grow and find_memory_map(array) is None

    @contextmanager
    def _write_through_buffer(self, target: Array) -> Iterator[Array]:
        """A contiguous array of the lowered dtype, whose contents end up in `target`."""
        if is_ready(target, self.dtype):
            yield target
        else:
            buffer = self.xp.empty(target.shape, self.dtype)
            yield buffer
            store_rounded(target, buffer)
