"""Layouts, padding modes and 16-bit dtypes inside the kernels, and subnormal numbers."""

from dataclasses import replace

import cupy
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import convdispatch as cd
from convdispatch._execution import convolution_lowering
from convdispatch.conformance import Call, Target
from convdispatch_cupy import _kernel, backend
from tests.cuda import variants
from tests.cuda.on_device import OnDevice

SHARED_ALGORITHMS = ["direct", "gemm", "depthwise", "winograd", "fft"]


@pytest.mark.skipif(not hasattr(cupy, "IS_STAND_IN"), reason="needs the stand-in's journal")
@pytest.mark.parametrize("algorithm", ["direct", "gemm", "depthwise"])
def test_native_features_need_no_extra_pass(algorithm, normal):
    x, w = (cupy.asarray(normal(*shape, dtype="f2")) for shape in [(2, 9, 8, 3), (4, 3, 3, 3)])
    options = {"padding": 1, "padding_mode": "symmetric", "channels_last": True}
    with cupy.cuda.journal() as journal:
        cd.conv(x, w, **options, backend="cupy", algorithm=algorithm)
    assert [entry.kind for entry in journal] == ["kernel"]


@pytest.mark.parametrize("algorithm", SHARED_ALGORITHMS)
@pytest.mark.parametrize("mode", ["reflect", "symmetric", "replicate", "circular"])
@pytest.mark.parametrize("function", ["conv", "conv_kernel_grad"])
def test_padding_wider_than_the_image(function, mode, algorithm):
    options = {"padding": [(9, 8), (3, 4)], "padding_mode": mode}
    Call(function, (2, 3, 4, 1), (2, 3, 3, 3), options)(OnDevice("cupy", algorithm))


@pytest.mark.parametrize("algorithm", SHARED_ALGORITHMS)
@pytest.mark.parametrize("function", variants.FUNCTIONS)
@pytest.mark.parametrize("scales", [(1e10, 1e-43), (1e-43, 1e10)])
def test_subnormal_operands(scales, function, algorithm, normal):
    call = Call(function, (1, 8, 9, 9), (4, 8, 3, 3))
    a, b = (
        (normal(*shape) * s).astype("f4") for shape, s in zip(call.shapes[:2], scales, strict=True)
    )
    shape = None if function == "conv" else call.shapes[2]
    expected = getattr(cd, function)(a.astype("f8"), b.astype("f8"), shape, backend="numpy")
    result = OnDevice("cupy", algorithm)(getattr(cd, function), a, b, shape)
    assert_allclose(result, expected, rtol=0, atol=4e-6 * abs(expected).max())


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_16_bit_conversions_round_to_nearest_even(name):
    dtype = np.dtype(getattr(pytest.importorskip("ml_dtypes"), name, name))
    x = np.arange(2**16, dtype="u2").view(dtype).reshape(1, 1, -1)
    w = np.full((1, 1, 1), 1.5, dtype)
    problem = cd.explain(cd.conv, x.astype("f4"), w.astype("f4"), backend="cupy").problem
    out = cupy.empty(x.shape, dtype)
    backend.algorithms[0].run(
        replace(problem, dtype=dtype), cupy.asarray(x), cupy.asarray(w), out, None
    )
    with np.errstate(all="ignore"):
        expected = (x.astype("f4") * np.float32(1.5)).astype(dtype)
        assert_array_equal(out.get().astype("f4"), expected.astype("f4"))


def test_the_disk_cache_survives_corruption(tmp_path, monkeypatch):
    sources = []
    monkeypatch.setattr(
        _kernel, "compile_source", lambda source, _: sources.append(source) or b"binary"
    )
    monkeypatch.delenv("CUPY_CACHE_IN_MEMORY", raising=False)
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "missing"))
    assert _kernel.get_binary("source", 80) == _kernel.get_binary("source", 80) == b"binary"
    assert len(sources) == 1
    (path,) = (tmp_path / "missing").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert _kernel.get_binary("source", 80) == b"binary" and len(sources) == 2
    monkeypatch.setenv("CUPY_CACHE_DIR", str(path / "not a directory"))
    assert _kernel.get_binary("source", 80) == b"binary"


@pytest.mark.parametrize("function", variants.FUNCTIONS[1:])
def test_a_sliced_float16_gradient_is_rounded_once(function, uncached_patch, launches):
    uncached_patch.setattr(convolution_lowering, "SUBPROBLEM_BYTES", 2000)
    Call(function, (2, 3, 19, 21), (4, 3, 3, 3), dtype="float16")(Target("cupy", "direct"))
    assert len(launches) > 4


@pytest.mark.parametrize("function", variants.FUNCTIONS)
def test_interpolated_kernels(function, normal):
    x, w, grad = normal(2, 2, 9, 8), normal(3, 2, 3, 3, 2, 3), normal(2, 3, 7, 6)
    arguments = {"conv": (x, w), "conv_input_grad": (grad, w, x.shape)}.get(
        function, (grad, x, w.shape)
    )
    result = OnDevice(None, None)(getattr(cd, function), *arguments, sharing="interpolated")
    assert_allclose(result, getattr(cd, function)(*arguments, sharing="interpolated"), atol=1e-12)


@pytest.mark.parametrize(
    "options",
    [
        {"nan_policy": "omit"},
        {"padding_value": 2.5, "padding_mode": "constant"},
        {"padding_mode": ("reflect", "circular")},
        {"dtype": "float32"},
    ],
    ids=str,
)
def test_filter_options(options, normal):
    image, kernel = normal(12, 13), abs(normal(3, 4))
    image[5, 6] = np.nan
    result = cd.convolve(cupy.asarray(image), cupy.asarray(kernel), **options)
    assert_allclose(result.get(), cd.convolve(image, kernel, **options), atol=1e-5)
