"""Overlap-save tiles: the Python side of `kernels/tiles.cu`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod

from convdispatch.backend import Array, Shape, ceil_div

from ._geometry import Divisor, Geometry


@dataclass(frozen=True)
class Tiling:
    """Overlap-save tiles of `input_size` inputs each."""

    geometry: Geometry
    input_size: Shape

    @cached_property
    def output_size(self) -> Shape:
        sizes = zip(self.input_size, self.geometry.axes, strict=True)
        return tuple(size - axis.kernel_size + 1 for size, axis in sizes)

    @cached_property
    def counts(self) -> Shape:
        sizes = zip(self.geometry.axes, self.output_size, strict=True)
        return tuple(ceil_div(axis.output_size, size) for axis, size in sizes)

    @property
    def tile_count(self) -> int:
        return self.geometry.problem.batch * prod(self.counts)

    @property
    def point_count(self) -> int:
        return prod(self.input_size)

    def pack_argument(self, first_tile: int = 0) -> Array:
        axes = zip(self.counts, self.output_size, self.input_size, strict=True)
        return self.geometry.pack_structure(*(Divisor(n) for a in axes for n in a), first_tile)
