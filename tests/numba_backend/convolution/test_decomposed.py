"""The two configurations for huge kernels, at sizes that are quick to check."""

import tracemalloc

import numpy as np
import pytest

import convdispatch as cd
from convdispatch._core.overlap_save import execution
from convdispatch._core.threads import use_num_threads
from convdispatch.backend import ACCURACY_TOLERANCES
from convdispatch_numba.convolution.decomposed import fft_engine
from convdispatch_numba.planning import decomposed, overlap_save, search
from tests.numba_backend.problems import OPERATIONS, compute_expected, compute_result, make_problem

LAYERS = [
    ((2, 1, 300), 1, (41,), {"padding": [(50, 3)]}),
    ((1, 4, 30, 37), 6, (7, 10), {"padding": 4, "groups": 2, "channels_last": True}),
    ((2, 2, 9, 12, 11), 1, (1, 5, 6), {"padding": 2, "padding_mode": "reflect"}),
]


@pytest.fixture(autouse=True)
def lower_thresholds(monkeypatch):
    monkeypatch.setattr(overlap_save, "_MIN_TAPS", 0)
    monkeypatch.setattr(decomposed, "_MAX_UNSPLIT_TAPS", 4)
    monkeypatch.setattr(decomposed, "_MAX_UNSPLIT_TERMS", 9)
    yield
    cd.clear_caches()


def make_layer_problem(operation, layer, dtype, **overrides):
    x_shape, out_channels, kernel, options = layer
    if operation == "input_grad":
        overrides["padding_mode"] = "zeros"
    return make_problem(operation, x_shape, out_channels, kernel, dtype, **options | overrides)


def check_config(config, normal):
    problem = config.descriptor.problem
    a, b = (normal(*shape, dtype=problem.dtype) for shape in problem.shapes[:2])
    has_bias = problem.operation == "forward"
    bias = normal(problem.out_channels, dtype=problem.dtype) if has_bias else None
    expected = compute_expected(problem, a, b, bias)
    error = np.linalg.norm(compute_result(config, a, b, bias) - expected)
    assert error <= ACCURACY_TOLERANCES[problem.dtype] * np.linalg.norm(expected)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("layer", LAYERS, ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_overlap_save_is_correct(operation, layer, dtype, normal):
    for config in overlap_save.iter_overlap_save_configs(
        make_layer_problem(operation, layer, dtype)
    ):
        check_config(config, normal)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("task_bytes", [2**9, 2**20])
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_overlap_save_in_chunks_gives_the_same_bits_on_any_threads(
    operation, task_bytes, layer, normal, monkeypatch
):
    monkeypatch.setattr(fft_engine, "_CHUNK_POINTS", 64)
    monkeypatch.setattr(fft_engine, "_MAX_WHOLE_POINTS", 64)
    costs = overlap_save._SCIPY_COSTS._replace(task_bytes=task_bytes, task=0)
    monkeypatch.setattr(overlap_save, "_SCIPY_COSTS", costs)
    problem = make_layer_problem(operation, layer, np.float32)
    config = next(overlap_save.iter_overlap_save_configs(problem))
    check_config(config, normal)
    a, b = (normal(*shape, dtype=problem.dtype) for shape in problem.shapes[:2])
    results = set()
    for thread_count in 1, 2, 5:
        with use_num_threads(thread_count):
            results.add(compute_result(config, a, b).tobytes())
    assert len(results) == 1


def test_a_prepared_kernel_is_transformed_once(normal, monkeypatch):
    signal, taps = normal(40_000, dtype=np.float32), normal(9000, dtype=np.float32)
    expected, prepared = cd.correlate(signal, taps), cd.prepare(taps)
    cd.correlate(signal, prepared)
    monkeypatch.setattr(execution, "normalize_filters", lambda *_: pytest.fail("transformed"))
    np.testing.assert_array_equal(cd.correlate(signal, prepared), expected)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("layer", LAYERS, ids=str)
@pytest.mark.parametrize("options", [{}, {"stride": 2, "period": 2}, {"dilation": 2}], ids=str)
def test_kernel_partitions_sum_to_the_result(operation, layer, options, normal):
    problem = make_layer_problem(operation, layer, np.float32, **options)
    config = search.find_direct_config(problem)
    assert len(config.partitions) > 1
    check_config(config, normal)


def test_a_million_taps_stay_within_the_scratch_bound(monkeypatch):
    monkeypatch.undo()
    x, grad = np.ones((1, 1, 1000, 1000), np.float32), np.ones((1, 1, 3, 3), np.float32)
    direct = {"backend": "numba", "algorithm": "direct"}
    cd.conv_kernel_grad(grad, x[..., :5, :5], (1, 1, 3, 3), **direct)
    tracemalloc.start()
    result = cd.conv_kernel_grad(grad, x, (1, 1, 998, 998), **direct)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result == 9).all()
    assert peak < 64 * 2**20 + x.nbytes + 2 * result.nbytes
