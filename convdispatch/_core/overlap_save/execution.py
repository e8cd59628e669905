"""Running a plan. Images are viewed as `(N, G, C, *size)`, and kernels as `(G, O, C, *taps)`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..arrays import get_accumulator_dtype, round_and_saturate
from ..partition import Region, as_slices
from ..problem import Array, Problem, ceil_div
from .engine import FftEngine, PassTransforms
from .geometry import CorrelationAxis, gather_region, index_last_axes
from .magnitudes import (
    NON_FINITE,
    MagnitudeLayers,
    find_layer_limit,
    find_window_maxima,
    get_layer_depth,
    normalize_filters,
)
from .planning import OverlapSavePlan, list_tasks

#: A direct multiply-add of an outlier and the overhead of each, in points of a transformed layer.
_POINTS_PER_PRODUCT, _POINTS_PER_OUTLIER = 0.12, 1500
#: What finding and transforming layers adds, in transforms of the region.
_LAYER_PASSES = 2
#: The spectra of more tasks than this are summed in double precision.
_MAX_SHORT_SUM_TERMS = 64


class _Filters(NamedTuple):
    """The filters of one pass, `normalize_filters` of them, and the spectra of the result."""

    values: Array
    exponents: Array | None
    non_finite: Array | None
    spectra: Array


class KernelSpectra(NamedTuple):
    """A kernel, and its transform for each pass that does not swap roles."""

    w: Array
    passes: tuple[_Filters | None, ...]

    @property
    def nbytes(self) -> int:
        return sum(filters.spectra.nbytes for filters in self.passes if filters)


def transform_kernel(plan: OverlapSavePlan, engine: FftEngine, w: Array) -> KernelSpectra | Array:
    """`w` for repeated use; unchanged if it is partitioned, as its spectra would not all fit."""
    if plan.is_partitioned:
        return w
    kernels = _view_kernel(plan.problem, w)
    passes = (
        None
        if p.is_swapped
        else _prepare(engine.create_transforms(p), index_last_axes(kernels, as_slices(p.taps)))
        for p in plan.passes
    )
    with np.errstate(all="ignore"):
        return KernelSpectra(w, tuple(passes))


@np.errstate(all="ignore")
def run_overlap_save(
    plan: OverlapSavePlan,
    engine: FftEngine,
    a: Array,
    b: Array | KernelSpectra,
    out: Array,
    bias: Array | None = None,
) -> None:
    """Fill the contiguous `out`. See `Problem` for the roles of the arrays.

    If `plan.converts_images`, `a` may have any real dtype, and `out` any integer dtype.
    """
    problem = plan.problem
    b, prepared = b if isinstance(b, KernelSpectra) else (b, [None] * len(plan.passes))
    if not plan.covers_result:
        out[...] = 0
    for each, filters in zip(plan.passes, prepared, strict=True):
        transforms = engine.create_transforms(each)
        taps, outputs = as_slices(each.taps), as_slices(each.outputs)
        if problem.operation == "kernel_grad":
            grad = index_last_axes(_view_images(problem, a), outputs)
            target = index_last_axes(_view_kernel(problem, out), taps)
            _KernelGradPass(transforms, _view_images(problem, b), grad).fill(target)
            continue
        source, kernels = _view_images(problem, a), index_last_axes(_view_kernel(problem, b), taps)
        target = index_last_axes(_view_images(problem, out), outputs)
        if each.is_swapped:
            source, kernels = (_flip(v, problem.rank).swapaxes(0, 1) for v in (kernels, source))
            target = target.swapaxes(0, 2)
        filters = filters or _prepare(transforms, kernels)
        _CorrelationPass(transforms, source, filters, plan.is_partitioned).fill(target)
    if bias is not None:
        out += bias.reshape(-1, *[1] * (0 if problem.channels_last else problem.rank))


def _view_images(problem: Problem, images: Array) -> Array:
    if problem.channels_last:
        images = images.transpose(0, -1, *range(1, images.ndim - 1))
    return images.reshape(len(images), problem.groups, -1, *images.shape[2:])


def _view_kernel(problem: Problem, w: Array) -> Array:
    kernels = w.reshape(problem.groups, -1, *w.shape[1:])
    if problem.operation == "input_grad":
        return _flip(kernels, problem.rank).swapaxes(1, 2)
    return kernels


def _flip(array: Array, rank: int) -> Array:
    return index_last_axes(array, [slice(None, None, -1)] * rank)


def _prepare(transforms: PassTransforms, kernels: Array) -> _Filters:
    values, exponents, non_finite = normalize_filters(kernels)
    # The channels of a colour image are groups with one kernel.
    if len(values) > 1 and all((values[i] == values[0]).all() for i in (1, slice(None))):
        spectra = transforms.transform_filters(values[:1])
        spectra = transforms.xp.broadcast_to(spectra, (len(values), *spectra.shape[1:]))
    else:
        spectra = transforms.transform_filters(values)
    return _Filters(values, exponents, non_finite, spectra)


def _iter_overlaps(
    axis: CorrelationAxis, position: int, output_count: int, period: int
) -> Iterator[tuple[slice, slice]]:
    """The outputs that read `position` of a region, and their taps in the flipped kernel."""
    for image in range(position, axis.count_positions(output_count), period):
        first = image + 1 - axis.kernel_size
        start = max(ceil_div(first, axis.stride), 0)
        stop = min(image // axis.stride + 1, output_count)
        if start < stop:
            step = axis.stride
            yield slice(start, stop), slice(start * step - first, stop * step - first, step)


class _CorrelationPass:
    """A pass of a forward convolution or an input gradient."""

    def __init__(
        self, transforms: PassTransforms, source: Array, filters: _Filters, accumulates: bool
    ) -> None:
        self.transforms, self.plan, self.xp = transforms, transforms.plan, transforms.xp
        self.source, self.filters, self.accumulates = source, filters, accumulates
        self.dtype = filters.values.dtype
        # With roles swapped, every window holds all of the real source, which is the filter here.
        self.depth = None if self.plan.is_swapped else get_layer_depth(self.dtype)

    def fill(self, target: Array) -> None:
        def run_task(task: Region) -> None:
            index = as_slices(task)
            block = target[*index[:2], :, *index[2:]]
            is_direct = block.dtype == self.dtype and not self.accumulates
            result = block if is_direct else self.xp.empty(block.shape, self.dtype)
            region = gather_region(self.source[index[:2]], self.plan.axes, task[2:], self.dtype)
            self._correlate(region, index[1], result)
            if self.accumulates:
                block += result
            elif not is_direct:
                block[...] = round_and_saturate(self.xp, result, block.dtype)

        tasks = list_tasks(self.plan, *target.shape[:2])
        for _ in self.transforms.engine.map(run_task, tasks, self.plan.max_concurrency):
            pass
        if self.filters.non_finite is not None:
            self._mark_non_finite_filters(self.filters.non_finite, target)

    def _correlate(self, region: Array, groups: slice, result: Array) -> None:
        limit = find_layer_limit(region, self.plan.axes, result.shape[3:], self.depth)
        if limit is None:
            self.transforms.correlate(region, self.filters.spectra[groups], result)
            self._scale(result, groups, 0)
        elif not self._correlate_with_outliers(region, limit, groups, result):
            self._correlate_layers(region, groups, result)

    def _correlate_layers(self, region: Array, groups: slice, result: Array) -> None:
        axes, counts, xp = self.plan.axes, result.shape[3:], self.xp
        layers = MagnitudeLayers(region, axes, counts, self.depth, ignores_non_finite=False)
        is_empty = True
        for lower, upper in layers.iter_bounds():
            values, exponent = layers.select(lower, upper)
            term = result if is_empty else xp.empty(result.shape, self.dtype)
            self.transforms.correlate(values, self.filters.spectra[groups], term)
            self._scale(term, groups, exponent)
            if layers.window_levels.min() <= lower:
                xp.copyto(term, 0, where=layers.window_levels <= lower)
            if not is_empty:
                result += term
            is_empty = False
        if is_empty:
            result[...] = 0
        if layers.window_levels.max() == NON_FINITE:
            xp.copyto(result, np.nan, where=layers.window_levels == NON_FINITE)

    def _scale(self, result: Array, groups: slice, exponent: Any) -> None:
        """Undo the normalization of the filters, and that of a layer by `2**exponent`."""
        if self.filters.exponents is not None:
            exponent = exponent + self.filters.exponents[groups, :, *[None] * len(self.plan.axes)]
        elif not exponent:
            return
        self.xp.ldexp(result, exponent, out=result)

    def _correlate_with_outliers(
        self, region: Array, limit: float, groups: slice, result: Array
    ) -> bool:
        """Add the inputs beyond `limit`, NaN included, directly; unless layers are faster."""
        axes, kernels, xp = self.plan.axes, self.filters.values[groups], self.xp
        if self.filters.exponents is not None or any(axis.dilation > 1 for axis in axes):
            return False
        is_outlier = region <= limit
        is_outlier &= region >= -limit
        xp.logical_not(is_outlier, out=is_outlier)
        cost = _POINTS_PER_OUTLIER + _POINTS_PER_PRODUCT * kernels[0, :, 0].size
        if int(xp.count_nonzero(is_outlier)) * cost > _LAYER_PASSES * max(region.size, result.size):
            return False
        indices = xp.unravel_index(xp.flatnonzero(is_outlier), region.shape)
        inliers = region.copy()
        inliers[indices] = 0
        self.transforms.correlate(inliers, self.filters.spectra[groups], result)

        kernels = _flip(kernels, len(axes))
        for index in zip(*(each.tolist() for each in indices), strict=True):
            sample, group, channel, *positions = index
            by_axis = map(_iter_overlaps, axes, positions, result.shape[3:], region.shape[3:])
            for overlaps in itertools.product(*by_axis):
                outputs, taps = zip(*overlaps, strict=True)
                weights = kernels[group, :, channel, *taps]
                result[sample, group, :, *outputs] += region[index] * weights
        return True

    def _mark_non_finite_filters(self, mask: Array, target: Array) -> None:
        """Write NaN wherever a non-finite weight meets an element of the source, or padding."""
        mask, axes = mask.any(2), self.plan.axes
        for taps in itertools.product(*(range(min(a.upsampling, a.kernel_size)) for a in axes)):
            along = list(zip(taps, axes, strict=True))
            phase = index_last_axes(mask, (slice(m, None, a.upsampling) for m, a in along))
            outputs = (
                slice((a.before - m * a.dilation) % a.upsampling, None, a.upsampling)
                for m, a in along
            )
            is_hit = phase.any(tuple(range(2, mask.ndim)), keepdims=True)
            self.xp.copyto(index_last_axes(target, outputs), np.nan, where=is_hit)


class _KernelGradPass:
    """Tasks sum in the frequency domain, apart from terms that need scaling or hold NaN."""

    def __init__(self, transforms: PassTransforms, x: Array, grad: Array) -> None:
        self.transforms, self.plan, self.xp = transforms, transforms.plan, transforms.xp
        self.x, self.grad, self.dtype = x, grad, grad.dtype

    def fill(self, target: Array) -> None:
        tasks = sorted(list_tasks(self.plan, *self.x.shape[:2]), key=lambda task: task[1].start)
        results = self.transforms.engine.map(self._run_task, tasks, self.plan.max_concurrency)
        for groups, members in itertools.groupby(tasks, lambda task: task[1]):
            count = len(list(members))
            totals: dict[str, Array] = {}
            for terms in itertools.islice(results, count):
                for term in terms:
                    if (kind := term.dtype.kind) in totals:
                        totals[kind] += term
                    else:
                        is_long = count > _MAX_SHORT_SUM_TERMS
                        totals[kind] = (
                            term.astype(get_accumulator_dtype(term.dtype)) if is_long else term
                        )
            result = self.transforms.invert_cross_spectra(totals["c"]) if "c" in totals else 0
            target[groups.start : groups.stop] = result + totals["f"] if "f" in totals else result

    def _run_task(self, task: Region) -> list[Array]:
        """Terms of the gradient: complex spectra, and real values."""
        index, axes, xp = as_slices(task), self.plan.axes, self.xp
        grad = self.grad[*index[:2], :, *index[2:]]
        region = gather_region(self.x[index[:2]], axes, task[2:], self.dtype)
        counts, depth = grad.shape[3:], get_layer_depth(self.dtype)
        if find_layer_limit(region, axes, counts, depth) is None:
            return [self._compute_term(region, 0, grad)]
        layers = MagnitudeLayers(region, axes, counts, depth, ignores_non_finite=True)
        shape = (*grad.shape[1:3], region.shape[2], *(axis.kernel_size for axis in axes))
        real, spectra = xp.zeros(shape, self.dtype), None
        for lower, upper in layers.iter_bounds():
            masked = grad * (layers.window_levels > lower)
            term = self._compute_term(*layers.select(lower, upper), masked)
            if term.dtype.kind == "f":
                real += term
            else:
                spectra = term if spectra is None else xp.add(spectra, term, out=spectra)
        real[~xp.isfinite(grad).all((0, *range(3, grad.ndim)))] = np.nan
        if layers.non_finite is not None:
            windows = [
                (n, a.stride, a.kernel_size, a.dilation) for a, n in zip(axes, counts, strict=True)
            ]
            xp.copyto(
                real, np.nan, where=find_window_maxima(layers.non_finite.any(0), windows)[:, None]
            )
        return [real] if spectra is None else [real, spectra]

    def _compute_term(self, region: Array, exponent: int, grad: Array) -> Array:
        filters, exponents, non_finite = normalize_filters(self.xp.moveaxis(grad, 0, 2))
        spectra = self.transforms.compute_cross_spectra(region, self.xp.moveaxis(filters, 2, 0))
        if not exponent and exponents is None and non_finite is None:
            return spectra
        unscaled = self.transforms.invert_cross_spectra(spectra)
        trailing = (None,) * (unscaled.ndim - 2)
        values: Array = self.xp.ldexp(
            unscaled, exponent + (0 if exponents is None else exponents[..., *trailing])
        )
        if non_finite is not None:
            values[non_finite.any(tuple(range(2, non_finite.ndim)))] = np.nan
        return values
