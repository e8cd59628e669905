"""Options, dtypes and functions that have no peer, each against our plain call of equal work."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

import convdispatch as cd

from .workload import TRAINING_OPERATIONS, Arrays, Convolution, Shape, Workload


@dataclass(frozen=True)
class Variant(Workload):
    """`layer` with one change. The family names the change.

    Attributes:
        options: Added to the layer's own.
        convert: Converts each float32 operand, given its name.
        baseline: A plain layer with as many real multiply-adds; by default `layer`.
        function: Replaces `conv`, with the same arguments.
    """

    layer: Convolution
    _: KW_ONLY
    operations: tuple[str, ...] = TRAINING_OPERATIONS
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    convert: Callable[[str, Any], Any] = lambda name, array: array
    baseline: Convolution | None = None
    function: Callable[..., Any] | None = None

    @property
    def name(self) -> str:
        return f"{self.layer.name}-{self.family}"

    @property
    def shapes(self) -> dict[str, Shape]:
        return self.layer.shapes

    def make_arrays(self) -> Arrays:
        return {name: self.convert(name, array) for name, array in self.layer.make_arrays().items()}

    def make_call(self, operation: str, arrays: Arrays, **options: Any) -> partial[Any]:
        call = self.layer.make_call(operation, arrays, **self.options | options)
        return partial(self.function or call.func, *call.args, **call.keywords)

    def make_baseline_call(self, operation: str, arrays: Arrays) -> Callable[[], Any]:
        if self.function is _apply_matrix:  # Its floor is writing the entries once.
            matrix = cd.conv_matrix(arrays["w"], arrays["x"].shape, **self.layer.options)
            return lambda: matrix.copy() @ arrays["x"].ravel()
        layer = self.baseline or self.layer
        return layer.make_call(operation, layer.make_arrays(), backend=self.options.get("backend"))


def _make_variant(family: str, layer: Convolution, **fields: Any) -> Variant:
    return Variant(family, layer.batch, layer, **fields)


def _make_dtype_variant(dtype: str, layer: Convolution, baseline: Convolution) -> Variant:
    def convert(name: str, array: Any) -> Any:
        kind = np.dtype(dtype).kind
        values = {"i": array * 100, "c": array + 1j * array[::-1]}.get(kind, array)
        return values.astype(dtype)

    return _make_variant(dtype, layer, dtype=dtype, convert=convert, baseline=baseline)


def _move_channels_last(name: str, array: Any) -> Any:
    return array if name == "w" else np.moveaxis(array, 1, -1).copy()


def _store_kernel_channels_last(name: str, array: Any) -> Any:
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1) if name == "w" else array


def _apply_operator(x: Any, w: Any, **options: Any) -> Any:
    return cd.conv_operator(w, x.shape, **options) @ x.ravel()


def _apply_matrix(x: Any, w: Any, backend: str | None = None, **options: Any) -> Any:
    return cd.conv_matrix(w, x.shape, **options) @ x.ravel()


def _filter_image(x: Any, w: Any, groups: int, **options: Any) -> Any:
    return cd.convolve(x[0, 0], w[0, 0], **options)


def _add_nans(name: str, array: Any) -> Any:
    """One pixel in a thousand is missing, and the kernel is positive."""
    return abs(array) if name == "w" else np.where(array > 3.1, np.nan, array)


def _iter_variants() -> Iterator[Variant]:
    dense = Convolution("", 8, 64, 64, (28, 28), 3)
    depthwise = Convolution("", 8, 144, 144, (56, 56), 3, groups=144)
    for layer in (dense, depthwise):
        options = {"channels_last": True}
        yield _make_variant("channels-last", layer, options=options, convert=_move_channels_last)
        yield _make_variant("fortran", layer, convert=lambda _, array: np.asfortranarray(array))
        yield _make_variant("reflect", layer, options={"padding_mode": "reflect"})
        yield _make_variant("dilation", layer, options={"dilation": 2, "padding": 2})
        yield _make_dtype_variant("float16", layer, layer)
    small_map = Convolution("", 1, 256, 256, (14, 14), 3)
    yield _make_variant("kernel-channels-last", small_map, convert=_store_kernel_channels_last)

    yield _make_dtype_variant("int16", dense, replace(dense, dtype="float64"))
    yield _make_dtype_variant("complex64", dense, replace(dense, in_channels=128, out_channels=128))
    rng = np.random.default_rng(0)
    lists = [rng.permutation(64)[:8].tolist() for _ in range(64)]
    options = {"groups": 1, "connections": lists}
    yield _make_variant("connection-lists", replace(dense, groups=8), options=options)
    options = {"per_sample": True}
    yield _make_variant("per-sample", dense, options=options, operations=("kernel_grad",))

    four_axes = Convolution("", 1, 16, 16, (8, 12, 12, 12), 3)
    volumes = Convolution("", 8, 48, 16, (12, 12, 12), 3)
    yield _make_variant("four-axes", four_axes, baseline=volumes)
    images = Convolution("", 12, 48, 16, (32, 36), 3)
    volume = Convolution("", 1, 16, 16, (24, 24, 24), 3)
    yield _make_variant("numpy-3d", volume, options={"backend": "numpy"}, baseline=images)

    forward = ("forward",)
    yield _make_variant("conv-operator", dense, function=_apply_operator, operations=forward)
    image = Convolution("", 1, 1, 1, (768, 1024), 9)
    make_filter = partial(_make_variant, layer=image, function=_filter_image, operations=forward)
    yield make_filter("mode-per-axis", options={"padding_mode": ("reflect", "circular")})
    yield make_filter("padding-value", options={"padding_value": 1.5})
    yield make_filter("omit-nan", options={"nan_policy": "omit"}, convert=_add_nans)
    grid = replace(image, sharing="tiled", tiles=4)  # Its kernel has the shape of a 4x4 grid.
    options, baseline = {"sharing": "interpolated"}, replace(image, batch=4)
    yield _make_variant("interpolated", grid, options=options, baseline=baseline)
    small = Convolution("", 1, 16, 16, (28, 28), 3)
    yield _make_variant("conv-matrix", small, function=_apply_matrix, operations=forward)


VARIANTS = list(_iter_variants())
