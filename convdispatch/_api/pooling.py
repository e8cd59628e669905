"""Max and average pooling, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence

from .._core.operands import as_array
from .._core.problem import ArrayLike
from .._dispatch.preference import BackendChoice
from .._frontend.argmax import run_max_pool_argmax, run_max_pool_scatter
from .._frontend.functions import CallArguments
from .._frontend.options import Ints, Padding, PoolingOptions, as_flag
from .routing import find_adapter, route_call


def max_pool(
    x: ArrayLike,
    window: Ints,
    *,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
    return_indices: bool = False,
    out: ArrayLike | None = None,
    backend: BackendChoice = None,
    algorithm: str | None = None,
) -> ArrayLike:
    """The largest value in each window of each channel, in the dtype of `x`.

    >>> max_pool([[1, 5, 2, 4, 3]], (2,), ceil_mode=True)
    array([[5, 4, 3]])

    Padding is never the maximum, and NaN always is.

    Args:
        x: `(N, C, *spatial)`, or one sample without `N`.
        window: One length per spatial axis. An int pools all axes after `N` and `C`, and needs
            at least two of them, since a 3-d array could be `(N, C, L)` or `(C, H, W)`.
        stride: The step between windows: an int, or one per axis. By default, the window.
        padding: As for `conv`. No window may lie wholly in padding.
        dilation: The step between a window's taps: an int, or one per axis.
        ceil_mode: Keep a last window that hangs over the end, if it starts on the input.
        channels_last: Images are `(N, *spatial, C)`.
        return_indices: Return `(y, indices)`, with each maximum's int64 row-major position in its
            channel of `x`, as PyTorch does.
        out: An array or memory map of the result's shape and dtype, to fill and return.
        backend: As for `conv`. A backend that was chosen outside this call, and that declines
            it, leaves it to the automatic choice.
        algorithm: One of the named backend's algorithms.
    """
    options = PoolingOptions(window, stride, padding, dilation, ceil_mode, channels_last)
    call = CallArguments("max_pool", x, None, None, None, options, out, backend, algorithm)
    if return_indices is False or not as_flag("return_indices", return_indices):
        return route_call(call)
    call = call._replace(function="max_pool_argmax")
    adapter = find_adapter(x, out)
    return adapter.run_call(call) if adapter else run_max_pool_argmax(call)


def max_pool_grad(
    grad: ArrayLike,
    x: ArrayLike,
    window: Ints,
    *,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
    indices: ArrayLike | None = None,
    out: ArrayLike | None = None,
    backend: BackendChoice = None,
    algorithm: str | None = None,
) -> ArrayLike:
    """The gradient of `max_pool(x, window)` for `x`, given its result's `grad`.

    >>> max_pool_grad([[10.0, 20.0]], [[1.0, 5.0, 4.0, 4.0]], (2,))
    array([[ 0., 10., 20.,  0.]])

    Each window's gradient goes to its first NaN in row-major order, or else to its first maximum.
    Pass the options of `max_pool`. Given the `indices` that it returned, the maxima are not
    searched for again, only the shape of `x` is used, and the result has the dtype of `grad`.
    """
    options = PoolingOptions(window, stride, padding, dilation, ceil_mode, channels_last)
    call = CallArguments("max_pool_grad", grad, x, None, None, options, out, backend, algorithm)
    if indices is None:
        return route_call(call)
    x_shape = x.shape if hasattr(x, "shape") else as_array("x", x).shape
    call = call._replace(function="max_pool_scatter", b=indices, result_shape=x_shape)
    adapter = find_adapter(grad, indices, out)
    return adapter.run_call(call) if adapter else run_max_pool_scatter(call)


def avg_pool(
    x: ArrayLike,
    window: Ints,
    *,
    count_include_pad: bool = True,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    backend: BackendChoice = None,
    algorithm: str | None = None,
) -> ArrayLike:
    """The mean of each window of each channel; float64 if `x` holds integers.

    >>> avg_pool([[1, 2, 3, 4, 5]], (2,), ceil_mode=True)
    array([[1.5, 3.5, 5. ]])

    Padding counts as zeros, or not at all without `count_include_pad`. What `ceil_mode` hangs
    over the end never counts. The other options are those of `max_pool`.
    """
    options = PoolingOptions(
        window, stride, padding, dilation, ceil_mode, channels_last, count_include_pad
    )
    return route_call(
        CallArguments("avg_pool", x, None, None, None, options, out, backend, algorithm)
    )


def avg_pool_grad(
    grad: ArrayLike,
    input_shape: Sequence[int],
    window: Ints,
    *,
    count_include_pad: bool = True,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    backend: BackendChoice = None,
    algorithm: str | None = None,
) -> ArrayLike:
    """The gradient of `avg_pool(x, window)` for an `x` of `input_shape`, given its result's `grad`.

    >>> avg_pool_grad([[2.0, 6.0]], (1, 5), (2,))
    array([[1., 1., 3., 3., 0.]])

    Pass the options of `avg_pool`.
    """
    options = PoolingOptions(
        window, stride, padding, dilation, ceil_mode, channels_last, count_include_pad
    )
    return route_call(
        CallArguments(
            "avg_pool_grad", grad, None, None, input_shape, options, out, backend, algorithm
        )
    )
