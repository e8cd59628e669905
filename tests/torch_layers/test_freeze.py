"""`freeze`: tracing, folding, layouts and in-place operations."""

import copy
import math
import pickle
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import convdispatch as cd
import convdispatch.torch as cdt
from convdispatch.torch._freezing.activations import IN_PLACE_ACTIVATIONS


class Lambda(nn.Module):
    """`function(self, *inputs)`, with some layers for 4 channels to call."""

    def __init__(self, function):
        super().__init__()
        self.function, self.norm = function, make_norm(nn.BatchNorm2d, 4)
        self.conv, self.pointwise = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.scale = nn.Parameter(torch.randn(4, 1, 1))
        self.register_buffer("table", torch.randn(20))

    def forward(self, *inputs):
        return self.function(self, *inputs)


def make_norm(norm_type, channels):
    """A batch norm with scales of both signs, one of them zero."""
    norm = norm_type(channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        nn.init.normal_(tensor)
    nn.init.uniform_(norm.running_var, 0.5, 2)
    norm.weight.data[:3] = torch.tensor([-0.7, 0.0, 1.3])
    return norm


def check_frozen(model, example_shape=(1, 4, 6, 6), other_shape=(3, 4, 9, 8)):
    """Freeze `model`, compare it at two sizes, and return the frozen graph's code."""
    frozen = cdt.freeze(model, (torch.randn(example_shape),))
    for shape in (example_shape, other_shape, example_shape):
        x = torch.randn(shape)
        inputs = x.clone(), x.clone()
        with torch.no_grad():
            expected = model.eval()(inputs[0])
        assert_close(frozen(inputs[1]), expected, rtol=1e-4, atol=1e-5)
        assert_close(inputs[1], inputs[0])
    return frozen.graph_module.code


@pytest.fixture(params=["pytorch", "convdispatch"])
def either_route(request, route_operations):
    route_operations(["forward", "input_grad"] if request.param == "convdispatch" else [])


@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2, bias=False),
        lambda: nn.Conv2d(4, 6, (2, 3), padding="same"),
        lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="circular"),
        lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, output_padding=1, groups=2),
        lambda: cdt.Conv2d(4, 6, 3),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 6, 3)),
        lambda: cdt.TiledConv(4, 6, (3, 3), 2, padding_mode="symmetric", padding=1),
        lambda: cdt.ConvTranspose(4, 6, (3, 3), padding=1, padding_mode="reflect", bias=False),
    ],
)
def test_batch_norm_folds_into_the_preceding_layer(make_layer, either_route):
    model = nn.Sequential(make_layer(), nn.Dropout(), make_norm(nn.BatchNorm2d, 6), nn.ReLU())
    code = check_frozen(model)
    assert "batch_norm" not in code
    assert "relu" not in code


def test_activations_and_sums_run_in_place():
    code = check_frozen(Lambda(lambda m, x: functional.elu(m.conv(x) + x)))
    assert "combine_in_place" in code and "inplace = True" in code


