"""The core's slicing of large problems, forced onto small ones so that the oracle can follow."""

import tracemalloc
from dataclasses import replace
from math import prod

import numpy as np
import pytest

import convdispatch as cd
from convdispatch import conformance
from convdispatch._execution import convolution as _execute
from convdispatch._execution.lowering import SUBPROBLEM_BYTES
from convdispatch.backend import Backend
from convdispatch_numpy import backend as numpy_backend


def make_sliced_backend(outputs):
    class LargeScratch(type(numpy_backend.algorithms[0])):
        def handles(self, feature, problem):
            return False

        def scratch(self, problem):
            return SUBPROBLEM_BYTES * problem.batch * prod(problem.output_size) // (outputs + 1)

    return Backend("sliced", (LargeScratch(),))


@pytest.mark.parametrize("outputs", [7, 40])
@pytest.mark.parametrize("copies_whole", [False, True])
def test_subproblems_add_up_to_the_whole(monkeypatch, outputs, copies_whole):
    if not copies_whole:
        monkeypatch.setattr(_execute._Executor, "_may_copy_whole", lambda self, array: False)
    seed = outputs + copies_whole
    report = conformance.run(
        make_sliced_backend(outputs), match="random/", size="small", seed=seed, random=100
    )
    assert report.ok, report


@pytest.mark.parametrize("mode", ["zeros", "circular"])
def test_subproblems_skip_the_gaps_between_dilated_taps(mode):
    options = {"dilation": (500, 7), "stride": (1, 2), "padding": (500, 9), "padding_mode": mode}
    for function in ("conv", "conv_input_grad", "conv_kernel_grad"):
        call = conformance.Call(function, (2, 3, 10, 20), (4, 3, 3, 3), options)
        call(conformance.list_targets(make_sliced_backend(7))[0])


def test_a_large_kernel_gradient_takes_one_more_copy_at_most():
    x, grad = np.ones((4, 2048, 3, 3), np.float32), np.ones((4, 1024, 1, 1), np.float32)
    tracemalloc.start()
    try:
        dw = cd.conv_kernel_grad(grad, x, (1024, 2048, 3, 3), backend=make_sliced_backend(1))
        assert tracemalloc.get_traced_memory()[1] < 2 * dw.nbytes + 64 * 2**20
    finally:
        tracemalloc.stop()
    assert (dw == 4).all()


@pytest.mark.parametrize("mode", ["zeros", "reflect", "symmetric", "replicate", "circular"])
@pytest.mark.parametrize("sharing", ["shared", "tiled"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_float16_input_gradient_is_rounded_once_in_blocks(
    monkeypatch, mode, sharing, channels_last
):
    monkeypatch.setattr(_execute, "_MAX_SMALL_COPY_BYTES", 200)
    rng = np.random.default_rng(0)
    # Sums of these are exact in float32, and mostly not in float16.
    y = rng.integers(-200, 200, (2, 9, 9, 9)).astype(np.float16)
    w = rng.integers(-9, 9, (9, 2, 3, 2, *(2, 3) * (sharing == "tiled"))).astype(np.float16)
    options = {"stride": (2, 3), "dilation": (2, 1), "padding": [(7, 4), (2, -1)]}
    options |= {"sharing": sharing, "padding_mode": mode, "channels_last": channels_last}
    bias = np.float16([1, -3])
    exact = cd.conv_transpose(y.astype(float), w, bias, **options)
    result = cd.conv_transpose(y, w, bias, **options, backend=make_sliced_backend(7))
    np.testing.assert_array_equal(result, exact.astype(np.float16), strict=True)


def test_a_float16_input_gradient_keeps_no_wide_copy_of_a_sample(tmp_path):
    shape = (1, 4, 2400, 2400)  # 88 MiB in float32.
    out = np.memmap(tmp_path / "out", np.float16, "w+", shape=shape)
    grad, w = np.ones((1, 1, 600, 600), np.float16), np.ones((1, 4, 4, 4), np.float16)
    tracemalloc.start()
    try:
        cd.conv_input_grad(grad, w, shape, stride=4, out=out, backend="numpy")
        assert tracemalloc.get_traced_memory()[1] < 64 * 2**20
    finally:
        tracemalloc.stop()
    assert (out.view(np.uint16) == np.float16(1).view(np.uint16)).all()


@pytest.mark.parametrize("value", [1e30, np.inf, np.nan])
def test_a_nearly_full_table_runs_dense_and_still_ignores_the_gaps(value, normal, monkeypatch):
    x, w = normal(2, 16, 20, 20), normal(16, 16, 3, 3)
    table = ~np.eye(16, dtype=bool)
    with monkeypatch.context() as patch:
        patch.setattr(
            "convdispatch._execution.convolution_lowering.run_as_groups",
            lambda *_: pytest.fail("ran as groups"),
        )
        y = cd.conv(x, w, connections=table)
    np.testing.assert_allclose(y, cd.conv(x, w * table[..., None, None]), atol=1e-4)
    x[:, 5], w[~table] = value, value
    np.testing.assert_allclose(cd.conv(x, w, connections=table)[:, 5], y[:, 5], atol=1e-4)


def test_sliced_gradients_are_rounded_once_even_if_float16_is_native():
    class Native(type(make_sliced_backend(7).algorithms[0])):
        def handles(self, feature, problem):
            return feature == "float16"

        def run(self, problem, a, b, out, bias):
            sums = np.empty(out.shape, np.float32)
            super().run(
                replace(problem, dtype=sums.dtype), np.float32(a), np.float32(b), sums, None
            )
            out[...] = sums

    rng = np.random.default_rng(0)
    x, grad = rng.integers(-50, 50, (2, 1, 1, 60)).astype(np.float16)
    w, options = x[..., :9].copy(), {"padding": "same", "backend": Backend("native", (Native(),))}
    for function, other, shape in [
        (cd.conv_input_grad, w, x.shape),
        (cd.conv_kernel_grad, x, w.shape),
    ]:
        exact = function(grad.astype(float), other, shape, padding="same").astype(np.float16)
        np.testing.assert_array_equal(function(grad, other, shape, **options), exact, strict=True)
