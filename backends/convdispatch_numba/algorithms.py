"""The convolution algorithms, as the dispatcher sees them. Kernels are imported only to run one."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from math import inf, prod
from typing import Any, cast

from convdispatch.backend import (
    Algorithm,
    Array,
    NativeFeature,
    Problem,
    ceil_div,
    import_atomically,
)

from .hardware import CYCLES_PER_SECOND, get_lane_count
from .planning.config import Config
from .planning.cost_model import NOMINAL_THREADS, RATES
from .planning.decomposed import split_kernel
from .planning.descriptor import ConvDescriptor
from .planning.polyphase import has_many_phases
from .planning.search import find_config, find_direct_config
from .planning.separable import specialize_for_kernel
from .planning.transform_tiling import TransformName, find_transformable_axes

#: Smaller problems do not repay the import and the compilation.
_MIN_MULTIPLY_ADDS = 200_000
_MAX_PADDING_RATIO, _MAX_PADDING_WORK = 1000, 1e11
_MAX_TRANSFORMED_KERNELS = 64
#: A direct configuration that skips its padding may do this share of the multiply-adds.
_PRUNE_RATIO = 0.85


@cache
def _import_executable() -> Any:
    return import_atomically(f"{__package__}.convolution.executable")


class _Convolution(Algorithm):
    native = frozenset(
        {"bias", "channels_last", "padding_mode", "kernel_channels_last", "storage_dtypes"}
    )
    transform: TransformName | None

    def handles(self, feature: str, problem: Problem) -> bool:
        if problem.operation == "input_grad" and feature in ("padding_mode", "bias"):
            # Folding padding back would have tasks write to each other's blocks. A local layer's
            # input gradient is summed in place, so it has no final store to add a bias to.
            return feature == "bias" and problem.sharing != "local"
        if feature == "activation":  # It is a conversion as results are stored.
            is_scheduled = self.transform != "fft" and problem.dtype.char == "f"
            return is_scheduled and self.handles("storage_dtypes", problem)
        if feature in ("kernel_channels_last", "storage_dtypes"):
            # The fallback has to support it too, which a split kernel does not.
            is_supported = self._find_config(problem).supports(cast(NativeFeature, feature))
            return is_supported and not split_kernel(problem)
        return feature in self.native

    def refusal(self, problem: Problem) -> str | None:
        if problem.dtype.char not in "fd":
            return f"it computes in float32 and float64, not {problem.dtype}"
        if problem.operation == "input_grad" and problem.sharing != "local":
            # Every input sums all taps of its phase, even those that meet no output.
            ratio = prod(a.input_size / (a.output_size * a.stride) for a in problem.axes)
            if ratio > _MAX_PADDING_RATIO and ratio * problem.multiply_adds > _MAX_PADDING_WORK:
                return f"it would multiply {ratio:,.0f} times as much zero padding as gradient"
        return None

    def cost(self, problem: Problem) -> float:
        is_slow_to_plan = problem.sharing != "local" and has_many_phases(problem)
        if problem.multiply_adds < _MIN_MULTIPLY_ADDS or is_slow_to_plan:
            return inf
        return self._find_config(problem).estimated_cycles / CYCLES_PER_SECOND

    def scratch(self, problem: Problem) -> int:
        return self._find_config(problem).scratch_bytes

    def run(self, problem: Problem, a: Array, b: Array, out: Array, bias: Array | None) -> None:
        config = self._find_config(problem)
        if specialized := specialize_for_kernel(config, getattr(b, "w", b), bias is not None):
            config, b = specialized
        _import_executable().run_config(config, a, b, out, bias)

    def pack(self, problem: Problem, w: Array) -> Any:
        return _import_executable().get_executable(self._find_config(problem), True).pack(w)

    def pack_key(self, problem: Problem) -> Hashable:
        key = self._find_config(problem).with_packed_weights.pack_key
        return key, problem.sharing, problem.kernel_channels_last

    def _find_config(self, problem: Problem) -> Config:
        return find_config(problem, self.transform) or find_direct_config(problem)


class Direct(_Convolution):
    name, transform = "direct", None
    native = _Convolution.native | {"zero_weights", "exact_sums"}

    def cost(self, problem: Problem) -> float:
        """A closed form, where that already shows that Winograd is faster."""
        lane_count = get_lane_count(problem.dtype)
        if min(problem.group_inputs, problem.group_outputs) >= 4 * lane_count:
            cycles = problem.multiply_adds / lane_count * RATES.multiply_add / NOMINAL_THREADS
            seconds, winograd = cycles / CYCLES_PER_SECOND, Winograd()
            if not winograd.refusal(problem) and winograd.cost(problem) < _PRUNE_RATIO * seconds:
                return seconds
        return super().cost(problem)


class _Transformed(_Convolution):
    min_taps = 0

    def cost(self, problem: Problem) -> float:
        return super().cost(problem) if self._is_competitive(problem) else inf

    def _is_competitive(self, problem: Problem) -> bool:
        """It never wins with fewer taps per phase, so the search is not worth its time."""
        taps = (ceil_div(axis.kernel_size, axis.stride * axis.period) for axis in problem.axes)
        return prod(taps) >= self.min_taps

    def refusal(self, problem: Problem) -> str | None:
        if reason := super().refusal(problem):
            return reason
        has_many_kernels = prod(problem.periods) > _MAX_TRANSFORMED_KERNELS
        if problem.sharing == "local" or has_many_kernels or has_many_phases(problem):
            return "too few outputs share each kernel to repay transforming it"
        if not find_transformable_axes(ConvDescriptor.from_problem(problem).axes):
            return "outputs that share a kernel have no inputs in common"
        is_large = problem.multiply_adds >= _MIN_MULTIPLY_ADDS
        if is_large and self._is_competitive(problem) and not find_config(problem, self.transform):
            return (
                f"one tile of {problem.group_inputs} by {problem.group_outputs} channels and "
                f"{problem.kernel_size} taps exceeds the scratch limit"
            )
        return None


class Winograd(_Transformed):
    name = "winograd"
    transform = "winograd"


class Fft(_Transformed):
    name = "fft"
    transform = "fft"
    min_taps = 20