@pytest.mark.parametrize(
    "activation",
    [
        *(nn.ReLU(True), nn.ReLU6(), nn.Hardsigmoid(), nn.Hardswish(), nn.Sigmoid(), nn.SiLU()),
        *(nn.GELU(), nn.GELU("tanh"), nn.Hardtanh(0, 5), nn.LeakyReLU()),
    ],
    ids=str,
)
def test_fused_activations_match_pytorch_over_the_whole_range(
    activation, route_operations, monkeypatch
):
    route_operations(["forward"])
    for name in IN_PLACE_ACTIVATIONS:  # The kernel has to apply it.
        monkeypatch.setitem(IN_PLACE_ACTIVATIONS, name, None)
    identity = nn.Conv2d(16, 16, 1, groups=16, bias=False)
    nn.init.ones_(identity.weight)
    x = torch.randn(4, 16, 64, 64) * torch.logspace(-3, 2.5, 64)
    x[0, 0, 0, :5] = torch.tensor([torch.nan, 1e30, -1e30, 88.5, -88.5])
    frozen = cdt.freeze(nn.Sequential(identity, activation), (x,))
    expected = activation(x.double()).float()
    assert_close(frozen(x), expected, rtol=1e-6, atol=5e-7, equal_nan=True)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(64, 64, 3, padding=1), (2, 64, 28, 28)),
        (nn.Conv2d(3, 20, 3, stride=2), (2, 3, 65, 65)),
        (nn.Conv2d(40, 44, 1), (2, 40, 14, 14)),
        (nn.Conv2d(2100, 24, 1), (1, 2100, 7, 7)),
        (nn.Conv2d(36, 36, 5, padding=2, groups=36), (2, 36, 28, 28)),
        (nn.ConvTranspose2d(32, 16, 4, stride=2), (2, 32, 14, 14)),
        (nn.Conv1d(16, 16, 65), (2, 16, 2000)),
        (nn.Linear(96, 200), (2, 50, 96)),
    ],
    ids=str,
)
def test_each_kind_of_kernel_applies_its_activation_once(layer, shape, route_operations):
    route_operations(["forward", "input_grad"])
    model, x = nn.Sequential(layer, nn.Hardswish()), torch.randn(shape)
    frozen = cdt.freeze(model, (x,))
    assert_close(frozen(x), model(x), rtol=1e-4, atol=1e-4)
    x.view(-1)[1000] = torch.nan  # A transform's guard then falls back to direct summation.
    assert_close(frozen(x), model(x), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    "pooling",
    [
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.MaxPool2d(2, return_indices=True),
        nn.AvgPool2d(3, (2, 1), 1, ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d(2, divisor_override=3),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d((1, None)),
    ],
    ids=str,
)
def test_pooling_matches_pytorch_at_small_and_large_sizes(pooling):
    check_frozen(nn.Sequential(nn.Conv2d(4, 16, 1), pooling), other_shape=(4, 4, 56, 57))


def test_other_ranks_and_linear_layers(either_route):
    signals = nn.Sequential(nn.Conv1d(4, 6, 3), make_norm(nn.BatchNorm1d, 6))
    assert "batch_norm" not in check_frozen(signals, (1, 4, 9), (2, 4, 30))
    check_frozen(signals[0], (4, 9), (4, 30))
    volumes = nn.Sequential(
        *(nn.Conv3d(1, 4, 2), make_norm(nn.BatchNorm3d, 4), nn.MaxPool3d(2, ceil_mode=True)),
        *(nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(4, 5), make_norm(nn.BatchNorm1d, 5)),
    )
    assert "batch_norm" not in check_frozen(volumes, (1, 1, 4, 4, 4), (2, 1, 5, 6, 7))


@pytest.mark.parametrize(
    ("function", "norm_count"),
    [
        (lambda m, x: m.pointwise(m.norm(x)), 0),
        (lambda m, x: m.pointwise(m.norm(x).relu_()), 0),
        (lambda m, x: m.norm((m.conv(x) * m.scale - 1) / 2 + m.scale), 0),
        (lambda m, x: m.norm(m.scale * m.conv(x).permute(0, 1, -1, 2)).relu_() + 1, 0),
        (lambda m, x: m.norm(m.conv(x[:, :, :4]).permute(0, 2, 1, 3)), 1),
        (lambda m, x: m.conv(m.norm(x)), 1),  # The shift must not reach the padding.
        (lambda m, x: m.conv(m.norm(x).relu()), 1),
        (lambda m, x: m.norm(y := m.conv(x)) + y, 1),
        (lambda m, x: m.pointwise(y := m.norm(x)) + y, 1),
        (lambda m, x: (y := m.norm(x), x.mul_(2), m.pointwise(y))[2], 1),
    ],
)
def test_batch_norm_folds_wherever_that_is_exact(function, norm_count, either_route):
    assert check_frozen(Lambda(function)).count("functional.batch_norm(") == norm_count


def write_slices(m, x):
    result = torch.zeros(4)
    result[:2] = m.conv(x).mean((0, 2, 3))[:2]
    result += 1
    return result


def mutate_through_view(m, x):
    y = m.conv(x)
    y.view(len(y), -1).mul_(2)
    return y


def mutate_alias(m, x):
    alias = y = m.conv(x)
    y += x
    return alias.sigmoid() + y


@pytest.mark.parametrize(
    "function",
    [
        write_slices,
        mutate_through_view,
        mutate_alias,
        lambda m, x: (x.relu() + x, functional.gelu(x)),
        lambda m, x: (y := m.conv(x), y[:, :2], functional.silu(y))[1:],
        lambda m, x: (y := m.conv(x)) * y.mean((2, 3), keepdim=True).sigmoid(),
        lambda m, x: m.conv(x[:1]) + x,  # Broadcasts only at the other batch size.
        lambda m, x: (y := m.conv(x)) + y.flip(2).transpose(0, 0),
        lambda m, x: m.conv(x).view(x.size(0), -1) / x.numel(),
        lambda m, x: m.conv(x).view(torch.int32).view(torch.float32),
        lambda m, x: (m.table[: x.shape[-1]].relu() + m.conv(x), m.table * 2),
        lambda m, x: functional.pad(m.conv(x), (0, math.ceil(x.shape[3] / 4), 0, 0)),
        lambda m, x: functional.interpolate(m.conv(x)[..., ::2], size=x.shape[2:]),
        lambda m, x: OrderedDict(y=functional.gelu(m.conv(x)), parts=x.chunk(2, 1), none=None),
        lambda m, x: cd.max_pool(cd.conv(m.conv(x), m.conv.weight), 2),
        lambda m, x: functional.conv2d(x, x[:1, :, :2, :2]),
    ],
)
def test_aliases_mutations_and_sizes_behave_as_in_the_model(function, either_route):
    check_frozen(Lambda(function))


@pytest.mark.parametrize("mutates_feature", [False, True])
def test_growing_concatenations_share_one_buffer(mutates_feature, either_route):
    def run_dense_block(m, x):
        features = [x, m.conv(x).relu_()]
        for layer in m.layers:
            features.append(layer(torch.cat(features, 1)))
            if mutates_feature:
                features[1].neg_()
        return features[-1]

    model = Lambda(run_dense_block)
    model.layers = nn.ModuleList(
        nn.Sequential(make_norm(nn.BatchNorm2d, n), nn.ReLU(), nn.Conv2d(n, 4, 1))
        for n in (8, 12, 16)
    )
    assert ("torch.cat" in check_frozen(model)) == mutates_feature


def test_reused_buffers_reach_no_output_and_no_other_thread(route_operations):
    class Residual(nn.Sequential):
        def forward(self, x):
            return functional.elu(super().forward(x) + x)

    route_operations(["forward"])
    blocks = [Residual(nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 1)) for _ in range(4)]
    model, images = nn.Sequential(*blocks), torch.randn(8, 1, 32, 24, 24)
    images = [x.contiguous(memory_format=torch.channels_last) for x in images]
    frozen = cdt.freeze(model, (images[0],))
    slots = [layer.slot for layer in frozen.graph_module.children()]
    assert set(slots[:-1]) == {0, 1, 2} and slots[-1] is None
    with torch.inference_mode():
        expected = list(map(model, images))
        assert_close(list(map(frozen, images)), expected)
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(frozen, images)), expected)


