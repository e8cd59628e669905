"""The kernels that access the images in place, against the oracle and next to guard pages."""

import random
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import convdispatch as cd
from convdispatch.backend import ACCURACY_TOLERANCES, get_vector_bits
from convdispatch.conformance import oracle
from convdispatch_numba.convolution.executable import build_executable
from convdispatch_numba.hardware import get_lane_count
from convdispatch_numba.planning.depthwise import iter_depthwise_configs
from convdispatch_numba.planning.indirect import iter_indirect_configs
from convdispatch_numba.planning.pointwise import iter_pointwise_configs
from convdispatch_numba.planning.search import find_direct_config
from convdispatch_numba.planning.shifted_rows import iter_shifted_rows_configs
from tests.numba_backend.convolution.test_awkward_data import place_between_guard_pages

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="guard pages need mprotect")

FUNCTIONS = "conv", "conv_input_grad", "conv_kernel_grad"
SEED_COUNT = 6
LANES = get_lane_count(np.dtype(np.float32))
needs_masked_loads = pytest.mark.skipif(get_vector_bits() < 256, reason="it needs masked loads")


class Layer:
    """One operation's operands, its configuration from `search`, and the oracle's result."""

    def __init__(self, search, function, x_shape, w_shape, dtype=np.float32, **options):
        """`x_shape` has its channels first, whatever the layout."""
        rng, self.function, self.options = np.random.default_rng(0), function, options
        x, w = (rng.standard_normal(shape).astype(dtype) for shape in (x_shape, w_shape))
        if options.get("channels_last"):
            x = np.moveaxis(x, 1, -1).copy()
        y_shape = cd.explain(cd.conv, x, w, **options).problem.y_shape
        grad = rng.standard_normal(y_shape).astype(dtype)
        self.arguments = {
            "conv": (x, w),
            "conv_input_grad": (grad, w, x.shape),
            "conv_kernel_grad": (grad, x, w.shape),
        }[function]
        self.problem = cd.explain(getattr(cd, function), *self.arguments, **options).problem
        (self.config,) = search(self.problem)

    def compute_expected(self):
        return getattr(oracle, self.function)(*self.arguments, **self.options)

    def run(self, bias=None, is_at_end=True, thread_count=2, packing_layer=None):
        a, b = (place_between_guard_pages(array, is_at_end) for array in self.arguments[:2])
        out = place_between_guard_pages(np.full(self.problem.shapes[2], np.nan, a.dtype), is_at_end)
        if packing_layer:
            b = build_executable(packing_layer.config, True).pack(b)
        executable = build_executable(self.config.partition(thread_count), bool(packing_layer))
        assert executable.run(
            a, b, out, None if bias is None else place_between_guard_pages(bias, is_at_end)
        )
        return out


def assert_accurate(actual, expected):
    error = np.linalg.norm(actual - expected)
    assert error <= ACCURACY_TOLERANCES[actual.dtype] * np.linalg.norm(expected)


def check_layer(layer):
    expected, bias = layer.compute_expected(), None
    if layer.function != "conv_kernel_grad":
        axis = -1 if layer.problem.channels_last else 1
        bias = np.linspace(-1, 1, expected.shape[axis], dtype=layer.problem.dtype)
        expected = np.moveaxis(np.moveaxis(expected, axis, -1) + bias, -1, axis)
    actual = layer.run(bias)
    assert_accurate(actual, expected)
    packing_layer = None if bias is None else layer
    assert_array_equal(layer.run(bias, False, 64, packing_layer), actual)


