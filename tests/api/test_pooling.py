import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import convdispatch as cd
from convdispatch._execution import pooling
from convdispatch._frontend.call import run_call
from convdispatch._frontend.functions import CallArguments
from convdispatch._frontend.options import PoolingOptions

rng = np.random.default_rng(0)


def run_all_poolings(x, window, **options):
    y = cd.max_pool(x, window, **options)
    grad = np.random.default_rng(1).integers(-9, 9, y.shape).astype(np.float32)
    return [
        y,
        cd.max_pool_grad(grad, x, window, **options),
        cd.avg_pool(x, window, **options),
        cd.avg_pool_grad(grad, np.shape(x), window, **options),
    ]


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_agrees_with_pytorch(rank, kind):
    theirs = getattr(torch.nn.functional, f"{kind}_pool{rank}d")
    for taps, stride, ceil_mode, variant in itertools.product(
        [1, 2, 3, 5], [1, 2, 3], *[[0, 1]] * 2
    ):
        options = {"stride": stride, "padding": taps // 2, "ceil_mode": bool(ceil_mode)}
        options |= (
            {"dilation": 1 + variant} if kind == "max" else {"count_include_pad": not variant}
        )
        x = rng.integers(0, 4, (2, 3, *(9, 8, 7)[:rank])).astype(np.float64)  # Full of ties.
        tensor, window = torch.tensor(x, requires_grad=True), (taps,) * rank
        expected = theirs(tensor, window, **options)
        grad = rng.standard_normal(expected.shape)
        expected.backward(torch.tensor(grad))
        y = getattr(cd, f"{kind}_pool")(x, window, **options)
        dx = getattr(cd, f"{kind}_pool_grad")(
            grad, x if kind == "max" else x.shape, window, **options
        )
        assert_allclose(y, expected.detach(), atol=1e-13)
        assert_allclose(dx, tensor.grad, atol=1e-13)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2, "padding": 1, "ceil_mode": True},
        {"stride": (1, 5), "padding": [(2, 0), (-1, 1)], "dilation": (2, 1)},
    ],
)
def test_slicing_into_blocks_changes_nothing(monkeypatch, options, channels_last):
    x = rng.integers(0, 5, (2, 12, 13, 14)).astype(np.float32)
    whole = run_all_poolings(x, 3, channels_last=channels_last, **options)
    monkeypatch.setattr(pooling, "SUBPROBLEM_BYTES", 3000)
    cd.clear_caches()
    blocks = run_all_poolings(x, 3, channels_last=channels_last, **options)
    cd.clear_caches()
    for result, expected in zip(blocks, whole, strict=True):
        assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize(
    "form",
    [np.asfortranarray, lambda x: x.astype(">f4"), lambda x: x[::-1].copy()[::-1]],
)
def test_any_array_form_gives_the_same_bits(form):
    x = rng.standard_normal((2, 3, 9, 8), np.float32)
    for result, expected in zip(
        run_all_poolings(form(x), 3, stride=2), run_all_poolings(x, 3, stride=2), strict=True
    ):
        assert_array_equal(result, expected, strict=True)


def test_a_single_sample_has_no_batch_axis_and_a_batch_may_be_empty():
    x = rng.standard_normal((1, 3, 6, 6))
    for single, batched, empty in zip(
        run_all_poolings(x[0], (2, 2)),
        run_all_poolings(x, 2),
        run_all_poolings(x[:0], 2),
        strict=True,
    ):
        assert_array_equal(single, batched[0], strict=True)
        assert empty.shape == batched[:0].shape


def test_ceil_mode_does_not_read_what_padding_cropped():
    x, options = [[1.0, 2.0, 3.0, 9.0]], {"padding": [(0, -1)], "ceil_mode": True}
    assert cd.max_pool(x, (2,), **options).tolist() == [[2, 3]]
    assert cd.avg_pool(x, (2,), **options).tolist() == [[1.5, 3]]
    assert cd.max_pool_grad([[5, 7]], x, (2,), **options).tolist() == [[0, 5, 7, 0]]


@pytest.mark.parametrize("dtype", [np.uint64, np.int64])
def test_integers_past_float64_keep_their_order(dtype):
    x = np.iinfo(dtype).max - np.array([[1, 0]], dtype)
    assert cd.max_pool(x, (2,)).tolist() == [[np.iinfo(dtype).max]]
    assert cd.max_pool_grad([[1.0]], x, (2,)).tolist() == [[0, 1]]


def test_integer_gradients_are_exact_or_refused():
    assert cd.max_pool_grad([[2**61 + 1] * 2], [[0, 1, 0]], (2,), stride=1)[0, 1] == 2**62 + 2
    with pytest.raises(OverflowError):
        cd.max_pool_grad([[2**62] * 2], [[0, 1, 0]], (2,), stride=1)


