"""How Winograd and FFT divide a phase into tiles of outputs and sub-filters of taps."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from convdispatch.backend import ceil_div

from .polyphase import Phase, PolyphaseAxis

type TransformName = Literal["winograd", "fft"]

WINOGRAD_POINTS = 6
_FFT_SIZES = (8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048)


class Tiling(NamedTuple):
    """`point_count` products give `output_count` outputs of a sub-filter of `tap_count` taps.

    Attributes:
        subfilters: The indices of the phase's taps, divided up. Some may have fewer taps. Their
            products are added in the transformed domain.
        tap_stride: The distance between a sub-filter's taps, and so between a tile's outputs.
    """

    point_count: int
    tap_count: int
    subfilters: tuple[range, ...]
    tap_stride: int

    @property
    def output_count(self) -> int:
        return self.point_count - self.tap_count + 1

    def count_products(self) -> int:
        """Per tile. A shorter sub-filter is zero at Winograd's point at infinity."""
        count = self.point_count * len(self.subfilters)
        if self.point_count == WINOGRAD_POINTS:
            count -= sum(len(taps) < self.tap_count for taps in self.subfilters)
        return count

    def count_tiles(self, length: int) -> int:
        whole, remainder = divmod(length, self.output_count * self.tap_stride)
        return whole * self.tap_stride + min(remainder, self.tap_stride)


#: For each phase of an axis, its tiling, or None if it is not transformed.
type AxisTilings = tuple[Tiling | None, ...]


def _count_component_taps(axis: PolyphaseAxis, phase: Phase) -> int:
    """The taps of the longest component, or 0 if no two outputs have an input in common."""
    components, tap_stride = axis.split_components(phase)
    overlaps = components and len(components[0]) > 1 and tap_stride < axis.outputs_per_phase
    return len(components[0]) if overlaps else 0


def _tile_phase(
    axis: PolyphaseAxis, phase: Phase, point_count: int, max_taps: int
) -> Tiling | None:
    if not _count_component_taps(axis, phase):
        return None
    components, tap_stride = axis.split_components(phase)
    subfilters: list[range] = []
    for taps in components:
        count = ceil_div(len(taps), max_taps)
        bounds = [ceil_div(len(taps) * i, count) for i in range(count + 1)]
        subfilters += (taps[start:stop] for start, stop in itertools.pairwise(bounds))
    return Tiling(point_count, max(map(len, subfilters)), tuple(subfilters), tap_stride)


def find_transformable_axes(axes: Sequence[PolyphaseAxis]) -> dict[int, int]:
    """The longest component's taps by axis index. At most two: a third loses too many digits."""
    taps = [max(_count_component_taps(axis, phase) for phase in axis.phases) for axis in axes]
    indices = sorted((i for i, count in enumerate(taps) if count), key=taps.__getitem__)
    return {i: taps[i] for i in indices[-2:]}


def list_candidate_tilings(
    axes: Sequence[PolyphaseAxis], transform: TransformName | None
) -> list[tuple[AxisTilings, ...]]:
    choices: list[list[AxisTilings]] = [[(None,) * len(axis.phases)] for axis in axes]
    transformed = find_transformable_axes(axes) if transform else {}
    for i, tap_count in transformed.items():
        axis = axes[i]
        if transform == "winograd":
            sizes = [(WINOGRAD_POINTS, taps) for taps in (3, 4, 5) if tap_count <= 500 * taps]
        else:
            allowed = [n for n in _FFT_SIZES if n <= 128 or len(transformed) == 1]
            useful = min(axis.outputs_per_phase + tap_count - 1, 8 * tap_count)
            largest = next((n for n in allowed if n >= useful), allowed[-1])
            allowed = [n for n in allowed if n <= largest]
            # Small transforms waste more of each tile, but many channels make filters costly.
            sizes = [
                (n, n - n // 8) for n in allowed if 2 * n >= 3 * tap_count or n in allowed[-3:]
            ]
        tilings = (tuple(_tile_phase(axis, p, *size) for p in axis.phases) for size in sizes)
        may_stay_direct = transform == "winograd" and i != max(transformed) and tap_count <= 4
        choices[i] = [*dict.fromkeys(tilings), *choices[i] * may_stay_direct]
    candidates = list(itertools.product(*choices)) if transformed or not transform else []
    if transform == "fft":
        return [*filter(_has_similar_axes, candidates[:-1]), *candidates[-1:]]
    return candidates


def _has_similar_axes(tilings: tuple[AxisTilings, ...]) -> bool:
    """Whether the axes have similar points per tap, as in any FFT that is worth estimating."""
    ratios = [tiling.point_count / tiling.tap_count for tiling, *_ in tilings if tiling]
    return max(ratios, default=0) <= 1.6 * min(ratios, default=0)
