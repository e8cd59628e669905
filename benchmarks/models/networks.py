"""The models of the benchmark, with seeded random weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torchvision.models import get_model


class UNet(nn.Module):
    """Two convolutions with batch norm at each level, max pooling, and transposed convolutions."""

    def __init__(self, rank: int, in_channels: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        conv, norm, transposed, pool = (
            getattr(nn, f"{name}{rank}d")
            for name in ("Conv", "BatchNorm", "ConvTranspose", "MaxPool")
        )

        def make_block(inputs: int, outputs: int) -> nn.Sequential:
            layers = []
            for channels in (inputs, outputs):
                layers += conv(channels, outputs, 3, padding=1), norm(outputs), nn.ReLU(True)
            return nn.Sequential(*layers)

        levels = list(pairwise(reversed(widths)))
        self.encoders = nn.ModuleList(make_block(*p) for p in pairwise((in_channels, *widths)))
        self.upsamplers = nn.ModuleList(transposed(wide, narrow, 2, 2) for wide, narrow in levels)
        self.decoders = nn.ModuleList(make_block(2 * narrow, narrow) for _, narrow in levels)
        self.pool, self.head = pool(2), conv(widths[0], 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for encoder in self.encoders[:-1]:
            skips.append(encoder(x))
            x = self.pool(skips[-1])
        x = self.encoders[-1](x)
        for upsampler, decoder in zip(self.upsamplers, self.decoders, strict=True):
            x = decoder(torch.cat([skips.pop(), upsampler(x)], 1))
        return self.head(x)


@dataclass(frozen=True)
class Network:
    construct: Callable[[], nn.Module]
    sample_shape: tuple[int, ...] = (3, 224, 224)
    training_batch: int = 4

    def make_input(self, batch: int) -> Tensor:
        return torch.randn(batch, *self.sample_shape, generator=torch.Generator().manual_seed(1))

    def make_model(self) -> nn.Module:
        """The model in training mode, with batch norm statistics that fit its activations.

        With the initial statistics some models' activations vanish, and any result would pass.
        """
        torch.manual_seed(0)
        model = self.construct()
        norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        for norm in norms:
            norm.momentum = 1.0
        with torch.no_grad():
            model(self.make_input(2))
        for norm in norms:
            norm.momentum = 0.1
        return model


NETWORKS = {
    "resnet18": Network(partial(get_model, "resnet18")),
    "resnet50": Network(partial(get_model, "resnet50")),
    "vgg11": Network(partial(get_model, "vgg11", init_weights=False)),
    "densenet121": Network(partial(get_model, "densenet121")),
    "regnet_y_800mf": Network(partial(get_model, "regnet_y_800mf")),
    "mobilenet_v2": Network(partial(get_model, "mobilenet_v2")),
    "mobilenet_v3_large": Network(partial(get_model, "mobilenet_v3_large")),
    "efficientnet_b0": Network(partial(get_model, "efficientnet_b0")),
    # The default layer scale of 1e-6 would hide the blocks' results from the check.
    "convnext_tiny": Network(partial(get_model, "convnext_tiny", layer_scale=0.1)),
    "unet2d": Network(partial(UNet, 2, 3, (32, 64, 128, 256)), (3, 128, 128)),
    "unet3d": Network(partial(UNet, 3, 1, (16, 32, 64, 128)), (1, 32, 32, 32)),
}
