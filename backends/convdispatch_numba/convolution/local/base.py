"""The stages of a locally connected layer. Each block has all samples of one group."""

from __future__ import annotations

from abc import abstractmethod
from math import prod
from typing import Any

import numpy as np

from ...kernels import pack
from ...kernels.jit import Instruction
from ...planning.local import LocalConfig, count_colours
from ...runtime.addresses import OUT, A, Address, B
from ..blocks import BlockGrid, BlockVariant
from ..executable import ScheduledExecutable
from ..offsets import ORIGIN, make_range

_ELEMENTS_PER_CLEAR = 4096
#: For each operation, the registers of `x`, `w` and `y`.
_REGISTERS = {"forward": (A, B, OUT), "input_grad": (OUT, B, A), "kernel_grad": (B, OUT, A)}


class LocalExecutable(ScheduledExecutable):
    def __init__(self, config: LocalConfig, is_packed: bool) -> None:
        super().__init__(config, is_packed)
        problem, schedule, descriptor = self.problem, self.schedule, self.descriptor
        self.x, self.w, self.y = _REGISTERS[problem.operation]
        grid = self.make_grid(config)
        programs = np.array(self.add_programs(grid.variants))[grid.variant_indices]
        groups, x, y = make_range(problem.groups)[:, None], self.src_strides, self.dst_strides
        first_channels, w = groups * descriptor.dst_channels, self.weight_strides
        offsets = {
            self.x: grid.get_src_offsets(x.axes) + groups * descriptor.src_channels * x.channel,
            self.w: grid.get_offsets(w.periods) + groups * w.group,
            self.y: grid.get_dst_offsets(y.axes) + first_channels * y.channel,
        }
        a, b, out = (offsets[register][:, :, None] for register in (A, B, OUT))
        invocations = schedule.make_invocations(
            programs, a=a, b=b, out=out, bias=first_channels[:, None]
        )

        if problem.operation == "input_grad":
            self._add_clear_stage()
        # The input gradients of adjacent blocks overlap. Those of one colour do not.
        counts = count_colours(descriptor, config.block_shape)
        colours = np.ravel_multi_index(tuple(np.indices(grid.counts)), counts, mode="wrap").ravel()
        for colour in range(prod(counts)):
            schedule.add_stage(
                invocations[:, colours == colour].reshape(-1, *invocations.shape[2:])
            )

    @abstractmethod
    def make_grid(self, config: LocalConfig) -> BlockGrid: ...

    @abstractmethod
    def add_programs(self, variants: list[BlockVariant]) -> list[list[int]]:
        """For each variant, the programs that its task runs in order."""

    def _add_clear_stage(self) -> None:
        size = prod(self.problem.x_shape)
        firsts = np.arange(0, size, _ELEMENTS_PER_CLEAR)
        counts = _ELEMENTS_PER_CLEAR, size - firsts[-1]
        whole, last = (self.schedule.add_program([pack.clear_rows(OUT, ORIGIN, n)]) for n in counts)
        clears = np.where(firsts == firsts[-1], last, whole)
        self.schedule.add_stage(self.schedule.make_invocations(clears, out=firsts))


def shift_instruction(instruction: Instruction, shifts: dict[Address, int]) -> Instruction:
    """The same instruction on other parts of the same arrays."""

    def shift_addresses(values: tuple[Any, ...]) -> Any:
        return tuple(v + shifts.get(v, 0) if isinstance(v, Address) else v for v in values)

    kernel, arguments, access = instruction
    return Instruction(kernel, shift_addresses(arguments), access and shift_addresses(access))
