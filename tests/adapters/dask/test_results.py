"""Calls on randomly chunked arrays give what the oracle, or the plain call, gives."""

from dataclasses import replace
from random import Random

import dask
import dask.array as da
import numpy as np
import pytest

import convdispatch as cd
from convdispatch.conformance import Call, draw_call, oracle


@pytest.fixture(autouse=True)
def _refuse_to_compute():
    """Only `compute_checked` may compute, so every call under test has to be lazy."""

    def refuse(*args, **kwargs):
        raise AssertionError("a Dask array was computed")

    with dask.config.set(scheduler=refuse):
        yield


def compute_checked(lazy):
    """The array, after checking that each chunk has the shape and dtype that it declares."""
    assert isinstance(lazy, da.Array)
    indices = list(np.ndindex(lazy.numblocks))
    chunks = dask.get(lazy.__dask_graph__(), [(lazy.name, *index) for index in indices])
    grid = np.empty(lazy.numblocks, object)
    for index, chunk in zip(indices, chunks, strict=True):
        assert chunk.shape == tuple(n[i] for n, i in zip(lazy.chunks, index, strict=True))
        assert chunk.dtype == lazy.dtype
        grid[index] = chunk
    return np.block(grid.tolist())


def split_randomly(rng, array, max_chunk_count=12):
    """Uneven chunks, on channel and kernel axes too; some have one element and some none."""
    array = np.asarray(array)
    counts = [1] * array.ndim
    for _ in range(6):
        axis = rng.randrange(array.ndim)
        counts[axis] += np.prod(counts) * (1 + 1 / counts[axis]) <= max_chunk_count
    chunks = [
        np.diff([0, *sorted(rng.choices(range(size + 1), k=count - 1)), size]).tolist()
        for size, count in zip(array.shape, counts, strict=True)
    ]
    return da.from_array(array, chunks=tuple(map(tuple, chunks)), name=False)


def make_target(make_lazy):
    """A conformance target that runs each call on Dask arrays."""

    def target(function, first, second, third, **options):
        return compute_checked(function(*make_lazy(first, second, third), **options))

    return target


@pytest.mark.parametrize("seed", range(240))
def test_random_convolutions(seed):
    rng = Random(seed)

    def make_lazy(*arguments):
        arrays = [i for i, value in enumerate(arguments) if i < 2 or hasattr(value, "shape")]
        lazy = rng.choice([[0], [0], arrays, [rng.choice(arrays)]])
        return [
            split_randomly(rng, value) if i in lazy else value for i, value in enumerate(arguments)
        ]

    replace(draw_call(rng), out=None)(make_target(make_lazy))


@pytest.mark.parametrize("mode", ["zeros", "reflect", "symmetric", "replicate", "circular"])
@pytest.mark.parametrize("function", ["conv", "conv_input_grad", "conv_kernel_grad"])
@pytest.mark.parametrize("length", [1, 2])
def test_chunks_smaller_than_the_kernel_and_padding_wider_than_the_input(mode, function, length):
    options = {"sharing": "tiled", "stride": 2, "dilation": 2, "padding": [(9, 12)]}
    call = Call(function, (1, 2, 7), (2, 2, 4, 3), {**options, "padding_mode": mode}, out=None)
    call(make_target(lambda a, *rest: (da.from_array(a, chunks=(1, 2, length)), *rest)))


def test_transpose_with_output_padding_past_the_stride_and_a_bias_per_tile():
    rng = np.random.default_rng(0)
    y, w, bias = (rng.normal(size=shape) for shape in [(1, 2, 9), (2, 3, 3), (3, 2)])
    options = {"stride": 2, "dilation": 4, "output_padding": 3}
    lazy = cd.conv_transpose(da.from_array(y, chunks=2), w, bias, **options)
    np.testing.assert_allclose(
        compute_checked(lazy), cd.conv_transpose(y, w, bias, **options), atol=1e-13
    )


@pytest.mark.parametrize("seed", range(40))
def test_random_bias_gradients(seed):
    rng = Random(seed)
    size = [rng.randint(1, 9) for _ in range(rng.randint(1, 2))]
    options = {"channels_last": rng.random() < 0.5, "per_sample": rng.random() < 0.5}
    shape = (rng.randint(0, 4), *([*size, 3] if options["channels_last"] else [3, *size]))
    grad = np.random.default_rng(seed).integers(-99, 99, shape)
    bias_shape = rng.choice([(3,), (3, *(rng.choice([1, 2, 3, n]) for n in size))])
    result = compute_checked(cd.bias_grad(split_randomly(rng, grad), bias_shape, **options))
    np.testing.assert_array_equal(result, cd.bias_grad(grad, bias_shape, **options), strict=True)


