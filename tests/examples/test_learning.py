"""The examples that train or solve something, each in a reduced form."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Call an example's `main`, and check that it drew something."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, **settings):
        result = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](**settings)
        assert imread(f"output/{name}.png")[..., :3].std() > 0.1
        return result

    return run


def test_recurrence_and_the_crf_each_raise_the_accuracy(run):
    accuracies = run("label_pixels", train_count=64, test_count=16, updates=200, hidden_channels=16)
    assert 0.6 < accuracies["step 1"] < accuracies["step 4"] < accuracies["CRF"]


def test_every_sharing_learns_faces_and_pooling_brings_invariance(run):
    results, changes = run("sharing", updates=25)
    parameters, accuracies, _ = zip(*results.values(), strict=True)
    assert parameters == (1009, 3403, 101_683, 739)
    assert min(accuracies) > 0.85
    plain, pooled, tiled = changes.values()
    assert pooled[0] < 0.7 * plain[0]
    assert tiled[1] < 0.5 * pooled[1]


def test_the_autoencoder_reproduces_an_unseen_photograph(run):
    assert run("autoencoder", updates=150) > 25


def test_deblurring_helps_and_the_singular_value_is_the_spectrum_peak(run):
    before, after, (observed_share, restored_share), largest, flattened = run("deblur", size=64)
    assert restored_share > 3 * observed_share
    assert after > before + 2
    frequencies = np.meshgrid(*[np.linspace(0, np.pi, 200)] * 2)
    (sin_y, sin_x), (cos_y, cos_x) = np.sin(frequencies), np.cos(frequencies)
    gains = [sin_x * (1 + cos_y), sin_y * (1 + cos_x), (cos_x + cos_y) / 2 - 1]
    assert largest == pytest.approx(np.linalg.norm(gains, axis=0).max(), rel=0.02)
    assert flattened < 0.6 * largest
