"""The stages around an in-place convolution: packing its weights, or reducing their gradient.

Weights are packed in *panels*: for each term of an output's sum, a few vectors of consecutive
destination channels. The layout does not depend on the image or the batch. A kernel gradient's
partial sums have the same layout.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from convdispatch.backend import Array, Problem

from ...hardware import CYCLES_PER_SECOND, L3_BYTES, iter_panels
from ...kernels import pack
from ...planning.cost_model import RATES
from ...planning.in_place import InPlaceConfig
from ...runtime.addresses import OUT, SHARED, B
from ...runtime.memory import allocate_aligned
from ...runtime.program import Schedule
from ..channel_blocked.lanes import Channels, LaneLayout
from ..executable import PackedWeights, ScheduledExecutable
from ..offsets import Offsets, make_grid, make_range

TASKS_PER_THREAD = 8


def exceeds_cache(problem: Problem) -> bool:
    """Whether the images are large enough to repay prefetching."""
    return (prod(problem.x_shape) + prod(problem.y_shape)) * problem.dtype.itemsize > 2 * L3_BYTES


def iter_vector_panels(size: int, lane_count: int) -> Iterator[tuple[int, int, Offsets, Offsets]]:
    """Cover `size` values with register tiles: `mr`, `nr` and the start of each tile's panels.

    A partial vector starts early, to overlap the one before. The last item is the unshifted starts.
    """
    tiles, first = list(iter_panels(size // lane_count, False)), 0
    if size % lane_count:
        tiles += iter_panels(1, False)
    for mr, nr, panel_count in tiles:
        starts = first + make_range(panel_count, nr * lane_count)
        yield mr, nr, np.minimum(starts, size - lane_count), starts
        first += panel_count * nr * lane_count


class Panels(NamedTuple):
    """Panels of `width` channels, and where each starts in `w` and in the packed weights."""

    width: int
    w_offsets: Offsets
    packed_offsets: Offsets


class InPlaceExecutable(ScheduledExecutable):
    """A subclass lays out the panels and adds the stage that multiplies.

    Attributes:
        term_offsets: The offset in `w` of each term of a panel: by tap, then by source channel.
        packed_size: The elements of the packed weights, or of one partial sum.
    """

    def __init__(self, config: InPlaceConfig, is_packed: bool) -> None:
        super().__init__(config, is_packed)
        self.thread_count = config.thread_count
        strides = self.weight_strides
        self.term_offsets = make_grid(
            *map(make_range, self.problem.kernel_size, strides.taps[1:]),
            make_range(self.descriptor.src_channels, strides.src_channel),
        )
        self._layout = LaneLayout(self.lane_count, vectorize_groups=False)
        self._panels = self.list_panels()
        self.packed_size = len(self.term_offsets) * sum(
            panels.width * len(panels.w_offsets) for panels in self._panels
        )
        if self.descriptor.is_kernel_grad:
            self._add_reduction_stage(self.add_kernel_grad_stage())
        else:
            if not is_packed:
                self.shared_size = self.packed_size
                self._add_packing_stage(self.schedule)
            self.add_convolution_stage()

    @abstractmethod
    def list_panels(self) -> list[Panels]: ...

    @abstractmethod
    def add_convolution_stage(self) -> None:
        """Compute `OUT` from `A` and the packed weights in `SHARED`."""

    @abstractmethod
    def add_kernel_grad_stage(self) -> int:
        """Compute partial sums in `SHARED`, and return their number."""

    def pack(self, w: Array) -> PackedWeights:
        cycles = self.packed_size / self.lane_count * RATES.pack_weights
        schedule = Schedule(self.problem.dtype, cycles / CYCLES_PER_SECOND)
        self._add_packing_stage(schedule)
        packed = allocate_aligned(self.packed_size, self.problem.dtype)
        schedule.run(w, w, packed, shared=packed)
        return PackedWeights(w, packed)

    def _add_packing_stage(self, schedule: Schedule) -> None:
        invocations = []
        for width, w_offsets, packed in self._panels:
            copy = self._layout.emit_gather(
                B, self.term_offsets, SHARED, *self._get_panel_layout(width)
            )
            program = schedule.add_program(copy)
            invocations.append(schedule.make_invocations(program, b=w_offsets, shared=packed))
        schedule.add_stage(np.concatenate(invocations))

    def _add_reduction_stage(self, partial_count: int) -> None:
        schedule, self.shared_size = self.schedule, partial_count * self.packed_size
        invocations, starts = [], make_range(partial_count, self.packed_size)
        for width, w_offsets, packed in self._panels:
            total, size, instructions = SHARED, len(self.term_offsets) * width, []
            if partial_count > 1:
                total = schedule.reserve_scratch(size)
                instructions.append(pack.sum_partials(SHARED, total, size, starts))
            copy = self._layout.emit_scatter(
                OUT, self.term_offsets, total, *self._get_panel_layout(width)
            )
            program = schedule.add_program([*instructions, *copy])
            invocations.append(schedule.make_invocations(program, out=w_offsets, shared=packed))
        schedule.add_stage(np.concatenate(invocations))

    def _get_panel_layout(self, width: int) -> tuple[Offsets, Channels]:
        """A panel's offset of each term, and its channels in `w`."""
        strides, is_depthwise = self.weight_strides, self.descriptor.dst_channels == 1
        channels = Channels(width, strides.group if is_depthwise else strides.dst_channel)
        return make_range(len(self.term_offsets), width), channels
