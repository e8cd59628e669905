import subprocess
import sys
from pathlib import Path

from PIL import Image
from skimage import data

SCRIPT = Path(__file__).parents[2] / "examples/resnet18.py"


def run(*arguments):
    command = [sys.executable, "-X", "importtime", SCRIPT, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_cat_is_a_cat_without_pytorch():
    process = run()
    assert process.returncode == 0, process.stderr[-2000:]
    assert " cat" in process.stdout.splitlines()[0]
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "numpy" in imported and "torch" not in imported


def test_a_file_with_an_alpha_channel(tmp_path):
    Image.fromarray(data.coffee()).convert("RGBA").save(tmp_path / "coffee.png")
    assert "espresso" in run(tmp_path / "coffee.png").stdout.splitlines()[0]


def test_a_missing_file_is_named(tmp_path):
    process = run(tmp_path / "missing.png")
    assert process.returncode == 2 and "missing.png" in process.stderr.splitlines()[-1]