def draw_geometry(draw, kernel_size, stride):
    """An image size and options, for any kernel on the leading axes."""
    leading = [draw.randint(1, 3) for _ in range(draw.choice([0, 1, 1, 1, 2]))]
    kernel_size, stride = (*leading, kernel_size), (*(draw.randint(1, 2) for _ in leading), stride)
    dilation = [draw.choice([1, 1, 3]) for _ in kernel_size]
    limit = (70, 20, 5)[len(leading)]
    size = [
        (k - 1) * d + draw.randint(1, limit) for k, d in zip(kernel_size, dilation, strict=True)
    ]
    padding = [(draw.randint(0, k // 2 + 1), draw.randint(0, k // 2)) for k in kernel_size]
    return size, kernel_size, {"stride": stride, "dilation": dilation, "padding": padding}


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (5, 2)])
def test_channels_last_depthwise_matches_the_oracle(function, taps, stride):
    for seed in range(SEED_COUNT):
        draw = random.Random(seed)
        size, kernel_size, options = draw_geometry(draw, taps, stride)
        if function != "conv_input_grad":
            options["padding_mode"] = draw.choice(["zeros", "zeros", "replicate", "circular"])
        channels = draw.choice([LANES, 2 * LANES + 3, 9 * LANES + 1])
        shapes = (draw.randint(1, 3), channels, *size), (channels, 1, *kernel_size)
        options |= {"groups": channels, "channels_last": True}
        check_layer(Layer(iter_depthwise_configs, function, *shapes, **options))


@needs_masked_loads
@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("stride", [1, 2])
def test_channels_first_depthwise_matches_the_oracle(function, stride):
    for seed in range(SEED_COUNT):
        draw = random.Random(seed)
        size, kernel_size, options = draw_geometry(draw, 3, stride)
        taps, dilation = draw.randint(1, 5), draw.randint(1, 2)
        options["stride"] += (stride,)
        options["dilation"].append(dilation)
        options["padding"].append((draw.randint(0, 3), draw.randint(0, 3)))
        channels, width = draw.randint(1, 3), (taps - 1) * dilation + draw.randint(1, 5 * LANES)
        shapes = (draw.randint(1, 2), channels, *size, width), (channels, 1, *kernel_size, taps)
        check_layer(Layer(iter_depthwise_configs, function, *shapes, groups=channels, **options))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_indirect_gemm_matches_the_oracle(function):
    for seed in range(2 * SEED_COUNT):
        draw = random.Random(seed)
        size, kernel_size, options = draw_geometry(draw, draw.randint(1, 3), draw.randint(1, 2))
        # The search declines more regions than these give.
        options["padding"][:-1] = [(1, 0)] * (len(size) - 1)
        options["dilation"][:-1] = [1] * (len(size) - 1)
        options["stride"] = (1,) * (len(size) - 2) + options["stride"][-2:]
        if seed % 4 == 0:
            kernel_size, options = (1,) * len(size), {"stride": draw.choice([1, 1, 2])}
        groups = draw.choice([1, 1, 2, 5])
        inputs, outputs = (
            draw.choice([1, 3, 35, 131]),
            draw.choice([LANES, 3 * LANES, 5 * LANES + 3]),
        )
        if function == "conv_input_grad":
            inputs, outputs = outputs, inputs
        shapes = (
            (draw.randint(1, 3), groups * inputs, *size),
            (groups * outputs, inputs, *kernel_size),
        )
        options |= {"groups": groups, "channels_last": True}
        check_layer(Layer(iter_indirect_configs, function, *shapes, **options))


@pytest.mark.parametrize("function", FUNCTIONS[:2])
@pytest.mark.parametrize(
    ("x_shape", "outputs", "groups"),
    [
        ((2, 3, 5, 7), 20, 1),
        ((1, 70, 25, 31), 14, 2),
        ((3, 8, 2 * LANES), 1, 1),
        ((5, 19, 1), 23, 1),
    ],
)
def test_channels_first_pointwise_matches_the_oracle(function, x_shape, outputs, groups):
    search = iter_indirect_configs if x_shape[2:] == (1,) else iter_pointwise_configs
    w_shape = outputs, x_shape[1] // groups, *(1 for _ in x_shape[2:])
    check_layer(Layer(search, function, x_shape, w_shape, groups=groups))


@needs_masked_loads
@pytest.mark.parametrize(("function", "stride"), [("conv", 1), ("conv", 2), ("conv_input_grad", 1)])
def test_shifted_rows_match_the_oracle(function, stride):
    for seed in range(SEED_COUNT):
        draw = random.Random(seed)
        kernel_size, dilation = ([draw.randint(1, limit) for _ in range(2)] for limit in (4, 2))
        size = draw.randint(7, 30), stride * LANES + draw.randint(7, 30)
        groups, inputs, outputs = draw.randint(1, 2), draw.randint(1, 4), draw.randint(4, 15)
        if function == "conv_input_grad":
            inputs, outputs = outputs, inputs
        shapes = (
            (draw.randint(1, 2), groups * inputs, *size),
            (groups * outputs, inputs, *kernel_size),
        )
        options = {
            "stride": (draw.randint(1, stride), stride),
            "padding": [(draw.randint(0, 3), draw.randint(0, 3)) for _ in size],
            "dilation": dilation,
            "groups": groups,
        }
        check_layer(Layer(iter_shifted_rows_configs, function, *shapes, **options))


#: A search, and the channels of `x`, the shape of `w` and the options of a layer that it takes.
LAYERS = {
    "depthwise": (iter_depthwise_configs, 19, (19, 1, 3, 3), {"groups": 19, "padding": 1}),
    "planar": (
        iter_depthwise_configs,
        5,
        (5, 1, 3, 3),
        {"groups": 5, "padding": 1, "channels_last": False},
    ),
    "grouped": (iter_indirect_configs, 32, (32, 16, 3, 3), {"groups": 2, "padding": 1}),
    "pointwise": (iter_indirect_configs, 16, (19, 16, 1, 1), {}),
}


def make_layer(name, function, batch, size, **changes):
    search, channels, w_shape, options = LAYERS[name]
    options = {"channels_last": True} | options | changes
    if name == "planar" and get_vector_bits() < 256:
        pytest.skip("it needs masked loads")
    return Layer(search, function, (batch, channels, *size), w_shape, **options)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("name", LAYERS)
def test_nan_reaches_only_the_results_that_depend_on_it(name, function):
    layer = make_layer(name, function, 2, (9, 11))
    image = layer.arguments[1 if function == "conv_kernel_grad" else 0]
    image.flat[[0, image.size // 2 - 1, image.size // 3]] = np.nan
    assert_array_equal(np.isnan(layer.run()), np.isnan(layer.compute_expected()))


@pytest.mark.parametrize("name", ["depthwise", "grouped", "pointwise"])
def test_packed_weights_serve_other_image_and_batch_sizes(name):
    small, large = make_layer(name, "conv", 1, (3, 4)), make_layer(name, "conv", 3, (17, 20))
    assert small.config.pack_key == large.config.pack_key is not None
    assert_accurate(large.run(packing_layer=small), large.compute_expected())


@pytest.mark.parametrize("name", LAYERS)
def test_a_kernel_gradient_over_many_positions_stays_accurate(name):
    layer = make_layer(name, "conv_kernel_grad", 2, (190, 200))
    arguments = (array.astype(np.float64) for array in layer.arguments[:2])
    expected = cd.conv_kernel_grad(*arguments, layer.arguments[2], backend="numpy", **layer.options)
    assert_accurate(layer.run(), expected)


@pytest.mark.parametrize("name", LAYERS)
def test_the_search_chooses_it_for_a_typical_layer(name):
    layer = make_layer(name, "conv", 1, (56, 56))
    assert type(find_direct_config(layer.problem)) is type(layer.config)


def test_float64_matches_the_oracle():
    check_layer(make_layer("depthwise", "conv", 2, (9, 11), dtype=np.float64))
    check_layer(make_layer("grouped", "conv", 2, (9, 11), dtype=np.float64))
    check_layer(make_layer("planar", "conv", 2, (9, 11), dtype=np.float64))
