"""The epilogue: the bias that every kernel adds as it stores a result. A null `bias` is zero."""

from __future__ import annotations

from .jit import inlined
from .simd import Values, Vector, broadcast, get_address, load_first, zeros


@inlined
def load_bias(bias: Values, first_channel: int, channel_count: int) -> Vector:
    """A channel in each lane."""
    return load_first(bias + first_channel, channel_count) if get_address(bias) else zeros(bias)


@inlined
def broadcast_bias(bias: Values, channel: int) -> Vector:
    """One channel in every lane."""
    return broadcast(bias + channel) if get_address(bias) else zeros(bias)
