"""Cases with known answers, each of a kind that some convolution library has got wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

import convdispatch as cd

from .. import oracle
from .._harness.arrays import draw_normal
from .._harness.call import OPERATIONS, Call
from .._harness.case import Case, Error, Target, require
from .._harness.compare import get_locality_tolerance, require_close, require_equal, require_within
from .._reference.layer import Array, Shape


def _draw_normals(*shapes: Shape) -> list[Array]:
    rng = np.random.default_rng(0)
    return [draw_normal(rng, shape) for shape in shapes]


def same_transpose_is_the_matrix_transposed(target: Target) -> Error:
    y, w = _draw_normals((4, 16, 16, 16), (16, 2, 3, 3))
    z = target(cd.conv_transpose, y, w, stride=2, padding="same")
    matrix = cd.conv_matrix(w.astype(float), (4, 2, 32, 32), stride=2, padding="same")
    return require_close(z, (matrix.T @ y.ravel()).reshape(4, 2, 32, 32))


def same_puts_the_odd_element_after(target: Target) -> Error:
    x, w = _draw_normals((1, 1, 224), (1, 1, 7))
    exact = np.correlate(np.pad(x[0, 0].astype(float), (2, 3)), w[0, 0])[::2]
    return require_close(target(cd.conv, x, w, stride=2, padding="same"), exact.reshape(1, 1, 112))


def dilated_transpose_has_length_97(target: Target) -> Error:
    y, w = _draw_normals((1, 1, 50), (1, 1, 3))
    z = target(cd.conv_transpose, y, w, dilation=3, stride=2, padding=4)
    return require_close(
        z, oracle.conv_input_grad(y, w, (1, 1, 97), dilation=3, stride=2, padding=4)
    )


def circular_padding_wraps_more_than_once(target: Target) -> Error:
    x, w = _draw_normals((1, 10, 10, 10), (2, 10, 3, 3))
    y = target(cd.conv, x, w, dilation=15, padding=15, padding_mode="circular")
    exact = sum(
        np.einsum("ncij,oc->noij", np.roll(x, (15 - 15 * a, 15 - 15 * b), (2, 3)), taps)
        for a, b in np.ndindex(3, 3)
        for taps in [w[:, :, a, b].astype(float)]
    )
    return require_close(y, exact)


def columns_are_read_with_their_strides(target: Target) -> Error:
    a, b = np.full((2, 3, 3), 9, np.float32)
    a[:, -1], b[:, -1] = [2, 1, 0], [0, 3, 1]
    return require_close(target(cd.conv, a[None, :, -1], b[None, None, :, -1]), [[3]])


def empty_batch(target: Target) -> None:
    x, w = _draw_normals((0, 1, 28, 28), (32, 1, 5, 5))
    y = target(cd.conv, x, w, padding="same")
    require_equal(y, np.zeros((0, 32, 28, 28)))
    require_equal(target(cd.conv_kernel_grad, y, x, w.shape, padding="same"), np.zeros(w.shape))


def kernel_wider_than_the_input_is_refused(target: Target) -> None:
    x, w = _draw_normals((1, 1, 5, 5), (1, 1, 3, 3))
    require_close(
        target(cd.conv, x, w, dilation=2), oracle.conv(x, w, dilation=2), 1e-4
    )  # Just fits.
    try:
        target(cd.conv, x, w, dilation=3)
    except ValueError:
        return
    raise AssertionError("no ValueError")


def one_nan_reaches_200_outputs(target: Target) -> None:
    x, w = _draw_normals((1, 1, 1000), (1, 1, 200))
    x[0, 0, 500] = np.nan
    y = target(cd.conv, x, w, padding="same")
    require_equal(np.flatnonzero(np.isnan(y)), np.arange(400, 600))


def zeros_stay_zero_beside_1e10(target: Target) -> None:
    x = np.zeros((64, 2, 16, 16), np.float32)
    x[:, :, 0, 0] = 1e10
    y = target(cd.conv, x, *_draw_normals((3, 2, 3, 3)), padding="same")
    require(y[:, :, :2, :2].all(), "the corner's own outputs are zero")
    y[:, :, :2, :2] = 0
    require_equal(y, np.zeros(y.shape))


def no_data_under_a_zero_gradient_is_harmless(target: Target) -> Error:
    x, grad = _draw_normals((3, 2, 12, 12), (3, 4, 10, 10))
    x[1], grad[1] = 0, 0
    exact = oracle.conv_kernel_grad(grad, x, (4, 2, 3, 3))
    x[1] = 1e30
    return require_close(target(cd.conv_kernel_grad, grad, x, (4, 2, 3, 3)), exact)


def box_blur_keeps_a_flat_image_flat(target: Target) -> Error:
    """All terms are equal, so the rounding errors of a running sum do not cancel."""
    box = np.full((31, 31), 1 / 961, np.float32)
    errors = [
        abs(target(cd.correlate, np.full((40, 50), level), box, padding="valid") / level - 1).max()
        for level in np.array([0.1, 0.7, 1, 255], np.float32)
    ]
    return require_within(max(errors), get_locality_tolerance(np.float32), "the relative error")


def uint16_does_not_wrap(target: Target) -> None:
    x = np.full((1, 1, 4, 4), 256, np.uint16)
    require_equal(target(cd.conv, x, x), [[[[1_048_576]]]])


def int64_is_exact_past_53_bits(target: Target) -> None:
    x, w = np.array([[2**55 + 1, 3, -(2**54) + 7]]), np.array([[[3, 5]]])
    require_equal(target(cd.conv, x, w), [[3 * 2**55 + 18, 44 - 5 * 2**54]])


def float16_sums_in_float32(target: Target) -> None:
    ones = np.ones((1, 1, 64, 64), np.float16)
    require_equal(target(cd.conv, ones, ones / 4096), [[[[1]]]])


def gradients_conjugate(target: Target) -> None:
    x, w, grad = (np.full((1, 1, 1, 1), value, complex) for value in (2j, 1j, 1))
    require_close(target(cd.conv, x, w), [[[[-2]]]])
    require_close(target(cd.conv_input_grad, grad, w, x.shape), [[[[-1j]]]])
    require_close(target(cd.conv_kernel_grad, grad, x, w.shape), [[[[-2j]]]])


def the_matrix_is_18_by_40(target: Target) -> Error:
    x, w = _draw_normals((2, 4, 5), (3, 2, 3, 3))
    matrix = cd.conv_matrix(w.astype(float), x.shape)
    require((matrix.shape, matrix.nnz) == ((18, 40), 324), f"the matrix is {matrix!r}")
    return require_close(target(cd.conv, x, w).ravel(), matrix @ x.ravel())


def circular_box_has_singular_value_3(target: Target) -> Error:
    box = np.ones((1, 1, 3))
    operator = target(cd.conv_operator, box, (1, 8), padding="same", padding_mode="circular")
    return require_close(np.linalg.svd(operator @ np.eye(8), compute_uv=False)[:1], [3])


_CHECKS: tuple[Callable[[Target], Error | None], ...] = (
    same_transpose_is_the_matrix_transposed,
    same_puts_the_odd_element_after,
    dilated_transpose_has_length_97,
    circular_padding_wraps_more_than_once,
    columns_are_read_with_their_strides,
    empty_batch,
    kernel_wider_than_the_input_is_refused,
    one_nan_reaches_200_outputs,
    zeros_stay_zero_beside_1e10,
    no_data_under_a_zero_gradient_is_harmless,
    box_blur_keeps_a_flat_image_flat,
    uint16_does_not_wrap,
    int64_is_exact_past_53_bits,
    float16_sums_in_float32,
    gradients_conjugate,
    the_matrix_is_18_by_40,
    circular_box_has_singular_value_3,
)


def iter_cases(seed: int) -> Iterator[Case]:
    for check in _CHECKS:
        yield Case("known", check.__name__.replace("_", "-"), check)
    for function in OPERATIONS:
        options = {"sharing": "local", "padding": 1}
        call = Call(function, (2, 1, 2048), (1, 2048, 1, 3), options, seed=seed)
        yield call.to_case("known", "2048-local-kernels")
        call = Call(function, (1, 1, 70_000), (1, 1, 3), seed=seed)
        yield call.to_case("index-width", "70000-positions")
        call = Call(function, (1, 70_000, 3), (70_000, 1, 2), {"groups": 70_000}, seed=seed)
        yield Case("index-width", f"70000-groups/{function}", call, "huge")
        call = Call(function, (1, 1, 4), (70_000, 1, 3), seed=seed)
        yield call.to_case("index-width", "70000-channels")
        call = Call(function, (70_000, 1, 4), (1, 1, 3), seed=seed)
        yield call.to_case("index-width", "70000-samples")
