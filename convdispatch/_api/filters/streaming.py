"""Filtering block by block, for stored arrays and for options that need temporary copies."""

from __future__ import annotations

import itertools
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.arrays import allocate
from ..._core.operands import check_out
from ..._core.overlap import may_overlap
from ..._core.padding import gather_axis
from ..._core.partition import Subproblem, as_slices, shrink_extent, slice_problem, split_range
from ..._core.problem import Array, ArrayLike, Problem, Shape
from ..._frontend.prepared_kernel import PreparedKernel
from .containers import is_stored
from .linear import Filter, get_kernel_array, has_batch_view
from .values import filter_values, get_sample_dtype_name

#: The inputs of one block. With their temporary copies in float64, they take about 32 MiB.
_MAX_BLOCK_ELEMENTS = 2**19
#: Inputs that are at most this far apart are read as one slice.
_MAX_READ_GAP = 64


def needs_streaming(image: ArrayLike, settings: Filter, out: ArrayLike) -> bool:
    if is_stored(image) or is_stored(out):
        return True
    if not isinstance(image, np.ndarray) or image.size <= _MAX_BLOCK_ELEMENTS:
        return False
    arrays = [array for array in (image, out) if isinstance(array, np.ndarray)]
    is_copied = settings.omits_nan or settings.padding_value != 0
    return is_copied or not all(has_batch_view(array, settings) for array in arrays)


def stream_filter(
    image: ArrayLike, mask: Array | None, kernel: ArrayLike, settings: Filter, out: ArrayLike
) -> ArrayLike:
    """`filter_values` on arrays that are only ever sliced."""
    sample_dtype = np.dtype(get_sample_dtype_name(image, kernel, settings))
    plane = settings.resolve_plane(np.broadcast_to(sample_dtype.type(0), image.shape), kernel)
    problem, dtype = plane.problem, plane.result_dtype
    shape = settings.get_result_shape(image, problem.output_size)
    result = out
    if is_stored(out):
        _check_stored_out(out, shape, dtype)
    elif out is not None:
        result = check_out(out, shape, dtype)
    inputs = image, mask, get_kernel_array(kernel)
    is_buffered = out is None or any(_may_alias(result, array) for array in inputs)
    if is_buffered:
        result = allocate(np.empty(0), shape, dtype, prod(shape) * dtype.itemsize)
    if problem.sharing == "shared" and not isinstance(kernel, PreparedKernel):
        kernel = PreparedKernel(kernel)

    extent = _find_block_extent(problem, settings, shape, getattr(out, "chunks", None))
    for block in itertools.product(*map(split_range, shape, extent)):
        region = tuple(block[axis] for axis in settings.axes)
        part = slice_problem(problem, range(1), region, keep_mode=True, close_gaps=True)
        sources = [np.arange(positions.start, positions.stop) for positions in block]
        for axis, indices in zip(settings.axes, part.get_sources().values(), strict=True):
            sources[axis] = indices
        samples = _read_block(image, sources, sample_dtype, settings.padding_value)
        block_mask = None if mask is None else _read_block(mask, sources, mask.dtype, False)
        block_kernel, block_settings = _slice_filter(kernel, settings, part)
        target = None if is_stored(result) else result[as_slices(block)]
        values = filter_values(samples, block_mask, block_kernel, block_settings, np, target)
        if target is None:
            result[as_slices(block)] = values
    if out is None:
        return result
    if is_buffered:
        out[...] = result
    return out


def _find_block_extent(
    problem: Problem, settings: Filter, shape: Shape, chunks: Shape | None
) -> Shape:
    """Blocks are whole chunks of `out` where they can be, and several times the kernel's size."""
    geometry = dict(zip(settings.axes, problem.axes, strict=True))

    def count_inputs(extent: Shape) -> int:
        lengths = list(extent)
        for dim, axis in geometry.items():
            lengths[dim] = min(len(axis.reach(range(extent[dim]))), extent[dim] * axis.kernel_size)
        return prod(lengths)

    max_inputs = max(_MAX_BLOCK_ELEMENTS, 3**problem.rank * prod(problem.kernel_size))
    return shrink_extent(tuple(max(n, 1) for n in shape), count_inputs, max_inputs, chunks or ())


def _slice_filter(
    kernel: ArrayLike, settings: Filter, part: Subproblem
) -> tuple[ArrayLike, Filter]:
    """The kernel and the settings for a block, whose samples hold the padding of sliced axes."""
    axes = part.problem.axes
    if part.problem.sharing != "shared":
        index = part.w_index[1:] if part.problem.sharing == "local" else part.w_index
        kernel = get_kernel_array(kernel)[index]
    return kernel, settings.replace_options(
        stride=tuple(axis.stride for axis in axes),
        dilation=tuple(axis.dilation for axis in axes),
        padding=tuple((axis.before, axis.after) for axis in axes),
        nodes=part.problem.nodes or None,
    )


def _read_block(
    array: ArrayLike, sources: list[NDArray[np.int64]], dtype: np.dtype[Any], fill: Any
) -> Array:
    """The outer product of `sources` from `array`, with `fill` where a source is negative."""
    runs, indices = zip(*map(_find_runs, sources), strict=True)
    if all(len(by_axis) == 1 for by_axis in runs):
        block = np.asarray(array[as_slices(by_axis[0][0] for by_axis in runs)], dtype)
    else:
        block = np.empty([sum(len(run) for run, _ in by_axis) for by_axis in runs], dtype)
        for pairs in itertools.product(*runs):
            inputs, targets = zip(*pairs, strict=True)
            block[as_slices(targets)] = array[as_slices(inputs)]
    for axis, index in enumerate(indices):
        if not np.array_equal(index, np.arange(block.shape[axis])):
            block = gather_axis(block, axis, index, fill)
    return block


def _find_runs(sources: NDArray[np.int64]) -> tuple[list[tuple[range, range]], NDArray[np.int64]]:
    """Ranges that cover `sources`, paired with their ranges once joined; and `sources` there."""
    distinct = np.unique(np.maximum(sources, 0))
    is_start = np.diff(distinct, prepend=-_MAX_READ_GAP - 1) > _MAX_READ_GAP
    starts, stops = distinct[is_start], distinct[np.roll(is_start, -1)] + 1
    offsets = np.cumsum(stops - starts) - (stops - starts)
    runs = [
        (range(start, stop), range(offset, offset + stop - start))
        for start, stop, offset in zip(
            starts.tolist(), stops.tolist(), offsets.tolist(), strict=True
        )
    ]
    shifts = (offsets - starts)[np.searchsorted(starts, sources, "right") - 1]
    return runs, np.where(sources < 0, -1, sources + shifts)


def _check_stored_out(out: Any, shape: Shape, dtype: np.dtype[Any]) -> None:
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result's is {shape}")
    if out.dtype.newbyteorder("=") != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the result's is {dtype}; pass dtype= too")


def _may_alias(out: Any, operand: Any) -> bool:
    if isinstance(out, np.ndarray) and isinstance(operand, np.ndarray):
        return may_overlap(out, operand)
    if type(out) is not type(operand):
        return False
    # Equal HDF5 identifiers are one dataset. Different Zarr stores may still be one directory.
    if hasattr(out, "id"):
        return bool(out.id == operand.id)
    roots = [getattr(array.store, "root", None) for array in (out, operand)]
    if None in roots:
        return bool(out.path == operand.path and str(out.store) == str(operand.store))
    return bool((roots[0] / out.path).resolve() == (roots[1] / operand.path).resolve())
