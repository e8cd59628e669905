"""Filtering a bare array with a bare kernel.

A call goes through `containers` (labels, units and masks), `streaming` (block by block, where the
arrays are stored or large), `values` (padding values, missing samples and the result's dtype) and
`linear`, which makes it a call of `conv`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from ..._core.arrays import get_namespace, get_result_dtype, use_device_of
from ..._core.operands import as_array, check_no_metadata
from ..._core.problem import ArrayLike
from ..._dispatch.preference import BackendChoice
from ..._frontend.options import Ints, Nodes, Options, Padding, PaddingModes, as_choice
from ..._frontend.prepared_kernel import PreparedKernel
from ..routing import find_adapter
from .containers import is_stored, unwrap_operands
from .linear import Filter, filter_linear, flip_filter, resolve_filter_axes
from .streaming import needs_streaming, stream_filter
from .values import check_kernel_sum, filter_values


def correlate(
    image: ArrayLike,
    kernel: ArrayLike,
    *,
    axes: int | str | Sequence[int | str] | None = None,
    channel_axis: int | None = None,
    sharing: str = "shared",
    nodes: Nodes = None,
    stride: Ints = 1,
    padding: Padding = "same",
    dilation: Ints = 1,
    padding_mode: PaddingModes = "zeros",
    padding_value: ArrayLike = 0,
    nan_policy: Literal["propagate", "omit"] = "propagate",
    dtype: DTypeLike | None = None,
    out: ArrayLike | None = None,
    backend: BackendChoice = None,
    algorithm: str | None = None,
) -> ArrayLike:
    """Filter a signal, image or volume with one kernel, which is not flipped.

    >>> correlate([0, 0, 3, 0, 0], [1, 2, 4])
    array([ 0, 12,  6,  3,  0])

    Args:
        image: An array such as `(H, W)`. It may also be an xarray `DataArray` or an astropy
            `Quantity`, which come back as such, or a Zarr or HDF5 array, which is streamed.
        kernel: One axis for each filtered axis. With `sharing`, it is `(*kernel, *t)` if "tiled",
            `(*output_size, *kernel)` if "local" and `(*kernel, *grid)` if "interpolated".
        axes: The axes that the kernel's axes slide along, in order; by default all. The others
            are batch axes. For a `DataArray`, also dimension names.
        channel_axis: Instead of `axes`: the one axis, such as colour, that is not filtered.
        padding_value: The constant on the axes whose `padding_mode` is "zeros" or "constant".
        nan_policy: With "omit", NaN and masked samples are left out, and each result is scaled by
            `sum(kernel) / sum(kernel over the samples used)`. Padding counts as data, and a window
            with no sample gives NaN.
        dtype: The result's. A floating one is also the dtype of the arithmetic. To an integer one,
            results round half to even and saturate, and NaN is a `ValueError`.
        out: An array, memory map, Zarr or HDF5 array of the result's shape and dtype, to fill.

    The other options are those of `conv`, but `padding` is "same" unless given.
    """
    options = Options(sharing, stride, padding, dilation, padding_mode, nodes=nodes)
    settings = Filter(
        (), options, padding_value, _omits_nan(nan_policy), _as_dtype(dtype), backend, algorithm
    )
    return _run_filter(image, kernel, axes, channel_axis, settings, out, is_flipped=False)


def convolve(
    image: ArrayLike,
    kernel: ArrayLike,
    *,
    axes: int | str | Sequence[int | str] | None = None,
    channel_axis: int | None = None,
    sharing: str = "shared",
    nodes: Nodes = None,
    stride: Ints = 1,
    padding: Padding = "same",
    dilation: Ints = 1,
    padding_mode: PaddingModes = "zeros",
    padding_value: ArrayLike = 0,
    nan_policy: Literal["propagate", "omit"] = "propagate",
    dtype: DTypeLike | None = None,
    out: ArrayLike | None = None,
    backend: BackendChoice = None,
    algorithm: str | None = None,
) -> ArrayLike:
    """True convolution: `correlate` with the kernel flipped and "same" padding mirrored.

    >>> convolve([0, 0, 3, 0, 0], [1, 2, 4])
    array([ 0,  3,  6, 12,  0])

    It equals `scipy.signal.convolve` with `padding` "same", "valid" and "full", and
    `scipy.signal.lfilter(kernel, 1, image)` with "causal". The arguments are those of `correlate`.
    """
    options = Options(sharing, stride, padding, dilation, padding_mode, nodes=nodes)
    settings = Filter(
        (), options, padding_value, _omits_nan(nan_policy), _as_dtype(dtype), backend, algorithm
    )
    return _run_filter(image, kernel, axes, channel_axis, settings, out, is_flipped=True)


def _run_filter(
    image: ArrayLike,
    kernel: ArrayLike,
    axes: Any,
    channel_axis: Any,
    settings: Filter,
    out: ArrayLike,
    *,
    is_flipped: bool,
) -> ArrayLike:
    is_linear = (
        not settings.omits_nan
        and settings.dtype is None
        and type(settings.padding_value) is int
        and not settings.padding_value
    )
    if is_linear and type(image) is type(kernel) is np.ndarray and out is None and axes is None:
        # The usual call, which has no container to unwrap and no values to treat.
        settings = resolve_filter_axes(image, kernel, None, channel_axis, settings)
        if is_flipped:
            image, kernel, settings = flip_filter(image, kernel, settings, np, may_swap=True)
        get_result_dtype({"image": image.dtype, "kernel": kernel.dtype})
        return filter_linear(image, kernel, settings, np)
    if run_whole_filter := getattr(find_adapter(image, kernel, out), "run_whole_filter", None):
        arrays = {"image": image, "kernel": kernel, "out": out}
        options = {"axes": axes, "channel_axis": channel_axis, **_get_keywords(settings)}
        result = run_whole_filter(convolve if is_flipped else correlate, arrays, options)
        if result is not None:
            return result
    operands = unwrap_operands(image, kernel, axes, settings, out)
    image, kernel, target = operands.image, operands.kernel, operands.out
    check_no_metadata("padding_value", operands.padding_value)
    if settings.omits_nan and (values := _view_on_host(kernel)) is not None:
        check_kernel_sum(values, settings.options.sharing)
    if adapter := find_adapter(image, kernel, target):
        image, kernel = adapter.as_array("image", image), adapter.as_array("kernel", kernel)
        xp = adapter.xp
    else:
        image = image if is_stored(image) else as_array("image", image)
        kernel = kernel if isinstance(kernel, PreparedKernel) else as_array("kernel", kernel)
        get_result_dtype({"image": image.dtype, "kernel": kernel.dtype})
        xp = get_namespace(image)

    settings = settings._replace(padding_value=_as_number(operands.padding_value))
    settings = resolve_filter_axes(image, kernel, operands.axes, channel_axis, settings)
    if is_flipped:
        image, kernel, settings = flip_filter(image, kernel, settings, xp, operands.mask is None)
    if adapter:
        mask = None if operands.mask is None else adapter.as_array("mask", operands.mask)
        result = filter_values(image, mask, kernel, settings, xp, None)
        result = result if target is None else adapter.fill(target, result)
    elif needs_streaming(image, settings, target):
        result = stream_filter(image, operands.mask, kernel, settings, target)
    else:
        with use_device_of(image):
            result = filter_values(image, operands.mask, kernel, settings, xp, target)
    return operands.wrap_result(result) if out is None else out


def _view_on_host(kernel: ArrayLike) -> ArrayLike:
    """A kernel whose values can be checked now, or None if it is lazy, traced or on a device."""
    if (adapter := find_adapter(kernel)) is None:
        return kernel
    return adapter.view_on_host(kernel) if hasattr(adapter, "view_on_host") else None


def _get_keywords(settings: Filter) -> dict[str, Any]:
    """The keyword arguments of `correlate` that give `settings`."""
    names = "sharing", "nodes", "stride", "padding", "dilation", "padding_mode"
    return {name: getattr(settings.options, name) for name in names} | {
        "padding_value": settings.padding_value,
        "nan_policy": "omit" if settings.omits_nan else "propagate",
        "dtype": settings.dtype,
        "backend": settings.backend,
        "algorithm": settings.algorithm,
    }


def _omits_nan(nan_policy: Any) -> bool:
    return as_choice("nan_policy", nan_policy, ("propagate", "omit")) == "omit"


def _as_dtype(dtype: Any) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    is_torch = type(dtype).__module__ == "torch"
    parsed = np.dtype(str(dtype).removeprefix("torch.") if is_torch else dtype)
    if parsed.kind not in "iufc":
        raise TypeError(f"dtype is {parsed}, but must be one of NumPy's integer or floating dtypes")
    get_result_dtype({"the result": parsed})
    return parsed.newbyteorder("=")


def _as_number(value: Any) -> complex:
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, int | float | complex):
        raise TypeError(f"padding_value must be one number, but got {value!r}")
    return number
