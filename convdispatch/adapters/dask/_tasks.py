"""What runs on the workers, apart from the subproblems themselves. No task changes a chunk."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from ..._core.arrays import get_accumulator_dtype, get_namespace
from ..._core.operands import as_array
from ..._core.overflow import check_sum_fits, find_max_magnitude
from ..._core.overlap import find_memory_map
from ..._core.padding import get_source_indices
from ..._core.partition import Index, Region, Subproblem
from ..._core.problem import Array, ArrayLike, Shape
from ..._execution.bias import add_bias
from ._memory_map import MappedFile


def get_working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype of a chunk's partial results, so that float16 is rounded only once."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def extract_parts(chunk: ArrayLike, indices: Sequence[Index]) -> dict[Index, Array]:
    """Parts of `chunk` by their index, copied so that it can be freed, unless it is mapped."""
    array = as_array("a chunk", chunk)
    is_mapped = find_memory_map(array) is not None
    return {index: array[index] if is_mapped else array[index].copy() for index in set(indices)}


def assemble_block(
    meta: Array,
    shape: Shape,
    sources: Sequence[Sequence[slice]],
    targets: Sequence[Sequence[slice]],
    *parts: ArrayLike | Mapping[Index, Array] | MappedFile,
) -> Array:
    """A block with one part for each combination of the axes' slices, and zeros elsewhere."""
    views = [
        (part if isinstance(part, dict | MappedFile) else as_array("a chunk", part))[index]
        for part, index in zip(parts, itertools.product(*sources), strict=True)
    ]
    is_filled = shape == tuple(sum(s.stop - s.start for s in axis) for axis in targets)
    if len(views) == 1 and views[0].shape == shape:
        return views[0]
    xp = get_namespace(meta)
    block: Array = (xp.empty if is_filled else xp.zeros)(shape, meta.dtype)
    for target, view in zip(itertools.product(*targets), views, strict=True):
        block[target] = view
    return block


@np.errstate(all="ignore")
def sum_input_grads(
    meta: Array,
    shape: Shape,
    dtype: np.dtype[Any],
    region: Region,
    parts: Sequence[Subproblem],
    *gradients: Array,
) -> Array:
    """A `region` of an input gradient, from those of the subproblems that read it."""
    total: Array = get_namespace(meta).zeros(shape, dtype)
    for part, gradient in zip(parts, gradients, strict=True):
        if dtype.kind == "i":
            along = zip(
                part.input_ranges, part.whole.input_size, part.whole.padding_modes, strict=True
            )
            counts = (np.bincount(get_source_indices(*a) + 1)[1:].max(initial=1) for a in along)
            _check_overflow(total, gradient, prod(map(int, counts)))
        part.scatter_add(gradient, total, region)
    return total


def expand_kernels(part: Subproblem, kernels: Array) -> Array:
    """A subproblem's gradient for its own tiles or nodes, among zeros for all the others."""
    samples = kernels.shape[:1] if part.whole.per_sample else ()
    result: Array = get_namespace(kernels).zeros((*samples, *part.whole.w_shape), kernels.dtype)
    result[part.w_index] = kernels
    return result


@np.errstate(all="ignore")
def sum_terms(dtype: np.dtype[Any] | None, first: Array, *others: Array) -> Array:
    """The sum, accumulated in double precision and left so if `dtype` is None."""
    total = first.astype(get_accumulator_dtype(first.dtype)) if others else first
    for other in others:
        _check_overflow(total, other)
        total += other
    return total if dtype is None else total.astype(dtype, copy=False)


@np.errstate(all="ignore")
def finish_images(
    images: Array, dtype: np.dtype[Any], bias: Array | None, region: Region, channels_last: bool
) -> Array:
    """A new partial result as a chunk: with its bias, and in `dtype`."""
    if bias is not None:
        _check_overflow(images, bias)
        add_bias(images, bias.astype(images.dtype), region, channels_last)
    return images.astype(dtype, copy=False)


def _check_overflow(total: Array, term: Array, count: int = 1) -> None:
    """Each subproblem was checked against the range of int64 on its own, but their sum was not."""
    if total.dtype.kind == "i":
        check_sum_fits(np.asarray(find_max_magnitude(term)), count, find_max_magnitude(total))
