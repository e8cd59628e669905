"""Polyphase decomposition: an axis of any stride, dilation and period as a few plain correlations.

On each axis, every phase of the forward pass and of the input gradient has the form

    dst[residue + dst_stride*q] = sum over i of src[offsets[i] + src_stride*q] * weight(i)

for `q` in `range(outputs_per_phase)`. The kernel gradient is the derivative of the same sum.
"""

from __future__ import annotations

from math import gcd, prod
from typing import NamedTuple

from convdispatch.backend import Axis, Problem, ceil_div, memoize

#: Each phase is planned separately, which for more phases takes longer than it could save.
_MAX_PHASES = 256


class Phase(NamedTuple):
    """The ascending `offsets` meet the kernel's `taps`.

    Attributes:
        period_index: Which kernel of the axis's period applies, or None if it varies by tap.
    """

    residue: int
    offsets: range
    taps: range
    period_index: int | None


class PolyphaseAxis:
    """One axis, in the direction of the operation.

    Attributes:
        offsets: From the least offset of any phase to the greatest.
        residues: The source positions that are read, modulo `src_stride`.
        tap_count: The taps of all phases together.
        halo: How many more source positions than outputs a block has, in each residue.
    """

    def __init__(self, axis: Axis, is_transposed: bool) -> None:
        self.kernel_size, self.period = axis.kernel_size, axis.period
        x, y = (axis.input_size, axis.period * axis.stride), (axis.output_size, axis.period)
        (self.src_size, self.src_stride), (self.dst_size, self.dst_stride) = (
            (y, x) if is_transposed else (x, y)
        )
        make_phases = _make_transposed_phases if is_transposed else _make_forward_phases
        self.phases = make_phases(axis, min(self.dst_stride, self.dst_size))
        self.outputs_per_phase = ceil_div(self.dst_size, self.dst_stride)

        stride, used = self.src_stride, [p.offsets for p in self.phases if p.offsets] or [range(1)]
        self.offsets = range(min(each[0] for each in used), max(each[-1] for each in used) + 1)
        self.residues = sorted({offset % stride for each in used for offset in each[:stride]})
        self.tap_count = sum(len(phase.offsets) for phase in self.phases)
        self.halo = self.offsets[-1] // stride - self.offsets[0] // stride

    def split_components(self, phase: Phase) -> tuple[list[range], int]:
        """The indices of the taps that read each source residue, and their stride in it."""
        divisor = gcd(phase.offsets.step, self.src_stride)
        count, taps = self.src_stride // divisor, range(len(phase.offsets))
        return [taps[first::count] for first in taps[:count]], phase.offsets.step // divisor


def _make_forward_phases(axis: Axis, count: int) -> tuple[Phase, ...]:
    phases = []
    for residue in range(count):
        first = residue * axis.stride - axis.before
        offsets = range(first, first + axis.span, axis.dilation)
        phases.append(Phase(residue, offsets, range(axis.kernel_size), residue))
    return tuple(phases)


def _make_transposed_phases(axis: Axis, count: int) -> tuple[Phase, ...]:
    divisor = gcd(axis.stride, axis.dilation)
    tap_stride, offset_stride = axis.stride // divisor, axis.dilation // divisor
    inverse, phases = pow(offset_stride, -1, tap_stride), []
    for residue in range(count):
        # The first tap solves `tap * dilation == residue + before` modulo the stride, if any does.
        quotient, remainder = divmod(residue + axis.before, divisor)
        first = axis.kernel_size if remainder else quotient * inverse % tap_stride
        taps = range(first, axis.kernel_size, tap_stride)[::-1]
        start = (residue + axis.before - taps.start * axis.dilation) // axis.stride
        offsets = range(start, start + len(taps) * offset_stride, offset_stride)
        phases.append(Phase(residue, offsets, taps, None))
    return tuple(phases)


@memoize(lambda axis: 300 * len(axis.phases) + 40 * len(axis.residues))
def decompose_axis(axis: Axis, is_transposed: bool) -> PolyphaseAxis:
    return PolyphaseAxis(axis, is_transposed)


def has_many_phases(problem: Problem) -> bool:
    if problem.operation != "input_grad":
        return prod(problem.periods) > _MAX_PHASES
    return prod(min(a.period * a.stride, a.input_size) for a in problem.axes) > _MAX_PHASES
