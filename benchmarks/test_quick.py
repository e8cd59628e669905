"""A pytest-benchmark subset for the edit loop: `make bench`."""

import pytest

from benchmarks.scoreboard.measurement import get_tolerance
from benchmarks.table import get_one_per_family
from benchmarks.workload import get_algorithm_label, get_relative_error

CASES = [
    pytest.param(workload, operation, id=f"{workload.family}-{workload.name}-{operation}")
    for workload in get_one_per_family("headline") + get_one_per_family("small")
    for operation in workload.operations
    if operation != "inference"
]


@pytest.mark.benchmark(max_time=0.1, min_rounds=5)
@pytest.mark.parametrize(("workload", "operation"), CASES)
def test_default_call(benchmark, workload, operation):
    arrays = workload.make_arrays()
    call = workload.make_call(operation, arrays)
    call()
    benchmark.group = workload.family
    benchmark.extra_info["algorithm"] = get_algorithm_label(call)
    result = benchmark(call)
    assert get_relative_error(result, workload.compute_exact(operation, arrays)) <= get_tolerance(
        workload.dtype
    )
