from benchmarks.compare import parse_regressions
from benchmarks.suite.operations import ALGORITHMS, list_skipped
from benchmarks.workload import list_algorithms

TABLE = """
| Change   | Before [88218e72] | After [17e095c2] |   Ratio | Benchmark (Parameter)            |
|----------|-------------------|------------------|---------|----------------------------------|
| +        | 19.0±0.3μs        | 42.3±5μs         |    2.22 | startup.Dispatch.time_tiny_call  |
| !        | 1.00±0ms          | failed           |     n/a | operations.Forced.time('a b', 1) |
| -        | 2.00±0ms          | 1.00±0ms         |    0.50 | startup.Import.timeraw           |
"""


def test_the_suite_lists_every_cpu_algorithm():
    assert set(list_algorithms("numpy", "scipy", "numba")) <= set(ALGORITHMS)


def test_missing_and_declining_algorithms_are_skipped():
    case = "n2-16to16-14x14-k3 forward"
    pairs = list_skipped(([case], ["numpy/im2col", "numpy/pool", "absent/direct"]))
    assert pairs == [(case, "numpy/pool"), (case, "absent/direct")]


def test_worse_and_newly_failing_benchmarks_are_measured_again():
    assert parse_regressions(TABLE) == [
        "startup.Dispatch.time_tiny_call",
        "operations.Forced.time('a b', 1)",
    ]
