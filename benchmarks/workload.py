"""What a workload is: a named shape, its data, and our public call for each operation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

import convdispatch as cd

type Shape = tuple[int, ...]
type Arrays = dict[str, Any]

TRAINING_OPERATIONS = ("forward", "input_grad", "kernel_grad")


@dataclass(frozen=True)
class Workload(ABC):
    """One shape to measure. Each of its `operations` is one row of the scoreboard."""

    operations: ClassVar[tuple[str, ...]]

    family: str
    batch: int
    _: KW_ONLY
    dtype: str = "float32"
    #: "headline" workloads carry the targets; the others are "odd", "small" or "random".
    tier: str = "headline"

    @property
    @abstractmethod
    def name(self) -> str:
        """Spells out the shape, so that equal names mean equal work."""

    @property
    @abstractmethod
    def shapes(self) -> dict[str, Shape]:
        """The shape of each operand, by name."""

    @abstractmethod
    def make_call(self, operation: str, arrays: Arrays, **options: Any) -> partial[Any]:
        """Our public call, ready to time. `options` add to or replace the workload's own."""

    def make_arrays(self) -> Arrays:
        """Standard normal operands, the same in every run."""
        rng = np.random.default_rng(0)
        dtype = np.dtype(self.dtype)
        return {name: rng.standard_normal(shape, dtype) for name, shape in self.shapes.items()}

    def compute_exact(self, operation: str, arrays: Arrays, backend: str = "numpy") -> Any:
        """The result of `operation` in double precision."""
        arrays = {name: a.astype(np.promote_types(a.dtype, "f8")) for name, a in arrays.items()}
        return self.make_call(operation, arrays, backend=backend)()


@dataclass(frozen=True)
class Convolution(Workload):
    """A layer with the same odd kernel size, stride and tile count on every axis."""

    operations = (*TRAINING_OPERATIONS, "inference")

    in_channels: int
    out_channels: int
    size: Shape
    kernel: int
    _: KW_ONLY
    stride: int = 1
    groups: int = 1
    sharing: str = "shared"
    tiles: int = 1

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def padding(self) -> int:
        """Gives the size of "same", but evenly at any stride, which is all that PyTorch can do."""
        return 0 if self.sharing == "local" else self.kernel // 2

    @property
    def kernel_size(self) -> Shape:
        return (self.kernel,) * self.rank

    @property
    def output_size(self) -> Shape:
        return tuple((n + 2 * self.padding - self.kernel) // self.stride + 1 for n in self.size)

    @property
    def name(self) -> str:
        parts = {
            f"n{self.batch}": True,
            f"{self.in_channels}to{self.out_channels}": True,
            "x".join(map(str, self.size)): True,
            f"k{self.kernel}": True,
            f"s{self.stride}": self.stride > 1,
            f"g{self.groups}": self.groups > 1,
            f"tiled{self.tiles}": self.sharing == "tiled",
            "local": self.sharing == "local",
            self.dtype: self.dtype != "float32",
        }
        return "-".join(part for part, applies in parts.items() if applies)

    @property
    def shapes(self) -> dict[str, Shape]:
        one_kernel = (self.in_channels // self.groups, *self.kernel_size)
        per_output_channel = {
            "shared": one_kernel,
            "tiled": (*one_kernel, *(self.tiles,) * self.rank),
            "local": (*self.output_size, *one_kernel),
        }
        return {
            "x": (self.batch, self.in_channels, *self.size),
            "w": (self.out_channels, *per_output_channel[self.sharing]),
            "grad": (self.batch, self.out_channels, *self.output_size),
        }

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("sharing", "stride", "padding", "groups")}

    def make_call(self, operation: str, arrays: Arrays, **options: Any) -> partial[Any]:
        x, w, grad = arrays["x"], arrays["w"], arrays["grad"]
        options = self.options | options
        if operation == "input_grad":
            return partial(cd.conv_input_grad, grad, w, x.shape, **options)
        if operation == "kernel_grad":
            return partial(cd.conv_kernel_grad, grad, x, w.shape, **options)
        return partial(cd.conv, x, cd.prepare(w) if operation == "inference" else w, **options)


def get_relative_error(result: Any, exact: Any) -> float:
    """`norm(result - exact) / norm(exact)`, without BLAS, whose threads would go on spinning."""
    if result.shape != exact.shape:
        raise ValueError(f"a result has shape {result.shape}; it should have {exact.shape}")
    if (is_expected_nan := (exact != exact) & (result != result)).any():
        result, exact = result[~is_expected_nan], exact[~is_expected_nan]
    return (float((abs(result - exact) ** 2).sum()) / float((abs(exact) ** 2).sum())) ** 0.5


def get_algorithm_label(call: partial[Any]) -> str:
    """The backend and algorithm that `call` runs on, or "core" if it dispatches to none."""
    try:
        explanation = cd.explain(call.func, *call.args, **call.keywords)
    except TypeError:
        return "core"
    return f"{explanation.backend}/{explanation.algorithm}"


def force_algorithm(algorithm: str) -> dict[str, str]:
    """The options that force an algorithm, named as by `get_algorithm_label`."""
    return dict(zip(("backend", "algorithm"), algorithm.split("/"), strict=True))


def list_algorithms(*backends: str) -> list[str]:
    listed = [backend for backend in cd.list_backends() if backend.name in backends]
    return [f"{backend.name}/{name}" for backend in listed for name in backend.algorithms]
