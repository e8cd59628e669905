"""Overlap-save on the compiled tile FFT."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest

from convdispatch.backend import ACCURACY_TOLERANCES, LOCALITY_TOLERANCES, Axis, Problem
from convdispatch_numba.convolution.decomposed.tile_fft import TileFftEngine
from convdispatch_numba.planning.overlap_save import _TILE_COSTS
from tests.core.test_overlap_save import (
    KINDS,
    add_outliers,
    check,
    draw_operands,
    draw_problem,
    run,
)


def get_costs(rank, min_points=16, **changes):
    min_points = max(min_points, 512 if rank == 1 else 0)
    sizes = tuple(size for size in _TILE_COSTS.sizes if size >= min_points)
    return _TILE_COSTS._replace(sizes=sizes, **changes)


@pytest.mark.parametrize("seed", range(80))
def test_random_filters(seed):
    rng = Random(seed)
    while (problem := draw_problem(rng)).operation == "kernel_grad":
        pass
    *outer, last = problem.axes
    extra = rng.randint(0, {1: 2000, 2: 80, 3: 30}[problem.rank])  # For several tiles.
    sizes = {
        "input_size": last.input_size + extra * last.stride,
        "output_size": last.output_size + extra,
    }
    axes, groups = (*outer, replace(last, **sizes)), problem.groups
    problem = replace(problem, axes=axes, in_channels=groups, out_channels=groups)
    costs = get_costs(problem.rank, task_bytes=rng.choice([2**11, 2**20]), task=0, cache_bytes=2**8)
    a, b = draw_operands(problem, seed)
    result, exact = check(problem, a, b, costs=costs, engine=TileFftEngine(), is_prepared=seed % 2)
    tolerance = ACCURACY_TOLERANCES[problem.dtype]
    assert np.linalg.norm(result - exact) <= tolerance * np.linalg.norm(exact)

    moved = replace(problem, channels_last=True)
    last_result = run(moved, np.moveaxis(a, 1, -1).copy(), b, costs, TileFftEngine())
    np.testing.assert_array_equal(np.moveaxis(last_result, -1, 1), result)
    add_outliers(a, rng.choice(KINDS), np.random.default_rng(seed))
    check(problem, a, b, costs=costs, engine=TileFftEngine())


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("pattern", ["signs", "constant", "tone"])
@pytest.mark.parametrize("points", [(512,), (1536,), (2**17,), (96, 128), (512, 384), (32, 48, 64)])
def test_the_deepest_layer_stays_within_the_bound(points, pattern, dtype):
    """A one-tap kernel, and windows just loud enough to share a transform with all the rest."""
    problem = Problem("forward", 2, 1, 1, tuple(Axis(n, n - 3, 4) for n in points), np.dtype(dtype))
    phases = {
        "signs": np.random.default_rng(0).uniform(0, 2 * np.pi, problem.x_shape),
        "constant": np.ones(problem.x_shape),
        "tone": np.arange(np.prod(problem.x_shape)).reshape(problem.x_shape) * 0.77 + 0.1,
    }[pattern]
    x = (0.999 * np.sign(np.sin(phases))).astype(dtype)
    x[0, 0, 8 : 13 + points[0] // 16] /= {"f": 32, "d": 128}[dtype]
    w = np.zeros(problem.w_shape, dtype)
    w[0, 0, *[2] * len(points)] = 1
    costs = get_costs(len(points), min(points), task_bytes=2**30, thread_count=1, copy=1)
    error = run(problem, x, w, costs, TileFftEngine()) - x[..., *[slice(2, -1)] * len(points)]
    assert abs(error).max() < 0.7 * LOCALITY_TOLERANCES[w.dtype] * abs(x).min()
