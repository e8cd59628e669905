"""NumPy and CuPy arrays: their device, dtype and memory layout."""

from __future__ import annotations

import itertools
import sys
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any

import numpy as np

from .machine import get_memory_limit
from .problem import Array, Device, Shape, ceil_div

#: Smaller allocations are not checked against the memory limit, which takes an import to read.
_MAX_UNCHECKED_BYTES = 2**28
_TILE_BYTES = 2**18

#: By scalar type, since dtypes of other packages reuse NumPy's character codes and kinds.
_INTEGER_TYPES = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQ")
_INEXACT_TYPES = frozenset({np.float16, np.float32, np.float64, np.complex64, np.complex128})
#: `dtype.name` takes microseconds.
_DTYPE_NAMES = {scalar: np.dtype(scalar).name for scalar in _INTEGER_TYPES | _INEXACT_TYPES}


def get_device(array: object) -> Device:
    if isinstance(array, np.ndarray):
        return "cpu"
    return "cuda" if isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ())) else "cpu"


def get_namespace(array: object) -> Any:
    """The module, NumPy or CuPy, that makes arrays like `array`."""
    return sys.modules["cupy"] if get_device(array) == "cuda" else np


def use_device_of(array: Any) -> AbstractContextManager[Any]:
    """A context in which new arrays are allocated on the device of `array`."""
    return array.device if get_device(array) == "cuda" else nullcontext()


def is_device_current(array: Any) -> bool:
    """Whether a CuPy array is on the current device, so that `use_device_of` would do nothing."""
    return bool(array.data.device_id == sys.modules["cupy"].cuda.runtime.getDevice())


def are_on_one_gpu(a: Any, b: Any, *optional: Any) -> bool:
    """The fast path of `get_common_device`: whether all are plain CuPy arrays of one device."""
    array_type = getattr(sys.modules.get("cupy"), "ndarray", None)
    if type(a) is not array_type or b is None:
        return False
    device_id = a.data.device_id
    for array in (b, *optional):
        if array is not None and (
            type(array) is not array_type or array.data.device_id != device_id
        ):
            return False
    return True


def move_to_device(array: Any, device: Device) -> Array:
    if get_device(array) == device:
        return array  # type: ignore[no-any-return]
    if device == "cpu":
        return array.get()  # type: ignore[no-any-return]
    import cupy

    return cupy.asarray(np.ascontiguousarray(array, array.dtype.newbyteorder("=")))  # type: ignore[no-any-return]


def get_common_device(arrays: dict[str, Any]) -> Device:
    """The device of the named arrays, of which some may be None."""
    devices = {
        name: f"cuda:{array.device.id}" if get_device(array) == "cuda" else "cpu"
        for name, array in arrays.items()
        if array is not None
    }
    if len(set(devices.values())) > 1:
        listing = ", ".join(f"{name} on {device}" for name, device in devices.items())
        raise TypeError(f"the arrays are on different devices ({listing}); move them to one")
    return get_device(next(iter(arrays.values())))


def get_result_dtype(dtypes: dict[str, np.dtype[Any]]) -> np.dtype[Any]:
    """NumPy's promotion if any operand is floating, else int64."""
    for name, dtype in dtypes.items():
        is_known = dtype.type in _INTEGER_TYPES or dtype.type in _INEXACT_TYPES
        if not is_known and not _is_bfloat16(dtype):
            raise TypeError(
                f"{name} has dtype {dtype}, but must be boolean, integer, float16, bfloat16, "
                f"float32, float64, complex64 or complex128; convert it with {name}.astype(...)"
            )
    if all(dtype.type in _INTEGER_TYPES for dtype in dtypes.values()):
        return np.dtype(np.int64)
    bfloat16 = next((dtype for dtype in dtypes.values() if _is_bfloat16(dtype)), None)
    if bfloat16 is None:
        return np.result_type(*dtypes.values()).newbyteorder("=")
    # It promotes as float16 does, but neither holds the other's values.
    others = [dtype for dtype in dtypes.values() if dtype != bfloat16]
    promoted = np.result_type(np.float16, *others)
    if promoted == np.float16:
        return np.dtype(np.float32) if any(dtype.kind == "f" for dtype in others) else bfloat16
    return promoted


