"""The launches that compute a problem, and the base classes of the algorithms."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from convdispatch.backend import Algorithm, Array, Problem, Shape, ceil_div, memoize

from ._geometry import Geometry, fits_index32
from ._kernel import Program, get_value_dtype, load_module

WARP = 32
BLOCK_SIZE = 128

# A nominal large GPU. No device is queried, so sums have one order on every device.
MULTIPROCESSORS = 132
RESIDENT_THREADS = MULTIPROCESSORS * 256
INSTRUCTIONS_PER_SECOND = 2.5e13
BYTES_PER_SECOND = 2.5e12
LAUNCH_SECONDS = 5e-6

MAX_SPLIT_BYTES = 16 << 20

INT32 = np.dtype(np.int32)

#: A call's arrays by name: "a", "b", "bias", "out" and the scratch arrays.
type Buffers = dict[str, Any]
#: The shape and dtype of each scratch array, by name.
type Scratch = Mapping[str, tuple[Shape, np.dtype[Any]]]
#: Queues work on the current stream of the current device, whose id it is given.
type Step = Callable[[Buffers, int], None]


class Launch:
    """A `Step` that launches one kernel with at least `thread_count` threads.

    Its arguments are the buffers named in `arrays`, null for a missing one, and then `constants`.
    """

    def __init__(
        self,
        program: Program,
        function: str,
        thread_count: int,
        arrays: tuple[str, ...],
        *constants: object,
        block_size: int = BLOCK_SIZE,
    ) -> None:
        self.program, self.function = program, function
        self.arrays, self.constants = arrays, constants
        self.grid, self.block = (ceil_div(thread_count, block_size),), (block_size,)
        self._loaded: dict[int, Any] = {}

    def __call__(self, buffers: Buffers, device_id: int) -> None:
        kernel = self._loaded.get(device_id)
        if kernel is None:
            module = load_module(self.program, device_id)
            kernel = self._loaded[device_id] = module.get_function(self.function)
        kernel(self.grid, self.block, (*map(buffers.get, self.arrays), *self.constants))


@dataclass(frozen=True, eq=False)
class LaunchConfig:
    """The steps that compute a problem, their estimated time and their scratch arrays."""

    steps: tuple[Step, ...]
    seconds: float
    scratch: Scratch = field(default_factory=dict)

    @property
    def scratch_bytes(self) -> int:
        return sum(prod(shape) * dtype.itemsize for shape, dtype in self.scratch.values())

    def run(self, buffers: Buffers) -> None:
        import cupy

        for name, (shape, dtype) in self.scratch.items():
            buffers[name] = cupy.empty(shape, dtype)
        device_id = cupy.cuda.runtime.getDevice()
        for step in self.steps:
            step(buffers, device_id)


def make_clear_step(name: str, size_bytes: int) -> Step:
    def clear_buffer(buffers: Buffers, device_id: int) -> None:
        buffers[name].data.memset_async(0, size_bytes)

    return clear_buffer


def estimate_seconds(thread_count: int, instructions_per_thread: float) -> float:
    work = instructions_per_thread * max(thread_count, RESIDENT_THREADS)
    return LAUNCH_SECONDS + work / INSTRUCTIONS_PER_SECOND


@dataclass(frozen=True)
class Splits:
    """Split-K: the sums of `geometry`, of `terms` terms each, divided into ranges of `length`."""

    geometry: Geometry
    length: int
    terms: int

    @classmethod
    def choose(
        cls, geometry: Geometry, terms: int, *, target_count: int, min_length: int, max_length: int
    ) -> Splits:
        """About `target_count` ranges if memory allows, in multiples of `min_length`."""
        max_count = MAX_SPLIT_BYTES // (geometry.out_size * geometry.value_dtype.itemsize)
        length = min(ceil_div(terms, max(1, min(target_count, max_count))), max_length)
        return cls(geometry, ceil_div(length, min_length) * min_length, terms)

    @property
    def count(self) -> int:
        return ceil_div(self.terms, self.length)

    @property
    def argument(self) -> Array:
        return self.geometry.pack_structure(self.count, self.length, self.terms)

    @property
    def target(self) -> str:
        """The buffer that the first pass writes."""
        return "partials" if self.count > 1 else "out"

    @property
    def macros(self) -> dict[str, Any]:
        """Partial results are not rounded to a 16-bit element type."""
        is_wider = self.count > 1 and self.geometry.value_dtype != self.geometry.problem.dtype
        return {"RESULT": "Value"} if is_wider else {}

    def configure(self, launch: Launch, seconds: float) -> LaunchConfig:
        """The first pass `launch`, and the reduction of its partial results if it has any."""
        if self.count == 1:
            return LaunchConfig((launch,), seconds)
        geometry, size = self.geometry, self.geometry.out_size
        # Lanes share a sum only while there are too few sums to occupy the device.
        lanes = WARP if self.count >= WARP and size < RESIDENT_THREADS // 4 else 1
        reduction = Launch(
            Program("splits.cu", geometry.problem.dtype, geometry.index),
            "add_splits",
            size * lanes,
            ("partials", "out", "condition"),
            *map(geometry.index.type, (size, self.count)),
            np.int32(lanes),
        )
        scratch = {"partials": ((self.count, size), geometry.value_dtype)}
        return LaunchConfig((launch, reduction), seconds + LAUNCH_SECONDS, scratch)


class ConfiguredAlgorithm(Algorithm):
    """An algorithm that has one `LaunchConfig` for each problem."""

    native = frozenset({"bias", "channels_last", "padding_mode", "float16", "bfloat16"})

    @abstractmethod
    def configure(self, problem: Problem) -> LaunchConfig: ...

    def configure_fallback(self, problem: Problem) -> LaunchConfig:
        """A configuration that leaves the buffer "condition" to the algorithm that it follows."""
        return self.configure(problem)

    def handles(self, feature: str, problem: Problem) -> bool:
        # The core adds the padding's gradient to the inputs' gradient, before any 16-bit rounding.
        is_folded = problem.operation == "input_grad" and problem.padding_mode != "zeros"
        return feature in self.native and (not is_folded or feature in ("bias", "channels_last"))

    def cost(self, problem: Problem) -> float:
        return get_config(self, problem).seconds

    def scratch(self, problem: Problem) -> int:
        return get_config(self, problem).scratch_bytes

    def run(self, problem: Problem, a: Array, b: Any, out: Array, bias: Array | None) -> None:
        get_config(self, problem).run({"a": a, "b": b, "bias": bias, "out": out})


class TunedAlgorithm(ConfiguredAlgorithm):
    """One that is compiled for real floats, up to three axes and 32-bit indices only."""

    def refusal(self, problem: Problem) -> str | None:
        if get_value_dtype(problem.dtype).kind != "f":
            return f"it computes in float32 and float64, not {problem.dtype}"
        if (rank := len(Geometry(problem).axes)) > 3:
            return f"it supports at most 3 spatial axes, not {rank}"
        if not fits_index32(replace(problem, batch=1)):
            return "one sample or the kernel needs 64-bit indices"
        return None

    def scratch(self, problem: Problem) -> int:
        if fits_index32(problem):
            return super().scratch(problem)
        # Counting the operands makes the core slice a batch that 32 bits cannot index.
        return sum(map(prod, problem.shapes)) * problem.dtype.itemsize


@memoize(lambda config: 1024 * len(config.steps))
def get_config(algorithm: ConfiguredAlgorithm, problem: Problem) -> LaunchConfig:
    return algorithm.configure(problem)
