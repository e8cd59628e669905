"""Outer products are detected on the device, and keep the guarantees."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import convdispatch as cd
from convdispatch_cupy import _separable
from tests.cuda.on_device import OnDevice

TARGET = OnDevice("cupy", "depthwise")


@pytest.fixture(autouse=True)
def _test_small_images_too(uncached_patch):
    uncached_patch.setattr(_separable, "MIN_SECONDS", 0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 4e-6), ("float64", 1e-13)])
@pytest.mark.parametrize("perturbation", [0, 30])
def test_only_outer_products_run_as_two_passes(perturbation, dtype, tolerance, normal, scratch):
    x, bias = normal(2, 70, 37, 2, dtype=dtype), normal(2, dtype=dtype)
    w = (normal(2, 1, 13, 1) * normal(2, 1, 1, 11)).astype(dtype)
    w[1, 0, 4, 7] += perturbation * np.finfo(dtype).eps * abs(w).max()
    options = {"padding": (3, 9), "padding_mode": "reflect", "groups": 2, "channels_last": True}
    expected = cd.conv(x.astype("f8"), w, bias, **options, backend="numpy")
    result = TARGET(cd.conv, x, w, bias, **options)
    assert np.linalg.norm(result - expected) <= tolerance * np.linalg.norm(expected)
    assert bool(scratch["condition"][0]) == bool(perturbation)


def test_a_gaussian_with_subnormal_tails_is_local(normal, scratch):
    profile = np.exp(-(np.arange(-32, 33) ** 2) / 12)
    w, x = np.outer(profile, profile).astype("f4")[None, None], normal(1, 1, 80, 90, dtype="f4")
    x[0, 0, 5, 7] = np.nan
    expected = cd.conv(x.astype("f8"), w, padding="same", backend="numpy")
    assert_allclose(TARGET(cd.conv, x, w, padding="same"), expected, atol=1e-5)
    assert not scratch["condition"][0]


@pytest.mark.parametrize("weight", [0, np.nan, np.inf])
def test_degenerate_kernels_run_directly(weight):
    x, w = np.ones((1, 1, 12, 12), "f4"), np.full((1, 1, 11, 11), weight, "f4")
    assert_array_equal(TARGET(cd.conv, x, w), np.full((1, 1, 2, 2), weight))
