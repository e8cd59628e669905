"""Overlap-save against direct summation in a wider dtype, on geometry and values chosen to hurt."""

from random import Random

import numpy as np
import pytest

from convdispatch._core.overlap_save import planning
from convdispatch.backend import (
    ACCURACY_TOLERANCES,
    LOCALITY_TOLERANCES,
    Axis,
    FftCosts,
    FftEngine,
    Problem,
    get_source_indices,
    plan_overlap_save,
    run_overlap_save,
    transform_kernel,
)

OPERATIONS = ["forward", "input_grad", "kernel_grad"]
MODES = ["zeros", "zeros", "zeros", "circular", "reflect", "symmetric", "replicate"]
COSTS = FftCosts(1e-10, 5e-10, 5e-10, 1e-10, 1e-7, 0, 2**12, 2**20, 2)


class CountingEngine(FftEngine):
    inverse_count = 0

    def invert(self, *arguments):
        self.inverse_count += 1
        return super().invert(*arguments)


def get_windows(problem):
    """The flat input index under each (output, tap); the input's size for zero padding."""
    index, is_padding = 0, False
    for axis, mode in zip(problem.axes, problem.padding_modes, strict=True):
        outputs, taps = np.ogrid[: axis.output_size, : axis.kernel_size]
        positions = outputs * axis.stride + taps * axis.dilation - axis.before
        sources = get_source_indices(positions, axis.input_size, mode)
        index = np.add.outer(index * axis.input_size, sources)
        is_padding = np.logical_or.outer(is_padding, sources < 0)
    order = *range(0, index.ndim, 2), *range(1, index.ndim, 2)
    index = np.where(is_padding, np.prod(problem.input_size), index).transpose(order)
    return index.reshape(np.prod(problem.output_size), -1)


@np.errstate(all="ignore")
def compute_reference(problem, a, b):
    """The exact result, and the scale of its locality bound, for channels-first arrays."""
    windows, batch, groups = get_windows(problem), problem.batch, problem.groups
    a, b = a.astype(np.longdouble), b.astype(np.longdouble)

    def gather(images, index, channels):
        flat = images.reshape(batch, groups, channels, -1)
        return np.concatenate([flat, np.zeros_like(flat[..., :1])], -1)[..., index]

    if problem.operation == "kernel_grad":
        patches = gather(b, windows, problem.group_inputs)
        grad = a.reshape(batch, groups, problem.group_outputs, -1)
        exact = np.einsum("ngoj,ngcjm->gocm", grad, patches)
        peaks = np.nan_to_num(abs(patches), nan=0, posinf=0).max((2, 4))
        scale = np.einsum("ngoj,ngj->go", abs(grad), peaks)[..., None, None] + 0 * exact
    else:
        w = b.reshape(groups, problem.group_outputs, problem.group_inputs, -1)
        if problem.operation == "input_grad":
            readers = np.full((np.prod(problem.input_size) + 1, windows.shape[1]), len(windows))
            readers[windows, np.arange(windows.shape[1])] = np.arange(len(windows))[:, None]
            windows, w = readers[:-1], w.swapaxes(1, 2)
        patches = gather(a, windows, w.shape[2])
        exact = np.einsum("gocm,ngcjm->ngoj", w, patches)
        scale = abs(w).sum((2, 3))[..., None] * abs(patches).max((2, 4))[:, :, None]
    return exact.reshape(problem.shapes[2]), scale.reshape(problem.shapes[2])


def run(problem, a, b, costs=COSTS, engine=None, is_prepared=False):
    plan, engine = plan_overlap_save(problem, costs), engine or FftEngine(np)
    out = np.full(problem.shapes[2], 7, problem.dtype)
    run_overlap_save(plan, engine, a, transform_kernel(plan, engine, b) if is_prepared else b, out)
    return out


def check(problem, a, b, **options):
    result, (exact, scale) = run(problem, a, b, **options), compute_reference(problem, a, b)
    is_finite = np.isfinite(exact)
    np.testing.assert_array_equal(np.isfinite(result), is_finite)
    bound = LOCALITY_TOLERANCES[problem.dtype] * scale + np.finfo(problem.dtype).smallest_subnormal
    assert (abs(result[is_finite] - exact[is_finite]) <= bound[is_finite]).all()
    return result, exact


