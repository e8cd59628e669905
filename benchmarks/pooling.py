"""The workloads that are not convolutions: pooling and the bias gradient."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import convdispatch as cd

from .workload import Arrays, Shape, Workload


@dataclass(frozen=True)
class Pooling(Workload):
    """A layer with the same window, stride and padding on every axis."""

    operations = ("max_pool", "max_pool_grad", "avg_pool", "avg_pool_grad")

    channels: int
    size: Shape
    window: int
    stride: int
    padding: int = 0

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def name(self) -> str:
        size = "x".join(map(str, self.size))
        geometry = f"pool{self.window}-s{self.stride}-p{self.padding}"
        dtype = "" if self.dtype == "float32" else f"-{self.dtype}"
        return f"n{self.batch}-c{self.channels}-{size}-{geometry}{dtype}"

    @property
    def shapes(self) -> dict[str, Shape]:
        outputs = cd.output_size(self.size, self.window, stride=self.stride, padding=self.padding)
        planes = (self.batch, self.channels)
        return {"x": (*planes, *self.size), "grad": (*planes, *outputs)}

    def make_call(self, operation: str, arrays: Arrays, **options: Any) -> partial[Any]:
        x, grad = arrays["x"], arrays["grad"]
        operands = {"max_pool_grad": (grad, x), "avg_pool_grad": (grad, x.shape)}.get(
            operation, [x]
        )
        options = {"stride": self.stride, "padding": self.padding} | options
        return partial(getattr(cd, operation), *operands, (self.window,) * self.rank, **options)


@dataclass(frozen=True)
class IndexedPooling(Pooling):
    """The maximum's gradient from the indices that the forward pass returned, untimed."""

    operations = ("max_pool_grad",)

    @property
    def name(self) -> str:
        return f"{super().name}-indices"

    def make_call(self, operation: str, arrays: Arrays, **options: Any) -> partial[Any]:
        _, indices = super().make_call("max_pool", arrays, return_indices=True)()
        return super().make_call(operation, arrays, indices=indices, **options)


@dataclass(frozen=True)
class BiasGradient(Workload):
    """The sum of `grad` over the batch and the spatial axes."""

    operations = ("bias_grad",)

    channels: int
    size: Shape

    @property
    def name(self) -> str:
        return f"n{self.batch}-c{self.channels}-{'x'.join(map(str, self.size))}"

    @property
    def shapes(self) -> dict[str, Shape]:
        return {"grad": (self.batch, self.channels, *self.size)}

    def make_call(self, operation: str, arrays: Arrays, **options: Any) -> partial[Any]:
        return partial(cd.bias_grad, arrays["grad"], (self.channels,), **options)

    def compute_exact(self, operation: str, arrays: Arrays, backend: str = "numpy") -> Any:
        return arrays["grad"].sum((0, *range(2, 2 + len(self.size))), np.float64)
