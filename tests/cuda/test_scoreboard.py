"""The GPU scoreboard's logic, on small rows, with PyTorch's CPU kernels in cuDNN's place."""

import json
from dataclasses import replace

import cupy
import pytest

from benchmarks.scoreboard import gpu
from benchmarks.scoreboard.measurement import Peer
from benchmarks.suite.gpu import ALGORITHMS
from benchmarks.table import WORKLOADS
from convdispatch_cupy import _launch, backend


def convert_arrays(arrays, convert):
    return {name: convert(array) for name, array in arrays.items()}


BENCHMARK = replace(
    gpu.GPU,
    peers=lambda *row: gpu.iter_peers(*row[:2], convert_arrays(row[2], cupy.ndarray.get)),
    arrays=lambda workload: convert_arrays(workload.make_arrays(), cupy.asarray),
    adopt=lambda tensor: cupy.asarray(tensor.numpy()),
)


@pytest.fixture
def run_scoreboard(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "BATCH", 2)
    monkeypatch.setattr(gpu, "time_fastest", gpu.time_with_events)
    monkeypatch.setattr(cupy.cuda.Function, "checks_accesses", False)

    def run_rows(pattern):
        options = ["--tier", "small", "--rounds", "1", "--output", str(tmp_path)]
        status = gpu.main(BENCHMARK, [*options, "--match", pattern])
        rows = json.loads((tmp_path / "scoreboard-gpu.json").read_text())["rows"]
        return status, rows, (tmp_path / "scoreboard-gpu.md").read_text()

    return run_rows


def test_every_family_and_algorithm_is_timed(run_scoreboard):
    status, rows, text = run_scoreboard("forward|max_pool_grad")
    assert status == 0
    assert {row["family"] for row in rows} == {w.family for w in WORKLOADS if w.tier == "small"}
    assert all(row["algorithm"].startswith("cupy/") and row["seconds"] > 0 for row in rows)
    for name in ("TF32", "on CuPy arrays", *(f"| {each.name} " for each in backend.algorithms)):
        assert name in text


def test_an_inaccurate_kernel_fails_the_run(run_scoreboard, monkeypatch):
    run = _launch.LaunchConfig.run

    def run_and_round(config, buffers):
        run(config, buffers)
        if buffers["out"].dtype == "float32":
            buffers["out"][...] = buffers["out"].astype("float16")

    monkeypatch.setattr(_launch.LaunchConfig, "run", run_and_round)
    assert run_scoreboard("^dense.*forward")[0] == 1


def test_the_run_continues_after_a_failure(run_scoreboard, monkeypatch):
    iter_peers = gpu.iter_peers

    def fail_forward(workload, operation, arrays):
        is_failing = operation == "forward"
        return (
            [Peer("broken", lambda: 1 / 0)]
            if is_failing
            else iter_peers(workload, operation, arrays)
        )

    monkeypatch.setattr(gpu, "iter_peers", fail_forward)
    status, rows, text = run_scoreboard("^dense.*(forward|input_grad)")
    assert status == 1 and "ZeroDivisionError" in text
    assert [row["operation"] for row in rows] == ["input_grad"]


def test_each_family_has_a_target():
    workloads = (each for each in gpu.GPU_WORKLOADS if each.tier == "headline")
    assert {gpu.adapt_workload(each).family for each in workloads} == set(gpu.TARGETS)


def test_the_clock_waits_for_the_device():
    with cupy.cuda.journal() as journal:
        gpu.time_with_events(lambda: cupy.zeros(1))
    assert [entry.kind for entry in journal] == ["array", "wait"]


def test_asv_knows_every_algorithm():
    assert [f"cupy/{algorithm.name}" for algorithm in backend.algorithms] == ALGORITHMS
