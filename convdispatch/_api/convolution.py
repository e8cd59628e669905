"""A convolution, its gradients and its output size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._core.problem import ArrayLike, Shape
from .._dispatch.preference import BackendChoice
from .._frontend.functions import CallArguments
from .._frontend.geometry import resolve_forward_axes
from .._frontend.options import (
    BiasOptions,
    Ints,
    Nodes,
    Options,
    Padding,
    PaddingModes,
    expand_per_axis,
    freeze_ints,
)
from .routing import route_call


def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    sharing: str = "shared",
    nodes: Nodes = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    padding_mode: PaddingModes = "zeros",
    groups: int = 1,
    connections: Any = None,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    backend: BackendChoice = None,
    algorithm: str | None = None,
) -> ArrayLike:
    """Convolve `x` with `w` as neural networks do, without flipping the kernel.

    >>> conv([[1.0, 2.0, 4.0, 8.0]], [[[-1.0, 1.0]]])
    array([[1., 2., 4.]])

    For output position `j` and kernel offset `m`, on any number of spatial axes:

        y[n, o, j] = sum over c, m of x[n, c, j*stride + m*dilation - before] * weight(o, c, m, j)

    Args:
        x: `(N, C, *spatial)`, or one sample without `N`.
        w: The kernels, or `prepare` of them, in the layout that `sharing` names.
        bias: `(O,)`, or `(O, *b)` where each `b` is 1, the tile period or the output size.
        sharing: "shared" for `w` of `(O, C/groups, *kernel)`; "tiled" for
            `(O, C/groups, *kernel, *t)`, where position `j` uses kernel `j % t`; "local" for
            `(O, *output_size, C/groups, *kernel)`, a kernel for each position; "interpolated" for
            `(O, C/groups, *kernel, *grid)`, where each position blends the kernels of the nodes
            around it multilinearly.
        nodes: For "interpolated": one increasing sequence of output coordinates per axis. By
            default they run evenly from the first output to the last. Beyond the outer nodes the
            nearest one holds.
        stride: The step between windows: an int, or one per axis.
        padding: An int, or one int or `(before, after)` pair per axis; negative crops. Or "valid",
            "same" (`ceil(n/stride)` outputs, the odd element after), "full" or "causal".
        dilation: The step between a window's taps: an int, or one per axis.
        padding_mode: "zeros", "reflect", "symmetric", "replicate" or "circular", which are
            `numpy.pad`'s constant, reflect, symmetric, edge and wrap. What `scipy.ndimage` calls
            reflect is "symmetric" here. Or a tuple with one mode per axis.
        groups: Split the channels into this many independent groups; `C` is depthwise.
        connections: In place of `groups`: a boolean `(O, C)` table with a full `w`, or for each
            output a list of its input channels, with a `w` as wide as the longest list.
        channels_last: Images are `(N, *spatial, C)`. Kernels and biases keep their layout.
        out: An array or memory map of the result's shape and dtype, to fill and return.
        backend: A backend's name, or a list of them in order of preference. None is automatic.
        algorithm: One of the named backend's algorithms.

    Returns:
        `(N, O, *output_size)`, in `numpy.result_type` of the operands, or exact int64 if none is
        floating.
    """
    options = Options(
        sharing,
        stride,
        padding,
        dilation,
        padding_mode,
        groups,
        connections,
        channels_last,
        nodes=nodes,
    )
    return route_call(CallArguments("conv", x, w, bias, None, options, out, backend, algorithm))


def conv_input_grad(
    grad: ArrayLike,
    w: ArrayLike,
    input_shape: Sequence[int],
    *,
    sharing: str = "shared",
    nodes: Nodes = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    padding_mode: PaddingModes = "zeros",
    groups: int = 1,
    connections: Any = None,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    backend: BackendChoice = None,
    algorithm: str | None = None,
) -> ArrayLike:
    """The gradient of `conv(x, w)` for an `x` of `input_shape`, given its result's `grad`.

    >>> conv_input_grad([[1.0, 1.0, 1.0]], [[[-1.0, 1.0]]], (1, 4))
    array([[-1.,  0.,  0.,  1.]])

    It is the adjoint of `conv`, so a complex `w` is conjugated. Pass the options of `conv`.
    """
    options = Options(
        sharing,
        stride,
        padding,
        dilation,
        padding_mode,
        groups,
        connections,
        channels_last,
        nodes=nodes,
    )
    return route_call(
        CallArguments(
            "conv_input_grad", grad, w, None, input_shape, options, out, backend, algorithm
        )
    )


def conv_kernel_grad(
    grad: ArrayLike,
    x: ArrayLike,
    kernel_shape: Sequence[int],
    *,
    sharing: str = "shared",
    nodes: Nodes = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    padding_mode: PaddingModes = "zeros",
    groups: int = 1,
    connections: Any = None,
    channels_last: bool = False,
    per_sample: bool = False,
    out: ArrayLike | None = None,
    backend: BackendChoice = None,
    algorithm: str | None = None,
) -> ArrayLike:
    """The gradient of `conv(x, w)` for a `w` of `kernel_shape`, given its result's `grad`.

    >>> conv_kernel_grad([[1.0, 1.0, 1.0]], [[1.0, 2.0, 4.0, 8.0]], (1, 1, 2))
    array([[[ 7., 14.]]])

    A complex `x` is conjugated. Pass the options of `conv`. With `per_sample`, the result is
    `(N, *kernel_shape)`, not summed over the batch.
    """
    options = Options(
        sharing,
        stride,
        padding,
        dilation,
        padding_mode,
        groups,
        connections,
        channels_last,
        per_sample,
        nodes=nodes,
    )
    return route_call(
        CallArguments(
            "conv_kernel_grad", grad, x, None, kernel_shape, options, out, backend, algorithm
        )
    )


def bias_grad(
    grad: ArrayLike,
    bias_shape: Sequence[int],
    *,
    channels_last: bool = False,
    per_sample: bool = False,
) -> ArrayLike:
    """The gradient for a bias of `bias_shape`: `grad` summed over all that share each entry.

    >>> import numpy as np
    >>> bias_grad(np.ones((4, 2, 5)), (2,))
    array([20., 20.])
    >>> bias_grad(np.ones((4, 1, 5)), (1, 2))  # Positions 0, 2, 4 and positions 1, 3.
    array([[12.,  8.]])

    Args:
        grad: The gradient of a convolution's result, with its batch axis.
        bias_shape: `(C,)` or `(C, *b)`, where position `j` used entry `j % b`.
        channels_last: Whether `grad` is `(N, *spatial, C)`.
        per_sample: Return `(N, *bias_shape)`, not summed over the batch.
    """
    options = BiasOptions(channels_last, per_sample)
    return route_call(CallArguments("bias_grad", grad, None, None, bias_shape, options))


def output_size(
    input_size: Ints,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
) -> Shape:
    """The spatial size of `conv`'s result, as a tuple with one length per axis.

    >>> output_size((224, 224), 7, stride=2, padding="same")
    (112, 112)
    """
    sizes = freeze_ints("input_size", input_size), freeze_ints("kernel_size", kernel_size)
    rank = max(1 if isinstance(size, int) else max(len(size), 1) for size in sizes)
    axes = resolve_forward_axes(
        expand_per_axis("input_size", sizes[0], rank),
        expand_per_axis("kernel_size", sizes[1], rank),
        Options(stride=stride, padding=padding, dilation=dilation).freeze(),
    )
    return tuple(axis.output_size for axis in axes)
