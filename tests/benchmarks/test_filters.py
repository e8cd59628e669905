"""Every row of the filter benchmark, shrunk, agrees with its peers and with its float64 result."""

from dataclasses import replace

import pytest

from benchmarks import filters
from benchmarks.scoreboard.measurement import measure


def shrink(workload):
    if isinstance(workload, filters.FilterBank):
        return replace(workload, batch=3, length=200, taps=16)
    length = {1: 3000, 2: 40, 3: 12}[len(workload.size)]
    taps = min(workload.taps, {1: 60, 2: 8, 3: 8}[len(workload.size)] + workload.taps % 2)
    return replace(workload, size=(length,) * len(workload.size), taps=taps)


ROWS = {
    small.name: (benchmark, small)
    for benchmark in (filters.BENCHMARK, filters.LARGE_JOBS)
    for small in map(shrink, benchmark.workloads)
    if small.family != "interpolated"  # PyLops compiles for seconds.
}


@pytest.mark.parametrize("name", ROWS)
def test_rows_are_accurate_and_have_peers(name, monkeypatch):
    monkeypatch.setattr(
        "benchmarks.scoreboard.measurement.time_interleaved",
        lambda calls, **_: dict.fromkeys(calls, 1.0),
    )
    benchmark, workload = ROWS[name]
    if getattr(workload, "data", None) == "nans":
        workload = replace(workload, size=tuple(5 * n for n in workload.size))
    row = measure(
        benchmark, workload, workload.operations[0], workload.make_arrays(), backend="numpy"
    )
    assert row.is_accurate and row.peers


def test_the_sweep_runs_from_three_taps_to_the_size_of_the_image():
    table = filters.sweep_kernel_sizes((8,), "random")
    assert "8-random3-" in table and "8-random8-" in table and "largest step" in table
