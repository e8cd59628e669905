"""Derivatives to second order in both modes, and `vmap` over every set of operands."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import convdispatch as cd

X, W, Y = (2, 2, 5), (4, 2, 3), (2, 4, 3)
LISTS = [[1], [0, 1], [1, 0], [0]]


def scatter_at_maxima(grad, x):
    y, indices = cd.max_pool(x, (3,), stride=1, return_indices=True)
    return cd.max_pool_grad(grad * y, x, (3,), stride=1, indices=indices)


#: Each function, and the shapes of its arrays.
FUNCTIONS = {
    "conv": (lambda x, w, b: cd.conv(x, w, b, padding=2, padding_mode="reflect"), X, W, (4,)),
    "unbatched": (cd.conv, X[1:], W),
    "grouped-last": (lambda x, w: cd.conv(x, w, groups=2, channels_last=True), (2, 5, 4), W),
    "connections": (lambda x, w: cd.conv(x, w, connections=LISTS), X, W),
    "tiled": (lambda x, w, b: cd.conv(x, w, b, sharing="tiled"), X, (*W, 2), (4, 2)),
    "local": (lambda x, w: cd.conv(x, w, sharing="local"), X, (4, 3, 2, 3)),
    "interpolated": (lambda x, w: cd.conv(x, w, sharing="interpolated"), X, (*W, 2)),
    "input-grad": (lambda y, w: cd.conv_input_grad(y, w, X), Y, W),
    "kernel-grad": (lambda y, x: cd.conv_kernel_grad(y, x, W), Y, X),
    "per-sample": (lambda y, x: cd.conv_kernel_grad(y, x, W, per_sample=True), Y, X),
    "transpose": (lambda y, w: cd.conv_transpose(y, w, dilation=3, output_padding=2), Y, W),
    "transpose-kernel-grad": (lambda x, y: cd.conv_transpose_kernel_grad(x, y, W), X, Y),
    "max-pool": (lambda x: cd.max_pool(x, (3,), stride=2, padding=1), X),
    "max-pool-grad": (lambda y, x: cd.max_pool_grad(y, x, (3,), stride=1), (2, 2, 3), X),
    "max-pool-indices": (scatter_at_maxima, (2, 2, 3), X),
    "avg-pool": (lambda x: cd.avg_pool(x, (2,), ceil_mode=True), X),
    "bias-grad": (lambda y: cd.bias_grad(y, (4, 2)), Y),
    "convolve": (lambda x, w: cd.convolve(x, w, padding_value=1.5), (4, 5), (2, 3)),
}


@pytest.fixture(autouse=True)
def enable_x64():
    with jax.enable_x64():
        yield


@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_to_second_order(name, normal):
    function, *shapes = FUNCTIONS[name]
    arrays = [jnp.asarray(normal(*shape)) for shape in shapes]
    check_grads(lambda *arrays: function(*map(jnp.asarray, arrays)), arrays, order=2, eps=1e-6)


@pytest.mark.parametrize("name", ["conv", "input-grad", "kernel-grad", "transpose-kernel-grad"])
def test_complex_derivatives(name, normal):
    function, *shapes = FUNCTIONS[name]
    arrays = [jnp.asarray(normal(*shape) + 1j * normal(*shape)) for shape in shapes]
    check_grads(jax.jit(function), arrays, order=1)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_vmap_equals_a_loop(name, normal):
    function, *shapes = FUNCTIONS[name]
    for axes in filter(any, product([None, 1], repeat=len(shapes))):
        arrays = [normal(s[0], *[3] * bool(i), *s[1:]) for s, i in zip(shapes, axes, strict=True)]
        expected = [
            function(*(v[:, index] if i else v for v, i in zip(arrays, axes, strict=True)))
            for index in range(3)
        ]
        assert_allclose(jax.jit(jax.vmap(function, axes))(*arrays), expected, atol=1e-12)


def test_vmap_over_kernels_is_one_call(normal):
    program = str(jax.make_jaxpr(jax.vmap(cd.conv))(normal(7, *X), normal(7, *W)))
    assert program.count("convdispatch[") == 1 and "groups=7" in program


def test_a_hessian_under_jit_scan_and_checkpoint_equals_that_of_lax(normal):
    x, w = normal(*X), normal(2, 2, 3)

    def compute_hessian(conv):
        def compute_loss(w):
            step = jax.checkpoint(lambda h, _: (jnp.tanh(conv(h, w)), None))
            return jax.lax.scan(step, x, length=2)[0].sum()

        return jax.jit(jax.hessian(compute_loss))(w)

    expected = compute_hessian(lambda x, w: jax.lax.conv(x, w, (1,), "SAME"))
    assert_allclose(
        compute_hessian(lambda x, w: cd.conv(x, w, padding="same")), expected, atol=1e-12
    )


def test_gradients_have_their_operands_dtypes():
    arrays = jnp.ones(X, jnp.bfloat16), jnp.ones(W, jnp.float32), jnp.ones(4, jnp.float64)
    gradients = jax.grad(lambda arrays: cd.conv(*arrays).sum())(arrays)
    assert [each.dtype for each in gradients] == [each.dtype for each in arrays]
    assert_allclose(gradients[1], np.full(W, 6))
