"""What a filter does beyond a convolution: padding values, missing samples and the result's dtype.

It is written once for every library's arrays, given their namespace `xp`.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ..._core.arrays import cast, get_dtype_name, get_namespace, round_and_saturate
from ..._core.operands import as_array, check_out
from ..._core.problem import ArrayLike
from ..._frontend.options import expand_padding_modes
from ..routing import find_adapter
from .linear import Filter, filter_linear, get_kernel_array

#: Where less than this share of a kernel's weight is used, float32 sums lose too many digits.
_MIN_FLOAT32_SHARE = 0.03
#: Below this share of a kernel's absolute sum, a sum in each dtype cannot be told from zero.
_ZERO_SHARES = {"float32": 1e-6, "float64": 1e-13}


def filter_values(
    image: ArrayLike, mask: ArrayLike, kernel: ArrayLike, settings: Filter, xp: Any, out: ArrayLike
) -> ArrayLike:
    """The whole filter on arrays in memory. `mask` is True where `image` is to be omitted."""
    dtype, names = settings.dtype, (get_dtype_name(image), get_dtype_name(kernel))
    is_complex = "complex" in "".join(names) or isinstance(settings.padding_value, complex)
    if dtype is not None and dtype.kind != "c" and is_complex:
        raise TypeError(f"dtype is {dtype}, but the result is complex; take its .real or its abs()")
    image = cast(xp, image, get_sample_dtype_name(image, kernel, settings))
    if mask is not None:
        image = xp.where(mask, np.nan, image)
    if settings.padding_value != 0:
        image, settings = _pad_with_value(image, kernel, settings, xp)

    is_plain = find_adapter(image, kernel) is None
    missing = xp.isnan(image) if settings.omits_nan else None
    if missing is not None and not (is_plain and xp is np and not missing.any()):
        result = _filter_present_samples(image, missing, kernel, settings, xp)
    elif is_plain:
        return filter_linear(image, kernel, settings, xp, out)
    else:
        if dtype is not None and dtype.kind in "fc":
            name = np.promote_types(dtype, np.float32).name
            image, kernel = cast(xp, image, name), cast(xp, kernel, name)
        result = filter_linear(image, kernel, settings._replace(dtype=None), xp)

    if dtype is not None:
        result = _convert_result(result, dtype, xp)
    if out is None:
        return result
    check_out(out, result.shape, result.dtype)[...] = result
    return out


def get_sample_dtype_name(image: ArrayLike, kernel: ArrayLike, settings: Filter) -> str:
    """The image's dtype, or a floating one if it has to hold NaN or `padding_value`."""
    name, value = get_dtype_name(image), settings.padding_value
    if "float" not in name and "complex" not in name and (value != 0 or settings.omits_nan):
        low, high = (0, 1) if name == "bool" else (np.iinfo(name).min, np.iinfo(name).max)
        is_integral = (
            not isinstance(value, complex) and low <= value <= high and value == int(value)
        )
        if settings.omits_nan or not is_integral:
            promoted = np.promote_types(name, get_dtype_name(kernel).replace("bfloat16", "float32"))
            name = np.finfo(promoted).dtype.name if promoted.kind in "fc" else "float64"
    if isinstance(value, complex) and "complex" not in name:
        return "complex128" if name == "float64" else "complex64"
    return name


def check_kernel_sum(kernel: ArrayLike, sharing: str) -> None:
    """Refuse a plain kernel that `nan_policy="omit"` could not rescale."""
    kernel = as_array("kernel", get_kernel_array(kernel))
    rank = kernel.ndim if sharing == "shared" else kernel.ndim // 2
    taps = tuple(range(rank, kernel.ndim) if sharing == "local" else range(rank))
    precision = np.finfo(kernel.dtype).eps if kernel.dtype.kind in "fc" else 0
    sums, bounds = kernel.sum(taps, complex), precision * abs(kernel).sum(taps, float)
    if (abs(sums) <= bounds).any():
        raise ValueError(
            "kernel sums to zero, so nan_policy='omit' cannot rescale it; fill the missing "
            "samples first, as by filtering with a smoothing kernel"
        )


