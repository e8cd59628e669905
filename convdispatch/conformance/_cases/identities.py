"""Identities that tie one call to another, with no oracle."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.linalg import norm
from numpy.random import Generator

import convdispatch as cd

from .._harness.arrays import draw_normal
from .._harness.call import OPERATIONS, TRANSPOSED, Call
from .._harness.case import Case, Error, Target
from .._harness.compare import get_accuracy_tolerance, require_close, require_within
from .._reference.convolution import to_64_bits
from .._reference.layer import Array
from .options import FEATURES

_PAIR_TOLERANCE = 2 * get_accuracy_tolerance("float32")


def check_inner_products(grad: Array, y: Array, operand: Array, operand_grad: Array) -> Error:
    """Require `<grad, y> == <operand_grad, operand>`, for standard normal `grad` and `operand`.

    Against such an array, an error's inner product is about as large as its norm. So this bounds
    the whole gradient's error by a few times the accuracy tolerance.
    """
    difference = np.subtract(
        np.vdot(to_64_bits(grad), to_64_bits(y)),
        np.vdot(to_64_bits(operand_grad), to_64_bits(operand)),
    )
    size = norm(to_64_bits(y)) + norm(to_64_bits(operand_grad))
    return require_within(
        abs(difference) / (size or 1), 6 * get_accuracy_tolerance(y.dtype), "the adjoint error"
    )


def check_adjoint(call: Call, target: Target) -> Error:
    """The identity between `call`, which is a gradient, and its forward function."""
    rng = np.random.default_rng(call.seed)
    forward = cd.conv_transpose if call.function in TRANSPOSED else cd.conv
    x, w, grad = (draw_normal(rng, shape, call.dtype) for shape in (call.x, call.w, call.shapes[0]))
    operand, other = (x, w) if call.function.endswith("input_grad") else (w, x)
    operand_grad = target(getattr(cd, call.function), grad, other, operand.shape, **call.options)
    return check_inner_products(grad, target(forward, x, w, **call.options), operand, operand_grad)


def stride_is_subsampling(x: Array, rng: Generator, target: Target) -> Error:
    w = draw_normal(rng, (4, 3, 3, 3))
    every = target(cd.conv, x, w, padding=1)
    strided = target(cd.conv, x, w, padding=1, stride=(2, 3))
    return require_close(strided, every[..., ::2, ::3], _PAIR_TOLERANCE)


def dilation_is_a_kernel_with_gaps(x: Array, rng: Generator, target: Target) -> Error:
    w = draw_normal(rng, (4, 3, 3, 3))
    gapped = np.zeros((4, 3, 5, 5), w.dtype)
    gapped[..., ::2, ::2] = w
    return require_close(
        target(cd.conv, x, w, dilation=2), target(cd.conv, x, gapped), _PAIR_TOLERANCE
    )


def one_tile_is_shared(x: Array, rng: Generator, target: Target) -> Error:
    w = draw_normal(rng, (4, 3, 3, 3))
    tiled = target(cd.conv, x, w[..., None, None], sharing="tiled")
    return require_close(tiled, target(cd.conv, x, w), _PAIR_TOLERANCE)


def a_tile_per_output_is_local(x: Array, rng: Generator, target: Target) -> Error:
    w = draw_normal(rng, (4, 3, 3, 3, 7, 9))
    local = target(cd.conv, x, w.transpose(0, 4, 5, 1, 2, 3), sharing="local")
    return require_close(target(cd.conv, x, w, sharing="tiled"), local, _PAIR_TOLERANCE)


def a_node_per_output_is_local(x: Array, rng: Generator, target: Target) -> Error:
    w = draw_normal(rng, (4, 3, 3, 3, 7, 9))
    local = target(cd.conv, x, w.transpose(0, 4, 5, 1, 2, 3), sharing="local")
    return require_close(target(cd.conv, x, w, sharing="interpolated"), local, _PAIR_TOLERANCE)


def full_is_polynomial_product(x: Array, rng: Generator, target: Target) -> Error:
    """So it has `n + k - 1` outputs."""
    signal, taps = x.ravel(), draw_normal(rng, (5,))
    full = target(cd.conv, signal[None], taps[None, None, ::-1], padding="full")
    return require_close(full[0], np.convolve(to_64_bits(signal), to_64_bits(taps)))


def transpose_is_input_grad(x: Array, rng: Generator, target: Target) -> Error:
    w = draw_normal(rng, (3, 2, 3, 3))
    z = target(cd.conv_transpose, x, w, stride=2)
    return require_close(z, target(cd.conv_input_grad, x, w, z.shape, stride=2), _PAIR_TOLERANCE)


_IDENTITIES: tuple[Callable[[Array, Generator, Target], Error], ...] = (
    stride_is_subsampling,
    dilation_is_a_kernel_with_gaps,
    one_tile_is_shared,
    a_tile_per_output_is_local,
    a_node_per_output_is_local,
    full_is_polynomial_product,
    transpose_is_input_grad,
)


def iter_cases(seed: int) -> Iterator[Case]:
    def check(identity: Callable[[Array, Generator, Target], Error], target: Target) -> Error:
        rng = np.random.default_rng(seed)
        return identity(draw_normal(rng, (2, 3, 9, 11)), rng, target)

    for identity in _IDENTITIES:
        yield Case("identities", identity.__name__.replace("_", "-"), partial(check, identity))

    layers = {
        "shared": FEATURES["geometry"]["stride-and-dilation"],
        "reflect": FEATURES["padding"]["reflect"],
        "tiled": FEATURES["sharing"]["tiled"],
        "local": FEATURES["sharing"]["local-strided"],
        "interpolated": FEATURES["sharing"]["interpolated-nodes"],
        "lists": FEATURES["channels"]["lists"],
        "groups": ((1, 4, 4, 4), (4, 1, 3, 3), {"stride": 2, "padding": 1, "groups": 4}),
    }
    for name, (x, w, options) in layers.items():
        y = Call("conv", x, w, options).layer.y_shape
        for dtype in ("float32", "float64", "complex128"):
            for function in OPERATIONS[1:] + TRANSPOSED[1:]:
                call = Call(
                    function, y if function in TRANSPOSED else x, w, options, dtype, seed=seed
                )
                yield Case("adjoint", f"{name}-{dtype}/{function}", partial(check_adjoint, call))
