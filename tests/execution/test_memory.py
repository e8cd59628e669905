"""Scratch memory stays bounded, and in proportion to the arrays, on extreme shapes and options."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import convdispatch as cd
from convdispatch._core.partition import shrink_extent
from convdispatch._execution import convolution_lowering
from convdispatch.conformance import oracle


def call_within(max_mib, function, *arguments, **options):
    """The result of a call whose peak memory, apart from a new result, is under `max_mib`."""
    tracemalloc.start()
    try:
        result = function(*arguments, **options)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes - ("out" not in options) * getattr(result, "nbytes", 0) < max_mib * 2**20
    return result


def test_slicing_continues_through_a_plateau_and_stops_at_a_floor():
    assert shrink_extent((4096, 8), lambda extent: min(extent[0], 100), 20) == (16, 8)
    assert shrink_extent((8, 8), lambda extent: max(extent), 2) == (2, 2)
    assert shrink_extent((4096, 8), lambda extent: 100, 20) == (4096, 8)


def test_a_complex_memory_map_is_never_copied_whole(tmp_path):
    image, out = (
        np.memmap(tmp_path / name, np.complex64, "w+", shape=(4000, 4000)) for name in "ab"
    )
    image[7, 7] = 1j
    call_within(64, cd.correlate, image, np.ones((3, 3), np.complex64), out=out)
    assert out[:20].sum() == 9j


@pytest.mark.parametrize("backend", [None, "numpy"])
def test_a_huge_batch_of_a_local_layer(backend):
    x, w = np.ones((400_000, 2, 6, 6), np.float32), np.ones((2, 4, 4, 2, 3, 3), np.float32)
    assert (call_within(64, cd.conv, x, w, sharing="local", backend=backend) == 18).all()


@pytest.mark.parametrize("backend", [None, "numpy"])
def test_a_million_groups(backend):
    groups = 10**6
    x, grad = np.ones((1, groups, 4, 4), np.float32), np.ones((1, groups, 2, 2), np.float32)
    dw = call_within(
        64, cd.conv_kernel_grad, grad, x, (groups, 1, 3, 3), groups=groups, backend=backend
    )
    assert (dw == 4).all()


@pytest.mark.parametrize("channels_last", [False, True])
def test_slices_of_groups_add_up_to_the_whole(normal, monkeypatch, channels_last):
    monkeypatch.setattr(convolution_lowering, "_MAX_WINDOW_BYTES", 200)
    x, w, bias = normal(2, 14, 14), normal(21, 2, 3), normal(21)
    options = {"groups": 7, "padding": 1, "padding_mode": "wrap", "channels_last": channels_last}
    y = oracle.conv(x, w, bias, **options)
    cd.clear_caches()
    assert_allclose(cd.conv(x, w, bias, **options), y)
    for name, arguments, extra in [
        ("conv_input_grad", (y, w, x.shape), {}),
        ("conv_kernel_grad", (y, x, w.shape), {"per_sample": True}),
    ]:
        expected = getattr(oracle, name)(*arguments, **options, **extra)
        assert_allclose(getattr(cd, name)(*arguments, **options, **extra), expected)
    cd.clear_caches()


@pytest.mark.parametrize("backend", ["numpy", "numba", "scipy"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_huge_strides_and_paddings_cost_nothing(backend, dtype):
    x, w = np.arange(8, dtype=dtype)[None], np.array([[[1, 10, 100]]], dtype)
    cd.conv_input_grad(x, w, (1, 10), backend=backend)  # Load the backend.
    dx = call_within(8, cd.conv_input_grad, x[:, 1:2], w, x.shape, stride=10**7, backend=backend)
    assert_array_equal(dx, [[1, 10, 100, 0, 0, 0, 0, 0]])
    for mode, gain in (("zeros", 10), ("circular", 111)):
        options = {"padding": 10**8, "dilation": 10**8, "padding_mode": mode, "backend": backend}
        assert_array_equal(call_within(8, cd.conv, x, w, **options), gain * x)
        assert_array_equal(call_within(8, cd.conv_input_grad, x, w, x.shape, **options), gain * x)


def test_huge_paddings_cost_nothing_in_integers_or_as_a_matrix():
    options = {"padding": 10**8, "dilation": 10**8, "padding_mode": "circular"}
    dx = call_within(8, cd.conv_input_grad, [[1, 2]], [[[1, 1, 1]]], (1, 2), **options)
    assert_array_equal(dx, [[3, 6]])
    cd.conv_matrix([1], (2,))  # Import SciPy.
    assert_array_equal(
        call_within(8, cd.conv_matrix, [1, 1, 1], (2,), **options).toarray(), 3 * np.eye(2)
    )


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "replicate", "circular"])
def test_padding_of_many_segments_folds_without_a_loop_over_them(normal, monkeypatch, mode):
    monkeypatch.setattr(
        "convdispatch._core.partition._add_summed", lambda *_: pytest.fail("looped")
    )
    grad, w = normal(1, 11, 12), normal(1, 1, 14, 13)
    options = {"dilation": 45, "padding": "same", "padding_mode": mode}
    expected = oracle.conv_input_grad(grad, w, grad.shape, **options)
    assert_allclose(cd.conv_input_grad(grad, w, grad.shape, **options), expected)
