"""The configuration of indirect GEMM in place on channels-last images.

It suits layers that do little arithmetic per value, so that packing the images would dominate:
pointwise layers, narrow groups, few-channel stems and strided layers.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar, NamedTuple

from convdispatch.backend import Axis, Problem, ceil_div, memoize

from ..hardware import L1_BYTES
from .config import TASK_BYTES, Config
from .cost_model import NOMINAL_THREADS, RATES, estimate_igemm
from .descriptor import ConvDescriptor
from .in_place import InPlaceConfig
from .pointwise import is_pointwise
from .polyphase import PolyphaseAxis

#: Each region has programs of its own, which take time to build.
_MAX_REGIONS = 64
_MAX_DEPTH = 2**13
_TARGET_TASKS = 64
#: The positions of a partial sum whose reduction is tolerable, is negligible, and loses accuracy.
_SHORT_PARTIAL, _LONG_PARTIAL, _MAX_PARTIAL = 384, 1536, 2**15


class Segment(NamedTuple):
    """Along one axis, `size` outputs of one phase whose windows lose the same taps to padding.

    Output `q` is at `dst_start + q*dst_stride`, and reads `offset + q*src_stride` for each of
    `src_offsets`, with the kernel's `taps`.
    """

    size: int
    dst_start: int
    src_offsets: range
    taps: range


@dataclass(frozen=True, eq=False)
class IndirectConfig(InPlaceConfig):
    """A kernel gradient's positions are divided among `split_k_count` partial sums."""

    executable: ClassVar[str] = "convolution.in_place.indirect:IndirectExecutable"

    split_k_count: int

    @property
    def pack_key(self) -> Hashable:
        descriptor = self.descriptor
        if descriptor.is_kernel_grad:
            return None
        return "indirect", descriptor.is_transposed, descriptor.problem.groups


@memoize()
def split_at_padding(axis: PolyphaseAxis) -> list[Segment]:
    segments = []
    for residue, offsets, taps, _ in axis.phases:
        size, stride = ceil_div(axis.dst_size - residue, axis.dst_stride), axis.src_stride
        edges = {
            ceil_div(edge - offset, stride) for offset in offsets for edge in (0, axis.src_size)
        }
        for start, stop in itertools.pairwise([0, *sorted(q for q in edges if 0 < q < size), size]):
            shifted = range(
                offsets.start + start * stride, offsets.stop + start * stride, offsets.step
            )
            first, last = (
                max(ceil_div(edge - shifted.start, shifted.step), 0) for edge in (0, axis.src_size)
            )
            dst_start = residue + start * axis.dst_stride
            segments.append(Segment(stop - start, dst_start, shifted[first:last], taps[first:last]))
    return segments


def _describe(problem: Problem) -> ConvDescriptor:
    """A pointwise layer is one sample with one axis."""
    if is_pointwise(problem):
        size = problem.batch * prod(problem.output_size)
        problem = replace(problem, batch=1, axes=(Axis(size, size, 1),), channels_last=True)
    return ConvDescriptor.from_problem(problem)


def iter_indirect_configs(problem: Problem) -> Iterator[Config]:
    has_one_position = prod(problem.input_size) == 1 and is_pointwise(problem)
    if problem.sharing != "shared" or not (problem.channels_last or has_one_position):
        return
    if problem.padding_mode != "zeros" and any(axis.is_padded for axis in problem.axes):
        return
    descriptor = _describe(problem)
    lanes, depth = descriptor.lane_count, descriptor.src_channels * descriptor.filter_size
    if descriptor.dst_channels < lanes or depth > _MAX_DEPTH:
        return
    # An estimate first, which spares a long kernel or a large stride the exact count.
    if (
        any(min(a.kernel_size, a.before // a.stride) > _MAX_REGIONS for a in problem.axes)
        or descriptor.phase_count > _MAX_REGIONS
    ):
        return
    segments = list(map(split_at_padding, descriptor.axes))
    if prod(map(len, segments)) > _MAX_REGIONS:
        return

    vector_count, cycles, position_count = ceil_div(descriptor.dst_channels, lanes), 0.0, 0
    for region in itertools.product(*segments):
        size = prod(segment.size for segment in region)
        terms = max(descriptor.src_channels * prod(len(segment.taps) for segment in region), 1)
        m, k = (terms, size) if descriptor.is_kernel_grad else (size, terms)
        cycles += problem.groups * estimate_igemm(m, vector_count, k, False)
        position_count += size

    weight_vectors = problem.groups * vector_count * depth
    scratch_bytes, split_k_count = TASK_BYTES * (position_count // 16 + _TARGET_TASKS), 0
    if descriptor.is_kernel_grad:
        split_k_count = _choose_split_k_count(position_count, problem.groups * vector_count)
        cycles *= _estimate_kernel_grad_slowdown(problem)
        cycles += split_k_count * weight_vectors * RATES.reduce
        scratch_bytes += split_k_count * weight_vectors * lanes * problem.dtype.itemsize
    else:
        scratch_bytes += 256 * problem.groups * descriptor.dst_channels * problem.dtype.itemsize
    cycles += weight_vectors * RATES.pack_weights
    yield IndirectConfig(
        descriptor, descriptor.fixed_cycles + cycles / NOMINAL_THREADS, scratch_bytes, split_k_count
    )


def _choose_split_k_count(position_count: int, vector_count: int) -> int:
    """Positions are divided where that is nearly free, or where the channels give too few tasks."""
    for_tasks = min(ceil_div(2 * _TARGET_TASKS, vector_count), position_count // _SHORT_PARTIAL)
    for_locality = min(position_count // _LONG_PARTIAL, _TARGET_TASKS)
    return max(for_tasks, for_locality, ceil_div(position_count, _MAX_PARTIAL))


def _estimate_kernel_grad_slowdown(problem: Problem) -> float:
    """Each term reads another pixel. Pixels a multiple of 2 KiB apart share two cache sets."""
    itemsize, x_stride = problem.dtype.itemsize, problem.in_channels * problem.axes[-1].stride
    if any(stride * itemsize % 2048 == 0 for stride in (x_stride, problem.out_channels)):
        return 1.5
    return 1.35 if prod(problem.w_shape) * itemsize > 2 * L1_BYTES else 1.05
