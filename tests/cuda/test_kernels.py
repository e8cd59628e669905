"""Paths that small problems would not take by themselves: each variant, splits and wide indices."""

from dataclasses import replace

import numpy as np
import pytest

import convdispatch as cd
from benchmarks.table import WORKLOADS
from benchmarks.workload import get_algorithm_label
from convdispatch.conformance import Call, PoolingCall
from convdispatch.conformance._cases.pooling import FUNCTIONS as POOLING_FUNCTIONS
from convdispatch_cupy import _gemm, _geometry
from convdispatch_cupy._geometry import Divisor
from tests.cuda import variants
from tests.cuda.on_device import OnDevice

each_function = pytest.mark.parametrize("function", variants.FUNCTIONS)


@pytest.mark.parametrize(
    "variant", list(variants.iter_tuned_variants()), ids=lambda variant: variant.label
)
def test_each_tuned_variant(variant, uncached_patch):
    variant.select_tile(uncached_patch)
    variant.call(OnDevice("cupy", variant.algorithm))


@pytest.mark.parametrize(
    ("algorithm", "call"),
    [
        ("gemm", Call("conv", (1, 90, 5, 6), (3, 90, 3, 3), bias=(3,))),
        ("gemm", Call("conv_input_grad", (1, 3, 7, 8), (190, 3, 3, 3), {"stride": 2})),
        (
            "gemm",
            Call("conv_kernel_grad", (3, 2, 21, 23), (3, 2, 3, 3, 2, 3), {"sharing": "tiled"}),
        ),
        ("local", Call("conv_kernel_grad", (300, 2, 5), (3, 3, 2, 3), {"sharing": "local"})),
        ("local", Call("conv", (9, 70, 5), (3, 3, 70, 3), {"sharing": "local"}, bias=(3,))),
        ("depthwise", Call("conv_kernel_grad", (11, 2, 21, 23), (2, 1, 3, 3), {"groups": 2})),
        ("direct", Call("conv_kernel_grad", (3, 2, 31, 33), (1, 2, 2, 2), dtype="complex64")),
    ],
)
def test_split_sums(algorithm, call, launches):
    call(OnDevice("cupy", algorithm))
    assert launches[-1].function == "add_splits"


@pytest.mark.parametrize("algorithm", ["direct", "gemm", "depthwise"])
def test_flat_values_do_not_drift(algorithm):
    x, w = np.full((1, 1, 31, 31), 0.7, "f4"), np.full((1, 1, 31, 31), 1 / 961, "f4")
    exact = 961 * float(x.flat[0]) * float(w.flat[0])
    assert OnDevice("cupy", algorithm)(cd.conv, x, w).item() == pytest.approx(exact, rel=4e-6)


@each_function
@pytest.mark.parametrize("sharing", ["shared", "tiled"])
def test_wide_indices(function, sharing, uncached_patch, launches):
    uncached_patch.setattr(_geometry, "INDEX32_LIMIT", 1)
    w = (4, 3, 3, 2) if sharing == "shared" else (4, 3, 3, 2, 2, 3)
    options = {"sharing": sharing, "stride": 2, "dilation": (1, 3), "padding": 2, "groups": 2}
    Call(function, (3, 6, 41, 43), w, options)(OnDevice("cupy", None))
    assert {launch.program.index for launch in launches} == {variants.INDEX64}


@pytest.mark.parametrize("function", POOLING_FUNCTIONS)
@pytest.mark.parametrize("window", [(3, 2), (12, 13)])
def test_wide_indices_in_pooling(function, window, uncached_patch, launches):
    uncached_patch.setattr(_geometry, "INDEX32_LIMIT", 1)
    PoolingCall(function, (2, 3, 15, 16), window, {"stride": 2, "padding": 1})(
        OnDevice("cupy", None)
    )
    assert {launch.program.index for launch in launches} == {variants.INDEX64}


@pytest.mark.parametrize("data", ["normal", "ties", "many-nans", "minus-infinity"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_warp_agrees_on_the_argmax(data, channels_last):
    options = {"stride": 3, "padding": 4, "channels_last": channels_last}
    x = (2, 15, 16, 3) if channels_last else (2, 3, 15, 16)
    PoolingCall("max_pool_grad", x, (12, 13), options, data=data)(OnDevice("cupy", "pool"))


@each_function
def test_coordinates_past_32_bits(function):
    distance = 2**33
    x, w = np.array([[[2.0, 3.0]]]), np.array([[[5.0, 7.0]]])
    options = {"stride": distance, "padding": [(distance, distance)]}
    grad = np.array([[[1.0, 10.0, 100.0]]])
    arguments, expected = {
        "conv": ((x, w), [0, 31, 0]),
        "conv_input_grad": ((grad, w, x.shape), [50, 70]),
        "conv_kernel_grad": ((grad, x, w.shape), [20, 30]),
    }[function]
    result = OnDevice("cupy", None)(getattr(cd, function), *arguments, **options)
    assert result.ravel().tolist() == expected


def test_a_batch_past_32_bits_is_sliced_for_the_tuned_kernels():
    x, w = (
        np.broadcast_to(np.float32(1), shape) for shape in [(20000, 64, 56, 56), (64, 64, 3, 3)]
    )
    explanation = cd.explain(cd.conv, x, w, backend="cupy")
    assert explanation.algorithm in ("gemm", "winograd")
    assert _gemm.Gemm().scratch(explanation.problem) >= x.nbytes


def test_divisors_are_exact():
    rng = np.random.default_rng(0)
    for divisor in [*range(1, 70), 2**30 - 1, 2**30, *rng.integers(1, 2**30, 200).tolist()]:
        _, multiplier, shift = Divisor(divisor).get_fields()
        last = (2**31 - 1) // divisor * divisor
        for n in [0, divisor - 1, divisor, last - 1, last, 2**31 - 1]:
            assert ((n * multiplier >> 32) + n) % 2**32 >> shift == n // divisor
        assert multiplier < 2**32


@pytest.mark.parametrize(
    "workload", [each for each in WORKLOADS if each.tier == "headline"], ids=lambda each: each.name
)
def test_common_layers_get_tuned_kernels(workload):
    workload = replace(workload, batch=64)
    one = np.ones((), workload.dtype)
    arrays = {name: np.broadcast_to(one, shape) for name, shape in workload.shapes.items()}
    expected = {"grouped": "depthwise", "local": "local", "pooling": "pool"}.get(workload.family)
    alternatives = {"few-channels": "depthwise", "dense": "winograd", "large-kernel": "fft"}
    allowed = [expected or "gemm", alternatives.get(workload.family)]
    allowed += ["fft"] * (getattr(workload, "kernel", 0) > 11)
    for operation in set(workload.operations) - {"inference", "bias_grad"}:
        chosen = get_algorithm_label(workload.make_call(operation, arrays, backend="cupy"))
        assert chosen.removeprefix("cupy/") in allowed, operation