def draw_problem(rng):
    operation, rank, axes = rng.choice(OPERATIONS), rng.choice([1, 1, 2, 2, 3]), []
    limit, is_plain = {1: 120, 2: 18, 3: 7}[rank], rng.random() < 0.5
    for _ in range(rank):
        size, taps = rng.randint(1, limit), rng.randint(1, rng.choice([limit // 3, limit]))
        stride, dilation = (1, 1) if is_plain else (rng.randint(1, 3), rng.choice([1, 1, 2, 3]))
        span = (taps - 1) * dilation + 1
        before, after = (
            rng.choice([0, span // 2, span - 1, rng.randint(-2, span + 4)]) for _ in "ab"
        )
        outputs = max((size + before + after - span) // stride + 1, 1)
        axes.append(Axis(size, outputs, taps, stride, dilation, before))
    groups, (inputs, outputs) = rng.choice([1, 1, 2]), rng.choice([(1, 1), (1, 1), (1, 2), (3, 2)])
    mode = "zeros" if operation == "input_grad" else rng.choice(MODES)
    dtype = np.dtype(rng.choice("fd"))
    sizes = rng.randint(1, 2), groups * inputs, groups * outputs
    return Problem(operation, *sizes, tuple(axes), dtype, "shared", groups, mode)


def draw_operands(problem, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(problem.dtype) for shape in problem.shapes[:2]]


def add_outliers(images, kind, rng):
    flat, run = images.reshape(-1), images[..., images.shape[-1] // 3 :]
    if kind in ("nan", "inf", "stars"):
        values = {"nan": np.nan, "inf": -np.inf, "stars": 10.0 ** rng.integers(2, 20, 3)}
        flat[rng.integers(flat.size, size=3)] = values[kind]
    elif kind == "exponential":
        images *= np.geomspace(1e-25, 1e25, images.shape[-1])
    else:
        run *= {
            "pause": 0,
            "quiet": 1e-7,
            "no-data": 1e30,
            "subnormal": np.finfo(run.dtype).tiny / 50,
        }[kind]


KINDS = ["nan", "inf", "stars", "exponential", "pause", "quiet", "no-data", "subnormal"]


@pytest.mark.parametrize("seed", range(160))
def test_random_problems(seed, monkeypatch):
    rng = Random(seed)
    problem = draw_problem(rng)
    costs = COSTS._replace(
        task_bytes=rng.choice([2**7, 2**11, 2**20]), matrix=rng.choice([-1e-8, 1])
    )
    if seed % 8 == 0:  # Partition the kernel.
        max_taps = np.prod(problem.kernel_size) // 3
        monkeypatch.setattr(planning._Planner, "_fits", lambda self, _, taps: taps <= max_taps)
    a, b = draw_operands(problem, seed)
    is_prepared = problem.operation != "kernel_grad" and seed % 2
    result, exact = check(problem, a, b, costs=costs, is_prepared=is_prepared)
    if exact.size > 20:
        error = np.linalg.norm(result - exact)
        assert error <= ACCURACY_TOLERANCES[problem.dtype] * np.linalg.norm(exact)
    for kind in rng.sample(KINDS, 3):
        a, b = draw_operands(problem, seed)
        add_outliers(
            b if problem.operation == "kernel_grad" else a, kind, np.random.default_rng(seed)
        )
        check(problem, a, b, costs=costs)


def make_problem(operation, size, taps, before, outputs, dtype="f", **options):
    axes = tuple(map(lambda *n: Axis(n[0], n[3], n[1], before=n[2]), size, taps, before, outputs))
    return Problem(operation, 2, 2, 2, axes, np.dtype(dtype), **options)


@pytest.mark.parametrize("kind", [None, *KINDS])
@pytest.mark.parametrize("operation", OPERATIONS[:2])
@pytest.mark.parametrize(("size", "taps"), [((6,), (900,)), ((2, 3), (24, 20))])
def test_a_kernel_larger_than_the_signal_swaps_roles_with_it(size, taps, operation, kind):
    full = np.add(size, taps) - 1
    problem = make_problem(operation, size, taps, np.subtract(taps, 1).tolist(), full.tolist())
    if operation == "input_grad":
        problem = make_problem(operation, full.tolist(), taps, [0] * len(size), size)
    costs = COSTS._replace(cache_bytes=2**8, copy=0, product=0)
    assert plan_overlap_save(problem, costs).passes[0].is_swapped
    a, b = draw_operands(problem)
    if kind:
        add_outliers(a, kind, np.random.default_rng(0))
    check(problem, a, b, costs=costs, is_prepared=kind is None)


@pytest.mark.parametrize("scales", [(1e10, 1e-43), (1e-42, 1e20), (1e36, 1e-30), (1e-20, 1e-20)])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_operands_at_the_ends_of_the_range(operation, scales):
    problem = make_problem(operation, [300], [40], [20], [300])
    a, b = (
        np.float32(v * np.float64(s)) for v, s in zip(draw_operands(problem), scales, strict=True)
    )
    check(problem, a, b)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_non_finite_weight_or_gradient_reaches_only_its_own_results(operation):
    problem = Problem(operation, 1, 2, 2, (Axis(99, 47, 7, 2),), np.dtype("f"))
    a, b = draw_operands(problem)
    (a if operation == "kernel_grad" else b)[0, 1, 3] = np.nan
    expected = np.zeros(problem.shapes[2], bool)
    expected[
        {"forward": np.s_[:, 0], "input_grad": np.s_[:, 1, 1::2], "kernel_grad": 1}[operation]
    ] = True
    np.testing.assert_array_equal(np.isnan(run(problem, a, b)), expected)


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("pattern", ["signs", "constant", "tone"])
def test_the_deepest_layer_stays_within_the_bound(dtype, pattern):
    """A one-tap kernel, and windows just loud enough to share a transform with all the rest."""
    problem = Problem("forward", 1, 1, 1, (Axis(384, 377, 8),) * 2, np.dtype(dtype))
    x = {
        "signs": np.random.default_rng(0).choice([-1.0, 1.0], problem.x_shape),
        "constant": np.ones(problem.x_shape),
        "tone": np.sign(np.sin(np.arange(384**2) * 0.77 + 0.1)).reshape(problem.x_shape),
    }[pattern].astype(dtype) * 0.999
    x[..., 100:130, :] /= {"f": 32, "d": 128}[dtype]
    w, engine = np.zeros(problem.w_shape, dtype), CountingEngine(np)
    w[..., 3, 5] = 1
    result = run(problem, x, w, COSTS._replace(task_bytes=2**30, thread_count=1, copy=1), engine)
    expected = x[..., 3:380, 5:382]
    assert engine.inverse_count == 1
    assert abs(result - expected).max() < 0.7 * LOCALITY_TOLERANCES[w.dtype] * abs(x).min()


@pytest.mark.parametrize(("kind", "count"), [("nan", 1), ("stars", 1), ("pause", 1), ("quiet", 2)])
def test_outliers_cost_few_transforms(kind, count):
    problem = Problem("forward", 1, 1, 1, (Axis(20_000, 19_501, 500),), np.dtype("f"))
    (x, w), engine = draw_operands(problem), CountingEngine(np)
    add_outliers(x, kind, np.random.default_rng(0))
    x[0, 0, :6667] += 3 * np.sign(x[0, 0, :6667])  # No window at the border is nearly silent.
    run(problem, x, w, COSTS._replace(task_bytes=2**30, thread_count=1), engine)
    assert engine.inverse_count == count


def test_a_periodic_convolution_takes_one_transform_of_the_period():
    problem = make_problem(
        "forward", [96, 70], [96, 70], [48, 35], [96, 70], padding_mode="circular"
    )
    (only,) = plan_overlap_save(problem, COSTS).passes
    assert only.points == (96, 70)


def test_the_kernel_is_partitioned_past_a_quarter_of_the_memory_limit(monkeypatch):
    monkeypatch.setattr(planning, "get_memory_limit", lambda: 2**29)
    problem = make_problem("forward", [4096] * 2, [2048] * 2, [1024] * 2, [4096] * 2)
    plan = plan_overlap_save(problem, COSTS)
    assert plan.is_partitioned and max(each.size_bytes for each in plan.passes) <= 2**27
