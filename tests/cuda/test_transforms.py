"""Winograd and FFT: their chunks, and that their guards fall back when they must and only then."""

import cupy
import numpy as np
import pytest
from numpy.testing import assert_allclose

import convdispatch as cd
from convdispatch.backend import LOCALITY_TOLERANCES
from convdispatch.conformance import Call
from convdispatch_cupy import _fft, _winograd
from tests.cuda import variants
from tests.cuda.on_device import OnDevice

pytestmark = pytest.mark.usefixtures("reverse_order")
each_function = pytest.mark.parametrize("function", variants.FUNCTIONS)
each_algorithm = pytest.mark.parametrize("algorithm", ["winograd", "fft"])


@each_algorithm
@each_function
@pytest.mark.parametrize("data", ["normal", "non-finite", "no-data"])
def test_several_chunks(data, function, algorithm, uncached_patch, launches):
    for module in (_fft, _winograd):
        uncached_patch.setattr(module, "CHUNK_BYTES", 20_000)
    fills = ("normal", data) if function == "conv_kernel_grad" else (data, "normal")
    Call(function, (3, 2, 37, 41), (3, 2, 3, 3), {"padding": 1}, data=fills)(
        OnDevice("cupy", algorithm)
    )
    assert sum(launch.function.endswith("_inputs") for launch in launches) > 2


@each_function
def test_winograd_recomputes_nothing_on_normal_data(function, scratch):
    Call(function, (2, 64, 14, 14), (64, 64, 3, 3), {"padding": 1})(OnDevice("cupy", "winograd"))
    assert int(scratch["condition"][0]) <= (8 if function != "conv_kernel_grad" else 0)


def test_winograd_recomputes_only_the_tiles_of_a_nan(normal, scratch):
    x = normal(1, 64, 18, 18, dtype="f4")
    x[0, 5, 6, 6] = np.nan
    y = OnDevice("cupy", "winograd")(cd.conv, x, normal(1, 64, 3, 3, dtype="f4"))
    assert np.isnan(y).sum() == 9 and int(scratch["condition"][0]) == 16


@pytest.mark.parametrize(("outlier", "direct_count"), [(np.nan, 0), (1e30, 49)])
def test_fft_recomputes_only_the_windows_of_a_finite_outlier(
    outlier, direct_count, normal, scratch
):
    x, w = normal(1, 1, 70, 70, dtype="f4"), normal(1, 1, 7, 7, dtype="f4")
    x[0, 0, 12, 12] = outlier
    expected = cd.conv(x.astype("f8"), w, backend="numpy")
    assert_allclose(OnDevice("cupy", "fft")(cd.conv, x, w), expected, rtol=1e-5, atol=1e-5)
    assert scratch["condition"].get().tolist() == [0, direct_count]


@pytest.mark.parametrize("shape", [(90, 70), (3000,), (12, 13, 40)])
def test_fft_finds_zero_windows_without_summing_them(shape, normal, scratch):
    x, w = (
        np.zeros((1, 2, *shape), "f4"),
        normal(1, 2, *(min(n // 2, 37) for n in shape), dtype="f4"),
    )
    x.flat[[5, -40]] = 1
    result, expected = OnDevice("cupy", "fft")(cd.conv, x, w), cd.conv(x, w, backend="numpy")
    assert_allclose(result, expected, rtol=1e-5)
    assert scratch["condition"].get().tolist() == [0, 0]


def test_fft_falls_back_when_many_outputs_are_at_risk(normal, scratch):
    x, w = normal(1, 1, 40, 40), normal(1, 1, 7, 7)
    x[..., ::16, ::16] = 1e6
    assert_allclose(
        OnDevice("cupy", "fft")(cd.conv, x, w), cd.conv(x, w, backend="numpy"), rtol=1e-10
    )
    assert int(scratch["condition"][0]) == 1


def test_the_fft_kernel_gradient_needs_no_fallback_on_normal_data(scratch):
    Call("conv_kernel_grad", (2, 2, 40, 40), (2, 2, 9, 9), {"padding": 4})(OnDevice("cupy", "fft"))
    assert int(scratch["condition"][0]) == 0


@pytest.mark.parametrize("kernel", [(3, 3), (5, 5)])
def test_winograd_is_accurate_at_many_channels(kernel):
    Call("conv", (1, 1024, 8, 8), (8, 1024, *kernel), {"padding": "same"})(
        OnDevice("cupy", "winograd")
    )


def test_the_core_slices_a_long_winograd_kernel_gradient(uncached_patch, launches):
    uncached_patch.setattr(_winograd, "MAX_ACCUMULATIONS", 1)
    Call("conv_kernel_grad", (8, 2, 66, 66), (2, 2, 3, 3))(OnDevice("cupy", "winograd"))
    assert sum(launch.function == "transform_kernel_gradient" for launch in launches) > 1


@each_algorithm
@each_function
def test_graph_capture_calls_no_library(function, algorithm, monkeypatch, launches):
    if not hasattr(cupy, "IS_STAND_IN"):
        pytest.skip("patches the stand-in's streams")
    monkeypatch.setattr(cupy.cuda.Stream, "is_capturing", lambda stream: True)
    Call(function, (2, 3, 9, 9), (4, 3, 3, 3))(OnDevice("cupy", algorithm))
    assert launches and not {"winograd.cu", "fft.cu"} & {launch.program.file for launch in launches}


@pytest.mark.parametrize(
    ("algorithm", "taps", "dtype", "octaves"),
    [
        ("winograd", 3, "f4", 3),
        ("winograd", 5, "f4", 2),
        ("winograd", 3, "f8", 4),
        ("fft", 5, "f8", 8),
    ],
)
def test_the_guard_holds_when_roundings_drift(algorithm, taps, dtype, octaves):
    """Equal channels make every rounding of a sum alike. Each kernel has one tap."""
    rng, channel_count = np.random.default_rng(0), 128
    magnitudes = np.kron(2 ** rng.uniform(0, octaves, (8, 8)), np.ones((5, 5)))
    plane = (
        magnitudes * rng.choice([-1, 1], magnitudes.shape) * rng.uniform(0.9, 1, magnitudes.shape)
    )
    kernels = np.eye(taps**2)[:: taps - 1].reshape(-1, 1, taps, taps) * 0.7
    plane, kernels = plane.astype(dtype)[None, None], kernels.astype(dtype)
    x, w = (array.repeat(channel_count, 1) for array in (plane, kernels))
    expected = channel_count * cd.conv(plane.astype("f8"), kernels, backend="numpy")
    scale = 0.7 * channel_count * cd.max_pool(abs(plane), taps, stride=1)
    errors = abs(OnDevice("cupy", algorithm)(cd.conv, x, w) - expected) / scale
    assert errors.max() <= LOCALITY_TOLERANCES[np.dtype(dtype)]
