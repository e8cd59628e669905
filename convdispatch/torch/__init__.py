"""PyTorch models on convdispatch: `convert` and `freeze`, and layers of any rank and sharing.

>>> import torch
>>> layer = LocallyConnected(3, 8, (3, 3), input_size=(10, 10))
>>> layer(torch.zeros(4, 3, 10, 10)).shape
torch.Size([4, 8, 8, 8])

The functions need no import from here: `convdispatch.conv` and the others take tensors as they are.
"""

from . import init
from ._converted import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    convert,
)
from ._freezing import freeze
from ._freezing.model import FrozenModel
from ._freezing.tracing import TracingError
from ._layers import (
    Conv,
    ConvTranspose,
    InterpolatedConv,
    LazyLocallyConnected,
    LocallyConnected,
    TiledConv,
)

__all__ = [
    "Conv",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "FrozenModel",
    "InterpolatedConv",
    "LazyLocallyConnected",
    "LocallyConnected",
    "TiledConv",
    "TracingError",
    "convert",
    "freeze",
    "init",
]
