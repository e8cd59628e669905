"""What a lazy call reads, refuses and carries into its tasks."""

import os
import subprocess
import sys
import threading
from contextlib import nullcontext

import astropy.units as u
import dask
import dask.array as da
import numpy as np
import pytest
from astropy.utils.masked import Masked
from threadpoolctl import threadpool_info, threadpool_limits

import convdispatch as cd
from convdispatch._frontend import call as _call

X, W = da.ones((2, 1, 8, 8), chunks=(1, 1, 4, 4)), np.ones((1, 1, 3, 3))


def get_blas_thread_counts():
    """The setting of NumPy's BLAS; SciPy brings another."""
    return {pool["num_threads"] for pool in threadpool_info() if "numpy" in pool["filepath"]}


@pytest.fixture
def dispatched(monkeypatch):
    """For each chunk that is dispatched: its backend, and our threads."""
    records = []

    def dispatch(*args, real=_call.dispatch):
        lowering = real(*args)
        records.append((lowering.backend.name, cd.get_num_threads()))
        return lowering

    monkeypatch.setattr(_call, "dispatch", dispatch)
    return records


def test_each_chunk_runs_on_one_thread_of_the_backend_chosen_at_the_call(dispatched):
    with cd.use_backend("scipy"):
        lazy = [cd.conv(X, W), cd.conv(X, W, backend="numpy"), cd.max_pool(X, 2)]
    lazy += [cd.conv(X, W, backend=["scipy", "numpy"]), cd.conv(X, W)]
    for array, backend in zip(lazy, ["scipy", "numpy", "numpy", "scipy", "numpy"], strict=True):
        dispatched.clear()
        with cd.use_backend("numpy" if backend == "scipy" else "scipy"):
            array.compute(scheduler="synchronous")
        assert dispatched == [(backend, 1)] * 8


@pytest.fixture(params=[False, True], ids=["default", "user_limit"])
def blas_limit(request):
    with threadpool_limits(3, "blas") if request.param else nullcontext():
        yield


def test_blas_has_one_thread_while_tasks_overlap_and_is_then_restored(monkeypatch, blas_limit):
    before, during = get_blas_thread_counts(), set()
    if before <= {1}:
        pytest.skip("NumPy's BLAS has one thread already, or is not the wheel's")
    both_running = threading.Barrier(2, lambda: during.update(get_blas_thread_counts()), timeout=30)

    def dispatch(*args, real=_call.dispatch):
        both_running.wait()
        return real(*args)

    monkeypatch.setattr(_call, "dispatch", dispatch)
    for _ in range(5):
        cd.conv(X, W).compute(scheduler="threads", num_workers=2)
        assert (during, get_blas_thread_counts()) == ({1}, before)


def test_explain_describes_the_first_chunk():
    assert cd.explain(cd.conv, X, W, backend="scipy").problem.x_shape == (1, 1, 6, 6)


def test_chunks_keep_their_borders_and_equal_chunks_stay_equal():
    x = da.ones((3, 2, 20, 20), chunks=((2, 1), 1, (3, 9, 8), 8))
    w = np.ones((5, 2, 3, 3))
    assert cd.conv(x, w, padding="same").chunks == ((2, 1), (5,), (3, 9, 8), (8, 8, 4))
    assert cd.conv(x, w).chunks[3] == (8, 8, 2)
    assert cd.conv(x, w, stride=2, padding=1).chunks[3] == (4, 4, 2)
    assert cd.conv_transpose(x, w[:2], stride=2, padding="same").chunks[3] == (16, 16, 8)
    assert cd.max_pool(x, 2).chunks == ((2, 1), (1, 1), (2, 4, 4), (4, 4, 2))


def test_one_chunk_of_a_huge_local_layer_reads_only_its_neighbourhood():
    read = []

    def ones(name, *lengths):
        def make(block_id=None):
            read.append((name, max(block_id)))
            return np.ones([axis[i] for axis, i in zip(lengths, block_id, strict=True)])

        return da.map_blocks(make, chunks=lengths, meta=np.empty((0,) * len(lengths)))

    long = (1000,) * 100
    x, w = ones("x", (1,), (1,), long), ones("w", (1,), long, (1,), (3,))
    y = cd.conv(x, w, sharing="local", padding="same")
    assert not read
    assert y[0, 0, 50_000:51_000].compute().tolist() == [3] * 1000
    assert sorted(read) == [("w", 50), ("x", 49), ("x", 50), ("x", 51)]
    assert cd.conv_kernel_grad(y, x, w.shape, sharing="local", padding=1).chunks == w.chunks


