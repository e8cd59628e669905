"""One face classifier with shared, tiled and local kernels, and with a connection table.

The data are scikit-image's 200 patches from Labeled Faces in the Wild (Huang and others, 2007):
half faces, half background. Accuracy is by four-fold cross-validation, so its error is about 2%.
"""

import time
from pathlib import Path

import numpy as np
from adam import run_adam
from matplotlib.figure import Figure
from skimage import data

import convdispatch as cd

# As in LeNet-5, each of 12 outputs reads three or four neighbours among the 6 inputs.
TABLE = [[(first + i) % 6 for i in range(count)] for count in (3, 4) for first in range(6)]

TILED, LOCAL = {"sharing": "tiled"}, {"sharing": "local"}

# For each variant, the options and kernel shape of two layers: 24 to 20 wide, and 10 to 8.
VARIANTS = {
    "shared": [({}, (6, 1, 5, 5)), ({}, (12, 6, 3, 3))],
    "tiled": [(TILED, (6, 1, 5, 5, 2, 2)), (TILED, (12, 6, 3, 3, 2, 2))],
    "local": [(LOCAL, (6, 20, 20, 1, 5, 5)), (LOCAL, (12, 8, 8, 6, 3, 3))],
    "table": [({}, (6, 1, 5, 5)), ({"connections": TABLE}, (12, 4, 3, 3))],
}


class Classifier:
    """Two layers that convolve, pool and rectify, then a logistic unit."""

    def __init__(self, layers, rng):
        self.options = [options for options, _ in layers]
        shapes = [*(shape for _, shape in layers), (1, 12, 4, 4)]
        self.kernels = [0.15 * rng.standard_normal(shape, np.float32) for shape in shapes]
        self.biases = [np.zeros(len(kernel), np.float32) for kernel in self.kernels]

    def forward(self, x):
        """The score of each image, and each layer's input and output."""
        layers = []
        for w, bias, options in zip(self.kernels, self.biases, [*self.options, {}], strict=True):
            if layers:
                x = np.maximum(cd.max_pool(layers[-1][1], 2), 0)
            layers.append((x, cd.conv(x, w, bias, **options)))
        return layers[-1][1].ravel(), layers

    def compute_gradients(self, images, is_face):
        scores, layers = self.forward(images)
        grad = ((1 + np.tanh(scores / 2)) / 2 - is_face).reshape(-1, 1, 1, 1) / len(images)
        d_kernels, d_biases = [], []
        for i, options in reversed(list(enumerate([*self.options, {}]))):
            x, w = layers[i][0], self.kernels[i]
            d_kernels.insert(0, cd.conv_kernel_grad(grad, x, w.shape, **options))
            d_biases.insert(0, cd.bias_grad(grad, self.biases[i].shape))
            if i:
                grad = cd.conv_input_grad(grad, w, x.shape, **options) * (x > 0)
                grad = cd.max_pool_grad(grad, layers[i - 1][1], 2)
        return d_kernels + d_biases

    def fit(self, images, is_face, updates, rng):
        def compute_batch_gradients():
            batch = rng.choice(len(images), 16)
            return self.compute_gradients(images[batch], is_face[batch])

        run_adam(self.kernels + self.biases, compute_batch_gradients, updates, rate=0.01)


def compare_variants(images, is_face, updates):
    """For each variant: parameters, accuracy, and seconds per fit."""
    results = {}
    for name, layers in VARIANTS.items():
        rng, is_correct, seconds = np.random.default_rng(0), [], []
        for fold in range(4):
            is_held_out = np.arange(len(images)) % 4 == fold
            model, start = Classifier(layers, rng), time.perf_counter()
            model.fit(images[~is_held_out], is_face[~is_held_out], updates, rng)
            seconds.append(time.perf_counter() - start)
            is_correct += list((model.forward(images[is_held_out])[0] > 0) == is_face[is_held_out])
        unconnected = 9 * sum(4 - len(row) for row in TABLE) * (name == "table")
        parameters = sum(w.size for w in model.kernels + model.biases) - unconnected
        results[name] = parameters, np.mean(is_correct), np.median(seconds)
    return results


def measure_invariance(images):
    """How much an edge detector's response changes, relatively, when the image moves.

    Pooling shared units gives invariance to small shifts. If a tile's four units are the detector's
    four rotations, then pooling over the tile gives invariance to those too.
    """
    edge = np.outer([1, 2, 3, 2, 1], [-1, -1, 0, 1, 1]).astype(np.float32)
    rotations = np.stack([np.rot90(edge, k) for k in range(4)], axis=-1).reshape(1, 1, 5, 5, 2, 2)
    responses = {
        "shared": lambda x: cd.conv(x, edge[None, None]).clip(0),
        "shared, pooled": lambda x: cd.max_pool(cd.conv(x, edge[None, None]), 4).clip(0),
        "tiled, pooled": lambda x: cd.max_pool(cd.conv(x, rotations, sharing="tiled"), 4).clip(0),
    }
    changes = {}
    for name, respond in responses.items():
        original, shifted = respond(images[..., :24, :24]), respond(images[..., :24, 1:])
        rotated = np.rot90(respond(np.rot90(images[..., :24, :24], axes=(2, 3))), axes=(3, 2))
        changes[name] = [
            np.linalg.norm(r - original) / np.linalg.norm(original) for r in (shifted, rotated)
        ]
    return changes


def main(updates=150):
    patches = data.lfw_subset().astype(np.float32)[:, None]
    images, is_face = (patches - patches.mean()) / patches.std(), np.arange(200) < 100
    results, changes = (
        compare_variants(images[..., :24, :24], is_face, updates),
        measure_invariance(images[is_face]),
    )
    for name, (parameters, accuracy, seconds) in results.items():
        print(
            f"{name:7} {parameters:7,} parameters  {accuracy:.1%} correct  {seconds:.2f} s per fit"
        )
    for name, (shift, rotation) in changes.items():
        print(f"{name:15} changes by {shift:.0%} under a one-pixel shift, {rotation:.0%} rotated")

    figure = Figure(figsize=(13, 5), layout="constrained")
    layout = [["data"] * 4, ["parameters", "accuracy", "seconds per fit", "change"]]
    axes = figure.subplot_mosaic(layout, height_ratios=[1, 3])
    axes["data"].imshow(np.hstack(patches[92:108, 0]), cmap="gray")
    axes["data"].set_axis_off()
    columns = zip(*results.values(), strict=True)
    for title, values, number_format in zip(
        layout[1], columns, ["{:,.0f}", "{:.1%}", "{:.2f}"], strict=False
    ):
        axes[title].bar_label(axes[title].bar(list(results), values), fmt=number_format)
        axes[title].set(title=title, yticks=[], ymargin=0.1)
    changes_by_motion = np.transpose(list(changes.values()))
    for i, label in enumerate(["one-pixel shift", "90-degree rotation"]):
        bars = axes["change"].bar(
            np.arange(3) + 0.4 * i - 0.2, changes_by_motion[i], 0.4, label=label
        )
        axes["change"].bar_label(bars, fmt="{:.0%}")
    axes["change"].set_xticks(range(3), [name.replace(" ", "\n") for name in changes])
    axes["change"].set(title="an edge detector's change", yticks=[], ylim=(0, 1.6))
    axes["change"].legend()
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/sharing.png")
    return results, changes


if __name__ == "__main__":
    main()
