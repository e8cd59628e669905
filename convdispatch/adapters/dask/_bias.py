"""The bias gradient: that of each chunk, rolled to the right phase and summed."""

from __future__ import annotations

from collections import defaultdict

import dask.array as da
from dask.task_spec import Task

from ..._core.arrays import get_namespace
from ..._core.problem import Array, Shape
from ..._frontend.bias_grad import resolve_bias_grad, run_bias_grad
from ..._frontend.functions import CallArguments
from ..._frontend.options import BiasOptions
from ._chunks import get_splits, iter_blocks, split_at
from ._graph import BlockReader, Graph, make_task
from ._operands import as_operands
from ._tasks import get_working_dtype


def build_bias_grad(call: CallArguments) -> da.Array:
    (grad,), _ = as_operands({"grad": call.a})
    options = call.options.freeze()
    shape, dtype = resolve_bias_grad(grad.shape, grad.dtype, call.result_shape, options)
    splits = [split_at((r.start for r in split), split[-1].stop) for split in get_splits(grad)]

    # The axis of `grad` behind each axis of the result, which is chunked where it is as long.
    axes = (
        [grad.ndim - 1, *range(1, grad.ndim - 1)] if options.channels_last else range(1, grad.ndim)
    )
    periods = dict(zip(axes, shape, strict=False))
    if options.per_sample:
        periods = {0: grad.shape[0], **periods}
    is_chunked = {axis: period == grad.shape[axis] for axis, period in periods.items()}

    graph = Graph("bias_grad", [grad], shape, options)
    reader = BlockReader(graph, grad)
    terms: dict[Shape, list[Task]] = defaultdict(list)
    for index, block in iter_blocks(splits):
        per_axis = (
            (index[axis], len(block[axis]), 0) if is_chunked[axis] else (0, n, block[axis].start)
            for axis, n in periods.items()
        )
        result_index, lengths, phases = zip(*per_axis, strict=True)
        terms[result_index].append(
            make_task(_sum_chunk, reader.read(block), lengths, phases, options)
        )
    graph.write_sums(terms, dtype)
    result_splits = [
        splits[axis] if is_chunked[axis] else [range(n)] for axis, n in periods.items()
    ]
    return graph.build_array(result_splits, dtype)


def _sum_chunk(grad: Array, shape: Shape, phases: Shape, options: BiasOptions) -> Array:
    grad = grad.astype(get_working_dtype(grad.dtype), copy=False)
    bias_shape = shape[options.per_sample :]
    sums = run_bias_grad(CallArguments("bias_grad", grad, None, None, bias_shape, options))
    return get_namespace(sums).roll(sums, phases, tuple(range(sums.ndim))) if any(phases) else sums
