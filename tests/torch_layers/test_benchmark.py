"""The whole-model benchmark, on a small U-Net."""

import json
from functools import partial

import pytest
import torch

from benchmarks.models import __main__ as command
from benchmarks.models.measurement import check_results
from benchmarks.models.networks import NETWORKS, Network, UNet


def test_the_command_writes_a_row_for_each_task(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(NETWORKS, "small", Network(partial(UNet, 2, 1, (2, 4)), (1, 8, 8), 2))
    path = tmp_path / "rows.json"
    command.main(
        ["-m", "small", "-t", "training", "inference-8", "--rounds", "2", f"--json={path}"]
    )
    rows = json.loads(path.read_text())
    assert [(row["task"], row["batch"]) for row in rows] == [("training", 2), ("inference", 8)]
    assert all(row["seconds"].keys() == {"PyTorch", "convdispatch"} for row in rows)
    assert "geometric mean" in capsys.readouterr().out


@pytest.mark.parametrize(("output", "gradient"), [(1.01, 1), (1, 1.5), (torch.nan, 1)])
def test_a_wrong_output_or_gradient_fails(output, gradient):
    ones = torch.ones(3)
    calls = {
        "PyTorch, channels last": lambda: [ones, ones],
        "wrong": lambda: [output * ones, gradient * ones],
    }
    with pytest.raises(AssertionError, match="wrong has a relative error"):
        check_results(calls)