def _pad_with_value(
    image: ArrayLike, kernel: ArrayLike, settings: Filter, xp: Any
) -> tuple[ArrayLike, Filter]:
    """The image with its constant padding attached, and the settings for the remaining padding."""
    modes = expand_padding_modes(settings.options.padding_mode, len(settings.axes))
    paddings = []
    for dim, axis, mode in zip(
        settings.axes, settings.resolve_geometry(image, kernel), modes, strict=True
    ):
        padding = axis.before, axis.after
        if mode == "zeros" and axis.is_padded:
            edge = xp.full_like(image[(*(slice(None),) * dim, slice(1))], settings.padding_value)
            before, after = (
                [xp.broadcast_to(edge, (*edge.shape[:dim], n, *edge.shape[dim + 1 :]))]
                if n > 0
                else []
                for n in padding
            )
            image = xp.concatenate([*before, image, *after], dim)
            padding = min(axis.before, 0), min(axis.after, 0)
        paddings.append(padding)
    return image, settings.replace_options(padding=tuple(paddings))._replace(padding_value=0)


def _filter_present_samples(
    image: ArrayLike, missing: ArrayLike, kernel: ArrayLike, settings: Filter, xp: Any
) -> ArrayLike:
    """Normalised convolution: the sum over the present samples, over their share of the kernel."""
    result_name = _promote_names(image, kernel, settings.dtype)
    image, settings = xp.where(missing, 0, image), settings._replace(dtype=None)
    widest = xp.result_type(float).name if xp.__name__ == "jax.numpy" else "float64"
    # Only NumPy arrays can be inspected at no cost, to find that float32 is enough.
    is_narrow = isinstance(image, np.ndarray) and result_name in ("float16", "float32", "complex64")
    for real_name in ("float32", widest) if is_narrow else (widest,):
        name = np.promote_types(real_name, np.complex64 if "complex" in result_name else bool).name
        w = kernel if get_dtype_name(kernel) == name else cast(xp, get_kernel_array(kernel), name)
        weights = get_kernel_array(w)
        if settings.options.sharing == "shared":
            total = _unwrap_scalar(weights.sum())
        else:
            ones = xp.full_like(cast(xp, missing, "uint8"), 1)
            total = filter_linear(ones, w, settings.replace_options(padding_mode="replicate"), xp)
        used = -filter_linear(cast(xp, missing, "uint8"), w, settings, xp) + total
        scale = _unwrap_scalar(abs(weights).sum(settings.tap_axes).max())
        if real_name == widest or not (abs(used) < _MIN_FLOAT32_SHARE * scale).any():
            break
    zero = _ZERO_SHARES[real_name] * scale
    is_empty = (abs(used) <= zero) | (abs(total) <= zero)
    sums = filter_linear(cast(xp, image, name), w, settings, xp)
    result = xp.where(is_empty, np.nan, sums / xp.where(is_empty, 1, used / total))
    return cast(xp, result, result_name)


def _unwrap_scalar(value: Any) -> Any:
    """Dask's arrays do not combine with NumPy's scalars under `array.query-planning`."""
    return value.item() if isinstance(value, np.generic) else value


def _promote_names(image: ArrayLike, kernel: ArrayLike, dtype: np.dtype[Any] | None) -> str:
    """The floating dtype of the result, or of the sums behind an integer result."""
    if dtype is not None and dtype.kind in "fc":
        return dtype.name
    names = {get_dtype_name(image), get_dtype_name(kernel)}
    if len(names) == 1:
        return names.pop()
    return np.result_type(*(name.replace("bfloat16", "float32") for name in names)).name


def _convert_result(result: ArrayLike, dtype: np.dtype[Any], xp: Any) -> ArrayLike:
    if dtype.kind in "fc":
        return cast(xp, result, dtype.name)
    if hasattr(result, "map_blocks"):  # Dask checks for NaN when it computes each chunk.
        return result.map_blocks(partial(_round_chunk, dtype), meta=result._meta.astype(dtype))
    if xp.__name__ == "jax.numpy":  # A traced array cannot be checked for NaN here.
        from ...adapters.jax import round_result

        return round_result(result, dtype)
    return round_and_saturate(xp, result, dtype)


def _round_chunk(dtype: np.dtype[Any], chunk: ArrayLike) -> ArrayLike:
    return round_and_saturate(get_namespace(chunk), chunk, dtype)
