"""`convert`, and the subclasses of PyTorch's convolutions that it installs."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import fx, nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import convdispatch as cd
import convdispatch.torch as cdt

OPERATIONS = ("forward", "input_grad", "kernel_grad")

LAYERS = [
    (nn.Conv1d, (4, 6, 4), {"padding": "same", "dilation": 3}, (2, 4, 15)),
    (nn.Conv2d, (4, 6, 3), {"stride": 2, "padding": 1, "groups": 2}, (2, 4, 8, 9)),
    (nn.Conv2d, (4, 4, 3), {"padding": 2, "padding_mode": "reflect", "bias": False}, (4, 8, 9)),
    (nn.Conv3d, (2, 3, 2), {"padding": "valid"}, (2, 2, 4, 5, 6)),
    (nn.ConvTranspose1d, (4, 6, 3), {"dilation": 2, "output_padding": 1}, (2, 4, 7)),
    (nn.ConvTranspose2d, (4, 6, 3), {"stride": 2, "padding": 1, "groups": 2}, (2, 4, 5, 6)),
    (nn.ConvTranspose3d, (2, 3, 2), {"stride": 2}, (2, 3, 4, 2)),
]


def compute_derivatives(layer, x):
    x = x.clone().requires_grad_()
    y = layer(x)
    return y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])


@pytest.mark.parametrize(("layer_type", "sizes", "options", "shape"), LAYERS)
def test_every_split_of_the_operations_gives_pytorchs_results(
    layer_type, sizes, options, shape, route_operations, executed
):
    reference, x = layer_type(*sizes, **options), torch.randn(shape)
    layer = getattr(cdt, layer_type.__name__)(*sizes, **options)
    layer.load_state_dict(reference.state_dict())
    expected = compute_derivatives(reference, x)
    for count in range(4):
        for operations in itertools.combinations(OPERATIONS, count):
            route_operations(operations)
            executed.clear()
            assert_close(compute_derivatives(layer, x), expected, rtol=1e-4, atol=1e-4)
            assert sorted(executed) == sorted(operations)


@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize("kernel_size", [1, 3])
def test_results_and_gradients_have_pytorchs_layouts(channels, kernel_size, route_operations):
    route_operations(OPERATIONS)
    for formats in itertools.product([torch.contiguous_format, torch.channels_last], repeat=2):
        reference = nn.Conv2d(channels, 6, kernel_size).to(memory_format=formats[0])
        x = torch.randn(2, channels, 7, 7).to(memory_format=formats[1])
        y, _, weight_grad, _ = compute_derivatives(cdt.convert(copy.deepcopy(reference)), x)
        assert y.stride() == reference(x).stride()
        assert weight_grad.is_contiguous(memory_format=formats[0])


def test_higher_derivatives_and_transforms(route_operations):
    route_operations(["forward", "kernel_grad"])
    reference = nn.Conv1d(2, 2, 2).double()
    layer, x = cdt.convert(copy.deepcopy(reference)), torch.randn(2, 2, 4).double()

    def apply(x, weight):
        return torch.func.functional_call(layer, {"weight": weight}, x)

    inputs = x.requires_grad_(), layer.weight.detach().requires_grad_()
    assert torch.autograd.gradcheck(apply, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(apply, inputs)
    assert_close(torch.vmap(layer)(x), reference(x))


def make_model():
    return nn.Sequential(
        nn.Conv2d(3, 64, 3, padding=1),
        nn.BatchNorm2d(64),
        nn.SiLU(),
        nn.Conv2d(64, 64, 3, padding=1),
        nn.SiLU(),
        nn.ConvTranspose2d(64, 3, 2, stride=2),
    )


def test_a_converted_model_trains_to_the_same_loss_curve(executed):
    x, curves = torch.randn(4, 3, 32, 32), []
    target = nn.functional.interpolate(x, scale_factor=2)
    for model in (reference := make_model(), copy.deepcopy(reference)):
        optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.8)
        if model is not reference:
            assert cdt.convert(model) is model
        losses = []
        for _ in range(12):
            optimizer.zero_grad()
            (loss := nn.functional.mse_loss(model(x), target)).backward()
            optimizer.step()
            losses.append(loss.item())
        curves.append(losses)
    assert_close(curves[1], curves[0], rtol=1e-4, atol=0)
    assert curves[0][-1] < curves[0][0] / 2
    assert set(executed) == set(OPERATIONS)


def test_parameters_hooks_and_parametrizations_stay(route_operations, executed):
    route_operations(OPERATIONS)
    model, x, shapes = make_model().eval(), torch.randn(1, 3, 4, 4), []
    parametrizations.weight_norm(model[3])
    model[0].register_forward_hook(lambda module, inputs, y: shapes.append(y.shape))
    state, expected = model.state_dict(keep_vars=True), model(x)

    cdt.convert(cdt.convert(model))
    assert list(model.state_dict()) == list(state)
    assert all(value is state[name] for name, value in model.state_dict(keep_vars=True).items())
    assert_close(model(x), expected)
    assert (len(shapes), len(executed)) == (2, 3)
    parametrize.remove_parametrizations(model[3], "weight")
    assert type(model[3]) is cdt.Conv2d
    assert_close(model(x), expected)
    assert type(pickle.loads(pickle.dumps(model[5]))) is cdt.ConvTranspose2d


def test_edits_of_weights_and_attributes_take_effect(route_operations):
    route_operations(OPERATIONS)
    reference = nn.Conv2d(4, 4, 3)
    layer, x = cdt.convert(copy.deepcopy(reference)), torch.randn(1, 4, 8, 8)
    layer(x)
    for module in (layer, reference):
        module.weight.data.mul_(2)
        module.stride, module.padding = [2, 1], 1
    assert_close(layer(x), reference(x))


def test_unsupported_layers_and_dtypes_stay_with_pytorch(route_operations, executed):
    class Subclass(nn.Conv2d):
        pass

    route_operations(OPERATIONS)
    assert type(cdt.convert(Subclass(1, 1, 1))) is Subclass
    for dtype in (torch.bfloat16, torch.complex64):
        layer, x = cdt.Conv2d(2, 2, 3, dtype=dtype), torch.randn(1, 2, 5, 5, dtype=dtype)
        assert torch.equal(layer(x), torch.conv2d(x, layer.weight, layer.bias))
    layer = cdt.Conv2d(2, 2, 3)
    with torch.autocast("cpu"):
        assert layer(torch.randn(1, 2, 5, 5)).dtype == torch.bfloat16
    assert layer(torch.randn(0, 2, 5, 5)).shape == (0, 2, 3, 3)
    with pytest.raises(RuntimeError, match="to have 2 channels"):
        layer(torch.randn(1, 3, 5, 5))
    assert layer.to("meta")(torch.empty(1, 2, 5, 5, device="meta")).is_meta
    assert not executed


def test_the_cost_model_leaves_tiny_layers_to_pytorch(executed):
    compute_derivatives(cdt.Conv2d(2, 2, 3), torch.randn(1, 2, 5, 5))
    assert not executed


def test_a_named_backend_is_always_used(executed):
    reference, x = nn.Conv2d(2, 2, 3), torch.randn(1, 2, 5, 5)
    expected = compute_derivatives(reference, x)
    with cd.use_backend("scipy"):
        assert_close(compute_derivatives(cdt.convert(reference), x), expected)
    assert_close(compute_derivatives(cdt.convert(reference, backend="scipy"), x), expected)
    assert sorted(executed) == sorted(2 * OPERATIONS)
    with pytest.raises(cd.BackendError, match="absent"):
        cdt.Conv2d(2, 2, 3, backend="absent")(x)


def test_tracers_see_ordinary_convolutions(route_operations):
    route_operations(OPERATIONS)
    reference, x = make_model().eval(), torch.randn(1, 3, 4, 4)
    model, counts = cdt.convert(copy.deepcopy(reference)), []
    for module in (model, reference):
        with FlopCounterMode(display=False) as counter:
            module(x).sum().backward()
        counts.append(counter.get_flop_counts()["Global"])
    assert counts[0] == counts[1]
    for graph_module in (fx.symbolic_trace(model), torch.export.export(model, (x,)).module()):
        assert graph_module.code.count("conv2d(") + graph_module.code.count("conv2d.default(") == 2
        assert_close(graph_module(x), reference(x))
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), reference(x))
    nodes = torch.onnx.export(model, (x,), verbose=False).model_proto.graph.node
    assert [n.op_type for n in nodes if "Conv" in n.op_type] == ["Conv", "Conv", "ConvTranspose"]


@pytest.mark.parametrize(
    ("layer", "multiply_adds"),
    [
        (cdt.LocallyConnected(3, 4, 3, (8, 8)), 4 * 6 * 6 * 27),
        (cdt.TiledConv(3, 4, (3, 3), 2, padding=1), 4 * 8 * 8 * 27),
    ],
)
def test_local_and_tiled_layers_count_their_flops(layer, multiply_adds):
    with FlopCounterMode(display=False) as counter:
        layer(torch.randn(1, 3, 8, 8))
    assert counter.get_total_flops() == 2 * multiply_adds
