import pytest

from convdispatch.backend import get_cache_directory
from convdispatch.cli import _warmup, main

FIRST_CALL = """
import sys
import numpy as np
import convdispatch as cd

cd.conv(np.ones((4, 64, 28, 28), "f"), np.ones((64, 64, 3, 3), "f"), padding=1)
print("llvmlite" in sys.modules, "convdispatch_numba.compilation.process_pool" in sys.modules)
"""


@pytest.fixture(autouse=True)
def _one_layer(monkeypatch):
    monkeypatch.setattr(_warmup, "_LAYERS", [_warmup._Layer(64, 64, 3)])


def test_a_later_process_compiles_nothing(capsys, python):
    assert main(["warmup"]) == 0
    assert capsys.readouterr().out.endswith(f"compiled kernels in {get_cache_directory()}\n")
    assert python(FIRST_CALL) == "True False"


def test_a_cache_that_cannot_be_written_is_an_error(capsys, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CONVDISPATCH_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(SystemExit):
        main(["warmup"])
    assert "set CONVDISPATCH_CACHE_DIR" in capsys.readouterr().err
