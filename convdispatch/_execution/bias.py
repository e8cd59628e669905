"""Adding a bias per channel, per tile or per location."""

from __future__ import annotations

from .._core.arrays import get_namespace
from .._core.partition import Region
from .._core.problem import Array


def add_bias(images: Array, bias: Array, region: Region, channels_last: bool) -> None:
    """Add `bias` in place to a batch that covers `region` of the result."""
    xp = get_namespace(images)
    if bias.ndim == 1:
        bias = bias.reshape(-1, *(1,) * len(region))
    for axis, positions in enumerate(region, start=1):
        period = bias.shape[axis]
        if positions.stop <= period:
            bias = bias[(slice(None),) * axis + (slice(positions.start, positions.stop),)]
        elif period > 1:
            bias = bias.take(xp.arange(positions.start, positions.stop) % period, axis=axis)
    images += xp.moveaxis(bias, 0, -1) if channels_last else bias
