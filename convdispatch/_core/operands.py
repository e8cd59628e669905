"""Converting what users pass to plain arrays, and refusing what that would strip of its meaning."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from .arrays import get_device, is_broadcast
from .problem import Array, ArrayLike, Shape

_PLAIN_TYPES = frozenset({bool, int, float, complex, np.ndarray})


def as_array(name: str, value: ArrayLike) -> Array:
    """A plain NumPy or CuPy array, without a copy where `value` is one already."""
    if type(value) is np.ndarray or get_device(value) == "cuda":
        return value  # type: ignore[no-any-return]
    check_no_metadata(name, value)
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    check_no_metadata(name, array)  # A netCDF variable, for one, converts to a masked array.
    if array.dtype == object and array.ndim == 0:
        raise TypeError(f"{name} must be a dense array of numbers, but is a {type(value).__name__}")
    return np.asarray(array)


def check_no_metadata(name: str, value: Any) -> None:
    """Raise if `value`, or an array inside it, is lazy or carries a mask, a unit or a gradient.

    Libraries are recognised by the attributes that they have in common, not by name.
    """
    if type(value) in _PLAIN_TYPES or isinstance(value, np.generic):
        return
    if isinstance(value, list | tuple):
        if not _PLAIN_TYPES.issuperset(map(type, value)):
            for item in value:
                check_no_metadata(name, item)
        return
    kind = type(value).__name__
    if (dask := sys.modules.get("dask")) and dask.is_dask_collection(value):
        raise TypeError(
            f"{name} is or holds a lazy Dask collection, which would be computed whole here; call "
            "its compute() first. The convolutions and poolings stay lazy on a dask.array.Array"
        )
    if _get_attribute(value, "mask") is not None:
        raise TypeError(
            f"{name} is a masked array ({kind}), and this call cannot honour its mask; say what "
            f"the masked values should count as, with {name}.filled(0) or {name}.filled(np.nan). "
            "correlate and convolve leave masked samples out with nan_policy='omit'"
        )
    for attribute in ("unit", "units"):
        if (unit := _get_attribute(value, attribute)) is not None:
            raise TypeError(
                f"{name} ({kind}) has the unit '{unit}', which this call would drop; pass its "
                f"bare numbers, as with {name}.to_value(unit), and attach the unit to the result"
            )
    if _get_attribute(value, "requires_grad") or _get_attribute(value, "trainable"):
        raise TypeError(
            f"{name} is or holds a trainable {kind}, which no gradient would reach here; pass one "
            f"tensor, such as {name}.value or torch.stack({name}), or else a detached copy"
        )
    wrapped = None if isinstance(value, np.ndarray) else _get_attribute(value, "data")
    if hasattr(wrapped, "ndim") and type(wrapped) is not type(value):  # As in xarray's arrays.
        check_no_metadata(name, wrapped)


def _get_attribute(value: object, name: str) -> Any:
    """A data attribute, or None. Methods do not count, nor do labels served by `__getattr__`."""
    try:
        attribute = object.__getattribute__(value, name)
    except AttributeError:
        return None
    return None if hasattr(attribute, "__self__") else attribute


def check_out(out: Any, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """The plain array behind a valid `out`."""
    if not isinstance(out, np.ndarray) and get_device(out) != "cuda":
        kind = f"{type(out).__module__.partition('.')[0]}.{type(out).__name__}"
        raise TypeError(
            f"out must be a NumPy or CuPy array or a memory map, but is a {kind}; leave it out, "
            "and assign the result with out[...] = result"
        )
    array = as_array("out", out)
    if array.shape != shape:
        raise ValueError(f"out has shape {array.shape}, but the result's is {shape}")
    if array.dtype.newbyteorder("=") != dtype:
        raise TypeError(f"out has dtype {array.dtype}, but the result's is {dtype}")
    if not getattr(array.flags, "writeable", True):
        raise ValueError("out is read-only; open a memory map with mode 'r+' or 'w+'")
    if array.size and is_broadcast(array):
        raise ValueError("out is a broadcast view, whose elements share memory; pass a real array")
    return array
