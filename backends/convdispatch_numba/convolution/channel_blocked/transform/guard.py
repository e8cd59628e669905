"""The guard that keeps the rounding errors of Winograd and FFT local.

A transform spreads the rounding error of a tile's largest input over all its outputs. So each
output's window is compared with its tile. Where the tile is too much larger, or either is out of
the safe range, the output is computed by the direct sum. An all-zero window gives zero.

What the source cannot show, weights or a kernel gradient out of the safe range, sets the
fallback flag, and the whole call is repeated with a direct configuration.
"""

from __future__ import annotations

from functools import cache
from math import hypot
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convdispatch.backend import LOCALITY_TOLERANCES

from ....kernels import guard
from ....planning.channel_blocked import TASK_CHANNELS
from ....planning.cost_model import REDUCTION_CHUNK
from ....planning.descriptor import ConvDescriptor
from ....runtime.addresses import FALLBACK_FLAG, Address
from ...offsets import Offsets, Program, make_range, make_table
from ..packing import AxisPhase, BlockPhase, PackedBlock
from .tiles import TileGrid
from .transforms import Transform


class OutputLists(NamedTuple):
    """Tables in scratch: the offsets of outputs that need the direct sum, and that are zero."""

    direct_src: Address
    direct_dst: Address
    zero_dst: Address


class _SafeRanges(NamedTuple):
    """The (least, greatest) magnitudes at which no transform or product overflows or underflows.

    They apply to the maximum of a source's window, of a channel's weights, and of a channel's
    kernel gradient. A `grad` small enough to underflow leaves its kernel gradient out of range.
    """

    src: tuple[float, float]
    weights: NDArray[np.float64]
    kernel_grad: NDArray[np.float64]


@cache
def _get_safe_ranges(dtype: np.dtype[Any]) -> _SafeRanges:
    info = np.finfo(dtype)
    min_weight = 2.0 ** (info.minexp * 15 // 32)  # Trained networks have channels near 1e-15.
    return _SafeRanges(
        (4 * float(info.smallest_normal) / min_weight, 2.0 ** (info.maxexp * 15 // 32)),
        np.array([min_weight, 2.0 ** (info.maxexp * 7 // 32)]),
        np.array([2.0 ** (info.minexp * 3 // 8), info.max]),
    )


def compute_safe_ratios(
    dtype: np.dtype[Any], transform: Transform, term_count: int
) -> NDArray[np.float64]:
    """How much larger than each output's window a tile may be, if a point sums so many terms."""
    run_length = hypot(min(term_count, REDUCTION_CHUNK), term_count / REDUCTION_CHUNK)
    growth = transform.estimate_error_growth(run_length).ravel()
    return LOCALITY_TOLERANCES[dtype] / (growth * float(np.finfo(dtype).eps) / 2)


def emit_range_check(
    values: Address, rows: Offsets, width: int, descriptor: ConvDescriptor
) -> Program:
    """Check one phase's packed weights or their gradient. `rows` is by channel and tap."""
    ranges = _get_safe_ranges(descriptor.problem.dtype)
    limits = ranges.kernel_grad if descriptor.is_kernel_grad else ranges.weights
    yield guard.check_range(
        values, rows * width, TASK_CHANNELS * len(rows[0]), width, limits, FALLBACK_FLAG
    )


class Guard:
    """The magnitudes of one block, and the classification of its phases' outputs."""

    def __init__(self, block: PackedBlock, is_kernel_grad: bool) -> None:
        self.is_kernel_grad, self._block = is_kernel_grad, block
        size = (block.position_count + 2 * block.layout.lane_count) * block.layout.channel_stride
        self._magnitudes, self._outer_maxima, self._window_maxima = (
            block.schedule.reserve_scratch(size) for _ in range(3)
        )

    def emit_measure(self) -> Program:
        block = self._block
        yield guard.measure_magnitudes(
            block.src,
            self._magnitudes,
            block.position_count,
            block.pitch,
            block.width,
            vectorize_groups=block.layout.vectorize_groups,
        )

    def emit_classify(
        self, phase: BlockPhase, tiles: TileGrid, ratios: NDArray[np.float64], lists: OutputLists
    ) -> Program:
        block, unit = self._block, self._block.layout.channel_stride
        # Along the untransformed axes, a tile reads exactly what its windows do.
        src, count, maxima = self._magnitudes, block.position_count, []
        for dst, is_transformed in (self._outer_maxima, False), (self._window_maxima, True):
            for axis, stride in zip(phase.axes, block.strides, strict=True):
                for offsets in _factor_window(axis) if bool(axis.tiling) == is_transformed else ():
                    count -= int(offsets.max()) * stride
                    yield guard.compute_sliding_maxima(
                        src, dst, count * unit, offsets * stride * unit
                    )
                    src = dst
            maxima.append(src)

        origins, tile_offsets = tiles.get_footprint()
        pair_indices, indices_in_tile = tiles.locate_outputs()
        order = pair_indices.argsort(kind="stable")
        src_positions, dst_positions = phase.src_positions[order], phase.dst_positions[order]
        outputs = make_table(
            src_positions * unit,
            src_positions * block.pitch,
            dst_positions * block.dst_pitch,
            indices_in_tile[order] % len(ratios),
        )
        ends = 4 * np.bincount(pair_indices, minlength=len(origins)).cumsum()
        dtype = block.schedule.dtype
        limits = np.array([*_get_safe_ranges(dtype).src[::-1], *ratios])
        yield guard.classify_outputs(
            *maxima,
            make_table(*origins.T * unit, ends),
            tile_offsets * unit,
            outputs,
            limits,
            *lists,
            vectorize_groups=block.layout.vectorize_groups,
        )


def _factor_window(axis: AxisPhase) -> list[Offsets]:
    """A few short lists of offsets whose sums are exactly the axis's taps."""
    if axis.tiling is None:
        return [axis.taps] if axis.taps.any() else []
    subfilters, factors, covered = axis.tiling.subfilters, [], 1
    while 4 * covered < min(map(len, subfilters)):
        factors.append(make_range(4, covered * axis.tiling.tap_stride))
        covered *= 4
    last = [
        axis.taps[taps[min(start, len(taps) - covered)]]
        for taps in subfilters
        for start in range(0, len(taps), covered)
    ]
    return [*factors, np.array(last)]
