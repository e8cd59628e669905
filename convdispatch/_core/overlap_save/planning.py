"""Choosing the passes of a convolution, and the transform sizes and tasks of each."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import log2, prod
from typing import NamedTuple

from ..machine import get_memory_limit
from ..partition import Region, split_range
from ..problem import Problem, Shape, ceil_div
from .geometry import CorrelationAxis, get_correlation_axes

#: One, and the even sizes that have only small prime factors.
_FAST_SIZES = (
    1,
    *sorted(n << shift for n in (1, 3, 5, 9, 15, 25, 27, 45) for shift in range(1, 44)),
)
#: Spectra and tiles may take this much, or more in proportion to the kernel.
_BASE_BYTES = 24 * 2**20
#: No plan that takes less is checked against the memory limit, which takes an import to read.
_MAX_UNCHECKED_BYTES = 2**26
#: Tiles, their spectra and the inverse transform, with temporaries.
_ARRAYS_PER_TASK = 4
_MIN_SWAP_RATIO = 8
#: The most tasks with large tiles that run at once.
_MAX_LARGE_TASKS = 4


class FftCosts(NamedTuple):
    """A device's estimates, in seconds for float32 and for one thread. float64 takes twice as long.

    Attributes:
        level: One point of a transform, over the binary logarithm of its size.
        copy: One point of a tile, apart from its transform.
        product: A complex multiply-add of whole arrays.
        matrix_product: A complex multiply-add within a batched matrix product.
        matrix: Each matrix of such a product.
        task: The overhead of the array operations of one task. Starting threads costs a few.
        task_bytes: The size of the tiles of one task, unless one tile is larger.
        cache_bytes: The size of a tile beyond which its transform slows down.
        thread_count: How many tasks run at once.
        batch_size: How many tiles are transformed together, in the lanes of a vector.
        splits_transforms: Whether the engine runs one large transform on all threads.
        sizes: The only sizes that the engine can transform, in order; or none if it takes any.
    """

    level: float
    copy: float
    product: float
    matrix_product: float
    matrix: float
    task: float
    task_bytes: int
    cache_bytes: float
    thread_count: int
    batch_size: int = 1
    splits_transforms: bool = True
    sizes: Shape = ()


class Channels(NamedTuple):
    batch: int
    groups: int
    sources: int
    outputs: int


@dataclass(frozen=True)
class FftPass:
    """The correlation of a block of the kernel, for a block of the outputs.

    Attributes:
        axes: Their outputs and taps are counted from the start of `outputs` and `taps`.
        is_swapped: Whether `axes` slide the source over the kernel, and not the reverse.
        task_shape: The samples, the groups and the outputs on each axis of one task.
        uses_matmul: Whether spectra are multiplied as a matrix for each frequency.
        max_concurrency: The most tasks that may run at once, for the memory guarantee.
    """

    axes: tuple[CorrelationAxis, ...]
    outputs: Region
    taps: Region
    is_swapped: bool
    task_shape: Shape
    uses_matmul: bool
    max_concurrency: int | None
    seconds: float
    size_bytes: int

    @property
    def points(self) -> Shape:
        return tuple(axis.points for axis in self.axes)


@dataclass(frozen=True)
class OverlapSavePlan:
    """Passes whose sum is the result.

    Attributes:
        is_partitioned: Whether the kernel was split into blocks, to bound memory.
        covers_result: Whether the passes write each element of the result exactly once.
    """

    problem: Problem
    passes: tuple[FftPass, ...]
    is_partitioned: bool
    covers_result: bool

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.passes)

    @property
    def converts_images(self) -> bool:
        is_summed = self.is_partitioned or self.problem.operation == "kernel_grad"
        return not is_summed and not any(each.is_swapped for each in self.passes)

    @property
    def spectra_key(self) -> tuple[object, ...]:
        """Plans with equal keys share the result of `transform_kernel`."""
        problem = self.problem
        passes = (
            (p.taps, p.points, p.is_swapped, p.uses_matmul, *(axis.dilation for axis in p.axes))
            for p in self.passes
        )
        return (problem.operation, problem.groups, problem.dtype, self.is_partitioned, *passes)


def plan_overlap_save(problem: Problem, costs: FftCosts) -> OverlapSavePlan:
    """For shared kernels in float32 or float64. An input gradient's padding must be zeros."""
    planner = _Planner(problem, costs)
    axes = get_correlation_axes(problem)
    outputs = tuple(range(axis.output_size) for axis in axes)
    taps = tuple(range(axis.kernel_size) for axis in axes)
    passes = tuple(planner.iter_passes(axes, outputs, taps))
    written = (each.taps if planner.is_kernel_grad else each.outputs for each in passes)
    is_covered = sum(prod(map(len, block)) for block in written) == prod(
        map(len, taps if planner.is_kernel_grad else outputs)
    )
    return OverlapSavePlan(
        problem, passes, planner.is_partitioned, is_covered and not planner.is_partitioned
    )


