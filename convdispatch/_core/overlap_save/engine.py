"""What overlap-save needs from a device, and the transforms and products of one pass.

Spectra are `(G, B, C, *frequencies)` for `B` tiles, and `(G, C, O, *frequencies)` for the kernels.
If the pass `uses_matmul`, the frequencies come second in both, so that each has a matrix.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

from ..problem import Array, Shape, ceil_div
from .geometry import index_last_axes, insert_zeros, join_tiles, view_tiles
from .planning import FftPass


class FftEngine:
    """Real transforms from `xp.fft`, with tasks run in order. Backends override what they improve.

    Attributes:
        xp: NumPy or CuPy.
    """

    def __init__(self, xp: Any) -> None:
        self.xp = xp

    def create_transforms(self, plan: FftPass) -> PassTransforms:
        return PassTransforms(plan, self)

    def transform(self, values: Array, points: Shape, axes: Shape) -> Array:
        """The spectrum along `axes`, after padding them with zeros to `points`."""
        return self.xp.fft.rfftn(values, points, axes)  # type: ignore[no-any-return]

    def invert(self, spectrum: Array, points: Shape, axes: Shape, counts: Shape) -> Array:
        """At least the first `counts` values of the inverse. It may overwrite `spectrum`."""
        return self.xp.fft.irfftn(spectrum, points, axes)  # type: ignore[no-any-return]

    def map[T, R](
        self, function: Callable[[T], R], tasks: Sequence[T], max_concurrency: int | None = None
    ) -> Iterator[R]:
        """The results of independent tasks, in order."""
        return map(function, tasks)


class PassTransforms:
    def __init__(self, plan: FftPass, engine: FftEngine) -> None:
        self.plan, self.engine, self.xp = plan, engine, engine.xp
        self.axes, self.points, self.rank = plan.axes, plan.points, len(plan.axes)
        self.tile_steps = [axis.tile_size * axis.stride for axis in plan.axes]

    def transform_filters(self, filters: Array) -> Array:
        """The conjugate spectra of `(G, O, C, *taps)`."""
        spans = tuple(axis.span for axis in self.axes)
        dilated = insert_zeros(filters, [axis.dilation for axis in self.axes], spans)
        spectra = self._transform(dilated.swapaxes(1, 2))
        return self.xp.conjugate(spectra, out=spectra)  # type: ignore[no-any-return]

    def correlate(self, region: Array, filter_spectra: Array, result: Array) -> None:
        """Fill `result`, `(N, G, O, *outputs)`, from the `region` that it reads."""
        tiles = self._move_channels(view_tiles(region, self.points, self.tile_steps))
        products = self._multiply(self._merge_tiles(self._transform(tiles)), filter_spectra)
        counts = tuple((axis.tile_size - 1) * axis.stride + 1 for axis in self.axes)
        values = index_last_axes(
            self._invert(products, counts), (slice(0, None, a.stride) for a in self.axes)
        )
        values = values.reshape(*tiles.shape[: 2 + self.rank], *values.shape[2:])
        order = 1, 0, 2 + self.rank, *range(2, 2 + self.rank), *range(3 + self.rank, values.ndim)
        join_tiles(values.transpose(order), self.axes, result)

    def compute_cross_spectra(self, region: Array, grad: Array) -> Array:
        """The spectra of the kernel gradient of `grad`, `(N, G, O, *outputs)`, over all tiles."""
        along = zip(grad.shape[3:], self.axes, self.tile_steps, strict=True)
        size = tuple(ceil_div(count, axis.tile_size) * step for count, axis, step in along)
        grad = insert_zeros(grad, [axis.stride for axis in self.axes], size)
        lengths = list(map(min, self.tile_steps, self.points))
        inputs, gradients = (
            self._merge_tiles(self._transform(self._move_channels(tiles)))
            for tiles in (
                view_tiles(region, self.points, self.tile_steps),
                view_tiles(grad, lengths, self.tile_steps),
            )
        )
        self.xp.conjugate(gradients, out=gradients)
        if self.plan.uses_matmul:
            return self.xp.matmul(inputs.swapaxes(-1, -2), gradients)  # type: ignore[no-any-return]
        products = [(inputs[:, :, c, None] * gradients).sum(1) for c in range(inputs.shape[2])]
        return self.xp.stack(products, 1)  # type: ignore[no-any-return]

    def invert_cross_spectra(self, spectra: Array) -> Array:
        """The kernel gradient, `(G, O, C, *taps)`."""
        values = self._invert(spectra, tuple(axis.span for axis in self.axes)).swapaxes(1, 2)
        return index_last_axes(values, (slice(0, axis.span, axis.dilation) for axis in self.axes))

    def _multiply(self, spectra: Array, filter_spectra: Array) -> Array:
        if self.plan.uses_matmul:
            return self.xp.matmul(spectra, filter_spectra)  # type: ignore[no-any-return]
        if filter_spectra.shape[1:3] == (1, 1):
            spectra *= filter_spectra
            return spectra
        total = spectra[:, :, :1] * filter_spectra[:, :1]
        for c in range(1, spectra.shape[2]):
            total += spectra[:, :, c : c + 1] * filter_spectra[:, c : c + 1]
        return total

    def _move_channels(self, tiles: Array) -> Array:
        """From `(N, G, C, *tile_counts, *points)` to `(G, N, *tile_counts, C, *points)`."""
        return tiles.transpose(1, 0, *range(3, 3 + self.rank), 2, *range(3 + self.rank, tiles.ndim))

    def _merge_tiles(self, spectra: Array) -> Array:
        first = 1 + self.rank * self.plan.uses_matmul
        shape, last = spectra.shape, first + 1 + self.rank
        return spectra.reshape(*shape[:first], prod(shape[first:last]), *shape[last:])

    def _transform(self, values: Array) -> Array:
        """Transform the last axes."""
        axes = tuple(range(values.ndim - self.rank, values.ndim))
        if self.plan.uses_matmul:
            values, axes = values.transpose(0, *axes, *range(1, axes[0])), self._get_axes()
        return self.engine.transform(values, self.points, axes)

    def _invert(self, spectra: Array, counts: Shape) -> Array:
        """The inverse transform, with the transformed axes last."""
        values = self.engine.invert(spectra, self.points, self._get_axes(), counts)
        return values.transpose(0, -2, -1, *self._get_axes()) if self.plan.uses_matmul else values

    def _get_axes(self) -> Shape:
        first = 1 if self.plan.uses_matmul else 3
        return tuple(range(first, first + self.rank))