def test_arithmetic_on_sizes_needs_no_copy_of_the_model():
    def resize(m, x):
        batch, channels, height, width = x.shape
        assert isinstance(height, int) and x.dim() == 4
        return m.conv(x).reshape(batch, channels, -1)[..., : height * width // 2] + torch.ones(
            batch, 1, 1
        )

    assert "check_guard" not in check_frozen(Lambda(resize))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.conv(x) if x.shape[2] % 2 else m.pointwise(x),
        lambda m, x: sum(m.conv(x) * i for i in range(x.shape[0])),
        lambda m, x: torch.stack([m.conv(sample) for sample in x]),
    ],
)
def test_python_code_that_depends_on_sizes_is_right_at_other_sizes(function):
    check_frozen(Lambda(function))


def test_random_numbers_are_drawn_in_each_call():
    frozen = cdt.freeze(Lambda(lambda m, x: x + torch.randn(3)), (x := torch.zeros(3),))
    assert not torch.equal(frozen(x), frozen(x))


def keep_state(m, x):
    m.table = m.table + x.sum()
    return m.table


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: m.norm(x) if m.conv(x).sum() > 0 else x, "calls __bool__"),
        (lambda m, x: x * x.max().item(), "calls item"),
        (lambda m, x: torch.from_numpy(x.numpy()), "calls numpy"),
        (lambda m, x: x + m.table.add_(1)[0], "modifies a parameter or buffer"),
        (keep_state, "keeps state between calls, in table"),
        (lambda m, x: {x}, "returns a set"),
    ],
)
def test_an_untraceable_model_gets_a_clear_error_and_is_untouched(function, message):
    model, x = Lambda(function), torch.randn(2, 4, 5, 5)
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(
        cdt.TracingError, match=f"freeze cannot trace Lambda: it {message}.*convert"
    ):
        cdt.freeze(model, (x,))
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.training and type(model.conv) is nn.Conv2d and model.conv.weight.requires_grad


def add_residual(m, x):
    lhs, rhs = (m.norm(m.conv(x)) + x.view(x.shape)).chunk(2, 1)
    return functional.max_pool2d(
        cd.avg_pool(functional.gelu(lhs * rhs + m.table[: x.shape[3]]), 2), 2
    )


def test_the_frozen_model_is_an_independent_inference_only_copy(route_operations, executed):
    route_operations(["forward"])
    model = Lambda(add_residual)
    x = torch.randn(2, 4, 5, 5, requires_grad=True)
    frozen, expected = cdt.freeze(model, (x,)), model.eval()(x)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    for clone in (frozen.train(), copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
        assert_close(y := clone(x), expected)
        assert y.is_contiguous() and not y.requires_grad
    assert executed.count("forward") == 3


def test_other_dtypes_stay_with_pytorch(route_operations, executed):
    route_operations(["forward"])
    model = Lambda(lambda m, x: m.norm(m.conv(x))).bfloat16().eval()
    x = torch.randn(2, 4, 5, 5).bfloat16()
    assert_close(cdt.freeze(model, (x,))(x), model(x), rtol=0.03, atol=0.03)
    assert not executed


def test_inputs_are_checked():
    model, x = Lambda(lambda m, xs, scale: m.conv(xs["image"]) * scale), torch.randn(1, 4, 5, 5)
    frozen = cdt.freeze(model, ({"image": x}, 2))
    assert_close(frozen({"image": -x}, 2), model({"image": -x}, 2))
    for inputs in (({"image": x}, 3), ({"image": x[0]}, 2), ({"image": x.double()}, 2)):
        with pytest.raises(ValueError, match="was frozen for"):
            frozen(*inputs)
    with pytest.raises(TypeError, match=r"as in \(x,\)"):
        cdt.freeze(model, x)