class _Planner:
    def __init__(self, problem: Problem, costs: FftCosts) -> None:
        self.costs, self.itemsize = costs, problem.dtype.itemsize
        self.is_kernel_grad, self.is_partitioned = problem.operation == "kernel_grad", False
        counts = problem.group_inputs, problem.group_outputs
        counts = counts[::-1] if problem.operation == "input_grad" else counts
        self.channels = Channels(problem.batch, problem.groups, *counts)

    def iter_passes(
        self, axes: Sequence[CorrelationAxis], outputs: Region, taps: Region, may_swap: bool = True
    ) -> Iterator[FftPass]:
        outputs, taps = zip(*map(CorrelationAxis.crop, axes, outputs, taps), strict=True)
        if not all((*outputs, *taps)):
            return
        selected = list(map(CorrelationAxis.select, axes, outputs, taps))
        whole = self._plan_pass(selected, self.channels, outputs, taps, is_swapped=False)
        passes = list(self._iter_swapped_passes(axes, outputs, taps)) if may_swap else []
        if passes and sum(each.seconds for each in passes) < whole.seconds:
            yield from passes
            return
        i = max(range(len(axes)), key=lambda i: selected[i].span)
        if len(taps[i]) == 1 or self._fits(whole.size_bytes, prod(map(len, taps))):
            yield whole
            return
        self.is_partitioned, middle = True, len(taps[i]) // 2
        for half in taps[i][:middle], taps[i][middle:]:
            yield from self.iter_passes(axes, outputs, (*taps[:i], half, *taps[i + 1 :]), False)

    def _fits(self, size_bytes: int, tap_count: int) -> bool:
        """Whether a pass takes memory in proportion to its taps, and a quarter of the limit."""
        if size_bytes > _MAX_UNCHECKED_BYTES and size_bytes > get_memory_limit() // 4:
            return False
        # Only a dilated kernel, whose span is far more than its taps, exceeds this.
        return size_bytes <= self._get_allowance(self.channels, 2 * tap_count, 3)

    def _get_allowance(self, channels: Channels, span: int, rank: int) -> int:
        """The bytes for transforms of twice the size of the kernel on each axis, and some more."""
        _, groups, sources, outputs = channels
        array_count = groups * sources * outputs + _ARRAYS_PER_TASK * max(sources, outputs)
        return _BASE_BYTES + (2 << min(rank, 3)) * span * array_count * self.itemsize

    def _iter_swapped_passes(
        self, axes: Sequence[CorrelationAxis], outputs: Region, taps: Region
    ) -> Iterator[FftPass]:
        """The outputs whose window holds the whole source with roles swapped, then the borders.

        A window that holds only a part of the source needs the magnitudes of that part.
        """
        is_plain = all(
            a.stride == a.dilation == a.upsampling == 1 and a.mode == "zeros" for a in axes
        )
        ratio = prod(map(len, taps)) / prod(axis.source_size for axis in axes)
        if self.is_kernel_grad or not is_plain or ratio < _MIN_SWAP_RATIO:
            return
        interior = tuple(
            range(
                max(j.start, a.before + a.source_size - m.stop), min(j.stop, a.before - m.start + 1)
            )
            for a, j, m in zip(axes, outputs, taps, strict=True)
        )
        if not all(interior):
            return
        swapped = [
            CorrelationAxis(
                len(m), len(j), a.source_size, before=a.before + a.source_size - m.stop - j.start
            )
            for a, j, m in zip(axes, interior, taps, strict=True)
        ]
        batch, groups, sources, filters = self.channels
        channels = Channels(filters, groups, sources, batch)
        yield self._plan_pass(swapped, channels, interior, taps, is_swapped=True)
        for i, (whole, inner) in enumerate(zip(outputs, interior, strict=True)):
            for border in range(whole.start, inner.start), range(inner.stop, whole.stop):
                block = (*interior[:i], border, *outputs[i + 1 :])
                yield from self.iter_passes(axes, block, taps, may_swap=False)

    def _plan_pass(
        self,
        axes: Sequence[CorrelationAxis],
        channels: Channels,
        outputs: Region,
        taps: Region,
        is_swapped: bool,
    ) -> FftPass:
        """Search the transform sizes by coordinate descent, from the smallest."""
        allowance = self._get_allowance(channels, prod(axis.span for axis in axes), len(axes))

        def evaluate(tiled: tuple[CorrelationAxis, ...]) -> FftPass:
            return FftPass(tiled, outputs, taps, is_swapped, *self._estimate(tiled, channels))

        def get_rank(each: FftPass) -> tuple[int, float]:
            return max(each.size_bytes, allowance), each.seconds

        candidates = [list(_iter_tilings(axis, self.costs.sizes)) for axis in axes]
        best = evaluate(tuple(each[min(2, len(each) - 1)] for each in candidates))
        for i in [*reversed(range(len(axes)))] * min(len(axes), 2):
            tilings = ((*best.axes[:i], axis, *best.axes[i + 1 :]) for axis in candidates[i])
            best = min(map(evaluate, tilings), key=get_rank)
        return best

    def _estimate(
        self, axes: Sequence[CorrelationAxis], channels: Channels
    ) -> tuple[Shape, bool, int | None, float, int]:
        """The fields of an `FftPass` from `task_shape` on."""
        costs, (batch, groups, sources, outputs) = self.costs, channels
        points, pair_count = prod(axis.points for axis in axes), sources * outputs
        tile_bytes = points * max(sources, outputs) * self.itemsize
        counts = [groups, batch, *(axis.tile_count for axis in axes)]
        tile_count = prod(counts)
        # Several tiles share each read of many channels' spectra, and each thread gets a task.
        widest = max(sources, outputs)
        capacity = max(costs.task_bytes // tile_bytes, min(sources, outputs, 16))
        if 4 * tile_count * tile_bytes > costs.task_bytes:
            capacity = min(capacity, ceil_div(tile_count, costs.thread_count))
        capacity = max(capacity, min(ceil_div(costs.batch_size, widest), 2 * capacity))
        per_task: list[int] = []
        for count in reversed(counts):
            per_task.insert(0, ceil_div(count, ceil_div(count, max(capacity, 1))))
            capacity //= per_task[0]
        task_count, task_tiles = prod(map(ceil_div, counts, per_task)), prod(per_task)

        matmul = pair_count * costs.matrix_product + costs.matrix / prod(per_task[1:])
        matmul += (sources + outputs) * costs.copy
        elementwise = pair_count * costs.product * (1 if pair_count == 1 else 2)
        slowdown = 1 + min(max(log2(points * self.itemsize / costs.cache_bytes), 0) / 3, 1)
        transform = points * costs.level * log2(points) * slowdown
        line_count = prod(per_task[1:]) * widest
        lane_count = ceil_div(line_count, costs.batch_size) * costs.batch_size
        idle_factor = min(lane_count / line_count, 2.5)
        per_tile = (sources + outputs) * (transform * idle_factor + points * costs.copy)
        per_tile += points / 2 * min(matmul, elementwise)
        task_bytes = _ARRAYS_PER_TASK * task_tiles * tile_bytes
        concurrency = None
        if task_tiles * tile_bytes > 2 * costs.task_bytes:
            concurrency = 1 if costs.splits_transforms else _MAX_LARGE_TASKS
        share = 1 / costs.thread_count
        if concurrency != 1:
            share = ceil_div(task_count, costs.thread_count) / task_count
        # An engine that cannot split a transform has one thread, and half its lanes, for kernels.
        per_kernel = (transform + points * costs.copy) * (0.6 if costs.splits_transforms else 2)
        seconds = (
            (tile_count * per_tile * share + groups * pair_count * per_kernel) * self.itemsize / 4
        )
        seconds += (task_count * share + (3 if task_count > 1 else 0.5)) * costs.task

        spectra_bytes = (1 + self.is_kernel_grad) * groups * pair_count * points * self.itemsize
        group_count, sample_count, *tiles = per_task
        task_shape = (
            sample_count,
            group_count,
            *(n * a.tile_size for n, a in zip(tiles, axes, strict=True)),
        )
        size_bytes = spectra_bytes + min(concurrency or 2, task_count) * task_bytes
        return task_shape, matmul < elementwise, concurrency, seconds, size_bytes


def _iter_tilings(axis: CorrelationAxis, sizes: Shape) -> Iterator[CorrelationAxis]:
    """Ever larger transforms, each the smallest for its number of tiles, up to a single tile."""

    def round_up(size: int) -> int:
        return (sizes or _FAST_SIZES)[bisect_left(sizes or _FAST_SIZES, size)]

    positions = axis.count_positions(axis.output_size)
    # One transform may wrap around onto positions that hold the same values.
    if axis.mode == "zeros":
        positions -= max(min(axis.before, positions - axis.before - axis.upsampled_size), 0)
    least = max(axis.span, (axis.output_size - 1) * axis.stride + 1)
    single = round_up(max(positions, least))
    if axis.mode == "circular":
        period = ceil_div(least, axis.source_size) * axis.source_size
        if period in sizes if sizes else _has_small_factors(period):
            single = min(single, period)

    points = round_up(axis.span + axis.span // 4)
    for _ in range(12):
        tile_count = ceil_div(axis.output_size, (points - axis.span) // axis.stride + 1)
        if points >= single or tile_count == 1:
            break
        tile_size = ceil_div(axis.output_size, tile_count)
        yield axis._replace(points=round_up(axis.count_positions(tile_size)), tile_size=tile_size)
        points = round_up(points + 1) if sizes else 1 << points.bit_length()
    yield axis._replace(points=single, tile_size=axis.output_size)


def _has_small_factors(size: int) -> bool:
    return pow(2 * 3 * 5 * 7 * 11, size.bit_length(), size) == 0


def list_tasks(each: FftPass, batch: int, groups: int) -> list[Region]:
    """The samples, the groups and the outputs on each axis of every task of a pass."""
    sizes = batch, groups, *(axis.output_size for axis in each.axes)
    return list(itertools.product(*map(split_range, sizes, each.task_shape)))
