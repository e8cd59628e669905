"""Tests that `test_backends.py` runs in a process for each backend, as Keras fixes it on import."""

from pathlib import Path

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from convdispatch.keras import LocallyConnected1D, LocallyConnected2D

DIRECTORY = Path(__file__).parent


def test_a_model_saved_by_keras_2_gives_the_same_outputs():
    layers = {layer.__name__: layer for layer in (LocallyConnected1D, LocallyConnected2D)}
    model = keras.models.load_model(DIRECTORY / "keras2.h5", custom_objects=layers)
    data = np.load(DIRECTORY / "keras2.npz")
    assert_allclose(model.predict(data["x"], verbose=0), data["y"], atol=1e-6)


def test_it_trains_saves_and_loads(tmp_path, normal):
    keras.utils.set_random_seed(0)
    x = normal(256, 5, 4, 2, dtype=np.float32)
    y = x[:, 1:, 1:] * normal(4, 3, 2) + normal(4, 3, 2)  # A gain and an offset per position.
    layer = LocallyConnected2D(2, 2, kernel_regularizer=keras.regularizers.L2(1e-9))
    model = keras.Sequential([keras.Input(x.shape[1:]), layer])
    model.compile(keras.optimizers.SGD(4.0), "mse")
    model.fit(x, y, batch_size=128, epochs=25, verbose=0)
    assert_allclose(model.predict(x, verbose=0), y, atol=1e-2)

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.layers[0].get_config() == layer.get_config()
    assert_array_equal(loaded.predict(x, verbose=0), model.predict(x, verbose=0))


def test_equal_kernels_with_same_padding_are_a_convolution(normal):
    x, options = normal(2, 8, 3), {"strides": 2, "padding": "same", "use_bias": False}
    conv, local = keras.layers.Conv1D(4, 3, **options), LocallyConnected1D(4, 3, **options)
    expected = keras.ops.convert_to_numpy(conv(x))
    local.build(x.shape)
    local.set_weights([np.tile(conv.get_weights()[0].reshape(9, 4), (4, 1, 1))])
    assert_allclose(keras.ops.convert_to_numpy(local(x)), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_mixed_precision(dtype):
    layer = LocallyConnected1D(1, 3, kernel_initializer="ones", dtype=f"mixed_{dtype}")
    y = layer(np.ones((1, 4, 2), np.uint8))
    assert (keras.ops.dtype(y), layer.kernel.dtype) == (dtype, "float32")
    assert_array_equal(keras.ops.convert_to_numpy(keras.ops.cast(y, "float32")), [[[6], [6]]])


def test_bad_arguments_name_their_cause():
    with pytest.raises(ValueError, match="implementation is 2"):
        LocallyConnected1D(1, 3, implementation=2)
    with pytest.raises(ValueError, match="kernel_size is"):
        LocallyConnected2D(1, (3, 3, 3))
    with pytest.raises(ValueError, match="every axis after the batch"):
        LocallyConnected1D(1, 3)(keras.Input((None, 2)))
    layer = LocallyConnected1D(1, 3)
    layer(np.ones((1, 4, 2)))
    with pytest.raises(ValueError, match=r"expected shape=\(None, 4, 2\)"):
        layer(np.ones((1, 5, 2)))