@pytest.mark.parametrize("seed", range(80))
def test_random_poolings(seed):
    rng, values = Random(seed), np.random.default_rng(seed)
    window = tuple(rng.randint(2, 4) for _ in range(rng.randint(1, 2)))
    options = {
        "stride": rng.randint(1, 5),
        "dilation": rng.randint(1, 2),
        "padding": rng.choice(
            [0, "same", [(rng.randint(-1, 1), rng.randint(-2, 1))] * len(window)]
        ),
        "ceil_mode": rng.random() < 0.6,
        "channels_last": rng.random() < 0.3,
    }
    size, batch = [rng.randint(10, 16) for _ in window], rng.choice([(), (0,), (2,), (2,), (3,)])
    shape = (*batch, *([*size, 2] if options["channels_last"] else [2, *size]))
    x = values.integers(-9, -3, shape).astype(rng.choice(["f4", "f8", "i2"]))  # Ties, and under 0.
    grad = values.integers(-9, 9, cd.max_pool(x, window, **options).shape).astype(x.dtype)
    averaging = {**options, "count_include_pad": rng.random() < 0.6}

    for function, arguments, keywords in [
        (cd.max_pool, (x, window), options),
        (cd.max_pool_grad, (grad, x, window), options),
        (cd.avg_pool, (x, window), averaging),
        (cd.avg_pool_grad, (grad, shape, window), averaging),
    ]:
        lazy = [split_randomly(rng, a) if isinstance(a, np.ndarray) else a for a in arguments]
        result, expected = (
            compute_checked(function(*lazy, **keywords)),
            function(*arguments, **keywords),
        )
        np.testing.assert_allclose(result, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("channel_axis", [None, 0, -1])
@pytest.mark.parametrize("is_kernel_lazy", [False, True])
def test_correlate(channel_axis, is_kernel_lazy):
    rng = np.random.default_rng(0)
    image = rng.integers(0, 255, (9, 8, 7), np.uint8)
    kernel = rng.integers(-5, 5, (3, 2, 4)[channel_axis is not None :])
    options = {"channel_axis": channel_axis, "padding_mode": "reflect"}
    lazy_kernel = da.from_array(kernel, chunks=2) if is_kernel_lazy else kernel
    result = compute_checked(cd.correlate(da.from_array(image, chunks=4), lazy_kernel, **options))
    np.testing.assert_array_equal(result, cd.correlate(image, kernel, **options), strict=True)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(2, 9, 8, 7), (9, 8, 7)])
def test_max_pool_indices_count_from_the_whole_image(shape, channels_last):
    x = np.random.default_rng(0).integers(-5, 5, shape)
    options = {"stride": 2, "padding": 1, "channels_last": channels_last, "return_indices": True}
    lazy = cd.max_pool(da.from_array(x, chunks=3), (3, 3), **options)
    for result, expected in zip(lazy, cd.max_pool(x, (3, 3), **options), strict=True):
        np.testing.assert_array_equal(compute_checked(result), expected, strict=True)


@pytest.mark.parametrize("modes", ["zeros", ("wrap", "zeros"), ("reflect", "edge")])
@pytest.mark.parametrize("nodes", [None, ([2, 3.5, 9, 20], [-1, 4, 5])])
def test_interpolated_kernels_and_a_padding_mode_per_axis(modes, nodes):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, 2, 16, 12)), rng.normal(size=(2, 2, 3, 3, 4, 3))
    options = {"sharing": "interpolated", "nodes": nodes, "padding": 1, "padding_mode": modes}
    for call in [
        lambda x: cd.conv(x, w, **options),
        lambda x: cd.conv_input_grad(x, w, x.shape, **options),
        lambda x: cd.conv_kernel_grad(x, x, w.shape, **options),
    ]:
        result = compute_checked(call(da.from_array(x, chunks=(1, 2, 4, 4))))
        np.testing.assert_allclose(result, call(x), atol=1e-12)


def test_float16_gradients_are_rounded_once():
    grad = np.repeat(np.float16([6e4, -6e4, 1]), 4)[None, None]  # Each chunk's sum overflows.
    lazy = da.from_array(grad, chunks=4)
    assert compute_checked(cd.conv_kernel_grad(lazy, np.ones_like(grad), (1, 1, 1))) == 4
    assert compute_checked(cd.bias_grad(lazy, (1,))) == 4


def test_a_kernel_gradient_over_many_chunks_is_a_tree_and_stays_accurate():
    x, grad = np.random.default_rng(0).standard_normal((2, 1, 1, 2000), np.float32)
    lazy = cd.conv_kernel_grad(da.from_array(grad, chunks=10), x, (1, 1, 3), padding=1)
    tasks = lazy.dask.layers[lazy.name].values()
    assert max(len(task.dependencies) for task in tasks) <= 8
    exact = oracle.conv_kernel_grad(grad, x, (1, 1, 3), padding=1)
    assert np.linalg.norm(compute_checked(lazy) - exact) <= 4e-6 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    "call",
    [
        lambda big: cd.conv_kernel_grad(big, np.ones(big.shape, int), (1, 1, 1)),
        lambda big: cd.bias_grad(big, (1,)),
        lambda big: cd.conv(big, [[[1]]], np.asarray([[2**62 + 2**61]])),
        lambda big: cd.conv_transpose(big, [[[1]]], padding=[(7, 0)], padding_mode="replicate"),
    ],
)
def test_integers_that_overflow_only_across_chunks_are_refused(call):
    with pytest.raises(OverflowError, match="int64"):
        compute_checked(call(da.full((1, 1, 8), 2**61, chunks=1)))


@pytest.mark.parametrize("function", ["conv", "conv_input_grad", "conv_kernel_grad"])
def test_compiled_kernels_on_dasks_threads(function):
    def target(function, first, *rest, **options):
        lazy = da.from_array(first, chunks=(1, 8, 9, 7))
        forced = {"backend": "numba", "algorithm": "winograd"}
        return function(lazy, *rest, **options, **forced).compute(scheduler="threads")

    Call(function, (2, 8, 20, 18), (8, 8, 3, 3), {"padding": "same"}, out=None)(target)
