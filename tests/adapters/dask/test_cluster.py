"""A real cluster of two worker processes, on loopback."""

import os
from unittest import mock

import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster, get_worker

import convdispatch as cd

OPTIONS = {"sharing": "tiled", "stride": (2, 1), "padding": "same", "padding_mode": "reflect"}
RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(2, 2, 30, 24)), RNG.normal(size=(3, 2, 3, 4, 2, 3))
CHUNKS = (1, 2, (11, 2, 17), 8)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    settings |= {"dashboard_address": None, "local_directory": str(tmp_path_factory.mktemp("dask"))}
    settings |= {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with (
        mock.patch.dict(os.environ),  # A cluster sets OMP_NUM_THREADS=1 in this process too.
        LocalCluster(**settings) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def build_training_step(x):
    y = cd.conv(x, W, **OPTIONS)
    return [
        y,
        cd.conv_input_grad(y, W, x.shape, **OPTIONS),
        cd.conv_kernel_grad(y, x, W.shape, **OPTIONS),
        cd.conv_transpose(y, W, **OPTIONS),
        cd.bias_grad(y, (3, 2, 3)),
        cd.max_pool(y, 3, stride=2),
    ]


def test_the_cluster_gives_the_plain_results_and_the_bits_of_a_local_run(client):
    lazy = build_training_step(da.from_array(X, chunks=CHUNKS))
    results = client.gather(client.compute(lazy))
    for result, array, plain in zip(results, lazy, build_training_step(X), strict=True):
        np.testing.assert_allclose(result, plain, rtol=0, atol=1e-13 * abs(plain).max())
        np.testing.assert_array_equal(result, array.compute(scheduler="threads"))


def test_the_callers_backend_reaches_workers_that_have_another(client):
    client.run(cd.set_backend, "numpy")
    x, w = da.from_array(X.astype(np.float32), chunks=CHUNKS), W.astype(np.float32)
    with cd.use_backend("scipy"):
        lazy = cd.conv(x, w, **OPTIONS)
    result = client.compute(lazy).result()
    client.run(cd.set_backend, None)
    np.testing.assert_array_equal(result, lazy.compute(scheduler="threads"))
    assert (result != cd.conv(x, w, **OPTIONS, backend="numpy").compute()).any()


@pytest.mark.parametrize("padding", ["same", "valid"])
def test_zarr_to_zarr(client, tmp_path, padding):
    volume, kernel = RNG.integers(0, 4096, (12, 10, 9), np.uint16), RNG.integers(-9, 9, (3, 3, 3))
    zarr.create_array(tmp_path / "in.zarr", data=volume, chunks=(4, 5, 5))
    filtered = cd.correlate(da.from_zarr(tmp_path / "in.zarr"), kernel, padding=padding)
    client.gather(client.compute(filtered.to_zarr(tmp_path / "out.zarr", compute=False)))
    expected = cd.correlate(volume, kernel, padding=padding)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "out.zarr")[...], expected)


def test_a_worker_lost_mid_run_changes_no_bit(client, tmp_path):
    marker_file = tmp_path / "worker died"

    def exit_once(chunk):
        """End this worker abruptly, once it holds finished chunks that others still need."""
        if not marker_file.exists() and any("conv" in str(key) for key in get_worker().data):
            marker_file.touch()
            os._exit(1)
        return chunk

    x = da.from_array(X, chunks=CHUNKS)
    y = cd.conv(x, W, **OPTIONS)

    def build_gradients(grad):
        dx = cd.conv_input_grad(grad, W, x.shape, **OPTIONS)
        return [y, dx, cd.conv_kernel_grad(grad, x, W.shape, **OPTIONS)]

    before = set(client.run(os.getpid).values())
    results = client.gather(client.compute(build_gradients(y.map_blocks(exit_once, meta=y._meta))))
    client.wait_for_workers(2, timeout=120)
    assert marker_file.exists() and set(client.run(os.getpid).values()) != before
    for result, array in zip(results, build_gradients(y), strict=True):
        np.testing.assert_array_equal(result, array.compute(scheduler="threads"))
