"""The configurations of a depthwise layer that runs in place, in either layout."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from math import gcd, prod

from convdispatch.backend import Axis, Problem, ceil_div, get_vector_bits

from ..hardware import DEPTHWISE_MR
from .config import Config
from .cost_model import NOMINAL_THREADS, RATES
from .descriptor import ConvDescriptor
from .in_place import InPlaceConfig, supports_masked_loads

_MAX_TILE_TAPS = 7
_MAX_STRIDE = 2
#: All taps go into one running sum.
_MAX_TAPS = 512
#: A planar kernel gradient adds a whole row to one running sum.
_MAX_ROW_SIZE = 2**14


class DepthwiseConfig(InPlaceConfig):
    executable = "convolution.in_place.depthwise_channels_last:DepthwiseExecutable"

    @property
    def pack_key(self) -> Hashable:
        return None if self.descriptor.is_kernel_grad else "depthwise"


class PlanarDepthwiseConfig(Config):
    executable = "convolution.in_place.depthwise_planar:PlanarDepthwiseExecutable"

    def supports(self, feature: str) -> bool:
        return supports_masked_loads(self.descriptor.problem, feature)


def iter_depthwise_configs(problem: Problem) -> Iterator[Config]:
    is_depthwise = problem.groups == problem.in_channels == problem.out_channels
    if is_depthwise and problem.sharing == "shared" and prod(problem.kernel_size) <= _MAX_TAPS:
        descriptor = ConvDescriptor.from_problem(problem)
        yield from (_iter_channels_last if problem.channels_last else _iter_planar)(descriptor)


def _fits_tile(axis: Axis) -> bool:
    is_small = axis.kernel_size <= _MAX_TILE_TAPS and axis.stride <= _MAX_STRIDE
    return is_small and gcd(axis.stride, axis.dilation) == 1


def _estimate_tiles(axis: Axis, rows_per_tile: int, loads_per_column: int) -> float:
    """The cycles for one vector at every position of `axis`."""
    tile_count = ceil_div(axis.output_size, DEPTHWISE_MR * axis.dilation) * axis.dilation
    per_row = axis.kernel_size * RATES.multiply_add + axis.stride * loads_per_column * RATES.load
    return tile_count * (rows_per_tile * DEPTHWISE_MR * per_row + RATES.tile)


def _count_table_bytes(descriptor: ConvDescriptor, line_axes: slice) -> int:
    """A bound for the tables and their temporaries, and for a kernel gradient's partial sums."""
    problem, axes = descriptor.problem, descriptor.axes
    words = prod(axis.dst_size * axis.kernel_size + 1 for axis in axes[line_axes])
    words += sum(4 * axis.dst_size for axis in axes[line_axes.stop :])
    partial_size = descriptor.is_kernel_grad * prod(problem.y_shape) * descriptor.filter_size // 256
    return 32 * words + partial_size * problem.dtype.itemsize


def _iter_channels_last(descriptor: ConvDescriptor) -> Iterator[Config]:
    problem, last = descriptor.problem, descriptor.problem.axes[-1]
    if problem.groups >= descriptor.lane_count and _fits_tile(last):
        per_line = _estimate_tiles(last, descriptor.filter_size // last.kernel_size, 1)
        per_vector = problem.batch * prod(problem.output_size[:-1]) * per_line
        per_vector += descriptor.filter_size * RATES.pack_weights
        cycles = ceil_div(problem.groups, descriptor.lane_count) * per_vector / NOMINAL_THREADS
        scratch_bytes = _count_table_bytes(descriptor, slice(-1))
        yield DepthwiseConfig(descriptor, descriptor.fixed_cycles + cycles, scratch_bytes)


def _iter_planar(descriptor: ConvDescriptor) -> Iterator[Config]:
    problem = descriptor.problem
    # Narrower vectors have no masked loads.
    if problem.rank == 1 or get_vector_bits() < 256:
        return
    *_, sliding, last = problem.axes
    is_maskable = problem.padding_mode == "zeros" or not last.is_padded
    if (
        is_maskable
        and _fits_tile(sliding)
        and last.stride <= _MAX_STRIDE
        and last.input_size <= _MAX_ROW_SIZE
    ):
        per_strip = _estimate_tiles(
            sliding, descriptor.filter_size // sliding.kernel_size, 2 * last.stride
        )
        load_count = 1 if descriptor.is_transposed else last.stride
        if not descriptor.is_kernel_grad and sliding.kernel_size + 2 * load_count > DEPTHWISE_MR:
            per_strip *= 1.35  # With their masks, the taps no longer fit in 16 registers.
        if last.input_size * problem.dtype.itemsize % 2048 == 0:
            per_strip *= 2.5  # A tile's rows compete for the same cache sets.
        line_count = problem.batch * problem.groups * prod(problem.output_size[:-2])
        cycles = line_count * ceil_div(last.output_size, descriptor.lane_count) * per_strip
        cycles += descriptor.is_kernel_grad * prod(problem.w_shape) * RATES.transpose
        scratch_bytes = _count_table_bytes(descriptor, slice(1, -2))
        estimate = descriptor.fixed_cycles + cycles / NOMINAL_THREADS
        yield PlanarDepthwiseConfig(descriptor, estimate, scratch_bytes)
