"""Stencils in every layout and padding mode, and the separable kernels that use them."""

from dataclasses import replace
from functools import reduce
from random import Random

import numpy as np
import pytest

import convdispatch as cd
from convdispatch.backend import ACCURACY_TOLERANCES
from convdispatch_numba.convolution.stencil import StencilExecutable
from convdispatch_numba.planning.separable import factorize
from convdispatch_numba.planning.stencil import find_stencil_config
from tests.numba_backend.problems import compute_expected, compute_result, make_problem

MODES = ["zeros", "reflect", "symmetric", "replicate", "circular"]


def multiply_outer(*factors):
    return reduce(np.multiply.outer, factors)


def make_gaussian(size, dtype, rank=2):
    squares = reduce(np.add.outer, [np.linspace(-3, 3, size, dtype=dtype) ** 2] * rank)
    kernel = np.exp(-squares / 2)
    return kernel / kernel.sum()


@pytest.fixture
def stencil_runs(monkeypatch):
    """The configuration of each stencil that runs."""
    configs, run = [], StencilExecutable.run

    def record(executable, *arguments):
        configs.append(executable.config)
        return run(executable, *arguments)

    monkeypatch.setattr(StencilExecutable, "run", record)
    return configs


@pytest.mark.parametrize("seed", range(150))
def test_random_stencils(seed, normal):
    rng = Random(seed)
    rank, operation = (
        rng.choice([1, 2, 2, 2, 3, 4]),
        rng.choice(["forward", "forward", "input_grad"]),
    )
    kernel = [rng.choice([1, 2, 3, 4, 5, 9][: 8 - rank]) for _ in range(rank)]
    kernel[rng.randrange(rank)] += 1
    dilation = [rng.choice([1, 1, 1, 2]) for _ in kernel]
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    padding = [(rng.randint(-1, 2 * span), rng.randint(0, 2 * span)) for span in spans]
    size = [
        max(span + 1 - sum(p), 2) + rng.randint(0, 30 // rank)
        for span, p in zip(spans, padding, strict=True)
    ]
    size[-1] += 70
    channels_last, groups = rng.choice([(False, 1), (False, 2), (True, 1), (True, 3), (True, 50)])
    groups = min(groups, 3) if rank > 2 else groups
    options = {"groups": groups, "channels_last": channels_last, "padding": padding}
    options["padding_mode"] = rng.choice(MODES) if operation == "forward" else "zeros"
    dtype, x_shape = np.dtype(rng.choice("fd")), (rng.randint(1, 2), groups, *size)
    problem = make_problem(operation, x_shape, groups, kernel, dtype, dilation=dilation, **options)

    is_separable = rng.random() < 0.6 and sum(k > 1 for k in kernel) > 1
    config = find_stencil_config(problem, is_separable)
    block_shape = tuple(rng.choice([n, rng.randint(min(n, 3), n)]) for n in config.block_shape)
    config = replace(config, block_shape=block_shape)
    if is_separable:
        factors = [[normal(k, dtype=dtype) for k in kernel if k > 1] for _ in range(groups)]
        w = np.array([multiply_outer(*each) for each in factors]).reshape(problem.w_shape)
        weights = np.array([np.concatenate(each) for each in factors])
    else:
        w = weights = normal(*problem.w_shape, dtype=dtype)
    a = normal(*problem.shapes[0], dtype=dtype)
    bias = None if channels_last else normal(groups, dtype=dtype)
    expected = compute_expected(problem, a, w[[0] * groups] if channels_last else w, bias)
    error = compute_result(config, a, weights, bias).reshape(expected.shape) - expected
    assert np.linalg.norm(error) <= ACCURACY_TOLERANCES[dtype] * np.linalg.norm(expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("size", "rank"), [(3, 2), (8, 2), (101, 2), (15, 3)])
def test_a_gaussian_is_separable_but_not_with_one_weight_changed(size, rank, dtype):
    kernel = make_gaussian(size, dtype, rank)
    assert len(factorize(kernel)) == rank
    kernel.flat[0] += 100 * np.finfo(dtype).eps
    assert not factorize(kernel)


def test_integer_kernels_factorize_exactly_or_not_at_all():
    kernel = multiply_outer([3.0, 21, -15, 0], [7.0, 35, 49_000]).astype(np.float32)
    np.testing.assert_array_equal(multiply_outer(*factorize(kernel)), kernel)
    kernel = multiply_outer([1000.0, 3000], [5000.0, 1000]).astype(np.float32)
    kernel[0, 0] += 1
    assert not factorize(kernel)


@pytest.mark.parametrize("value", [0, np.nan, np.inf, 1e-44])
def test_degenerate_kernels_are_not_separated(value):
    assert not factorize(
        multiply_outer([1, 2.3, 1], [1, 0.7, 3]).astype(np.float32) * np.float32(value)
    )


@pytest.mark.parametrize(
    ("shape", "options"),
    [((150, 200), {}), ((90, 100, 3), {"channel_axis": -1}), ((3, 90, 100), {"channel_axis": 0})],
)
def test_correlate_separates_a_gaussian_and_nothing_else(shape, options, normal, stencil_runs):
    image, kernel = normal(*shape, dtype=np.float32), make_gaussian(21, np.float32)
    for is_separable, is_prepared in (True, False), (True, True), (False, False):
        kernel[0, 0] += not is_separable
        stencil_runs.clear()
        result = cd.correlate(image, cd.prepare(kernel) if is_prepared else kernel, **options)
        assert any(config.is_separable for config in stencil_runs) == is_separable
        expected = cd.correlate(image, kernel.astype(float), **options, backend="numpy")
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_interleaved_channels_with_different_kernels_keep_their_own(normal):
    x = normal(1, 90, 100, 3, dtype=np.float32)
    w = np.stack([make_gaussian(9, np.float32)[None]] * 3)
    w[2] *= 2
    options = {"groups": 3, "channels_last": True}
    np.testing.assert_allclose(
        cd.conv(x, w, **options), cd.conv(x, w, **options, backend="numpy"), atol=1e-5
    )


@pytest.mark.parametrize(
    ("value", "gain"), [(-3.4e38, 1), (1e-42, 1e20), (np.nan, 1), (1e30, 1e-30)]
)
def test_separable_passes_stay_local_at_the_ends_of_the_range(value, gain, stencil_runs):
    image, kernel = (
        np.zeros((120, 200), np.float32),
        make_gaussian(15, np.float32) * np.float32(gain),
    )
    image[40:80, 50:90] = value
    result = cd.correlate(image, kernel)
    assert stencil_runs[0].is_separable
    expected = cd.correlate(image, kernel.astype(float), backend="numpy")
    np.testing.assert_allclose(
        result, expected, rtol=0, atol=1e-5 * abs(np.nan_to_num(value)) * gain
    )
    assert not result[expected == 0].any()


@pytest.mark.parametrize(
    ("dtype", "kernel", "sum_dtype"),
    [
        (np.uint8, multiply_outer([1, 2, 1], [-1, 0, 1]), "float32"),
        (np.uint8, multiply_outer(*[[1, 8, 28, 56, 70, 56, 28, 8, 1]] * 2), "float32"),
        (np.uint16, np.array([[3, -7, 50], [0, 90, 1], [-1, 2, 101]]), "float32"),
        (np.uint16, np.array([[3, -7, 50], [0, 90, 1], [-1, 2, 105]]), "float64"),
        (np.int16, np.array([[3, -7, 2**40], [0, 90, 1], [-1, 2, 105]]), None),
    ],
)
@pytest.mark.parametrize("result_dtype", [None, np.int16])
def test_narrow_integers_are_read_in_place_and_summed_exactly(
    dtype, kernel, sum_dtype, result_dtype, stencil_runs
):
    limits = np.iinfo(dtype)
    image = np.random.default_rng(0).integers(limits.min, limits.max, (400, 500), dtype)
    image[:50] = limits.max
    expected = cd.correlate(image, kernel, backend="numpy")
    if result_dtype:
        expected = expected.clip(-(2**15), 2**15 - 1).astype(result_dtype)
    np.testing.assert_array_equal(
        cd.correlate(image, kernel, dtype=result_dtype), expected, strict=True
    )
    stored = (image.dtype.name, sum_dtype, expected.dtype.name) if sum_dtype else ()
    assert {config.descriptor.problem.storage_dtypes for config in stencil_runs} == {stored}


@pytest.mark.parametrize("size", [5, 41])
@pytest.mark.parametrize("shape", [(400, 500), (200, 300, 3)])
@pytest.mark.parametrize("is_separable", [False, True])
def test_8_bit_images_give_the_rounded_float32_result(size, shape, is_separable):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    kernel = 2 * make_gaussian(size, np.float32)
    kernel[0, 0] -= 0.5 * (not is_separable)
    floats = cd.correlate(image.astype(np.float32), kernel, axes=(0, 1))
    np.testing.assert_array_equal(cd.correlate(image, kernel, axes=(0, 1)), floats, strict=True)
    result = cd.correlate(image, kernel, axes=(0, 1), dtype=np.uint8)
    np.testing.assert_array_equal(result, floats.round().clip(0, 255).astype(np.uint8), strict=True)