def test_gathering_is_the_transpose_of_the_gradient():
    x, values = rng.standard_normal((2, 2, 3, 7, 7))
    gathered = run_call(
        CallArguments("max_pool_gather", values, x, None, None, PoolingOptions(3, 2, 1))
    )
    grad = rng.standard_normal(gathered.shape)
    scattered = cd.max_pool_grad(grad, x, 3, stride=2, padding=1)
    assert np.vdot(gathered, grad) == pytest.approx(np.vdot(values, scattered))


def test_out_may_be_the_input():
    x = rng.standard_normal((2, 3, 6, 6))
    expected = cd.max_pool(x, 3, stride=1, padding="same")
    assert cd.max_pool(x, 3, stride=1, padding="same", out=x) is x
    assert_array_equal(x, expected)


def test_a_memory_map_is_never_copied_whole(tmp_path):
    x = np.memmap(tmp_path / "x", np.uint8, "w+", shape=(1, 1, 4000, 4000))
    tracemalloc.start()
    y = cd.avg_pool(x, 8, backend="numpy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < y.nbytes + 64 * 2**20


def test_a_default_backend_may_decline_pooling_but_a_named_one_may_not():
    x = np.ones((1, 1, 4, 4))
    with cd.use_backend("scipy"):
        assert cd.explain(cd.avg_pool, x, 2).backend == "scipy"
        assert cd.explain(cd.max_pool, x, 2).backend == "numpy"
        assert cd.max_pool(x, 2).shape == (1, 1, 2, 2)
    with pytest.raises(cd.BackendError, match="not linear"):
        cd.max_pool(x, 2, backend="scipy")


def test_a_misspelt_default_backend_is_still_an_error(monkeypatch):
    monkeypatch.setenv("CONVDISPATCH_BACKEND", "nmupy")
    with pytest.raises(cd.BackendError, match="unknown backend"):
        cd.max_pool(np.ones((1, 1, 4, 4)), 2)


@pytest.mark.parametrize(
    ("shape", "window", "options", "error", "message"),
    [
        ((3, 4, 4), 2, {}, ValueError, r"\(2, 2\) for the second"),
        ((4, 4), (2, 2), {}, ValueError, "add a channel axis"),
        ((1, 1, 4, 4), 0, {}, ValueError, "window is 0"),
        ((1, 1, 4, 4), 2.0, {}, TypeError, "window takes integers"),
        ((1, 1, 4, 4), 5, {}, ValueError, "wider than the padded input"),
        ((1, 1, 4, 4), 2, {"stride": 0}, ValueError, "stride is 0"),
        ((1, 1, 4, 4), 2, {"padding": 2}, ValueError, "wholly in padding"),
        ((1, 4), (2,), {"padding": [(0, 2)]}, ValueError, "wholly in padding"),
        ((1, 2), (2,), {"padding": 1, "dilation": 3}, ValueError, "wholly in padding"),
        ((1, 0, 4, 4), 2, {}, ValueError, "only the batch axis"),
    ],
)
def test_bad_arguments_name_their_cause(shape, window, options, error, message):
    for function in (cd.max_pool, cd.avg_pool):
        with pytest.raises(error, match=message):
            function(np.ones(shape), window, **options)


def test_bad_arrays_name_their_cause():
    x = np.ones((1, 1, 4, 4))
    with pytest.raises(ValueError, match="same options"):
        cd.max_pool_grad(x, x, 2)
    with pytest.raises(TypeError, match="no maximum"):
        cd.max_pool(x * 1j, 2)
    with pytest.raises(TypeError, match="filled"):
        cd.avg_pool(np.ma.array(x), 2)


@pytest.mark.parametrize("backend", [None, "numpy", "numba"])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_indices_are_those_of_pytorch_and_give_the_gradient(backend, channels_last, dtype):
    if backend == "numba" and dtype == np.int16:
        backend = ["numba", "numpy"]
    x = rng.integers(0, 5, (2, 9, 21, 22)).astype(dtype)
    options = {"stride": 2, "padding": 1, "ceil_mode": True}
    expected = torch.nn.functional.max_pool2d(
        torch.from_numpy(x).float(), 3, return_indices=True, **options
    )
    options |= {"backend": backend, "channels_last": channels_last}
    if channels_last:
        x, *expected = (np.moveaxis(np.asarray(v), 1, -1).copy() for v in (x, *expected))
    y, indices = cd.max_pool(x, 3, return_indices=True, **options)
    assert_array_equal(y, np.asarray(expected[0], dtype), strict=True)
    assert_array_equal(indices, np.asarray(expected[1]), strict=True)
    grad = rng.integers(-9, 9, y.shape).astype(np.float32)
    dx = cd.max_pool_grad(grad, x, 3, **options)
    assert_array_equal(cd.max_pool_grad(grad, x, 3, indices=indices, **options), dx, strict=True)
    assert_array_equal(
        cd.max_pool_grad(grad[0], x[0], (3, 3), indices=indices[0], **options), dx[0]
    )
    with pytest.raises(ValueError, match="that max_pool returned"):
        cd.max_pool_grad(grad, x, 3, indices=y[0], **options)
