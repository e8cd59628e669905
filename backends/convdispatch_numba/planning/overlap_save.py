"""Overlap-save: on the compiled tile FFT for filters, and on `scipy.fft` for any shared kernel."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from math import prod

from convdispatch.backend import (
    FftCosts,
    NativeFeature,
    OverlapSavePlan,
    Problem,
    ceil_div,
    plan_overlap_save,
)

from ..hardware import CYCLES_PER_SECOND
from .config import Config
from .cost_model import NOMINAL_THREADS
from .descriptor import ConvDescriptor
from .stencil import is_filter

#: It never wins with fewer taps for each position that a stride skips.
_MIN_TAPS = 64
_SCIPY_COSTS = FftCosts(
    level=1.7e-10,
    copy=8e-10,
    product=5e-10,
    matrix_product=1.2e-10,
    matrix=2e-7,
    task=2.5e-4,
    task_bytes=2**20,
    cache_bytes=2**20,
    thread_count=NOMINAL_THREADS,
)
_TILE_COSTS = _SCIPY_COSTS._replace(
    level=4.5e-11,
    copy=5e-10,
    product=0,
    task_bytes=2**21,
    cache_bytes=2**18,
    batch_size=2,
    splits_transforms=False,
    sizes=tuple(sorted(odd << shift for odd in (1, 3) for shift in range(4, 48))),
)
#: A signal is folded into rows, which must fill the widest vector both ways.
_MIN_SIGNAL_POINTS = 512
#: One instruction transforms whole tiles, and cannot be interrupted.
_MAX_TILE_POINTS = 2**22


@dataclass(frozen=True, eq=False)
class OverlapSaveConfig(Config):
    executable = "convolution.decomposed.overlap_save:OverlapSaveExecutable"

    plan: OverlapSavePlan
    uses_tile_fft: bool

    @property
    def pack_key(self) -> Hashable:
        return self.uses_tile_fft, self.plan.spectra_key

    def supports(self, feature: NativeFeature) -> bool:
        if feature != "storage_dtypes" or not self.plan.converts_images:
            return False
        source, compute, result = self.descriptor.problem.storage_dtypes
        return source != "bfloat16" and (result == compute or "int" in result)


def iter_overlap_save_configs(problem: Problem) -> Iterator[OverlapSaveConfig]:
    taps = prod(ceil_div(axis.kernel_size, axis.stride) for axis in problem.axes)
    if problem.sharing != "shared" or taps < _MIN_TAPS:
        return
    costs = _SCIPY_COSTS
    if problem.rank == 1:  # It vectorizes across lines, and cannot split one among threads.
        costs = costs._replace(batch_size=4, splits_transforms=problem.w_shape[:2] != (1, 1))
    yield _make_config(problem, plan_overlap_save(problem, costs), uses_tile_fft=False)

    if is_filter(problem) and problem.rank <= 3:
        costs = _TILE_COSTS
        if problem.rank == 1:
            costs = costs._replace(sizes=tuple(n for n in costs.sizes if n >= _MIN_SIGNAL_POINTS))
        plan = plan_overlap_save(problem, costs)
        # With roles swapped, the samples are the output channels.
        if all(
            prod(each.points) <= _MAX_TILE_POINTS and (problem.batch == 1 or not each.is_swapped)
            for each in plan.passes
        ):
            yield _make_config(problem, plan, uses_tile_fft=True)


def _make_config(problem: Problem, plan: OverlapSavePlan, uses_tile_fft: bool) -> OverlapSaveConfig:
    descriptor = ConvDescriptor.from_problem(problem)
    cycles = descriptor.fixed_cycles + plan.seconds * CYCLES_PER_SECOND
    # Its tiles bound its scratch at any size, so the core gains nothing by slicing it.
    return OverlapSaveConfig(descriptor, cycles, 0, plan, uses_tile_fft)
