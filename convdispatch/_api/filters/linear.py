"""A filter as a call of `conv`: its axes, its kernel's layout and its flip."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..._core.arrays import get_namespace
from ..._core.operands import check_out
from ..._core.problem import ArrayLike, Axis, Shape
from ..._dispatch.preference import BackendChoice
from ..._frontend.call import resolve_cached
from ..._frontend.functions import CallArguments, ResolvedCall
from ..._frontend.geometry import resolve_forward_axes
from ..._frontend.options import SHARINGS, Options, as_choice, as_int, freeze_ints
from ..._frontend.prepared_kernel import PreparedKernel
from ..routing import route_call


class Filter(NamedTuple):
    """A filter's arguments, apart from its arrays.

    Attributes:
        axes: The image's axes that the kernel's axes slide along.
    """

    axes: Shape
    options: Options
    padding_value: Any
    omits_nan: bool
    dtype: np.dtype[Any] | None
    backend: BackendChoice
    algorithm: str | None

    @property
    def tap_axes(self) -> Shape:
        """The axes of the bare kernel that run over a window."""
        rank = len(self.axes)
        return tuple(range(rank, 2 * rank) if self.options.sharing == "local" else range(rank))

    def replace_options(self, **changes: Any) -> Filter:
        return self._replace(options=self.options._replace(**changes))

    def resolve_geometry(self, image: ArrayLike, kernel: ArrayLike) -> tuple[Axis, ...]:
        input_size = tuple(image.shape[axis] for axis in self.axes)
        kernel_size = tuple(kernel.shape[axis] for axis in self.tap_axes)
        return resolve_forward_axes(input_size, kernel_size, self.options)

    def resolve_plane(self, image: ArrayLike, kernel: ArrayLike) -> ResolvedCall:
        """The call of `conv` for one index of the batch axes."""
        x_shape = (1, 1, *(image.shape[axis] for axis in self.axes))
        split = len(self.axes) if self.options.sharing == "local" else 0
        w_shape = (1, *kernel.shape[:split], 1, *kernel.shape[split:])
        dtypes, options = (image.dtype, kernel.dtype), self.options._replace(dtype=self.dtype)
        return resolve_cached("conv", (x_shape, w_shape, None), dtypes, None, options)

    def get_result_shape(self, image: ArrayLike, output_size: Shape) -> Shape:
        lengths = dict(zip(self.axes, output_size, strict=True))
        return tuple(lengths.get(axis, length) for axis, length in enumerate(image.shape))


def resolve_filter_axes(
    image: ArrayLike, kernel: ArrayLike, axes: Any, channel_axis: Any, settings: Filter
) -> Filter:
    """`settings` with its `axes` filled in, and its options validated and frozen."""
    sharing = as_choice("sharing", settings.options.sharing, SHARINGS)
    if axes is not None and channel_axis is not None:
        raise ValueError(
            f"axes is {axes} and channel_axis is {channel_axis}; pass one or the other"
        )
    if isinstance(channel_axis, tuple | list):
        raise TypeError(
            f"channel_axis is {channel_axis}, but takes one integer; for several batch axes, name "
            "the filtered ones with axes="
        )
    if axes is not None:
        frozen = freeze_ints("axes", axes)
        listed = (frozen,) if isinstance(frozen, int) else frozen
        filtered = tuple(_normalize_axis("axes", axis, image) for axis in listed)
        if len(set(filtered)) < len(filtered):
            raise ValueError(f"axes is {axes}, but must not repeat an axis")
    elif channel_axis is not None:
        skipped = _normalize_axis("channel_axis", as_int("channel_axis", channel_axis), image)
        filtered = tuple(axis for axis in range(image.ndim) if axis != skipped)
    else:
        filtered = tuple(range(image.ndim))

    rank, axes_per_rank = len(filtered), 1 if sharing == "shared" else 2
    if rank < 1 or kernel.ndim != rank * axes_per_rank:
        hint = ""
        if rank == image.ndim and 0 < kernel.ndim < rank * axes_per_rank:
            hint = "; to filter along some axes only, pass axes="
            if rank > 2 and kernel.ndim == (rank - 1) * axes_per_rank:
                hint += ", or channel_axis=-1 for a colour image"
        raise ValueError(
            f"image has shape {tuple(image.shape)}, with {rank} spatial axes, so a {sharing} "
            f"kernel needs {rank * axes_per_rank} axes, and at least 1, but its shape is "
            f"{tuple(kernel.shape)}{hint}"
        )
    options = (
        settings.options
        if sharing == settings.options.sharing
        else settings.options._replace(sharing=sharing)
    )
    return Filter(filtered, options.freeze(), *settings[2:])


def flip_filter(
    image: ArrayLike, kernel: ArrayLike, settings: Filter, xp: Any, may_swap: bool
) -> tuple[ArrayLike, ArrayLike, Filter]:
    """The operands and settings with which `correlate` gives the true convolution."""
    options = settings.options
    padding = options.padding.lower() if isinstance(options.padding, str) else None
    if padding == "same":
        geometry = settings.resolve_geometry(image, kernel)
        mirrored = tuple((max(axis.after, 0), axis.before) for axis in geometry)
        settings = settings.replace_options(padding=mirrored)
    elif padding == "valid" and may_swap and _is_kernel_larger(image, kernel, settings):
        image, kernel = (
            get_kernel_array(kernel),
            image[...],
        )  # As in SciPy, since convolution commutes.
    return image, _transform_kernel(kernel, _flip_taps, xp, settings.tap_axes), settings


def filter_linear(
    image: ArrayLike, kernel: ArrayLike, settings: Filter, xp: Any, out: ArrayLike = None
) -> ArrayLike:
    """The filter with zeros as its constant padding. `dtype` and `out` need plain arrays."""
    axes, rank = settings.axes, len(settings.axes)
    first, last_axes = axes[0], tuple(range(image.ndim - rank, image.ndim))
    # Batch axes after the filtered ones stay in place, as the groups of a depthwise convolution.
    is_interleaved = (
        axes != last_axes
        and axes == tuple(range(first, first + rank))
        and settings.options.sharing != "local"
        and 0 not in image.shape
    )
    is_moved = axes != last_axes and not is_interleaved
    batch_shape = [n for axis, n in enumerate(image.shape) if axis not in axes]
    leading = batch_shape[:first] if is_interleaved else batch_shape
    trailing = batch_shape[len(leading) :]

    def as_batch(array: ArrayLike) -> ArrayLike:
        array = xp.moveaxis(array, axes, last_axes) if is_moved else array
        size = array.shape[len(leading) : len(leading) + rank]
        if len(leading) > 1 or len(trailing) > 1:
            array = xp.reshape(array, (prod(leading), *size, *((prod(trailing),) * is_interleaved)))
        elif not leading:
            array = array[None]
        return array if is_interleaved else array[:, None]

    target = None
    if out is not None:
        plane = settings.resolve_plane(image, kernel)
        shape = settings.get_result_shape(image, plane.problem.output_size)
        out = check_out(out, shape, plane.result_dtype)
        target = as_batch(out) if has_batch_view(out, settings) else None
    groups = prod(trailing)
    w = _transform_kernel(kernel, _add_channel_axes, xp, settings.tap_axes[0], groups)
    options = settings.options
    if is_interleaved or settings.dtype is not None:
        options = options._replace(
            groups=groups, channels_last=is_interleaved, dtype=settings.dtype
        )
    choice = settings.backend, settings.algorithm
    y = route_call(CallArguments("conv", as_batch(image), w, None, None, options, target, *choice))
    if target is not None:
        return out

    y = y if is_interleaved else y[:, 0]
    if len(leading) > 1 or len(trailing) > 1:
        y = xp.reshape(y, (*leading, *y.shape[1 : 1 + rank], *trailing))
    elif not leading:
        y = y[0]
    y = xp.moveaxis(y, last_axes, axes) if is_moved else y
    if out is None:
        return y
    out[...] = y
    return out


def has_batch_view(array: Any, settings: Filter) -> bool:
    """Whether the batch axes of a plain array are sure to merge without a copy."""
    axes = settings.axes
    is_in_order = axes == tuple(range(axes[0], axes[0] + len(axes)))
    stays_in_place = is_in_order and (
        settings.options.sharing != "local" or axes[-1] == array.ndim - 1
    )
    return array.ndim - len(axes) < 2 or (stays_in_place and array.flags.c_contiguous)


def _normalize_axis(name: str, axis: int, image: ArrayLike) -> int:
    if not -image.ndim <= axis < image.ndim:
        verb = "holds" if name == "axes" else "is"
        raise ValueError(f"{name} {verb} {axis}, but image has shape {tuple(image.shape)}")
    return axis % int(image.ndim)


def _is_kernel_larger(image: ArrayLike, kernel: ArrayLike, settings: Filter) -> bool:
    options = settings.options
    return (
        (options.sharing, options.stride, options.dilation) == ("shared", 1, 1)
        and settings.axes == tuple(range(image.ndim))
        and not settings.omits_nan
        and tuple(kernel.shape) != tuple(image.shape)
        and all(k >= n for k, n in zip(kernel.shape, image.shape, strict=True))
    )


def get_kernel_array(kernel: ArrayLike) -> ArrayLike:
    return kernel.array if isinstance(kernel, PreparedKernel) else kernel


def _transform_kernel(kernel: ArrayLike, transform: Any, xp: Any, *arguments: Any) -> ArrayLike:
    """Apply `transform`, so that a prepared kernel keeps its packed weights between calls."""
    if isinstance(kernel, PreparedKernel):
        return kernel.derive(transform, get_namespace(kernel.array), *arguments)
    return transform(kernel, xp, *arguments)


def _flip_taps(kernel: ArrayLike, xp: Any, tap_axes: Shape) -> ArrayLike:
    return xp.flip(kernel, tap_axes)


def _add_channel_axes(kernel: ArrayLike, xp: Any, first_tap_axis: int, groups: int) -> ArrayLike:
    w = kernel[(None, *(slice(None),) * first_tap_axis, None)]
    return w if groups == 1 else xp.broadcast_to(w, (groups, *w.shape[1:]))
