"""The task graph of a convolution, a pooling, or one of their gradients."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache
from math import prod

import dask.array as da
from dask.task_spec import Task

from ..._core.arrays import get_namespace
from ..._core.partition import (
    Region,
    Subproblem,
    find_dependent_outputs,
    slice_pooling,
    slice_problem,
)
from ..._core.problem import POOLINGS, Problem, Shape, ceil_div
from ..._dispatch.preference import as_preference, get_default_preference
from ..._dispatch.selection import dispatch
from ..._frontend.call import resolve_cached
from ..._frontend.functions import FUNCTIONS, CallArguments
from ..._frontend.options import as_shape
from . import _tasks
from ._chunks import Split, get_splits, iter_blocks, limit_chunk_size, split_at
from ._graph import BlockReader, Graph, make_task
from ._operands import Operand, as_operands
from ._worker import TaskContext, run_subproblem


def build_result(call: CallArguments) -> da.Array:
    function = FUNCTIONS[call.function]
    a_name, b_name, shape_name = function.names
    named = {a_name: call.a, **({b_name: call.b} if b_name else {})}
    operands, device = as_operands(named if call.bias is None else {**named, "bias": call.bias})
    arrays, bias = operands[: len(named)], None if call.bias is None else operands[-1]
    shape = as_shape(shape_name, call.result_shape) if shape_name else None
    resolved = resolve_cached(
        call.function,
        (arrays[0].shape, arrays[1].shape if b_name else None, shape),
        tuple(operand.dtype for operand in operands),
        None if bias is None else bias.shape,
        call.options.freeze(),
    )
    problem, result_shape = resolved.problem, resolved.result_shape
    by_role = [
        (role, array if resolved.is_batched or role == "w" else array[None])
        for role, array in zip(function.roles, arrays, strict=False)
    ]
    backend = as_preference(call.backend) or None
    default = get_default_preference() if call.backend is None else ()
    context = TaskContext(resolved.conjugates, device, backend, call.algorithm, default)
    has_batch_axis = len(result_shape) == len(problem.shapes[2])
    builder = _GraphBuilder(
        call.function,
        problem,
        result_shape if has_batch_axis else (1, *result_shape),
        context,
        by_role[::-1] if resolved.is_swapped else by_role,
        bias,
    )
    return builder.build() if has_batch_axis else builder.build()[0]


class _GraphBuilder:
    """One call's graph. Blocks and splits of images are in the order (N, C, *spatial).

    Args:
        result_shape: With the batch axis. A pooling gradient's includes the inputs that `problem`
            crops.
        operands: The problem's `a` and `b`, each with its role: "x", "w" or "y".
    """

    def __init__(
        self,
        label: str,
        problem: Problem,
        result_shape: Shape,
        context: TaskContext,
        operands: list[tuple[str, Operand]],
        bias: Operand | None,
    ) -> None:
        self.problem = replace(problem, dtype=_tasks.get_working_dtype(problem.dtype))
        self.dtype, self.result_shape, self.context = problem.dtype, result_shape, context
        self.is_pooling = problem.operation in POOLINGS
        role, b = operands[-1]
        if role == "w" and problem.sharing != "local" and isinstance(b, da.Array):
            operands = [operands[0], (role, b.rechunk(-1))]
        arrays = [array for _, array in operands] + ([] if bias is None else [bias])
        chunk_bytes = max(
            prod(map(max, a.chunks)) * a.dtype.itemsize for a in arrays if isinstance(a, da.Array)
        )
        outputs = self._choose_output_splits(operands)
        is_input_grad = problem.result_role == "x"
        splits = self._as_input_splits(outputs) if is_input_grad else outputs
        self.splits = limit_chunk_size(splits, self._count_bytes, chunk_bytes)
        self.first_block = [split[0] for split in (outputs if is_input_grad else self.splits)]

        self.graph = Graph(label, arrays, repr(problem), context, self.splits)
        modes = self._as_layout(["zeros", "zeros", *problem.padding_modes])
        self.readers = [
            (role, BlockReader(self.graph, array, modes if role == "x" else ()))
            for role, array in operands
        ]
        self.bias_reader = None if bias is None else BlockReader(self.graph, bias)
        self._find_outputs = cache(find_dependent_outputs)
        self._problems: dict[Hashable, Problem] = {}
        self._axes: dict[tuple[int, range], tuple[range, int]] = {}
        self._variants: dict[Hashable, int] = {}

    def build(self) -> da.Array:
        problem, context = self.problem, self.context
        # A backend that cannot run the call says so now, and `explain` sees the first chunk.
        first = self._slice(self.first_block).problem if problem.batch else problem
        dispatch(first, context.device, context.backend, context.algorithm)
        if not problem.batch:
            shape, zeros = self.result_shape, get_namespace(self.readers[0][1].meta).zeros
            self.graph.write([0] * len(shape), make_task(zeros, shape, self.dtype))
            return self.graph.build_array([[range(size)] for size in shape], self.dtype)
        return self._build_kernel_grad() if problem.result_role == "w" else self._build_images()

    def _choose_output_splits(self, operands: list[tuple[str, Operand]]) -> list[Split]:
        """How to split `y`: on each axis, as the operand with the most chunks does."""
        problem = self.problem
        candidates: list[list[list[int]]] = []
        for role, array in operands:
            borders = [[chunk.start for chunk in split] for split in get_splits(array)]
            if role != "w":
                borders = self._from_layout(borders)
                if role == "x":  # Padding is ignored, so that equal chunks stay equal, for Zarr.
                    for i, axis in enumerate(problem.axes, start=2):
                        borders[i] = [ceil_div(border, axis.stride) for border in borders[i]]
                candidates.append([borders[0], borders[1] if self.is_pooling else [], *borders[2:]])
            elif problem.sharing == "local":
                candidates.append([[], [], *borders[1 : 1 + problem.rank]])
        sizes = self._from_layout(problem.y_shape)
        return [
            split_at(max(each, key=len), n) for n, *each in zip(sizes, *candidates, strict=True)
        ]

    def _as_input_splits(self, output_splits: list[Split]) -> list[Split]:
        strides = 1, 1, *(axis.stride for axis in self.problem.axes)
        along = zip(output_splits, strides, self._from_layout(self.result_shape), strict=True)
        return [split_at((r.start * stride for r in split), n) for split, stride, n in along]

    def _count_bytes(self, extent: Shape) -> int:
        """The size of the result for a block of `extent`. A convolution's channels stay whole."""
        problem = self.problem
        if problem.result_role != "w":
            channels = extent[1] if self.is_pooling else self._from_layout(self.result_shape)[1]
            count = extent[0] * channels * prod(extent[2:])
        else:
            count = prod(problem.w_shape) * (extent[0] if problem.per_sample else 1)
            if problem.sharing == "local":
                count = count // prod(problem.output_size) * prod(extent[2:])
        return count * self.dtype.itemsize

    def _build_images(self) -> da.Array:
        problem = self.problem
        for index, block in iter_blocks(self.splits):
            bias, bias_region = self._read_bias(block[2:])
            if problem.result_role == "x":
                images = self._make_input_grad_task(block)
            elif self.bias_reader and self.bias_reader.array.ndim == 1:
                images, bias = self._make_task(self._slice(block), block[1], bias), None
            else:
                images = self._make_task(self._slice(block), block[1])
            if bias is not None or self.dtype != problem.dtype:
                settings = self.dtype, bias, bias_region, problem.channels_last
                images = make_task(_tasks.finish_images, images, *settings)
            self.graph.write(self._as_layout(index), images)
        return self.graph.build_array(self._as_layout(self.splits), self.dtype)

    def _make_input_grad_task(self, block: Region) -> Task:
        """A chunk reads every output that read it, so that no partial sums are transferred."""
        problem, (samples, channels, *inputs) = self.problem, block
        outputs = map(self._find_outputs, problem.axes, inputs, problem.padding_modes)
        parts = [self._slice((samples, channels, *each)) for each in itertools.product(*outputs)]
        if len(parts) == 1 and not self.is_pooling and (part := _crop_input(parts[0], inputs)):
            return self._make_task(part, channels)
        shape, meta = tuple(self._as_layout(list(map(len, block)))), self.readers[0][1].meta
        tasks = (self._make_task(part, channels) for part in parts)
        return make_task(_tasks.sum_input_grads, meta, shape, problem.dtype, inputs, parts, *tasks)

    def _build_kernel_grad(self) -> da.Array:
        """Subproblems are chunks of the result where they are disjoint in it, and else summed."""
        problem = self.problem
        # The axis of `y` behind each axis of the result that is chunked.
        chunked = {0: 0} if problem.per_sample else {}
        if problem.sharing == "local":
            chunked |= {1 + i + problem.per_sample: 2 + i for i in range(problem.rank)}
        terms: dict[Shape, list[Task]] = defaultdict(list)
        for index, block in iter_blocks(self.splits):
            part = self._slice(block)
            term = self._make_task(part, block[1])
            if problem.sharing != "local" and not part.has_whole_kernel:
                term = make_task(_tasks.expand_kernels, part, term)
            axes = range(len(self.result_shape))
            terms[tuple(index[chunked[i]] if i in chunked else 0 for i in axes)].append(term)
        self.graph.write_sums(terms, self.dtype)
        splits = [
            self.splits[chunked[i]] if i in chunked else [range(size)]
            for i, size in enumerate(self.result_shape)
        ]
        return self.graph.build_array(splits, self.dtype)

    def _slice(self, block: Sequence[range]) -> Subproblem:
        """The subproblem for a block of `y`. Blocks that are alike share one `Problem`."""
        inputs, variants = zip(*map(self._describe_axis, itertools.count(), block[2:]), strict=True)
        key = len(block[0]), len(block[1]), variants
        if key not in self._problems:
            self._problems[key] = self._slice_uncached(block).problem
        return Subproblem(self.problem, self._problems[key], block[0], tuple(block[2:]), inputs)

    def _describe_axis(self, i: int, outputs: range) -> tuple[range, int]:
        """The inputs that `outputs` read on spatial axis `i`, and an id of its geometry."""
        if (i, outputs) not in self._axes:
            part = self._slice_uncached(
                [*self.first_block[: 2 + i], outputs, *self.first_block[3 + i :]]
            )
            geometry = (
                part.problem.axes[i],
                part.problem.counted[i : i + 1],
                part.problem.nodes[i : i + 1],
            )
            variant = self._variants.setdefault(geometry, len(self._variants))
            self._axes[i, outputs] = part.input_ranges[i], variant
        return self._axes[i, outputs]

    def _slice_uncached(self, block: Sequence[range]) -> Subproblem:
        problem, samples, region = self.problem, block[0], tuple(block[2:])
        if not self.is_pooling:
            return slice_problem(problem, samples, region, keep_mode=problem.result_role != "x")
        part, inputs = slice_pooling(problem, tuple(self._as_layout(block)))
        return Subproblem(problem, part, samples, region, tuple(self._from_layout(inputs)[2:]))

    def _make_task(self, part: Subproblem, channels: range, bias: Task | None = None) -> Task:
        arrays = (self._read(*operand, part, channels) for operand in self.readers)
        return make_task(run_subproblem, self.context, part.problem, bias, *arrays)

    def _read(self, role: str, reader: BlockReader, part: Subproblem, channels: range) -> Task:
        problem = self.problem
        if role != "w":
            if not self.is_pooling:
                channels = range(problem.in_channels if role == "x" else problem.out_channels)
            region = part.input_ranges if role == "x" else part.region
            return reader.read(self._as_layout([part.samples, channels, *region]))
        if problem.sharing == "local":
            _, *sizes = map(range, reader.array.shape)
            return reader.read([range(problem.out_channels), *part.region, *sizes[problem.rank :]])
        if problem.sharing != "shared":
            return make_task(operator.getitem, reader.whole_block, part.w_index)
        return reader.whole_block

    def _read_bias(self, region: Region) -> tuple[Task | None, Region]:
        """As much of the bias as `region` needs, and the position of `region` in that."""
        if self.bias_reader is None:
            return None, region
        block, relative = list(map(range, self.bias_reader.array.shape)), list(region)
        sizes = self._from_layout(self.result_shape)[2:]
        for i, positions in enumerate(block[1:]):
            if len(positions) == sizes[i]:
                block[1 + i], relative[i] = region[i], range(len(region[i]))
        return self.bias_reader.read(block), tuple(relative)

    def _as_layout[T](self, per_axis: Sequence[T]) -> list[T]:
        """Reorder from (N, C, *spatial) to the layout of the problem's images."""
        samples, channels, *spatial = per_axis
        return [samples, *spatial, channels] if self.problem.channels_last else list(per_axis)

    def _from_layout[T](self, per_axis: Sequence[T]) -> list[T]:
        samples, *spatial, channels = per_axis
        return [samples, channels, *spatial] if self.problem.channels_last else list(per_axis)


def _crop_input(part: Subproblem, inputs: Sequence[range]) -> Subproblem | None:
    """An input gradient's subproblem that computes only `inputs`, if no padding folds onto them."""
    whole, axes = part.whole, []
    for i, (axis, positions) in enumerate(zip(part.problem.axes, part.input_ranges, strict=True)):
        is_inside = positions.start >= 0 and positions.stop <= whole.input_size[i]
        if whole.padding_modes[i] != "zeros" and not is_inside:
            return None
        before = axis.before + inputs[i].start - positions.start
        axes.append(replace(axis, input_size=len(inputs[i]), before=before))
    return replace(part, problem=replace(part.problem, axes=tuple(axes)))
