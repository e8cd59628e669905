"""Cache blocking and the time estimate of a pooling."""

from __future__ import annotations

from math import prod

from convdispatch.backend import Problem, Shape, ceil_div, get_vector_bits

from ..hardware import get_lane_count

BLOCK_BYTES = 2**17
_MAX_BLOCK_CHANNELS = 256


def _has_one_window(problem: Problem) -> bool:
    is_padded = any(axis.is_padded for axis in problem.axes)
    return problem.kernel_size == problem.input_size and not is_padded


def is_global(problem: Problem) -> bool:
    """Whether each window is one contiguous plane, which needs no packing."""
    has_kernel = problem.operation not in ("max_pool_gather", "max_pool_scatter", "bias_grad")
    return has_kernel and not problem.channels_last and _has_one_window(problem)


def is_channel_sum(problem: Problem) -> bool:
    """Whether it sums whole channels that are not contiguous."""
    is_average = problem.operation == "avg_pool" and problem.channels_last
    return problem.operation == "bias_grad" or (is_average and _has_one_window(problem))


def choose_blocking(problem: Problem) -> tuple[int, Shape]:
    """The values in a packed pixel, and a block's outputs on each axis."""
    width = lanes = get_lane_count(problem.dtype)
    if problem.channels_last:
        fitting = BLOCK_BYTES // problem.dtype.itemsize // count_min_block_pixels(problem)
        channels = min(problem.in_channels + lanes - 1, _MAX_BLOCK_CHANNELS, fitting)
        width *= max(channels // lanes, 1)
    block_bytes = BLOCK_BYTES // (2 if problem.operation == "max_pool_argmax" else 1)
    return width, _choose_extent(problem, block_bytes // (width * problem.dtype.itemsize))


def count_min_block_pixels(problem: Problem) -> int:
    return _count_block_pixels(problem, _choose_extent(problem, 1))


def estimate_seconds(problem: Problem) -> float:
    if is_channel_sum(problem):
        pixel_vectors = ceil_div(problem.in_channels, get_lane_count(problem.dtype))
        return 1e-9 * problem.batch * prod(problem.input_size) * pixel_vectors
    passes = 2 if problem.operation in ("max_pool_grad", "max_pool_gather") else 1
    pixels = prod(problem.input_size) + prod(problem.output_size) * (
        1 + sum(problem.kernel_size) / 4
    )
    planes, lanes = problem.batch * problem.in_channels, get_lane_count(problem.dtype)
    # Few planes leave lanes empty, unless each has enough blocks to fill them.
    blocks = 1 + prod(problem.input_size) * get_vector_bits() // 8 // BLOCK_BYTES // 4
    return 1.5e-9 * passes * pixels * ceil_div(planes * blocks, lanes) / blocks


def _choose_extent(problem: Problem, pixel_count: int) -> Shape:
    """Outputs per block, such that it holds about `pixel_count`, unless halos would dominate."""
    extent = list(problem.output_size)
    # Outer axes shrink first, but rows shrink before an outer axis is mostly halo.
    for min_spans in (4, 1):
        for i, axis in enumerate(problem.axes):
            is_overlapping = axis.span > axis.stride
            minimum = ceil_div(min_spans * axis.span, axis.stride) if is_overlapping else 1
            while _count_block_pixels(problem, tuple(extent)) > pixel_count and extent[i] > minimum:
                extent[i] = max(ceil_div(extent[i], 2), minimum)
    return tuple(extent)


def _count_block_pixels(problem: Problem, extent: Shape) -> int:
    """The most pixels that a block has in any pass."""
    halos = 2 if problem.operation.endswith("grad") else 1
    return prod(
        min(n * a.stride + halos * max(a.span - a.stride, 0), max(a.input_size, a.output_size))
        for n, a in zip(extent, problem.axes, strict=True)
    )
