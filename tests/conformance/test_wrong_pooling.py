"""The pooling cases can fail: each of these defects is caught."""

from dataclasses import replace

import numpy as np
import pytest

from convdispatch import conformance
from convdispatch.backend import Backend
from convdispatch_numpy._pooling import Pool

compute_exact = Pool().run


def skips_nan(problem, a, b, out, bias):
    compute_exact(problem, np.where(np.isnan(a), -np.inf, a), b, out, bias)


def includes_zero_padding(problem, a, b, out, bias):
    compute_exact(problem, a, b, out, bias)
    np.maximum(out[:, :, 0], 0, out=out[:, :, 0])


def breaks_ties_backwards(problem, a, b, out, bias):
    compute_exact(problem, a, b + 1e-6 * np.arange(b.shape[-1], dtype=b.dtype), out, bias)


def always_divides_by_the_window(problem, a, b, out, bias):
    compute_exact(replace(problem, counted=((-99, 999),) * problem.rank), a, b, out, bias)


def spreads_infinite_gradients(problem, a, b, out, bias):
    compute_exact(problem, a, b, out, bias)
    out += 0 * a.sum()


@pytest.mark.parametrize(
    ("defect", "match"),
    [
        (skips_nan, "nan-propagates"),
        (includes_zero_padding, "overlapping/ties/max_pool"),
        (breaks_ties_backwards, "halving/ties/max_pool_grad"),
        (always_divides_by_the_window, "unit-stride/normal/avg_pool"),
        (spreads_infinite_gradients, "halving/non-finite/max_pool_grad"),
    ],
)
def test_defect_is_caught(defect, match):
    algorithm = Pool()
    backend = Backend("defective", (algorithm,))
    assert conformance.run(backend, match=match, random=0).ok
    algorithm.run = defect
    failures = conformance.run(backend, match=match, random=0).failures
    assert failures
    assert all("differ" in each.message or "locality bound" in each.message for each in failures)
