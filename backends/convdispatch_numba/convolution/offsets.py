"""Offset tables, the strides of the user's arrays, and the GEMM instructions that follow tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import isqrt, prod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from convdispatch.backend import Shape, ceil_div

from ..hardware import get_panel_depth, iter_panels
from ..kernels.igemm import get_igemm
from ..kernels.jit import Instruction
from ..planning.cost_model import REDUCTION_CHUNK
from ..planning.descriptor import ConvDescriptor
from ..planning.polyphase import Phase, PolyphaseAxis
from ..runtime.addresses import PREFETCH_CURSORS, Address

type Offsets = NDArray[np.int64]
type Program = Iterator[Instruction]
#: Two tables of equal length, or the addresses in scratch at which a kernel writes them.
type TablePair = tuple[Offsets | Address, Offsets | Address]

ORIGIN: Offsets = np.zeros(1, np.int64)


def make_range(count: int, stride: int = 1) -> Offsets:
    if stride:
        return np.arange(0, count * stride, stride, dtype=np.int64)
    return np.zeros(count, np.int64)


def convert_range(indices: range) -> Offsets:
    return np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)


def make_grid(*axes: Offsets) -> Offsets:
    """Every sum of one offset from each axis, in row-major order."""
    grid = axes[0] if axes else ORIGIN
    for offsets in axes[1:]:
        grid = grid + offsets if len(grid) == 1 else (grid[:, None] + offsets).ravel()
    return grid


def make_strided_grid(indices: Sequence[Offsets], strides: Sequence[int]) -> Offsets:
    """The offsets of the outer product of each axis's `indices`."""
    return make_grid(*(index * stride for index, stride in zip(indices, strides, strict=True)))


def make_table(*columns: ArrayLike) -> Offsets:
    """A table with the given columns, which broadcast."""
    table = np.empty((np.broadcast(*columns).size, len(columns)), np.int64)
    for i, column in enumerate(columns):
        table[:, i] = column
    return table


def split_evenly(count: int, part_count: int) -> list[slice]:
    return [
        slice(i * count // part_count, (i + 1) * count // part_count) for i in range(part_count)
    ]


def get_row_major_strides(shape: Sequence[int], last_stride: int = 1) -> Shape:
    return tuple(last_stride * prod(shape[i + 1 :]) for i in range(len(shape)))


class ImageStrides(NamedTuple):
    """In elements. `axes` start with the batch."""

    channel: int
    axes: Shape


def get_image_strides(shape: Shape, channels_last: bool) -> ImageStrides:
    strides = list(get_row_major_strides(shape))
    return ImageStrides(strides.pop(-1 if channels_last else 1), tuple(strides))


class WeightStrides(NamedTuple):
    """In elements of `w`. `taps` and `periods` start with a 0 for the batch."""

    group: int
    src_channel: int
    dst_channel: int
    taps: Shape
    periods: Shape


def get_weight_strides(descriptor: ConvDescriptor) -> WeightStrides:
    problem, rank = descriptor.problem, descriptor.problem.rank
    output, *strides = get_row_major_strides(problem.w_shape)
    if problem.sharing == "local":
        periods, (channel, *taps) = strides[:rank], strides[rank:]
    elif problem.kernel_channels_last:
        periods, channel = [0] * rank, 1
        taps = list(get_row_major_strides(problem.kernel_size, problem.group_inputs))
    else:
        periods, (channel, *taps) = strides[rank + 1 :] or [0] * rank, strides[: rank + 1]
    channels = (output, channel) if descriptor.is_transposed else (channel, output)
    return WeightStrides(problem.group_outputs * output, *channels, (0, *taps), (0, *periods))


def get_period_indices(axis: PolyphaseAxis, phase: Phase) -> Offsets:
    """For each tap of `phase`, which kernel of the period its weight belongs to."""
    if phase.period_index is None:
        return convert_range(phase.offsets) % axis.period
    return np.full(len(phase.offsets), phase.period_index)


def choose_chunk_size(term_count: int, max_size: int = REDUCTION_CHUNK) -> int:
    """The terms in one running sum: equal chunks, and no more chunks than terms in each."""
    chunk_count = ceil_div(term_count, max(max_size, isqrt(term_count)))
    return ceil_div(term_count, chunk_count) if term_count else 1


def emit_igemm(
    operands: tuple[Address, Address, Address],
    rows: TablePair,
    terms: TablePair,
    vector_count: int,
    lane_count: int,
    *,
    vectorize_groups: bool,
    batch: Offsets | None = None,
    accumulates: bool = False,
    c_stride: int = 0,
    row_bias: Address | None = None,
    chunk_size: int = 0,
) -> Program:
    """Run the micro-kernel over any number of vectors. See `kernels.igemm` for the tables."""
    batch = make_table(0, 0, 0) if batch is None else batch
    term_count = REDUCTION_CHUNK if isinstance(terms[0], Address) else len(terms[0])
    chunk_size = chunk_size or choose_chunk_size(term_count, get_panel_depth())
    first_vector, c_stride = 0, c_stride or lane_count
    for mr, nr, panel_count in iter_panels(vector_count, vectorize_groups):
        vectors = first_vector + make_range(panel_count, nr)
        yield get_igemm(mr, nr, vectorize_groups)(
            *operands,
            batch[:, None] + make_table(0, vectors * lane_count, vectors * c_stride),
            *rows,
            *terms,
            c_stride=c_stride,
            chunk_size=chunk_size,
            cursors=PREFETCH_CURSORS,
            accumulates=accumulates,
            bias=row_bias or 0,
            has_row_bias=True,
        )
        first_vector += panel_count * nr
