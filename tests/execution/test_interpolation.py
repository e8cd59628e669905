"""Interpolated kernels, against local kernels that SciPy interpolates, and against PyLops."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import RegularGridInterpolator

import convdispatch as cd
from convdispatch._execution import convolution_lowering, interpolation


def interpolate_kernels(w, nodes, output_size):
    rank = len(output_size)
    outputs = [
        np.clip(np.arange(n), min(c), max(c)) for n, c in zip(output_size, nodes, strict=True)
    ]
    grid = np.moveaxis(w, range(-rank, 0), range(rank))
    local = RegularGridInterpolator(nodes, grid)(tuple(np.meshgrid(*outputs, indexing="ij")))
    return np.moveaxis(local, rank, 0)


@pytest.fixture(params=["by node", "expanded", "sliced"])
def strategy(request, monkeypatch):
    monkeypatch.setattr(interpolation, "_SECONDS_PER_NODE", float(request.param == "expanded"))
    if request.param == "sliced":
        monkeypatch.setattr(convolution_lowering, "SUBPROBLEM_BYTES", 20_000)
    cd.clear_caches()
    yield
    cd.clear_caches()


@pytest.mark.usefixtures("strategy")
@pytest.mark.parametrize("backend", ["numpy", "scipy", "numba"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "nodes", "options"),
    [
        ((2, 2, 30), (3, 2, 4, 5), [[-9, -2, 3.5, 3.75, 20]], {"padding": "same"}),
        (
            (2, 4, 13, 14),
            (4, 2, 3, 2, 3, 2),
            [[0, 2, 6], [1.5, 30]],
            {"stride": (2, 1), "groups": 2},
        ),
        (
            (1, 9, 8, 2),
            (2, 2, 3, 3, 2, 3),
            [[2, 5], [0, 1, 2]],
            {"channels_last": True, "padding": 2, "padding_mode": ("wrap", "edge")},
        ),
        ((2, 3, 12), (2, 2, 3, 2), [[0, 9]], {"connections": [[2, 0], [1]]}),
    ],
)
def test_all_operations_equal_the_local_layer(normal, backend, x_shape, w_shape, nodes, options):
    x, w = normal(*x_shape), normal(*w_shape)
    interpolated = {"sharing": "interpolated", "nodes": nodes, "backend": backend, **options}
    y = cd.conv(x, w, **interpolated)
    size = y.shape[1:-1] if options.get("channels_last") else y.shape[2:]
    local = interpolate_kernels(w, nodes, size)
    assert_allclose(y, cd.conv(x, local, sharing="local", **options), atol=1e-12)
    dx = cd.conv_input_grad(y, w, x_shape, **interpolated)
    assert_allclose(
        dx, cd.conv_input_grad(y, local, x_shape, sharing="local", **options), atol=1e-11
    )
    direction = normal(*w_shape)
    dw = cd.conv_kernel_grad(y, x, w_shape, **interpolated)
    assert_allclose(np.vdot(dw, direction), np.vdot(y, cd.conv(x, direction, **interpolated)))
    per_sample = cd.conv_kernel_grad(y, x, w_shape, per_sample=True, **interpolated)
    assert_allclose(per_sample.sum(0), dw, atol=1e-11)


@pytest.mark.usefixtures("strategy")
def test_a_nan_kernel_reaches_only_the_outputs_that_use_it():
    w = np.array([1, np.nan, 1, 1.0]).reshape(1, 1, 1, 4)
    y = cd.conv(np.ones((1, 10)), w, sharing="interpolated")
    assert_array_equal(np.isnan(y[0]), [0, 1, 1, 1, 1, 1, 0, 0, 0, 0])


def test_a_grid_of_one_is_shared_and_a_full_grid_is_local(normal):
    image, kernel, kernels = normal(6, 7), normal(3, 3), normal(3, 3, 6, 7)
    assert_allclose(
        cd.correlate(image, kernel[..., None, None], sharing="interpolated"),
        cd.correlate(image, kernel),
    )
    local = cd.correlate(image, kernels.transpose(2, 3, 0, 1), sharing="local")
    assert_allclose(cd.correlate(image, kernels, sharing="interpolated"), local)


@pytest.mark.parametrize(("given", "expected"), [("u1", "f8"), ("f2", "f2"), ("c8", "c8")])
def test_the_result_is_floating(given, expected):
    y = cd.correlate(np.ones(5, given), np.array([[0, 1]], given), sharing="interpolated")
    assert_array_equal(y, np.array([0, 0.25, 0.5, 0.75, 1], expected), strict=True)


def test_it_is_the_adjoint_of_pylops(normal):
    from pylops.signalprocessing import NonStationaryConvolve2D

    image, kernels, nodes = normal(20, 24), normal(3, 2, 5, 7), [(2, 8, 14), (5, 17)]
    theirs = NonStationaryConvolve2D(image.shape, kernels, *nodes)
    options = {"sharing": "interpolated", "nodes": nodes, "padding": "same"}
    grid = kernels.transpose(2, 3, 0, 1)
    assert_allclose(cd.correlate(image, grid, **options), theirs.H @ image, atol=1e-13)
    for operator in (
        cd.conv_operator(grid, image.shape, **options),
        cd.conv_matrix(grid, image.shape, **options),
    ):
        assert_allclose(operator.T @ image.ravel(), (theirs @ image).ravel(), atol=1e-13)


def test_memory_follows_the_grid_not_the_image():
    image, grid = np.ones((2048, 2048), np.float32), np.ones((25, 25, 5, 5), np.float32)
    out = np.empty_like(image)
    tracemalloc.start()
    try:
        cd.correlate(image, grid, sharing="interpolated", padding_mode="edge", out=out)
        assert tracemalloc.get_traced_memory()[1] < 64 * 2**20
    finally:
        tracemalloc.stop()
    assert_allclose(out, 625, rtol=4e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"nodes": [0, 4]}, TypeError, "one sequence of coordinates per spatial axis"),
        ({"nodes": [[4, 4]]}, ValueError, "finite and increasing"),
        ({"nodes": [[0, np.nan]]}, ValueError, "finite and increasing"),
        ({"nodes": [[0, 1, 2]]}, ValueError, r"has a grid of \(2,\)"),
        ({"nodes": [[0, 1]], "sharing": "tiled"}, ValueError, "not 'interpolated'"),
    ],
)
def test_bad_nodes_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        cd.conv(np.ones((1, 9)), np.ones((1, 1, 3, 2)), **{"sharing": "interpolated", **options})
