"""The product, and its oracle, against other libraries."""

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose

import convdispatch as cd
from convdispatch.conformance import oracle

for_product_and_oracle = pytest.mark.parametrize("ours", [cd, oracle], ids=["product", "oracle"])

LAYERS = [
    ((2, 4, 19), (6, 2, 4), {"stride": 3, "padding": 2, "groups": 2}),
    ((2, 3, 9, 11), (4, 3, 3, 2), {"stride": (2, 1), "dilation": (1, 3), "padding": (1, 2)}),
    ((3, 9, 11), (6, 1, 3, 3), {"groups": 3}),
    ((1, 2, 5, 6, 7), (3, 2, 2, 3, 3), {"stride": 2, "padding": 1}),
]


def draw_normal_arrays(*shapes, dtype=float):
    rng = np.random.default_rng(0)
    draws = [rng.standard_normal(shape) + 1j * rng.standard_normal(shape) for shape in shapes]
    return [draw if dtype is complex else draw.real.copy() for draw in draws]


def check_against_autograd(ours, name, theirs, x, w, bias, options, **forward_only):
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, w, bias)]
    y = theirs(*leaves)
    (grad,) = draw_normal_arrays(y.shape, dtype=complex if y.is_complex() else float)
    y.backward(torch.tensor(grad))
    results = (
        getattr(ours, name)(x, w, bias, **options, **forward_only),
        getattr(ours, f"{name}_input_grad")(grad, w, x.shape, **options),
        getattr(ours, f"{name}_kernel_grad")(grad, x, w.shape, **options),
        ours.bias_grad(grad if x.shape[0] == y.shape[0] else grad[None], bias.shape),
    )
    for result, expected in zip(results, [y, *(leaf.grad for leaf in leaves)], strict=True):
        assert result.shape == expected.shape
        assert_allclose(result, expected.detach().numpy(), atol=1e-11)


@for_product_and_oracle
@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(("x_shape", "w_shape", "options"), LAYERS)
def test_conv_matches_pytorch(ours, dtype, x_shape, w_shape, options):
    function = getattr(F, f"conv{len(w_shape) - 2}d")
    arrays = draw_normal_arrays(x_shape, w_shape, w_shape[:1], dtype=dtype)
    check_against_autograd(ours, "conv", lambda *t: function(*t, **options), *arrays, options)


@for_product_and_oracle
@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(
    ("y_shape", "w_shape", "options", "extra"),
    [
        ((2, 4, 7), (4, 3, 4), {"stride": 3, "padding": 2, "groups": 2}, 2),
        ((2, 4, 5, 6), (4, 3, 3, 2), {"stride": (2, 1), "padding": (1, 0)}, (1, 0)),
        ((2, 4, 5, 6), (4, 3, 3, 2), {"stride": (2, 1), "dilation": 4, "padding": 1}, 3),
        ((1, 2, 3, 4, 3), (2, 3, 2, 3, 3), {"stride": 2}, 0),
    ],
)
def test_conv_transpose_matches_pytorch(ours, dtype, y_shape, w_shape, options, extra):
    def theirs(*tensors):
        function = getattr(F, f"conv_transpose{len(w_shape) - 2}d")
        return function(*tensors, **options, output_padding=extra)

    arrays = draw_normal_arrays(
        y_shape, w_shape, w_shape[1] * options.get("groups", 1), dtype=dtype
    )
    check_against_autograd(ours, "conv_transpose", theirs, *arrays, options, output_padding=extra)


@for_product_and_oracle
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes_match_pytorch(ours, mode):
    def theirs(x, w, bias):
        return F.conv2d(F.pad(x, (3, 0, 1, 2), mode), w, bias, stride=2)

    options = {"padding": [(1, 2), (3, 0)], "padding_mode": mode, "stride": 2}
    check_against_autograd(
        ours, "conv", theirs, *draw_normal_arrays((2, 3, 7, 8), (4, 3, 3, 3), 4), options
    )


