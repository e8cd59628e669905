"""An autoencoder with tied weights: the decoder is `conv_transpose` with the encoder's kernel.

It trains on crops of three of scikit-image's photographs, and then compresses a fourth into a code
with a quarter as many numbers.
"""

from pathlib import Path

import numpy as np
from adam import run_adam
from matplotlib.figure import Figure
from skimage import data

import convdispatch as cd

KERNEL_SHAPE = (12, 3, 8, 8)
OPTIONS = {"stride": 4, "padding": "same"}


def normalize(photograph):
    return np.moveaxis(photograph, -1, 0) / np.float32(255) - 0.5


def encode_and_decode(x, w):
    code = np.tanh(cd.conv(x, w, **OPTIONS) / 4) * 4
    return code, cd.conv_transpose(code, w, **OPTIONS)


def compute_gradient(x, w):
    """The gradient of the squared error. The kernel is used twice, so it has two terms."""
    code, decoded = encode_and_decode(x, w)
    error = (decoded - x) / len(x)
    d_code = cd.conv_transpose_input_grad(error, w, code.shape, **OPTIONS) * (1 - code**2 / 16)
    as_decoder = cd.conv_transpose_kernel_grad(error, code, w.shape, **OPTIONS)
    return as_decoder + cd.conv_kernel_grad(d_code, x, w.shape, **OPTIONS)


def main(updates=1500):
    rng = np.random.default_rng(0)
    photographs = [normalize(load()) for load in (data.astronaut, data.coffee, data.rocket)]
    w = 0.02 * rng.standard_normal(KERNEL_SHAPE, np.float32)

    def compute_batch_gradients():
        corners = rng.integers(360, size=(6, 2))
        crops = [photographs[n % 3][:, i : i + 32, j : j + 32] for n, (i, j) in enumerate(corners)]
        return [compute_gradient(np.stack(crops), w)]

    run_adam([w], compute_batch_gradients, updates, rate=0.01)
    cat = normalize(data.chelsea()[:, :448])
    code, decoded = encode_and_decode(cat, w)
    decibels = -10 * np.log10(np.mean((decoded - cat) ** 2))
    print(f"an unseen photograph from {code.size / cat.size:.0%} of its size: {decibels:.1f} dB")

    kernels = np.pad(w / abs(w).max() / 2, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=0.5)
    panels = {
        "unseen photograph": cat,
        f"decoded: {decibels:.1f} dB": decoded,
        "the 12 kernels": np.block([list(row) for row in kernels.reshape(3, 4, 3, 10, 10)]),
    }
    figure = Figure(figsize=(13, 3.4), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        axes.imshow(np.moveaxis(image + 0.5, 0, -1).clip(0, 1))
        axes.set(title=title, xticks=[], yticks=[])
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/autoencoder.png")
    return decibels


if __name__ == "__main__":
    main()