def test_a_chunk_of_a_volume_costs_two_tasks():
    x = da.ones((1, 1, 64, 64, 64), chunks=16)
    y = cd.conv(x, np.ones((1, 1, 3, 3, 3)), padding="same")
    assert len(y.dask.layers[y.name]) == 2 * x.npartitions


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_an_inner_chunk_of_an_input_gradient_is_computed_with_no_margin(mode):
    x = da.ones((1, 1, 12, 12), chunks=4)
    dx = cd.conv_input_grad(x, W, x.shape, padding=1, padding_mode=mode)
    assert dask.get(dx.dask, (dx.name, 0, 0, 1, 1)).flags.c_contiguous


def test_calls_that_differ_in_anything_share_no_tasks():
    calls = [
        lambda x: cd.conv(x, W, padding=1),
        lambda x: cd.conv(x, 2 * W, padding=1),
        lambda x: cd.conv(x, W, [1.0], padding=1),
        lambda x: cd.conv(x, W, padding=1, padding_mode="wrap"),
        lambda x: cd.conv_input_grad(x, W, (2, 1, 17, 17), stride=2),
        lambda x: cd.conv_input_grad(x, W, (2, 1, 18, 18), stride=2),
        lambda x: cd.bias_grad(x, (1, 2, 2)),
        lambda x: cd.bias_grad(x, (1, 2, 3)),
    ]
    together = dask.compute(*(call(X) for call in calls))
    for call, result in zip(calls, together, strict=True):
        np.testing.assert_array_equal(result, call(X.compute()), strict=True)
    assert calls[0](X).name == calls[0](X).name


def test_a_kernel_changed_after_the_call_does_not_reach_the_result():
    w = W.copy()
    lazy = cd.conv(X, w)
    w[...] = 0
    assert (lazy.compute() == 9).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: cd.conv(x, np.ones((64, 1, 3, 3)), padding=1),
        lambda x: cd.conv_transpose(x, np.ones((1, 4, 4, 4)), stride=4),
        lambda x: cd.avg_pool_grad(x, (2, 1, 96, 96), 6),
        lambda x: cd.conv_kernel_grad(x, x, (1, 16, 16, 1, 7, 7), sharing="local", padding=3),
    ],
)
def test_results_that_outgrow_their_operands_are_split_by_the_configured_chunk_size(call):
    x = np.random.default_rng(0).normal(size=(2, 1, 16, 16))
    lazy_x = da.from_array(x, chunks=(1, 1, 8, 8))
    with dask.config.set({"array.chunk-size": "4 KiB"}):
        lazy = call(lazy_x)
    assert np.prod(lazy.chunksize) * 8 <= 4096 < np.prod(call(lazy_x).chunksize) * 8
    np.testing.assert_allclose(*dask.compute(lazy, call(lazy_x)), atol=1e-12)
    np.testing.assert_allclose(lazy.compute(), call(x), atol=1e-12)


def test_chunks_that_the_user_made_large_stay_large():
    with dask.config.set({"array.chunk-size": "16 B"}):
        assert cd.conv(X, W, padding=1).chunks == X.chunks


