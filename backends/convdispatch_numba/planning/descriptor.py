"""Any of the three operations, as a correlation from a source image to a destination image."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

from convdispatch.backend import Axis, Problem, Shape, ceil_div, memoize

from ..hardware import L3_BYTES, get_lane_count
from .cost_model import NOMINAL_THREADS, RATES, estimate_miss_rate
from .polyphase import decompose_axis


class ConvDescriptor:
    """An input gradient is transposed, to read `y`. A kernel gradient's destination is an operand.

    Attributes:
        axes: The batch, as an axis with a kernel of one tap, and then the spatial axes.
        src_channels, dst_channels: The channels of one group.
        filter_size: The weights between one source channel and one destination channel.
        fixed_cycles: The cost of any configuration: the call, and one pass over the arrays.
    """

    def __init__(self, problem: Problem, axes: Sequence[Axis], is_transposed: bool) -> None:
        self.problem, self.is_transposed = problem, is_transposed
        self.is_kernel_grad = problem.operation == "kernel_grad"
        batch_axis = Axis(problem.batch, problem.batch, 1)
        self.axes = tuple(decompose_axis(axis, is_transposed) for axis in (batch_axis, *axes))
        channels = problem.group_inputs, problem.group_outputs
        self.src_channels, self.dst_channels = channels[::-1] if is_transposed else channels
        self.lane_count = get_lane_count(problem.dtype)
        self.phase_count = prod(len(axis.phases) for axis in self.axes)
        self.filter_size = prod(axis.kernel_size * axis.period for axis in axes)

        element_count = sum(map(prod, problem.shapes))
        miss_rate = estimate_miss_rate(element_count * problem.dtype.itemsize, L3_BYTES)
        vectors_per_thread = element_count / self.lane_count / NOMINAL_THREADS
        self.fixed_cycles = RATES.call + RATES.memory * vectors_per_thread * miss_rate

    @staticmethod
    @memoize()
    def from_problem(problem: Problem) -> ConvDescriptor:
        return ConvDescriptor(problem, problem.axes, problem.operation == "input_grad")

    def count_blocks_by_axis(self, block_shape: Shape) -> Shape:
        return tuple(map(ceil_div, (axis.outputs_per_phase for axis in self.axes), block_shape))

    def count_blocks(self, block_shape: Shape) -> int:
        return prod(self.count_blocks_by_axis(block_shape))

    def count_whole_blocks(self, block_shape: Shape, unit_shape: Shape) -> float:
        """The work of all blocks in whole ones, since the last on each axis is smaller."""
        return self.count_blocks(unit_shape) / prod(map(ceil_div, block_shape, unit_shape))

    def iter_block_shapes(self, unit_shape: Shape, row_length: int) -> Iterator[Shape]:
        """Ever smaller blocks, in outputs per phase and in multiples of `unit_shape`.

        The last axis is kept long, up to about `row_length`.
        """
        totals = self.count_blocks_by_axis(unit_shape)
        unit_counts, shape = list(totals), [axis.outputs_per_phase for axis in self.axes]
        halos = [axis.halo + 1e-3 for axis in self.axes[:-1]]
        halos.append(self.axes[-1].halo + row_length / 8)
        while True:
            yield tuple(shape)
            # Shrink the axis that is longest relative to its halo.
            along = zip(unit_counts, shape, halos, strict=True)
            ratios = [(count > 1) * size / halo for count, size, halo in along]
            if not any(ratios):
                return
            i = ratios.index(max(ratios))
            block_count = ceil_div(totals[i], unit_counts[i]) * 3 // 2
            block_count = max(ceil_div(totals[i], unit_counts[i] - 1), block_count)
            unit_counts[i] = ceil_div(totals[i], block_count)
            shape[i] = unit_counts[i] * unit_shape[i]
