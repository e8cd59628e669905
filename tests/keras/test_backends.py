from pathlib import Path

import pytest


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_the_layers(backend, python, tmp_path):
    arguments = [str(Path(__file__).with_name("check_layers.py")), "-q", f"--basetemp={tmp_path}/t"]
    program = f"import pytest; raise SystemExit(pytest.main({arguments}))"
    python(program, KERAS_BACKEND=backend, KERAS_HOME=tmp_path)
