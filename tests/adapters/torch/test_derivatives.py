"""Derivatives of every function: first and second order, forward mode, and under `vmap`."""

from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional
from torch.testing import assert_close

import convdispatch as cd

REAL, COMPLEX = torch.float64, torch.complex128

#: The shapes of `x`, `w` and a bias for `conv`, and the options.
LAYERS = {
    "plain": ((2, 2, 5, 4), (3, 2, 3, 2), (3,), {"padding": "same"}),
    "strided": ((2, 4, 8), (2, 2, 3), (2, 3), {"stride": 2, "groups": 2}),
    "single sample": ((2, 6), (3, 2, 2), (3,), {"dilation": 2, "padding": [(2, -1)]}),
    "tiled": (
        (2, 5, 4, 2),
        (3, 2, 2, 2, 2, 3),
        (3, 2, 1),
        {"sharing": "tiled", "channels_last": True, "padding": 1, "padding_mode": "reflect"},
    ),
    "local": (
        (2, 3, 5),
        (2, 4, 2, 2),
        (2, 4),
        {"sharing": "local", "connections": [[2, 0], [1]]},
    ),
    "interpolated": (
        (2, 2, 7),
        (2, 2, 3, 2),
        (2,),
        {"sharing": "interpolated", "nodes": [(0.5, 4.0)], "padding_mode": ("circular",)},
    ),
}


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def make_leaves(*shapes, dtype=REAL):
    return tuple(torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes)


def check_derivatives(function, inputs):
    """Compare with finite differences, in reverse and forward mode, batched, and twice."""
    batched = {"check_batched_grad": True, "check_batched_forward_grad": True}
    assert gradcheck(function, inputs, fast_mode=True, check_forward_ad=True, **batched)
    assert gradgradcheck(function, inputs, fast_mode=True, check_fwd_over_rev=True)


def list_convolutions(layer):
    """Each function with its options set, and the shapes of its arrays."""
    x, w, bias, options = LAYERS[layer]
    y = cd.conv(torch.zeros(x), torch.zeros(w), **options).shape
    z = cd.conv_transpose(torch.zeros(y), torch.zeros(w), **options).shape
    channels = z[-1] if options.get("channels_last") else z[0 if layer == "single sample" else 1]
    functions = [
        (cd.conv, {}, [x, w, bias]),
        (cd.conv_input_grad, {"input_shape": x}, [y, w]),
        (cd.conv_kernel_grad, {"kernel_shape": w}, [y, x]),
        (cd.conv_kernel_grad, {"kernel_shape": w, "per_sample": True}, [y, x]),
        (cd.conv_transpose, {}, [y, w, (channels,)]),
        (cd.conv_transpose_input_grad, {"input_shape": y}, [x, w]),
        (cd.conv_transpose_kernel_grad, {"kernel_shape": w}, [x, y]),
    ]
    return [(partial(f, **arguments, **options), shapes) for f, arguments, shapes in functions]


@pytest.mark.parametrize("layer", LAYERS)
def test_convolutions(layer):
    dtype = COMPLEX if layer == "strided" else REAL
    for function, shapes in list_convolutions(layer):
        check_derivatives(function, make_leaves(*shapes, dtype=dtype))


@pytest.mark.parametrize("complex_operand", range(3))
def test_real_and_complex_operands_mix(complex_operand):
    shapes = LAYERS["plain"][:3]
    dtypes = [COMPLEX if i == complex_operand else REAL for i in range(3)]
    check_derivatives(
        cd.conv, tuple(make_leaves(s, dtype=d)[0] for s, d in zip(shapes, dtypes, strict=True))
    )


def test_output_padding_beyond_the_stride():
    y, w = make_leaves((1, 2, 4), (2, 3, 2))
    options = {"dilation": 3, "output_padding": 2}
    assert_close(cd.conv_transpose(y, w, **options), functional.conv_transpose1d(y, w, **options))
    check_derivatives(partial(cd.conv_transpose, **options), (y, w))
    implied = partial(cd.conv_transpose_input_grad, input_shape=y.shape, dilation=3)
    check_derivatives(implied, (*make_leaves((1, 3, 9)), w))


def test_fourth_derivatives_are_pytorchs():
    x, w = make_leaves((2, 2, 5, 5), (3, 2, 3, 3))

    def differentiate(conv):
        value = conv(x, w).sin().sum()
        for _ in range(4):
            value = sum(
                g.sin().sum() for g in torch.autograd.grad(value, (x, w), create_graph=True)
            )
        return value

    assert_close(differentiate(cd.conv), differentiate(functional.conv2d), rtol=1e-6, atol=0)


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize(
    ("shape", "channels_last"), [((3,), False), ((4, 2, 5), True), ((3, 1, 3), False)]
)
def test_bias_grad(shape, channels_last, per_sample):
    function = partial(
        cd.bias_grad, bias_shape=shape, channels_last=channels_last, per_sample=per_sample
    )
    check_derivatives(function, make_leaves((2, 3, 5, 4)))


def test_correlate():
    check_derivatives(partial(cd.correlate, channel_axis=-1), make_leaves((4, 5, 2), (3, 3)))
    check_derivatives(partial(cd.correlate, channel_axis=0), make_leaves((2, 5), (3,)))