def test_query_planning():
    script = """
import dask.array as da, numpy as np, convdispatch as cd
assert da.array_expr_enabled()
rng = np.random.default_rng(0)
x, w = rng.normal(size=(2, 3, 9, 8)), rng.normal(size=(3, 3, 3, 3))
for call in [
    lambda x: cd.conv(cd.conv(x + 1, w, padding=1)[:, :, 1:], w, w[0, 0, 0]) * 2,
    lambda x: cd.conv(np.ones((3, 9, 9)), x[..., :3, :3]),
    lambda x: cd.conv(x[:0], w),
    lambda x: cd.conv_transpose(x[0], w, padding=1, padding_mode="reflect"),
    lambda x: cd.conv_kernel_grad(x, x, w.shape, padding=1),
    lambda x: cd.max_pool_grad(cd.max_pool(x, 2), x, 2),
    lambda x: cd.max_pool(x, 2, return_indices=True)[1],
    lambda x: cd.bias_grad(x, (8,), channels_last=True),
    lambda x: cd.convolve(x[0], x[0, 0, :3, :2], axes=(2, 0)),
    lambda x: cd.convolve(x, w[0, 0], axes=(1, 2), padding_value=2.0, dtype=np.int16),
    lambda x: cd.correlate(x[0], abs(w[0, 0]), axes=(1, 2), nan_policy="omit"),
    lambda x: cd.correlate(x[0, 0], w[0, 0]),
    lambda x: cd.correlate(x[0], w[0, 0], channel_axis=1),
    lambda x: cd.correlate(x[0], x[0, 0, :3, :3], channel_axis=-1),
]:
    lazy = call(da.from_array(x, chunks=(1, 2, 4, 3)))
    assert isinstance(lazy, da.Array)
    np.testing.assert_allclose(lazy.compute(), call(x), atol=1e-12)
    np.testing.assert_allclose(lazy.persist().compute(), call(x), atol=1e-12)
"""
    environment = {**os.environ, "DASK_ARRAY__QUERY_PLANNING": "True"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=120)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cd.conv(X, np.ones((1, 2, 3, 3))), ValueError, "1 channels on axis 1"),
        (lambda: cd.conv(X, W, backend="nonesuch"), cd.BackendError, "unknown backend"),
        (lambda: cd.max_pool(X, 2, backend="scipy"), cd.BackendError, "scipy"),
        (lambda: cd.bias_grad(X, (2,)), ValueError, "bias_shape is"),
        (lambda: cd.conv(X.astype(object), W), TypeError, "dtype object"),
        (lambda: cd.conv(X[X[:, 0, 0, 0] > 0], W), ValueError, "compute_chunk_sizes"),
        (lambda: cd.conv(da.ma.masked_equal(X, 0), W), TypeError, "masked"),
        (lambda: cd.conv(X, W, out=np.empty((2, 1, 6, 6))), TypeError, "dask.array.store"),
        (lambda: cd.conv(W, W, out=da.empty((1, 1, 1, 1))), TypeError, "dask.array.store"),
        (lambda: cd.correlate(X[0, 0], W[0, 0], out=np.empty((8, 8))), TypeError, "store"),
        (lambda: cd.avg_pool(X, 2, out=np.empty((2, 1, 4, 4))), TypeError, "store"),
        (lambda: cd.max_pool_grad(X, X, 1, indices=X.astype(int)), TypeError, "leave it out"),
        (lambda: cd.prepare(X), TypeError, "compute"),
        (lambda: cd.conv_matrix(X, (1, 8, 8)), TypeError, "compute"),
        (lambda: cd.conv_operator(X, (1, 8, 8)), TypeError, "compute"),
        (lambda: cd.conv([X[0], X[1]], W), TypeError, "compute"),
        (lambda: cd.conv(X, W, connections=X[0, 0, :1, :1] > 0), TypeError, "connections"),
    ],
)
def test_bad_calls_are_refused_at_once_without_computing(call, error, message):
    with (
        dask.config.set(scheduler=lambda *args, **kwargs: pytest.fail("computed")),
        pytest.raises(error, match=message),
    ):
        call()


@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize(
    ("wrap", "message"),
    [(np.ma.masked_invalid, "mask"), (Masked, "mask"), (lambda chunk: chunk * u.m, "unit")],
)
@pytest.mark.parametrize(
    "call",
    [
        lambda x: cd.conv(x, W, padding=1),
        lambda x: cd.conv(np.ones((1, 1, 9, 9)), x),
        lambda x: cd.max_pool(x, 2),
        lambda x: cd.bias_grad(x, (1,)),
    ],
)
def test_chunks_with_a_mask_or_a_unit_are_refused(call, wrap, message, is_declared):
    x = X.map_blocks(wrap, meta=wrap(X._meta) if is_declared else X._meta)
    with pytest.raises(TypeError, match=message):
        call(x).compute()
