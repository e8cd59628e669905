"""Write the files beside this one with Keras 2: `pip install tensorflow tf_keras`, and run it."""

from pathlib import Path

import numpy as np
import tf_keras
from tf_keras.layers import LocallyConnected1D, LocallyConnected2D

DIRECTORY = Path(__file__).parent

tf_keras.utils.set_random_seed(0)
options = {"activation": "tanh", "bias_initializer": "random_normal"}
first = {"data_format": "channels_first", **options}
model = tf_keras.Sequential([
    tf_keras.Input((9, 8, 2)),
    LocallyConnected2D(5, (3, 2), strides=(2, 1), **options),
    LocallyConnected2D(3, (2, 3), **first),
    tf_keras.layers.Reshape((18, 3)),
    LocallyConnected1D(6, 3, strides=2, **options),
    LocallyConnected1D(2, 3, **first),
])  # fmt: skip
x = np.random.default_rng(0).standard_normal((3, 9, 8, 2), np.float32)
model.save(DIRECTORY / "keras2.h5")
np.savez(DIRECTORY / "keras2.npz", x=x, y=model(x).numpy())