FILTER_OPTIONS = {
    "axes": {"axes": (2, 0), "padding_mode": ("reflect", "zeros"), "padding_value": 1.5},
    "omit": {"channel_axis": 1, "nan_policy": "omit"},
    "interpolated": {"channel_axis": -1, "sharing": "interpolated", "dtype": REAL},
}


@pytest.mark.parametrize("function", [cd.correlate, cd.convolve])
@pytest.mark.parametrize("name", FILTER_OPTIONS)
def test_filter_options_give_the_values_of_arrays_and_have_derivatives(function, name):
    function = partial(function, **FILTER_OPTIONS[name])
    image = torch.randn(4, 3, 5, dtype=REAL)
    kernel = torch.rand((2, 3, 2, 2) if name == "interpolated" else (2, 3), dtype=REAL) + 0.5
    if name == "omit":
        image[1, 1, 2] = torch.nan
    assert_close(function(image, kernel).numpy(), function(image.numpy(), kernel.numpy()))
    check_derivatives(function, (image.requires_grad_(), kernel.requires_grad_()))


def list_poolings(x, **options):
    image = torch.randn(x)
    indices = cd.max_pool(image, return_indices=True, **options)[1]
    y = indices.shape
    return [
        (partial(cd.max_pool, **options), [x]),
        (partial(cd.max_pool_grad, **options), [y, x]),
        (lambda x: cd.max_pool(x, return_indices=True, **options)[0], [x]),
        (partial(cd.max_pool_grad, x=image, indices=indices, **options), [y]),
        (partial(cd.avg_pool, count_include_pad=False, **options), [x]),
        (partial(cd.avg_pool_grad, input_shape=x, **options), [y]),
    ]


POOLINGS = [
    ((2, 2, 5, 6), {"window": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    ((7, 2), {"window": (2,), "dilation": 2, "channels_last": True}),
]


@pytest.mark.parametrize(("x", "options"), POOLINGS)
def test_pooling(x, options):
    for function, shapes in list_poolings(x, **options):
        check_derivatives(function, make_leaves(*shapes))


def check_vmap(function, shapes):
    for mapped in range(1, 2 ** len(shapes)):
        dims = tuple(1 if mapped >> i & 1 else None for i in range(len(shapes)))
        stacks = [torch.randn(s[0], 3, *s[1:], dtype=REAL) for s in shapes]
        operands = [t if dim else t[:, 0] for t, dim in zip(stacks, dims, strict=True)]
        expected = [
            function(*(t[:, i if dim else 0] for t, dim in zip(stacks, dims, strict=True)))
            for i in range(3)
        ]
        assert_close(torch.vmap(function, dims)(*operands), torch.stack(expected))


@pytest.mark.parametrize("layer", LAYERS)
def test_vmap_of_convolutions(layer):
    for function, shapes in list_convolutions(layer):
        check_vmap(function, shapes)


@pytest.mark.parametrize("per_sample", [False, True])
def test_vmap_of_bias_grad(per_sample):
    check_vmap(partial(cd.bias_grad, bias_shape=(3, 2), per_sample=per_sample), [(2, 3, 4)])
    function = partial(cd.bias_grad, bias_shape=(4,), channels_last=True, per_sample=per_sample)
    check_vmap(function, [(2, 3, 4)])


@pytest.mark.parametrize("dims", [(None, 0), (0, 0), (0, None)], ids=str)
def test_vmap_makes_one_call_per_operation(spy, dims):
    x, w = (
        t if dim == 0 else t[0]
        for t, dim in zip(make_leaves((5, 2, 4, 6), (5, 6, 2, 3)), dims, strict=True)
    )
    y = torch.vmap(partial(cd.conv, groups=2, backend=spy.backend), dims)(x, w)
    y.sum().backward()
    assert [run.operation for run in spy.runs] == ["forward", "input_grad", "kernel_grad"]


def test_vmap_over_no_kernels():
    y = torch.vmap(cd.conv, (None, 0))(torch.ones(2, 4, 6), torch.ones(0, 3, 4, 3))
    assert y.shape == (0, 2, 3, 4)


@pytest.mark.parametrize(("x", "options"), POOLINGS)
def test_vmap_of_pooling(x, options):
    for function, shapes in list_poolings(x, **options):
        check_vmap(function, shapes)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.grad(f, (0, 1, 2)),
        lambda f: torch.func.hessian(f, (0, 1, 2)),
        lambda f: torch.func.jacrev(torch.func.jacfwd(f, 1), 0),
        lambda f: torch.vmap(torch.func.grad(f, (1, 2)), (0, None, None)),
    ],
    ids=["grad", "hessian", "reverse over forward", "per-sample gradients"],
)
def test_function_transforms_give_pytorchs_results(transform):
    def compute_loss(x, w, bias):
        return cd.max_pool(cd.conv(x, w, bias), (2, 2)).sin().sum()

    def compute_reference(x, w, bias):
        return functional.max_pool2d(functional.conv2d(x, w, bias), 2).sin().sum()

    operands = [leaf.detach() for leaf in make_leaves((2, 1, 5, 4), (2, 1, 2, 2), (2,))]
    assert_close(transform(compute_loss)(*operands), transform(compute_reference)(*operands))
