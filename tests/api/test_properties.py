"""Hypothesis searches the options, and shrinks what it finds."""

import inspect

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_array_equal

import convdispatch as cd
from convdispatch import conformance
from convdispatch.conformance import oracle
from convdispatch.conformance._cases.random_calls import draw_call

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
modes = st.sampled_from(["zeros", "reflect", "symmetric", "replicate", "circular"])
paddings = st.sampled_from(["valid", "same", "full", "causal"]) | st.tuples(
    st.tuples(st.integers(-9, 20), st.integers(-9, 20))
)


def make_integer_arrays(*shape):
    return arrays(np.int64, shape, elements=st.integers(-99, 99), fill=st.nothing())


@seeded
@given(st.randoms(use_true_random=False), st.sampled_from(["numpy", "scipy"]))
def test_any_valid_call_matches_the_oracle(rng, backend):
    target = conformance.list_targets(backend)[0]
    draw_call(rng)(target)


@seeded
@given(st.data(), st.integers(1, 8), st.integers(1, 5), paddings, modes)
def test_one_axis_exactly_or_a_value_error(data, size, taps, padding, mode):
    geometry = data.draw(
        st.fixed_dictionaries(dict.fromkeys(["stride", "dilation"], st.integers(1, 7)))
    )
    x, w = data.draw(make_integer_arrays(1, size)), data.draw(make_integer_arrays(1, 1, taps))
    options = {**geometry, "padding": padding, "padding_mode": mode}
    margin = {"valid": 0, "same": 99, "full": 99, "causal": 99}.get(padding)
    fits = (
        size + (sum(padding[0]) if margin is None else margin) > (taps - 1) * geometry["dilation"]
    )
    try:
        y = cd.conv(x, w, **options)
    except ValueError:
        assert not fits
        return
    assert fits
    assert_array_equal(y, oracle.conv(x, w, **options))
    assert_array_equal(cd.conv_matrix(w, x.shape, **options) @ x.ravel(), y.ravel())
    grad = data.draw(make_integer_arrays(*y.shape))
    dx = cd.conv_input_grad(grad, w, x.shape, **options)
    dw = cd.conv_kernel_grad(grad, x, w.shape, **options)
    assert np.vdot(grad, y) == np.vdot(dx, x) == np.vdot(dw, w)


@seeded
@given(st.data(), st.integers(-9, 9))
def test_circular_convolution_commutes_with_shifts(data, shift):
    image, kernel = data.draw(make_integer_arrays(4, 5)), data.draw(make_integer_arrays(3, 6))
    shifted = cd.correlate(np.roll(image, shift, (0, 1)), kernel, padding_mode="circular")
    assert_array_equal(
        shifted, np.roll(cd.correlate(image, kernel, padding_mode="circular"), shift, (0, 1))
    )


any_value = st.recursive(
    st.integers(-3, 5) | st.booleans() | st.none() | st.floats() | st.text(max_size=2) | modes,
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)
names = st.sampled_from(list(inspect.signature(cd.conv).parameters)[3:-3])
shapes = array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=3)


@settings(seeded, max_examples=400)
@given(
    st.sampled_from([cd.conv, cd.conv_transpose]),
    st.just(((2, 2, 4, 4), (2, 2, 2, 2))) | st.tuples(shapes, shapes),
    st.dictionaries(names, any_value, max_size=2),
)
def test_invalid_options_give_an_error_that_names_an_argument(function, shapes, options):
    try:
        function(*map(np.ones, shapes), **options)
    except (ValueError, TypeError) as error:
        assert str(error).startswith(("x ", "y ", "w ", "on spatial axis", *options))
