import itertools
import runpy
from pathlib import Path

from matplotlib.image import imread

import convdispatch as cd

DEMO = Path(__file__).parents[2] / "examples/demo.py"


def test_every_backend_runs_every_layer_and_agrees(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(DEMO), run_name="__main__")

    output = capsys.readouterr().out.replace(" grad", "_grad").splitlines()
    sharings, operations = ["shared", "tiled", "local"], ["forward", "input_grad", "kernel_grad"]
    rows = [row for row in map(str.split, output) if row and row[0] in sharings]
    backends = [backend.name for backend in cd.list_backends() if backend.available]
    assert [tuple(row[:3]) for row in rows] == list(
        itertools.product(sharings, operations, backends)
    )
    assert all(0 < float(row[5]) < 1e-5 for row in rows)
    assert sum(row[-1] == "automatic" for row in rows) == 9
    assert imread(tmp_path / "output/demo.png").std() > 0.1
