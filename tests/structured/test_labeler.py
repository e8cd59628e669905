import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import convdispatch as cd
from convdispatch.structured import NotFittedError, RecurrentLabeler, _labeler, crf_refine


def make_dataset(size, values=(0, 1), seed=0):
    """Noisy uint8 images of 4-wide blocks, whose brightness gives their label away."""
    rng = np.random.default_rng(seed)
    index = rng.integers(len(values), size=(6, *(n // 4 for n in size)))
    for axis in range(1, index.ndim):
        index = index.repeat(4, axis)
    images = np.uint8(70 * index + rng.integers(40, size=index.shape))
    return images[:, None], np.asarray(values)[index]


def make_labeler(**settings):
    small = {"steps": 2, "hidden_channels": 8, "updates": 80, "random_state": 0, "verbose": False}
    return RecurrentLabeler(**small | settings)


@pytest.fixture(scope="module")
def model():
    return make_labeler(updates=250).fit(*make_dataset((32, 32), values=(-7, 3, 1000)))


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        ((64,), {}),
        ((8, 8, 8), {}),
        ((16, 16), {"pool_size": 1}),
        ((16, 16), {"label_stride": 2}),
        ((40, 12), {"crop_size": 16}),
    ],
)
def test_learns_to_label_images_that_it_has_not_seen(size, settings):
    assert (
        make_labeler(**settings).fit(*make_dataset(size)).score(*make_dataset(size, seed=1)) > 0.9
    )


def test_predicts_the_label_values_that_it_was_given_at_any_size(model):
    images, labels = make_dataset((12, 28), values=(-7, 3, 1000), seed=1)
    assert model.classes_.tolist() == [-7, 3, 1000]
    assert (model.predict(images) == labels).mean() > 0.9
    assert_allclose(model.predict_proba(images).sum(axis=1), 1, rtol=1e-5)
    first, last = model.staged_predict(images)
    assert_array_equal(last, model.predict(images))
    assert (first != last).any()
    assert model.predict(images[:0]).shape == (0, 12, 28)
    assert model.predict(images[:, :, :1, :1]).shape == (6, 1, 1)


def test_a_coarse_grid_gives_each_cell_one_label_at_the_image_size():
    images, labels = make_dataset((16, 16))
    model = make_labeler(label_stride=3, updates=2).fit(images, labels)
    probabilities = model.predict_proba(images)
    cells = probabilities[:, :, ::3, ::3]
    assert_array_equal(probabilities, cells.repeat(3, 2).repeat(3, 3)[:, :, :16, :16])


def test_a_few_scribbles_on_a_large_image_are_enough():
    images, labels = (array[:1] for array in make_dataset((200, 200)))
    scribbles = np.full(labels.shape, 255)
    scribbles[:, 180:, 180:] = labels[:, 180:, 180:]
    model = make_labeler(ignore_label=255, crop_size=16).fit(images, scribbles)
    assert model.classes_.tolist() == [0, 1]
    assert model.score(images, labels) > 0.85


def test_units_and_constant_channels_do_not_matter():
    images, labels = make_dataset((16, 16))
    images = np.concatenate([1e9 + 1e-3 * images, np.full(images.shape, 0.1)], axis=1)
    assert make_labeler().fit(images, labels).score(images, labels) > 0.9


def test_a_seed_repeats_a_fit_on_any_backend():
    images, labels = make_dataset((8, 8))
    first, again, other = (
        make_labeler(updates=3, random_state=seed).fit(images, labels) for seed in (0, 0, 1)
    )
    assert_array_equal(first.W_, again.W_)
    assert not np.allclose(first.W_, other.W_)
    with cd.use_backend("scipy"):
        assert_allclose(
            make_labeler(updates=3).fit(images, labels).loss_curve_, first.loss_curve_, 1e-3
        )


def test_pickles_and_ignores_settings_changed_after_fitting(model):
    images = make_dataset((16, 16))[0]
    copy = pickle.loads(pickle.dumps(model)).set_params(steps=9, label_stride=2)
    assert_array_equal(copy.predict_proba(images), model.predict_proba(images))
    assert RecurrentLabeler(**copy.get_params()).steps == 9
    with pytest.raises(ValueError, match="stepz"):
        copy.set_params(stepz=1)


def test_shows_progress_unless_told_not_to(capsys):
    make_labeler(updates=2).fit(*make_dataset((8, 8)))
    assert capsys.readouterr() == ("", "")
    make_labeler(updates=2, verbose=True).fit(*make_dataset((8, 8)))
    assert re.search(r"2/2 .*loss", capsys.readouterr().err)


IMAGES, LABELS = make_dataset((8, 8))


@pytest.mark.parametrize(
    ("images", "labels", "settings", "error", "message"),
    [
        (IMAGES[:, 0], LABELS, {}, ValueError, r"images\[:, None\]"),
        (IMAGES[0, 0], LABELS[0], {}, ValueError, "one grey image"),
        (np.moveaxis(IMAGES, 1, -1), LABELS, {}, ValueError, "channels are last"),
        (IMAGES, LABELS[:, None], {}, ValueError, r"labels\[:, 0\]"),
        (IMAGES, LABELS[1:], {}, ValueError, r"need labels of shape \(6, 8, 8\)"),
        (np.where(IMAGES == 5, np.nan, IMAGES), LABELS, {}, ValueError, "NaN or infinity"),
        (IMAGES * 1j, LABELS, {}, TypeError, "real numbers"),
        (IMAGES, LABELS / 2, {}, TypeError, "must hold integers"),
        (IMAGES, np.ma.array(LABELS), {}, TypeError, "filled"),
        (IMAGES, LABELS - 1, {}, ValueError, "at least two"),
        (IMAGES[:0], LABELS[:0], {}, ValueError, "at least two"),
        (IMAGES, LABELS, {"steps": 0}, ValueError, "steps is 0"),
        (IMAGES, LABELS, {"updates": 1.5}, TypeError, "updates takes integers"),
        (IMAGES, LABELS, {"learning_rate": -1}, ValueError, "learning_rate is -1"),
    ],
)
def test_fit_names_what_is_wrong(images, labels, settings, error, message):
    with pytest.raises(error, match=message):
        make_labeler(**settings).fit(images, labels)


def test_predict_names_what_is_wrong(model):
    with pytest.raises(NotFittedError, match="call fit"):
        make_labeler().staged_predict(IMAGES)
    with pytest.raises(ValueError, match="was fitted on"):
        model.predict(IMAGES.repeat(3, axis=1))
    with pytest.raises(ValueError, match="NaN or infinity"):
        model.predict(IMAGES + np.inf)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"label_stride": 3, "pool_size": 4},
        {"filter_size": 4, "context_size": 2, "pool_size": 2},
    ],
)
def test_a_large_image_runs_in_blocks_with_the_same_result(monkeypatch, settings):
    model = make_labeler(updates=2, dilation=1, **settings).fit(*make_dataset((8, 8)))
    model.V_ *= 10  # So that the edge of the receptive field matters.
    images = np.random.default_rng(0).normal(
        model.mean_, model.scale_, (2, len(model.mean_), 61, 70)
    )
    expected = model.staged_predict_proba(images)
    sizes, conv = [], cd.conv
    monkeypatch.setattr(cd, "conv", lambda x, *a, **k: sizes.append(x.shape[3]) or conv(x, *a, **k))
    monkeypatch.setattr(_labeler, "_BLOCK_PIXELS", 100)
    assert_allclose(model.staged_predict_proba(images), expected, atol=1e-5)
    assert max(sizes) < 70


def test_masks_and_units_are_refused_in_every_operand():
    from astropy.units import m
    from astropy.utils.masked import Masked

    images, labels = make_dataset((8, 8))
    model = make_labeler(updates=2).fit(images, labels)
    probabilities = model.predict_proba(images)
    for wrap, message in [(np.ma.array, "mask"), (Masked, "mask"), (lambda v: v * m, "unit")]:
        for function, *arrays in [
            (model.fit, wrap(images), labels),
            (model.fit, images, wrap(labels)),
            (model.predict, wrap(images)),
            (crf_refine, wrap(probabilities), images),
            (crf_refine, probabilities, wrap(images)),
        ]:
            with pytest.raises(TypeError, match=message):
                function(*arrays)
