"""Arrays with labels, units or masks, and stored arrays: xarray, astropy, `numpy.ma`, Zarr, HDF5.

A library that is not imported has made no arrays, so nothing here imports one.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np

from ..._core.problem import ArrayLike
from .linear import Filter


class Operands(NamedTuple):
    """A filter's arguments without their containers, and what its result gets back.

    Attributes:
        mask: True where `image` is masked, or None.
        unit: The result's astropy unit, or None.
        labels: The `DataArray` that held `image`, or None.
    """

    image: ArrayLike
    kernel: ArrayLike
    axes: Any
    padding_value: Any
    out: ArrayLike
    mask: ArrayLike = None
    unit: Any = None
    labels: Any = None

    def wrap_result(self, result: ArrayLike) -> ArrayLike:
        if self.unit is not None:
            result = sys.modules["astropy.units"].Quantity(
                result, self.unit, dtype=None, copy=False
            )
        if (labels := self.labels) is None:
            return result
        kept = {
            dim for dim, n in zip(labels.dims, result.shape, strict=True) if labels.sizes[dim] == n
        }
        resized = [name for name, coord in labels.coords.items() if not kept.issuperset(coord.dims)]
        coords = labels.drop_vars(resized).coords
        return type(labels)(result, coords, labels.dims, labels.name, labels.attrs)


def unwrap_operands(
    image: ArrayLike, kernel: ArrayLike, axes: Any, settings: Filter, out: ArrayLike
) -> Operands:
    padding_value, labels, mask = settings.padding_value, None, None
    if _is_instance(image, "xarray", "DataArray"):
        labels, image = image, image.data
        if (
            axes is None
            and _is_instance(kernel, "xarray", "DataArray")
            and set(kernel.dims) <= set(labels.dims)
        ):
            axes = kernel.dims
        axes = _find_dimensions(labels, axes)
    if _is_instance(kernel, "xarray", "DataArray"):
        kernel = kernel.data

    if _is_instance(image, "astropy.nddata", "NDData") and (
        settings.omits_nan or image.mask is None
    ):
        mask, image = image.mask, image.data if image.unit is None else _attach_unit(image)
    if settings.omits_nan and _is_instance(image, "astropy.utils.masked", "Masked"):
        mask, image = _merge_masks(mask, image.mask), image.unmasked
    elif settings.omits_nan and _is_instance(image, "numpy.ma", "MaskedArray"):
        mask, image = _merge_masks(mask, image.mask), image.data
    if mask is not None:
        mask = np.broadcast_to(np.asarray(mask, bool), image.shape)

    (image, image_unit), (kernel, kernel_unit) = _split_unit(image), _split_unit(kernel)
    if image_unit is not None and _is_instance(padding_value, "astropy.units", "Quantity"):
        padding_value = padding_value.to_value(image_unit)
    units = [unit for unit in (image_unit, kernel_unit) if unit is not None]
    unit = units[0] * units[1] if len(units) == 2 else next(iter(units), None)
    if out is not None and unit is not None:
        out, out_unit = _split_unit(out)
        if out_unit != unit:
            raise TypeError(f"out has the unit {out_unit}, but must be a Quantity in '{unit}'")
    return Operands(image, kernel, axes, padding_value, out, mask, unit, labels)


def is_stored(array: object) -> bool:
    """Whether `array` lives in a file or a store, and is read and written by slicing."""
    return _is_instance(array, "zarr", "Array") or _is_instance(array, "h5py", "Dataset")


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    if type(value) is np.ndarray:
        return False
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _attach_unit(data: Any) -> ArrayLike:
    return sys.modules["astropy.units"].Quantity(data.data, data.unit, dtype=None, copy=False)


def _merge_masks(mask: ArrayLike, other: ArrayLike) -> ArrayLike:
    return other if mask is None else np.logical_or(mask, other)


def _split_unit(value: ArrayLike) -> tuple[ArrayLike, Any]:
    if not _is_instance(value, "astropy.units", "Quantity"):
        return value, None
    if not isinstance(value.unit, sys.modules["astropy.units"].UnitBase):
        raise TypeError(
            f"the unit '{value.unit}' is logarithmic or structured, so its values have no sum; "
            "filter the .physical values"
        )
    return value.value, value.unit


def _find_dimensions(labels: Any, axes: Any) -> Any:
    """`axes` with each dimension name replaced by its index."""
    if isinstance(axes, str):
        axes = (axes,)
    if not isinstance(axes, tuple | list):
        return axes
    for name in axes:
        if isinstance(name, str) and name not in labels.dims:
            raise ValueError(f"axes holds {name!r}, but image has the dimensions {labels.dims}")
    return tuple(labels.dims.index(name) if isinstance(name, str) else name for name in axes)
