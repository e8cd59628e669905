"""The layers for PyTorch."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.data import DataLoader

import convdispatch as cd
import convdispatch.torch as cdt


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_conv_matches_pytorch_in_initialization_and_result(rank):
    options = {"stride": 2, "padding": 1, "groups": 2, "padding_mode": "circular"}
    layer = cdt.Conv(4, 6, (3,) * rank, **options)
    torch.manual_seed(0)
    reference = getattr(nn, f"Conv{rank}d")(4, 6, 3, **options)
    assert_close(layer.state_dict(), reference.state_dict())
    x = torch.randn(2, 4, *(5,) * rank)
    assert_close(layer(x), reference(x))


def test_four_axes():
    assert cdt.Conv(1, 2, (2,) * 4)(torch.ones(1, 1, 3, 3, 3, 4)).shape == (1, 2, 2, 2, 2, 3)


def test_locally_connected_is_unfold_and_einsum():
    layer, x = cdt.LocallyConnected(2, 3, 3, (6, 7), stride=2, padding=1), torch.randn(4, 2, 6, 7)
    patches = functional.unfold(x, 3, stride=2, padding=1)
    expected = torch.einsum("nkp,opk->nop", patches, layer.weight.reshape(3, 12, 18))
    assert_close(layer(x), expected.reshape(4, 3, 3, 4) + layer.bias)


def test_an_interpolated_layer_blends_its_nodes():
    layer, x = cdt.InterpolatedConv(2, 3, 3, (2,)), torch.randn(4, 2, 9)
    first, last = (functional.conv1d(x, w, layer.bias) for w in layer.weight.unbind(-1))
    assert_close(layer(x), torch.lerp(first, last, torch.linspace(0, 1, 7)))
    layer.nodes = [[2, 4]]
    assert_close(layer(x), torch.lerp(first, last, torch.tensor([0, 0, 0, 0.5, 1, 1, 1])))
    with pytest.raises(ValueError, match="grid of"):
        layer.nodes = [[1, 2, 3]]


def test_tiles_interleave():
    layer, x = cdt.TiledConv(2, 3, (3,), 2), torch.randn(4, 2, 9)
    for tile in range(2):
        expected = functional.conv1d(x, layer.weight[..., tile], layer.bias[:, tile])
        assert_close(layer(x)[..., tile::2], expected[..., tile::2])


@pytest.mark.parametrize(
    ("make_layer", "shape"),
    [
        (lambda: cdt.Conv(2, 3, (3, 3)), (3,)),
        (lambda: cdt.Conv(2, 3, (3, 3), bias="location", input_size=(6, 7)), (3, 4, 5)),
        (lambda: cdt.Conv(2, 3, (3, 3), bias=False), None),
        (lambda: cdt.TiledConv(2, 3, 3, (2, 3)), (3, 2, 3)),
        (lambda: cdt.TiledConv(2, 3, 3, (2, 3), bias="channel"), (3,)),
        (lambda: cdt.TiledConv(2, 3, 3, 2, bias="location", input_size=(6, 7)), (3, 4, 5)),
        (lambda: cdt.InterpolatedConv(2, 3, 3, (2, 3)), (3,)),
        (lambda: cdt.LocallyConnected(2, 3, 3, (6, 7)), (3, 4, 5)),
        (lambda: cdt.LocallyConnected(2, 3, 3, (6, 7), bias="channel"), (3,)),
    ],
)
def test_each_bias_sharing_trains_saves_and_loads(make_layer, shape):
    layer, x = make_layer(), torch.randn(2, 2, 6, 7)
    layer(x).sum().backward()
    if shape is None:
        assert list(layer.state_dict()) == ["weight"]
    else:
        assert layer.bias.shape == shape
        assert layer.bias.grad.sum() == 2 * 3 * 4 * 5

    file, other = io.BytesIO(), make_layer()
    torch.save(layer.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for clone in (other, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(clone(x), layer(x))


def test_initial_weights_follow_the_fan_in():
    for layer in (cdt.TiledConv(4, 8, (2, 2), 5), cdt.LocallyConnected(4, 8, 2, (6, 6))):
        assert all(0.24 < parameter.abs().max() <= 0.25 for parameter in layer.parameters())
    sparse = cdt.Conv(4, 2, (100,), connections=[[0, 1, 2, 3], [2]])
    assert_close(sparse.weight.abs().amax((1, 2)), torch.tensor([0.05, 0.1]), rtol=0.02, atol=0)


def test_device_and_dtype():
    layer = nn.utils.skip_init(cdt.LocallyConnected, 1, 2, 2, (4,), dtype=torch.float64)
    layer.reset_parameters()
    assert layer(torch.ones(1, 1, 4)).dtype == torch.float64


@pytest.mark.parametrize(
    ("make_layer", "error", "message"),
    [
        (lambda: cdt.Conv(2, 3, 3), ValueError, r"as in \(3, 3\)"),
        (lambda: cdt.Conv(3, 4, (3,), groups=2), ValueError, "multiples of groups"),
        (lambda: cdt.Conv(2, 3, (3,), strides=2), TypeError, "no option strides"),
        (lambda: cdt.Conv(2, 3, (3,), padding="some"), ValueError, "padding is 'some'"),
        (lambda: cdt.Conv(2, 3, (3,), bias="tile"), ValueError, "only TiledConv"),
        (lambda: cdt.Conv(2, 3, (3,), bias="location"), ValueError, "input_size"),
        (lambda: cdt.Conv(3, 1, (3,), connections=[[0, 1]]), ValueError, "connections covers"),
        (lambda: cdt.TiledConv(2, 3, (3, 3), (2,)), ValueError, "tiles is"),
        (lambda: cdt.LocallyConnected(2, 3, 5, (4, 4)), ValueError, "wider than"),
        (
            lambda: cdt.LocallyConnected(1, 1, 2, (4,))(torch.ones(1, 5)),
            ValueError,
            r"input_size=\(4,\)",
        ),
    ],
)
def test_errors(make_layer, error, message):
    with pytest.raises(error, match=message):
        make_layer()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stride", (1, 1)),
        ("padding", (2, 0)),
        ("padding", "same"),
        ("dilation", (2, 1)),
        ("padding_mode", "reflect"),
        ("channels_last", True),
        ("connections", [[0, 1], [1], [0], [0, 1]]),
    ],
)
@pytest.mark.parametrize("make_layer", [cdt.Conv, partial(cdt.TiledConv, tiles=2)])
def test_assigning_an_option_takes_effect(make_layer, name, value):
    options = {"stride": 2, "padding": 1}
    layer = make_layer(2, 4, (3, 3), **options)
    reference = make_layer(2, 4, (3, 3), **options | {name: value})
    reference.load_state_dict(layer.state_dict())
    x = torch.randn(3, 2, 9, 2) if name == "channels_last" else torch.randn(3, 2, 9, 9)
    setattr(layer, name, value)
    assert getattr(layer, name) == value
    assert repr(layer) == repr(reference)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), reference(x))


def test_sizes_follow_assigned_options():
    layer = cdt.Conv(2, 4, (3, 3), input_size=(9, 9))
    layer.stride, layer.groups = 2, 2
    assert (layer.stride, layer.output_size, layer.in_channels) == ((2, 2), (4, 4), 4)
    x = torch.randn(4, 9, 9)
    assert_close(layer(x), functional.conv2d(x, layer.weight, layer.bias, stride=2, groups=2))
    layer.backend = "no such backend"
    with pytest.raises(cd.BackendError, match="no such backend"):
        layer(x)


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("stride", 0, ValueError, "at least 1"),
        ("stride", 1.5, TypeError, "stride takes integers"),
        ("stride", 2, ValueError, r"LocallyConnected.stride to 2.*\(4, 4\) positions"),
        ("dilation", (1, 1, 1), ValueError, "one per spatial axis"),
        ("padding_mode", "some", ValueError, "padding_mode is 'some'"),
        ("groups", 2, ValueError, "divisor"),
        ("backend", 3, TypeError, "backend"),
        ("algorithm", 3, TypeError, "algorithm"),
    ],
)
def test_an_invalid_assignment_changes_nothing(name, value, error, message):
    layer = cdt.LocallyConnected(2, 3, 3, (6, 6))
    description = repr(layer)
    with pytest.raises(error, match=message):
        setattr(layer, name, value)
    assert repr(layer) == description


def test_a_wrong_image_size_names_input_size():
    layer = cdt.Conv(2, 3, (3, 3), bias="location", input_size=(6, 6), channels_last=True)
    with pytest.raises(ValueError, match=r"spatial size is \(7, 6\).*input_size=\(6, 6\)"):
        layer(torch.ones(1, 7, 6, 2))
    with pytest.raises(ValueError, match="3 channels"):
        layer(torch.ones(1, 6, 6, 3))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_conv_transpose_matches_pytorch(rank):
    options = {"stride": 3, "padding": 1, "output_padding": 1, "groups": 2}
    layer = cdt.ConvTranspose(4, 6, (3,) * rank, **options)
    torch.manual_seed(0)
    reference = getattr(nn, f"ConvTranspose{rank}d")(4, 6, 3, **options)
    assert_close(layer.state_dict(), reference.state_dict())
    x = torch.randn(2, 4, *(4,) * rank)
    assert_close(layer(x), reference(x))
    for size in ((12,) * rank, (2, 6, *(10,) * rank)):
        assert_close(layer(x, output_size=size), reference(x, output_size=size))
    assert_close(cdt.ConvTranspose.from_conv(reference)(x), reference(x))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "from_conv",
    [
        cdt.Conv.from_conv,
        partial(cdt.TiledConv.from_conv, tiles=(2, 3)),
        partial(cdt.InterpolatedConv.from_conv, grid=(2, 3)),
        partial(cdt.LocallyConnected.from_conv, input_size=(9, 8)),
        partial(cdt.LocallyConnected.from_conv, input_size=(9, 8), bias="channel"),
    ],
)
def test_from_conv_computes_the_same_with_its_own_weights(from_conv, bias):
    conv = nn.Conv2d(4, 6, (3, 2), 2, 1, groups=2, bias=bias, padding_mode="reflect").double()
    x = torch.randn(2, 4, 9, 8, dtype=torch.float64)
    layers, expected = [from_conv(conv), from_conv(cdt.Conv.from_conv(conv))], conv(x)
    nn.init.zeros_(conv.weight)
    for layer in layers:
        assert_close(layer(x), expected)
    with pytest.raises(TypeError, match="conv is a ConvTranspose2d"):
        from_conv(nn.ConvTranspose2d(1, 1, 1))


@pytest.mark.parametrize(
    ("kernel_size", "shape", "channels_last"),
    [(3, (5, 2, 6, 7), False), ((3, 3), (2, 6, 7), False), (3, (5, 6, 7, 2), True)],
)
def test_a_lazy_layer_becomes_locally_connected(kernel_size, shape, channels_last):
    make_layer = partial(cdt.LazyLocallyConnected, 4, kernel_size, channels_last=channels_last)
    layer, restored, x = make_layer(), make_layer(), torch.randn(shape)
    layer.stride = restored.stride = 2
    assert "LazyLocallyConnected(0, 4" in repr(layer)
    torch.manual_seed(0)
    y = layer(x)
    torch.manual_seed(0)
    reference = cdt.LocallyConnected(2, 4, 3, (6, 7), stride=2, channels_last=channels_last)
    assert repr(layer) == repr(reference)
    assert torch.equal(y, reference(x))
    restored.load_state_dict(layer.state_dict())
    assert torch.equal(restored(x), y)


class Features:
    """A data set whose items are large enough for the threaded kernels."""

    def __init__(self):
        self.images, self.w = torch.randn(4, 32, 48, 48), cd.prepare(torch.randn(32, 32, 3, 3))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return cd.conv(self.images[index], self.w)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_data_loader_workers_after_use_in_the_parent(start_method):
    features = Features()
    expected = torch.stack([features[i] for i in range(4)])
    workers = 2 if start_method == "fork" else 1
    loader = DataLoader(
        features, 2, num_workers=workers, multiprocessing_context=start_method, timeout=120
    )
    assert_close(torch.cat(list(loader)), expected)
