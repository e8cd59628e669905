import json
import re
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.publish import replace_figures
from benchmarks.random_shapes import DRAWS, draw_workloads
from benchmarks.scoreboard import measurement
from benchmarks.scoreboard.command import main, run_benchmark
from benchmarks.scoreboard.cpu import ALGORITHM_CHOICE
from benchmarks.scoreboard.measurement import Benchmark, Peer, Row
from benchmarks.scoreboard.report import Report, sort_worst_first
from benchmarks.table import BY_NAME, CPU_WORKLOADS, TARGETS, WORKLOADS
from benchmarks.workload import Convolution
from convdispatch.cli import timing

ONE_ROW = "--tier small --family dense --operation forward --backend numpy --rounds 1"


def exact_peer(workload, operation, arrays):
    return [Peer("exact", lambda: workload.compute_exact(operation, arrays))]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "BURST_SECONDS", 0.001)

    def run(arguments, peers=exact_peer, hardware="a machine", **fields):
        benchmark = Benchmark("scoreboard", lambda: hardware, (), peers, TARGETS, **fields)
        code = main(benchmark, "scoreboard", [*arguments.split(), "--output", str(tmp_path)])
        return code, json.loads((tmp_path / "scoreboard.json").read_text())["rows"]

    return run


def test_each_family_has_each_tier_and_names_are_unique():
    assert len(BY_NAME) == len(WORKLOADS + CPU_WORKLOADS)
    for family in {workload.family for workload in WORKLOADS}:
        assert {w.tier for w in WORKLOADS if w.family == family} >= {"headline", "small"}


@pytest.mark.parametrize("family", DRAWS)
def test_random_shapes_follow_the_seed(family):
    assert draw_workloads(family, 3, seed=1) == draw_workloads(family, 3, seed=1)
    assert draw_workloads(family, 3, seed=1) != draw_workloads(family, 3, seed=2)


def test_a_run_writes_the_table_and_the_chart(run, tmp_path):
    code, (row,) = run(ONE_ROW)
    assert code == 0
    assert row["algorithm"] == "numpy/im2col"
    assert row["workload"] in (tmp_path / "scoreboard.md").read_text()
    assert (tmp_path / "scoreboard.png").read_bytes().startswith(b"\x89PNG")


def test_peer_times_are_reused_only_on_request_on_the_same_hardware_and_marked(run, tmp_path):
    _, (first,) = run(f"{ONE_ROW} --no-chart --reuse-peers")
    _, (second,) = run(f"{ONE_ROW} --no-chart --reuse-peers", peers=None)
    assert (first["peers_reused"], second["peers_reused"]) == (False, True)
    assert second["peers"] == first["peers"]
    assert "earlier run" in (tmp_path / "scoreboard.md").read_text()
    assert not run(f"{ONE_ROW} --no-chart")[1][0]["peers_reused"]
    assert not run(f"{ONE_ROW} --no-chart --reuse-peers", hardware="other")[1][0]["peers_reused"]


def test_an_inaccurate_result_fails_the_run(run, monkeypatch, capsys):
    monkeypatch.setattr(measurement, "get_tolerance", lambda dtype: 1e-12)
    assert run(f"{ONE_ROW} --no-chart")[0] == 1
    assert "WRONG" in capsys.readouterr().out


def test_a_peer_that_computes_something_else_stops_the_run(run):
    def flipped(workload, operation, arrays):
        return exact_peer(workload, operation, arrays | {"w": arrays["w"][..., ::-1]})

    with pytest.raises(ArithmeticError, match="from the float64 result"):
        run(ONE_ROW, peers=flipped)
    with pytest.raises(ArithmeticError, match="from the float64 result"):
        run(ONE_ROW, peers=flipped, keeps_inexact_peers=True)


def test_an_inexact_peer_may_be_timed_with_its_error_named(run):
    def inexact(workload, operation, arrays):
        return exact_peer(workload, operation, arrays | {"w": arrays["w"] * 1.01})

    with pytest.raises(ArithmeticError, match="from the float64 result"):
        run(ONE_ROW, peers=inexact)
    (row,) = run(f"{ONE_ROW} --no-chart", peers=inexact, keeps_inexact_peers=True)[1]
    assert [name.endswith("(error 1e-02)") for name in row["peers"]] == [True]


def test_rows_are_compared_with_the_fastest_peer_worst_first():
    fast = Row("dense", "fast", "forward", "", 1.0, 0.0, 1e-6, {"a": 40.0, "b": 32.0})
    slow = replace(fast, workload="slow", seconds=64.0)
    report = Report("", "", {}, {"dense": 2.5, "all": 2.0}, [fast, slow])
    assert sort_worst_first(report.rows) == [slow, fast]
    dense, overall = report.format_summary().splitlines()[2:]
    assert re.search(
        r"0.50x +\| 16.25x +\| \*\*4.00x", dense
    )  # The worst, the median and the mean.
    assert "met" in dense
    assert "2x: met; no row under 0.9x: missed" in overall


@pytest.mark.parametrize(
    "layer",
    [
        Convolution("", 2, 4, 6, (9,), 3, stride=2, groups=2),
        Convolution("", 2, 2, 3, (7, 8), 3, sharing="tiled", tiles=3),
        Convolution("", 2, 2, 3, (5, 6), 3, sharing="local"),
    ],
    ids=lambda layer: layer.name,
)
def test_pytorch_peers_compute_our_operations(layer):
    from benchmarks.scoreboard.peers import torch_peers

    arrays = layer.make_arrays()
    for operation in layer.operations:
        first, second = torch_peers.iter_peers(layer, operation, arrays)
        for peer in (first, second):
            exact = layer.compute_exact(operation, arrays)
            assert np.asarray(peer.restore(peer.call())) == pytest.approx(exact, abs=1e-4)


def test_the_automatic_choice_is_among_the_algorithms_that_it_is_compared_with(tmp_path):
    argv = [*ONE_ROW.replace("--backend numpy", "").split(), "--output", str(tmp_path)]
    (row,) = run_benchmark(ALGORITHM_CHOICE, "scoreboard", argv).rows
    assert {row.algorithm, "numpy/im2col"} <= set(row.peers)


def test_publishing_replaces_the_marked_figures_and_keeps_the_text(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("a\n<!-- begin x y -->\nold\n<!-- end -->\nb\n<!-- begin z -->\n<!-- end -->\n")
    for _ in range(2):
        replace_figures(page, {"x y": r"\1", "z": "new"})
    expected = r"a <!-- begin x y --> \1 <!-- end --> b <!-- begin z --> new <!-- end -->"
    assert page.read_text().split() == expected.split()