def _is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_half(dtype: np.dtype[Any]) -> bool:
    """Whether `dtype` is float16 or bfloat16, which are summed in float32."""
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def get_accumulator_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype for long sums: int64, float64 or complex128."""
    return np.dtype(np.float64) if is_half(dtype) else np.promote_types(dtype, np.int64)


def is_contiguous(array: Array) -> bool:
    """Whether `array` is C-contiguous and aligned. CuPy has no flag for the latter."""
    flags = array.flags
    return flags.c_contiguous and (type(array) is not np.ndarray or flags.aligned)


def is_broadcast(array: Array) -> bool:
    return any(n > 1 and not stride for n, stride in zip(array.shape, array.strides, strict=True))


def is_ready(array: Array, dtype: np.dtype[Any]) -> bool:
    """Whether an algorithm that computes in `dtype` can take `array` without conversion."""
    return array.dtype == dtype and is_contiguous(array)


def convert(array: Array, dtype: np.dtype[Any], conjugate: bool = False) -> Array:
    """`array`, or its conjugate, contiguous and in `dtype`; a copy only where that takes one."""
    if not conjugate and is_ready(array, dtype):
        return array
    if _is_transposing(array):
        copy = np.empty(array.shape, dtype)
        _copy_in_tiles(copy, array)
    else:
        copy = array.astype(dtype, order="C")
    if conjugate:
        get_namespace(copy).conjugate(copy, out=copy)
    return copy


def store_rounded(target: Array, values: Array) -> None:
    """Assign `values`. To integers they round half to even and saturate."""
    if target.dtype.kind in "iu" and target.dtype != values.dtype:
        values = round_and_saturate(get_namespace(values), values, target.dtype)
    if _is_transposing(target):
        _copy_in_tiles(target, values)
    else:
        target[...] = values


def _is_transposing(array: Array) -> bool:
    """Whether a large NumPy array has an earlier axis with a smaller stride than its last."""
    if type(array) is not np.ndarray or array.nbytes <= 4 * _TILE_BYTES:
        return False
    strides = [abs(stride) for stride, n in zip(array.strides, array.shape, strict=True) if n > 1]
    return 0 < min(strides) < strides[-1]


def _copy_in_tiles(target: Array, source: Array) -> None:
    """`target[...] = source`, in tiles that stay in cache, so that each line is loaded once."""
    extent = list(source.shape)
    strides = [min(abs(s), abs(t)) for s, t in zip(source.strides, target.strides, strict=True)]
    while prod(extent) * source.itemsize > _TILE_BYTES:
        axis = max(range(source.ndim), key=lambda i: strides[i] * (extent[i] - 1) + (extent[i] > 1))
        extent[axis] = ceil_div(extent[axis], 2)
    by_axis = (
        [slice(i, i + n) for i in range(0, size, n)]
        for size, n in zip(source.shape, extent, strict=True)
    )
    for tile in itertools.product(*by_axis):
        target[tile] = source[tile]


def round_and_saturate(xp: Any, values: Any, dtype: np.dtype[Any]) -> Any:
    """Real `values` as the nearest integers of `dtype`, with any library's namespace `xp`."""
    limits, source_name = np.iinfo(dtype), get_dtype_name(values)
    if "float" not in source_name:
        return cast(xp, xp.clip(values, limits.min, min(limits.max, 2**63 - 1)), dtype.name)
    if xp.isnan(values).any():
        raise ValueError(
            f"the result holds NaN, which dtype {dtype} cannot; use a floating dtype, or "
            "nan_policy='omit'"
        )
    values = xp.round(values if source_name == "float64" else cast(xp, values, "float32"))
    # The upper limit of a wide integer has no floating-point value: it would round up, and wrap.
    float_type = np.float64 if source_name == "float64" else np.float32
    upper = float(np.nextafter(float_type(limits.max + 1), float_type(0)))
    result = cast(xp, xp.clip(values, float(limits.min), upper), dtype.name)
    return (
        result
        if upper >= limits.max
        else xp.where(values > upper, xp.full_like(result, limits.max), result)
    )


def get_dtype_name(array: Any) -> str:
    """The name of the dtype of any library's array."""
    if isinstance(array.dtype, np.dtype):
        return _DTYPE_NAMES.get(array.dtype.type) or array.dtype.name
    return str(array.dtype).removeprefix("torch.")


def cast(xp: Any, array: Any, dtype_name: str) -> Any:
    """Any library's array in another dtype, or the array itself if it has that dtype."""
    if get_dtype_name(array) == dtype_name:
        return array
    return (
        array.astype(dtype_name) if hasattr(array, "astype") else array.to(getattr(xp, dtype_name))
    )


def check_memory(description: str, size_bytes: int) -> None:
    """Refuse, before any work, an allocation that exceeds this process's memory limit."""
    if size_bytes > _MAX_UNCHECKED_BYTES and size_bytes > (limit := get_memory_limit()):
        raise MemoryError(
            f"{description} needs {size_bytes / 2**30:,.1f} GiB, but this process may use "
            f"{limit / 2**30:,.1f} GiB"
        )


def allocate(like: Array, shape: Shape, dtype: np.dtype[Any], size_bytes: int) -> Array:
    """An uninitialised result on the device of `like`."""
    if not isinstance(like, np.ndarray):
        return get_namespace(like).empty(shape, dtype)
    if size_bytes > _MAX_UNCHECKED_BYTES:
        check_memory(f"a {dtype} result of shape {shape}, with no memory map as out=,", size_bytes)
    return np.empty(shape, dtype)