@for_product_and_oracle
def test_local_matches_pytorch_unfold(ours):
    def theirs(x, w, bias):
        windows = F.unfold(x, (3, 2), stride=2, padding=1).reshape(2, 18, 4, 5)
        return torch.einsum("nkij,oijk->noij", windows, w.flatten(3)) + bias

    arrays = draw_normal_arrays((2, 3, 7, 8), (6, 4, 5, 3, 3, 2), (6, 4, 5))
    options = {"sharing": "local", "stride": 2, "padding": 1}
    check_against_autograd(ours, "conv", theirs, *arrays, options)


@for_product_and_oracle
def test_tiled_matches_one_pytorch_convolution_per_tile(ours):
    def theirs(x, w, bias):
        y = torch.zeros(2, 4, 5, 7, dtype=x.dtype)
        for a, b in np.ndindex(2, 3):
            y[..., a::2, b::3] = F.conv2d(x[..., a:, b:], w[..., a, b], bias[:, a, b], (2, 3))
        return y

    arrays = draw_normal_arrays((2, 3, 7, 9), (4, 3, 3, 3, 2, 3), (4, 2, 3))
    check_against_autograd(ours, "conv", theirs, *arrays, {"sharing": "tiled"})


@for_product_and_oracle
def test_connections_match_a_masked_pytorch_kernel(ours):
    table = np.array([[1, 0, 1], [0, 1, 0], [1, 1, 1], [0, 1, 1]], bool)

    def theirs(x, w, bias):
        return F.conv1d(x, w * torch.tensor(table)[..., None], bias)

    arrays = draw_normal_arrays((2, 3, 9), (4, 3, 3), 4)
    check_against_autograd(ours, "conv", theirs, *arrays, {"connections": table})


@for_product_and_oracle
@pytest.mark.parametrize("padding", ["valid", "full"])
@pytest.mark.parametrize(
    ("size", "kernel"), [((30,), (4,)), ((9, 8), (3, 4)), ((5,) * 4, (2,) * 4)]
)
def test_conv_matches_scipy_signal(ours, padding, size, kernel):
    x, w = draw_normal_arrays(size, kernel)
    expected = scipy.signal.correlate(x, w, padding, "direct")
    assert_allclose(ours.conv(x[None], w[None, None], padding=padding)[0], expected, atol=1e-12)


@for_product_and_oracle
def test_causal_padding_matches_lfilter(ours):
    x, taps = draw_normal_arrays(40, 6)
    y = ours.conv(x[None], taps[None, None, ::-1], padding="causal")
    assert_allclose(y[0], scipy.signal.lfilter(taps, 1, x), atol=1e-12)


@for_product_and_oracle
def test_conv_transpose_matches_upfirdn(ours):
    y, taps = draw_normal_arrays(12, 7)
    z = ours.conv_transpose(y[None], taps[None, None], stride=3)
    assert_allclose(z[0], scipy.signal.upfirdn(taps, y, up=3), atol=1e-12)


@pytest.mark.parametrize(
    ("mode", "boundary"), [("zeros", "fill"), ("circular", "wrap"), ("symmetric", "symm")]
)
def test_correlate_matches_correlate2d(mode, boundary):
    image, kernel = draw_normal_arrays((9, 12), (3, 5))
    expected = scipy.signal.correlate2d(image, kernel, "same", boundary)
    assert_allclose(cd.correlate(image, kernel, padding_mode=mode), expected, atol=1e-12)


@pytest.mark.parametrize("mode", ["constant", "mirror", "nearest", "wrap"])
def test_border_names_shared_with_ndimage_mean_the_same(mode):
    image, kernel = draw_normal_arrays((9, 12), (5, 3))
    expected = scipy.ndimage.correlate(image, kernel, mode=mode)
    assert_allclose(cd.correlate(image, kernel, padding_mode=mode), expected, atol=1e-12)
