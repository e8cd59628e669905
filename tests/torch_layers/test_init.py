"""Initialisers that know a layer's fan-in."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import convdispatch.torch as cdt


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("kaiming_normal_", {}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
        ("kaiming_uniform_", {"a": 2}),
        ("xavier_normal_", {"gain": 3}),
        ("xavier_uniform_", {}),
    ],
)
def test_every_kernel_is_drawn_as_pytorch_draws_a_shared_one(name, keywords):
    conv = nn.Conv2d(32, 96, 3, groups=2)
    torch.manual_seed(1)
    expected = getattr(nn.init, name)(conv.weight, **keywords).clone()
    initialize = getattr(cdt.init, name)
    for layer in (cdt.Conv.from_conv(conv), conv):
        generator = torch.Generator().manual_seed(1)
        assert_close(initialize(layer, generator=generator, **keywords), expected)
    for layer in (cdt.TiledConv.from_conv(conv, 3), cdt.LocallyConnected.from_conv(conv, 6)):
        nn.init.zeros_(layer.weight)
        assert initialize(layer, **keywords) is layer.weight
        assert_close(layer.weight.std(), expected.std(), rtol=0.03, atol=0)


def test_connections_give_each_output_channel_its_own_fan_in():
    weight = cdt.init.kaiming_normal_(cdt.Conv(4, 2, (5000,), connections=[[0, 1, 2, 3], [2]]))
    assert_close(weight.std((1, 2)), torch.tensor([0.01, 0.02]), rtol=0.03, atol=0)


def test_errors():
    with pytest.raises(TypeError, match="not its weight"):
        cdt.init.kaiming_normal_(cdt.Conv(1, 1, (1,)).weight)
    with pytest.raises(ValueError, match="lazy"):
        cdt.init.xavier_normal_(cdt.LazyLocallyConnected(1, 1))
    with pytest.raises(ValueError, match="mode is 'fan'"):
        cdt.init.kaiming_normal_(cdt.Conv(1, 1, (1,)), mode="fan")
