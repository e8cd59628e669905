"""The transposed convolution and its two gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._core.problem import ArrayLike
from .._dispatch.preference import BackendChoice
from .._frontend.functions import CallArguments
from .._frontend.options import Ints, Nodes, Options, Padding, PaddingModes
from .routing import route_call


def conv_transpose(
    y: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    output_size: Ints | None = None,
    output_padding: Ints = 0,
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
    """Apply the transpose of `conv(., w)`: each value of `y` spreads a copy of its kernel.

    >>> conv_transpose([[1.0, 10.0]], [[[1.0, 2.0, 3.0]]], stride=2)
    array([[ 1.,  2., 13., 20., 30.]])

    `w` and the options are those of the `conv` that it transposes, and nothing is conjugated. Each
    axis gets `(n-1)*stride + dilation*(k-1) + 1 - before - after + output_padding` positions,
    or `n*stride` with `padding="same"`.

    Args:
        bias: As for `conv`, with the result's channels and a tile period of `t*stride`.
        output_size: Any spatial size that `conv` maps back to that of `y`.
        output_padding: Or: how many positions to add at each axis's end, fewer than the stride.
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
        False,
        output_size,
        output_padding,
        nodes=nodes,
    )
    return route_call(
        CallArguments("conv_transpose", y, w, bias, None, options, out, backend, algorithm)
    )


def conv_transpose_input_grad(
    grad: ArrayLike,
    w: ArrayLike,
    input_shape: Sequence[int],
    *,
    output_size: Ints | None = None,
    output_padding: Ints = 0,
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
    """The gradient of `conv_transpose(y, w)` for a `y` of `input_shape`.

    >>> conv_transpose_input_grad([[1.0] * 5], [[[1.0, 2.0, 3.0]]], (1, 2), stride=2)
    array([[6., 6.]])

    A complex `w` is conjugated. Pass the options of `conv_transpose`; `output_size` and
    `output_padding` may be left out, since `grad` shows them.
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
        False,
        output_size,
        output_padding,
        nodes=nodes,
    )
    return route_call(
        CallArguments(
            "conv_transpose_input_grad",
            grad,
            w,
            None,
            input_shape,
            options,
            out,
            backend,
            algorithm,
        )
    )


def conv_transpose_kernel_grad(
    grad: ArrayLike,
    y: ArrayLike,
    kernel_shape: Sequence[int],
    *,
    output_size: Ints | None = None,
    output_padding: Ints = 0,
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
    """The gradient of `conv_transpose(y, w)` for a `w` of `kernel_shape`.

    >>> conv_transpose_kernel_grad([[1.0] * 5], [[1.0, 10.0]], (1, 1, 3), stride=2)
    array([[[11., 11., 11.]]])

    A complex `y` is conjugated. The options are as for `conv_transpose_input_grad`, and
    `per_sample` as for `conv_kernel_grad`.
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
        output_size,
        output_padding,
        nodes=nodes,
    )
    return route_call(
        CallArguments(
            "conv_transpose_kernel_grad",
            grad,
            y,
            None,
            kernel_shape,
            options,
            out,
            backend,
            algorithm,
        )
    )
