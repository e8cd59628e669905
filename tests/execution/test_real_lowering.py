"""Integer and complex convolutions on algorithms that compute only in floats."""

import numpy as np
import pytest

import convdispatch as cd
from convdispatch._execution.real_lowering import lower_to_real
from convdispatch.backend import Backend
from convdispatch_numba import backend as numba_backend

DIRECT, WINOGRAD = numba_backend.algorithms[:2]


def run_all_operations(x, w, y, **options):
    return (
        cd.conv(x, w, **options),
        cd.conv_input_grad(y, w, x.shape, **options),
        cd.conv_kernel_grad(y, x, w.shape, **options),
    )


@pytest.mark.parametrize("bits", [(7, 7), (16, 15), (45, 3), (2, 46), (25, 24)])
def test_rounded_integers_are_exact(bits):
    rng = np.random.default_rng(0)
    x, w, y = (
        rng.integers(-(2**n), 2**n, shape)
        for n, shape in zip(
            (bits[0], bits[1], min(bits)),
            [(2, 8, 13, 14), (8, 8, 3, 3), (2, 8, 13, 14)],
            strict=True,
        )
    )
    options = {"padding": 1, "padding_mode": "reflect"}
    rounded = run_all_operations(
        x, w, y, **options, backend=Backend("rounded", (lower_to_real(WINOGRAD, "i"),))
    )
    for result, exact in zip(
        rounded, run_all_operations(x, w, y, **options, backend="scipy"), strict=True
    ):
        np.testing.assert_array_equal(result, exact, strict=True)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("tiles", [(), (2, 3)])
def test_paired_channels_multiply_as_complex_numbers(channels_last, tiles):
    rng = np.random.default_rng(0)
    x, w, y = (
        rng.standard_normal((*shape, 2)).view(complex)[..., 0]
        for shape in [(2, 6, 6, 6), (6, 3, 3, 3, *tiles), (2, 6, 6, 6)]
    )
    options = {"padding": 1, "groups": 2, "channels_last": channels_last}
    options["sharing"] = "tiled" if tiles else "shared"
    paired = run_all_operations(
        x, w, y, **options, backend=Backend("paired", (lower_to_real(DIRECT, "c"),))
    )
    for result, exact in zip(
        paired, run_all_operations(x, w, y, **options, backend="scipy"), strict=True
    ):
        np.testing.assert_allclose(result, exact, atol=1e-12, strict=True)


@pytest.mark.parametrize("dtype", [np.int8, np.complex64])
def test_only_the_automatic_choice_converts(dtype):
    x, w = np.ones((8, 64, 56, 56), dtype), np.ones((64, 64, 3, 3), dtype)
    assert cd.explain(cd.conv, x, w).backend == "numba"
    with pytest.raises(cd.BackendError, match=r"It can run with: numpy/im2col, scipy/sparse$"):
        cd.conv(x, w, backend="numba")
