"""Cache blocking, which the conformance suite's small images do not reach at the real size."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import convdispatch as cd
from convdispatch import conformance
from convdispatch._frontend.call import run_call
from convdispatch._frontend.functions import CallArguments
from convdispatch._frontend.options import PoolingOptions
from convdispatch_numba.planning import pooling as planning
from convdispatch_numba.pooling import schedule
from convdispatch_numba.pooling.algorithm import Pool

LAYERS = [
    ((1, 1, 301, 403), {"window": 4, "stride": 3, "padding": 1, "ceil_mode": True}),
    ((1, 2, 301, 403), {"window": 3, "stride": 2, "padding": 1}),  # Blocks in the lanes.
    ((2, 3, 70_001), {"window": (2,), "stride": 7, "padding": [(1, 0)], "dilation": 3}),
    ((2, 61, 23, 300), {"window": 3, "stride": 2, "padding": "same", "channels_last": True}),
    ((1, 5, 40, 41, 42), {"window": 3, "stride": 1, "padding": 1}),
    ((9, 70, 7, 9), {"window": 2, "stride": 3}),
    ((9, 70, 7, 9), {"window": (7, 9)}),
    ((3, 31, 43, 70), {"window": (31, 43), "channels_last": True}),
]


@pytest.fixture
def operations(monkeypatch):
    """The operations that the Numba algorithm has run."""
    names, run = [], Pool.run

    def record(self, problem, *arrays):
        names.append(problem.operation)
        run(self, problem, *arrays)

    monkeypatch.setattr(Pool, "run", record)
    return names


@pytest.fixture
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(planning, "BLOCK_BYTES", 512)
    monkeypatch.setattr(schedule, "_PLANE_TASK_BYTES", 128)
    cd.clear_caches()
    yield
    cd.clear_caches()


@pytest.mark.parametrize("match", ["pooling/ /ties/", "pooling/random-1"])
def test_tiny_blocks_conform(tiny_blocks, match):
    report = conformance.run("numba", "pool", match=match, seed=1, random=0)
    assert report.ok, report


@pytest.mark.parametrize(
    "function", ["max_pool", "max_pool_grad", "max_pool_gather", "avg_pool", "avg_pool_grad"]
)
@pytest.mark.parametrize(("shape", "options"), LAYERS)
def test_large_images_agree_with_numpy(normal, function, shape, options):
    x = np.round(2 * normal(*shape, dtype=np.float32))
    y = cd.max_pool(x, backend="numpy", **options)
    a = normal(*(y if function.endswith("grad") else x).shape, dtype=np.float32)
    b = x if function in ("max_pool_grad", "max_pool_gather") else None
    result_shape = shape if function == "avg_pool_grad" else None
    pooling_options = PoolingOptions(**options, count_include_pad=False)
    actual, expected = (
        run_call(CallArguments(function, a, b, None, result_shape, pooling_options, None, backend))
        for backend in ("numba", "numpy")
    )
    assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(("shape", "options"), LAYERS)
def test_saved_indices_agree_with_numpy(normal, operations, shape, options):
    x = np.round(2 * normal(*shape, dtype=np.float32))
    x.flat[::97] = np.nan
    y, indices = cd.max_pool(x, return_indices=True, backend="numba", **options)
    expected_y, expected_indices = cd.max_pool(x, return_indices=True, backend="numpy", **options)
    assert_array_equal(y, expected_y)
    assert_array_equal(indices, expected_indices)

    grad = normal(*y.shape, dtype=np.float32)
    actual = cd.max_pool_grad(grad, x, indices=indices, backend="numba", **options)
    assert_allclose(actual, cd.max_pool_grad(grad, x, backend="numpy", **options), atol=1e-5)
    assert operations == ["max_pool_argmax", "max_pool_scatter"]


@pytest.mark.parametrize("index", [-1, 64, 2**62, -(2**63)])
def test_an_index_outside_the_plane_is_ignored(operations, index):
    x, grad = np.ones((2, 3, 8, 8), np.float32), np.ones((2, 3, 4, 4), np.float32)
    indices = np.full(grad.shape, index)
    assert not cd.max_pool_grad(grad, x, 2, indices=indices, backend="numba").any()
    assert operations == ["max_pool_scatter"]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(70, 67, 3, 5), (3, 2, 300, 301), (400, 131, 1), (5, 19, 2001)])
def test_bias_grad_is_accurate(normal, operations, shape, channels_last):
    grad = normal(*shape, dtype=np.float32) + 1
    expected = grad.sum(axis=(0, *range(2, grad.ndim)), dtype=np.float64)
    grad = np.moveaxis(grad, 1, -1).copy() if channels_last else grad
    assert_allclose(
        cd.bias_grad(grad, shape[1:2], channels_last=channels_last), expected, rtol=2e-6
    )
    assert operations == ["bias_grad"]


def test_the_automatic_choice_compiles_only_for_large_float_images():
    large = np.empty((8, 16, 64, 64), np.float32)
    assert cd.explain(cd.max_pool, large, 2).backend == "numba"
    assert cd.explain(cd.max_pool, large[:1, :1], 2).backend == "numpy"
    assert cd.explain(cd.max_pool, large.view(np.int32), 2).backend == "numpy"
