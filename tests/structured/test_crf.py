import numpy as np
import pytest
from numpy.testing import assert_allclose

from convdispatch.structured import _crf, crf_refine


def draw_inputs(size):
    rng = np.random.default_rng(0)
    return np.moveaxis(rng.dirichlet(np.ones(3), (2, *size)), -1, 1), rng.random((2, 2, *size))


def run_dense_mean_field(p, image, radius, strength, contrast, iterations):
    """The same model for one image, with a weight for every pair of pixels."""
    points = np.indices(p.shape[1:]).reshape(p.ndim - 1, -1)
    offsets = points[:, :, None] - points[:, None]
    distances = (offsets**2).sum(axis=0)
    inputs = np.exp(-distances / radius**2) * (abs(offsets).max(axis=0) <= radius) * (distances > 0)
    colours = image.reshape(len(image), -1) / contrast
    affinities = np.exp(-((colours[:, :, None] - colours[:, None]) ** 2).sum(axis=0) / 2)
    weights = (
        strength
        * inputs
        / inputs.sum(axis=1).max()
        * (affinities + _crf._MIN_AFFINITY)
        / (1 + _crf._MIN_AFFINITY)
    )
    q = unary = p.reshape(len(p), -1)
    for _ in range(iterations):
        q = unary * np.exp(q @ weights)
        q /= q.sum(axis=0)
    return q.reshape(p.shape)


@pytest.mark.parametrize("size", [(9,), (7, 6), (5, 5, 6)])
@pytest.mark.parametrize("max_weight_count", [2**23, 10])
def test_matches_dense_mean_field_whole_or_in_row_blocks(monkeypatch, size, max_weight_count):
    monkeypatch.setattr(_crf, "_MAX_WEIGHT_COUNT", max_weight_count)
    p, images = draw_inputs(size)
    settings = {"radius": 2, "strength": 4, "contrast": 0.4, "iterations": 3}
    expected = [run_dense_mean_field(*pair, **settings) for pair in zip(p, images, strict=True)]
    assert_allclose(crf_refine(p, images, **settings), expected, atol=1e-10)


def test_cleans_noise_but_keeps_a_thin_line_that_the_image_shows():
    truth = np.zeros((1, 24, 24), int)
    truth[:, :, 11:13] = 1
    noisy_labels = np.where(np.random.default_rng(0).random(truth.shape) < 0.1, 1 - truth, truth)
    p = np.stack([0.7 - 0.4 * noisy_labels, 0.3 + 0.4 * noisy_labels], axis=1)
    refined = crf_refine(p, np.uint8(200 * truth[:, None])).argmax(axis=1)
    assert not refined[truth == 0].any()
    assert refined[truth == 1].mean() > 0.95
    assert not crf_refine(p, np.zeros((1, 1, 24, 24))).argmax(axis=1).any()


def test_the_units_of_the_image_do_not_matter_and_inputs_stay_unchanged():
    p, images = draw_inputs((8, 8))
    images = np.uint8(255 * images)
    p.flags.writeable = images.flags.writeable = False
    assert_allclose(crf_refine(p, images), crf_refine(p, images / 255 - 3), atol=1e-9)
    assert crf_refine(np.float32(p), images).dtype == np.float32


def test_bad_inputs_name_their_cause():
    p, images = draw_inputs((4, 4))
    with pytest.raises(ValueError, match="alike in N and size"):
        crf_refine(p, images[:, 0])
    with pytest.raises(ValueError, match="softmax"):
        crf_refine(np.log(p), images)
    with pytest.raises(ValueError, match="NaN"):
        crf_refine(p, images * np.nan)
    with pytest.raises(ValueError, match="contrast is 0"):
        crf_refine(p, images, contrast=0)
