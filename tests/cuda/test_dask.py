"""Dask arrays whose chunks are CuPy arrays."""

import cupy
import numpy as np
import pytest

import convdispatch as cd

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(2, 2, 7, 6)), RNG.normal(size=(2, 2, 3, 3))
OPTIONS = {"padding": 1, "padding_mode": "reflect"}


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: cd.conv(x, w, w[0, 0, 0, :2], **OPTIONS),
        lambda x, w: cd.conv_input_grad(x, w, X.shape, **OPTIONS),
        lambda x, w: cd.conv_kernel_grad(x, x, W.shape, **OPTIONS),
        lambda x, w: cd.max_pool_grad(cd.max_pool(x, 3, stride=2), x, 3, stride=2),
        lambda x, w: cd.bias_grad(x, (2,)),
    ],
)
def test_chunks_stay_on_the_device(call):
    chunks = da.from_array(X, chunks=(1, 2, 4, 3))
    lazy = call(chunks.map_blocks(cupy.asarray, meta=cupy.empty((0,) * 4)), cupy.asarray(W))
    assert isinstance(lazy._meta, cupy.ndarray)
    result = lazy.map_blocks(lambda chunk: chunk.get(), meta=np.empty((0,) * lazy.ndim))
    np.testing.assert_allclose(result.compute(scheduler="sync"), call(X, W), atol=1e-12)
