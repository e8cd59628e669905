"""A photograph through a shared, a tiled and a locally connected layer, forward and back.

Every available backend runs the three operations of each layer. The table gives its time, the
algorithm that it chose and its distance from the float64 result. The picture goes to output/.
"""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from skimage import data, transform

import convdispatch as cd

SIZE = 256
TOLERANCE = 1e-5
OUTPUT_PATH = Path("output/demo.png")


@dataclass
class Layer:
    """A convolution with a ReLU after it, and its arrays from one forward and backward pass."""

    caption: str
    w: np.ndarray
    options: dict
    x: np.ndarray | None = None
    y: np.ndarray | None = None
    grad: np.ndarray | None = None

    def make_calls(self, dtype):
        x, w, grad = (array.astype(dtype, order="C") for array in (self.x, self.w, self.grad))
        return {
            "forward": partial(cd.conv, x, w, **self.options),
            "input grad": partial(cd.conv_input_grad, grad, w, x.shape, **self.options),
            "kernel grad": partial(cd.conv_kernel_grad, grad, x, w.shape, **self.options),
        }


def make_layers():
    rows, columns = np.mgrid[-2:3, -2:3]

    def gaussian(width):
        weights = np.exp(-(rows**2 + columns**2) / (2 * width**2))
        return weights / weights.sum(axis=(-2, -1), keepdims=True)

    # Edges in six directions, then red against green and blue against yellow.
    angles = np.linspace(0, 2 * np.pi, 6, endpoint=False)
    slopes = [gaussian(1) * (np.cos(angle) * columns + np.sin(angle) * rows) for angle in angles]
    colours = np.multiply.outer([[1, -1, 0], [-0.5, -0.5, 1]], gaussian(1))
    shared = np.concatenate([np.stack([slopes] * 3, axis=1), colours])

    # Each of the 2 by 2 tiles passes on another channel, so that four maps interleave.
    tiled = np.zeros((8, 8, 3, 3, 2, 2))
    for channel, i, j in np.ndindex(8, 2, 2):
        tiled[channel, (channel + 2 * i + j) % 8, :, :, i, j] = gaussian(0.5)[1:-1, 1:-1]

    # Each output adds up two channels, under a blur that widens from left to right.
    side = SIZE // 2
    blurs = np.broadcast_to(gaussian(np.linspace(0.2, 2, side)[:, None, None]), (side, side, 5, 5))
    local = np.broadcast_to(blurs[:, :, None], (4, side, side, 2, 5, 5))

    same = {"padding": "same", "padding_mode": "reflect"}
    return [
        Layer("edges and colours", shared, {"sharing": "shared", "stride": 2, **same}),
        Layer("four maps interleaved", tiled, {"sharing": "tiled", **same}),
        Layer("blur widens to the right", local, {"sharing": "local", "groups": 4, **same}),
    ]


def run_forward_and_backward(image, layers):
    """Fill in the layers, and return the image's gradient of half the last maps' squared norm."""
    for layer in layers:
        layer.x, layer.y = image, cd.conv(image, layer.w, **layer.options)
        image = np.maximum(layer.y, 0)
    grad = image
    for layer in reversed(layers):
        layer.grad = grad * (layer.y > 0)
        grad = cd.conv_input_grad(layer.grad, layer.w, layer.x.shape, **layer.options)
    return grad


def time_call(call):
    """The result and the best seconds of three calls; the first may compile."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)


def compare_backends(layers):
    """Print the table, and return the largest disagreement in it."""
    backends = cd.list_backends()
    for backend in backends:
        print(f"{backend.name}: {'available' if backend.available else backend.reason}")
    print(f"\n{'layer':8}{'operation':13}{'backend':9}{'algorithm':10}{'ms':>8}  disagreement")
    errors = []
    for layer in layers:
        references = layer.make_calls(np.float64)
        for operation, call in layer.make_calls(np.float32).items():
            exact = references[operation](backend="numpy")
            automatic = cd.explain(call).backend
            for name in (backend.name for backend in backends if backend.available):
                result, seconds = time_call(partial(call, backend=name))
                errors.append(np.linalg.norm(result - exact) / np.linalg.norm(exact))
                print(
                    f"{layer.options['sharing']:8}{operation:13}{name:9}"
                    f"{cd.explain(call, backend=name).algorithm:10}{1e3 * seconds:8.2f}"
                    f"  {errors[-1]:.1e}{'  <- automatic' if name == automatic else ''}",
                    flush=True,
                )
    return np.max(errors)


def show_image(axes, image, title, **style):
    axes.imshow(image, interpolation="nearest", **style)
    axes.set(xticks=[], yticks=[])
    axes.set_title(title, fontsize=10)


def draw_figure(photograph, layers, image_grad):
    figure = Figure(figsize=(14, 11.5), layout="constrained")
    maps, matrices = figure.subfigures(2, 1, height_ratios=[3, 1])
    grid = maps.subplots(3, 5)
    show_image(grid[0, 0], photograph, "photograph")
    show_image(grid[1, 0], np.maximum(layers[1].y[0, 0, 20:68, 32:80], 0), "tiled map 0, enlarged")
    show_image(
        grid[2, 0], np.linalg.norm(image_grad[0], axis=0), "gradient at the image", cmap="gray"
    )
    for row, layer in zip(grid, layers, strict=True):
        channels = np.linspace(0, len(layer.w) - 1, 4).astype(int)
        for axes, channel in zip(row[1:], channels, strict=True):
            feature = np.maximum(layer.y[0, channel], 0)
            title = f"{layer.options['sharing']} map {channel}\n{layer.caption}"
            show_image(axes, feature, title, vmax=np.percentile(feature, 99.5))

    matrices.suptitle("A 3 by 3 convolution of a 6 by 6 image as a matrix; a colour is a weight")
    shapes = {"shared": (1, 1, 3, 3), "tiled": (1, 1, 3, 3, 2, 2), "local": (1, 4, 4, 1, 3, 3)}
    pairs = matrices.subplots(1, 6, width_ratios=[36, 16] * 3).reshape(3, 2)
    for pair, (sharing, shape) in zip(pairs, shapes.items(), strict=True):
        w = 1.0 + np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape)
        matrix = np.ma.masked_equal(cd.conv_matrix(w, (1, 6, 6), sharing=sharing).toarray(), 0)
        show_image(pair[0], matrix, f"{sharing}: forward", cmap="turbo")
        show_image(pair[1], matrix.T, "transpose:\ninput gradient", cmap="turbo")
    OUTPUT_PATH.parent.mkdir(exist_ok=True)
    figure.savefig(OUTPUT_PATH, dpi=100)


def main():
    photograph = transform.resize(data.astronaut(), (SIZE, SIZE))
    layers = make_layers()
    with cd.use_backend("numpy"):
        image_grad = run_forward_and_backward(photograph.transpose(2, 0, 1)[None].copy(), layers)
    max_error = compare_backends(layers)
    draw_figure(photograph, layers, image_grad)
    print(
        f"\nDisagreement is |float32 result - float64 result| / |float64 result|. See {OUTPUT_PATH}"
    )
    if not max_error <= TOLERANCE:
        raise SystemExit(f"a backend disagrees by {max_error:.1e}, more than {TOLERANCE}")


if __name__ == "__main__":
    main()
