"""A kernel that is used many times, and keeps what algorithms pack it into."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._core.arrays import get_device, use_device_of
from .._core.problem import Array, Shape
from .._execution.weight_cache import PackedWeightCache


class PreparedKernel:
    """What `prepare` returns: a read-only copy of a kernel, as `array`, and its packed weights."""

    __module__ = "convdispatch"  # Pickles name it.

    def __init__(self, w: Array) -> None:
        with use_device_of(w):
            self.array = w.astype(w.dtype.newbyteorder("="), order="C")
        if get_device(w) == "cpu":
            self.array.flags.writeable = False
        self.weight_cache = PackedWeightCache()
        self._derived: dict[object, tuple[object, PreparedKernel]] = {}

    def derive(self, transform: Callable[..., Array], *arguments: object) -> PreparedKernel:
        """`transform(array, *arguments)` as a prepared kernel. The latest of each is kept."""
        entry = self._derived.get(transform)
        if entry is None or entry[0] != arguments:
            derived = PreparedKernel(transform(self.array, *arguments))
            entry = self._derived[transform] = arguments, derived
        return entry[1]

    @property
    def shape(self) -> Shape:
        return tuple(self.array.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.array, dtype=dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return PreparedKernel, (self.array,)

    def __repr__(self) -> str:
        return f"PreparedKernel(shape={self.shape}, dtype={self.dtype})"
