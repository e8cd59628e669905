"""Executables: what a configuration is built into, to run on any arrays of the problem's shapes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, cast

import numpy as np

from convdispatch.backend import Array, get_num_threads, import_atomically, memoize

from ..hardware import CYCLES_PER_SECOND
from ..planning.config import Config
from ..planning.cost_model import NOMINAL_THREADS, RATES
from ..planning.search import find_fallback_config
from ..runtime.addresses import OUT, A, B
from ..runtime.memory import get_shared_memory
from ..runtime.program import Schedule
from .offsets import get_image_strides, get_weight_strides


class PackedWeights(NamedTuple):
    """A kernel, and the shared memory that an executable has packed it into."""

    w: Array
    shared: Array


class Executable(ABC):
    """If it `is_packed`, `run` takes the result of `pack` as its `b`."""

    def __init__(self, config: Config, is_packed: bool) -> None:
        self.descriptor, self.problem = config.descriptor, config.descriptor.problem

    @property
    def nbytes(self) -> int:
        return 0

    @abstractmethod
    def run(self, a: Array, b: Array, out: Array, bias: Array | None) -> bool:
        """Fill `out`, or return False if the operands' values need the fallback configuration."""

    def pack(self, w: Array) -> Any:
        return w

    def find_fallback_config(self) -> Config:
        return find_fallback_config(self.problem)


class ScheduledExecutable(Executable):
    """An executable that is one `schedule`. Its programs always add a bias, which may be zero.

    Attributes:
        shared_size: The elements of shared memory that the schedule needs.
    """

    shared_size = 0

    def __init__(self, config: Config, is_packed: bool) -> None:
        super().__init__(config, is_packed)
        descriptor, problem = self.descriptor, self.problem
        self.axes, self.lane_count = descriptor.axes, descriptor.lane_count
        cycles = (config.estimated_cycles - RATES.call) * NOMINAL_THREADS
        storage = dict(zip((A, B, OUT), problem.storage_dtypes, strict=False))
        storage |= {OUT: problem.activation} if problem.activation else {}
        self.schedule = Schedule(problem.dtype, cycles / CYCLES_PER_SECOND, storage)

        x_strides, y_strides = (
            get_image_strides(shape, problem.channels_last)
            for shape in (problem.x_shape, problem.y_shape)
        )
        self.src_strides, self.dst_strides = (
            (y_strides, x_strides) if descriptor.is_transposed else (x_strides, y_strides)
        )
        self.weight_strides = get_weight_strides(descriptor)
        self._zero_bias = np.zeros(problem.groups * descriptor.dst_channels, problem.dtype)

    @property
    def nbytes(self) -> int:
        return self.schedule.nbytes + self._zero_bias.nbytes

    def run(self, a: Array, b: Any, out: Array, bias: Array | None) -> bool:
        if isinstance(b, PackedWeights):
            b, shared = b
        else:
            shared = get_shared_memory(self.shared_size * self.problem.dtype.itemsize)
        return self.schedule.run(a, b, out, self._zero_bias if bias is None else bias, shared)


def build_executable(config: Config, is_packed: bool, thread_count: int = 1) -> Executable:
    module, _, name = config.executable.partition(":")
    executable_type = getattr(import_atomically(f"{__name__.partition('.')[0]}.{module}"), name)
    config = config.with_packed_weights if is_packed else config
    config = config.partition(thread_count) if thread_count > NOMINAL_THREADS else config
    return cast(Executable, executable_type(config, is_packed))


_get_cached_executable = memoize(lambda executable: executable.nbytes)(build_executable)


def get_executable(config: Config, is_packed: bool, *, is_cached: bool = True) -> Executable:
    """The executable for the current thread count."""
    build = _get_cached_executable if is_cached else build_executable
    return build(config, is_packed, max(get_num_threads(), NOMINAL_THREADS))


def run_config(
    config: Config, a: Array, b: Any, out: Array, bias: Array | None, *, is_cached: bool = True
) -> None:
    """Run `config`, and then its fallback if the operands' values require that."""
    is_packed = isinstance(b, PackedWeights)
    executable = get_executable(config, is_packed, is_cached=is_cached)
    if not executable.run(a, b, out, bias):
        fallback = executable.find_fallback_config()
        run_config(fallback, a, b.w if is_packed else b, out, bias, is_cached=is_cached)
