"""Undoing a blur that grows towards the edge of the field, given as a 5x5 grid of kernels.

LSQR restores a photograph through `conv_operator`, and Richardson-Lucy a star field with bad
pixels. Then `svds` finds a layer's largest singular value, which exceeds its flattened kernel's.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.sparse.linalg import lsqr, svds
from skimage import data, transform

import convdispatch as cd

NOISE = 0.002
SKY_COUNTS = 100
OPTIONS = {"sharing": "interpolated", "padding": "same", "padding_mode": "reflect"}


def make_lens_kernels(node_count=5, tap_count=15):
    """A Gaussian for each node, from 1 pixel wide at the centre to 2.6 in the corners."""
    y, x = np.meshgrid(*[np.linspace(-1, 1, node_count)] * 2)
    offsets = np.arange(tap_count) - tap_count // 2
    squared_radii = (offsets[:, None] ** 2 + offsets**2)[:, :, None, None]
    kernels = np.exp(-squared_radii / (2 * (1 + 0.8 * (y**2 + x**2)) ** 2))
    return kernels / kernels.sum(axis=(0, 1))


def restore_photograph(size, rng):
    sharp = transform.resize(data.camera(), (size, size))
    blur = cd.conv_operator(make_lens_kernels(), sharp.shape, **OPTIONS)
    blurred = blur @ sharp.ravel() + NOISE * rng.standard_normal(size**2)
    restored = lsqr(blur, blurred, damp=0.03, x0=blurred, iter_lim=50)[0]
    return sharp, blurred.reshape(size, size), restored.reshape(size, size)


def restore_star_field(size, rng, iteration_count=150):
    """The true sky, a photon-count image of it with dead pixels and a dead column, and its fit."""
    sky = np.full((size, size), float(SKY_COUNTS))
    star_count = size**2 // 300
    sky[tuple(rng.integers(size, size=(2, star_count)))] += 10 ** rng.uniform(3.5, 5, star_count)
    kernels = make_lens_kernels()
    blur = cd.conv_operator(kernels, sky.shape, **OPTIONS).T  # Each star spreads its own kernel.
    observed = rng.poisson(blur @ sky.ravel()).reshape(sky.shape).astype(float)
    observed[rng.random(sky.shape) < 0.01] = observed[:, size // 3] = np.nan

    # Each update averages the ratio of data to model over a window. "omit" leaves the bad pixels
    # out of that average, which is Richardson-Lucy for the good pixels alone.
    estimate = np.full_like(sky, np.nanmean(observed))
    for _ in range(iteration_count):
        ratio = observed / (blur @ estimate.ravel()).reshape(sky.shape)
        estimate *= cd.correlate(ratio, kernels, nan_policy="omit", **OPTIONS)
    return sky, observed, estimate


def find_largest_singular_values():
    """Of a layer of three edge detectors, and of its kernel as a matrix."""
    sobel = np.outer([1, 2, 1], [-1, 0, 1]) / 4
    laplace = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]]) / 4
    w = np.stack([sobel, sobel.T, laplace])[:, None]
    layer = cd.conv_operator(w, (1, 32, 32), padding="same")
    largest = svds(layer, k=1, return_singular_vectors=False, random_state=0)[0]
    return largest, np.linalg.norm(w.reshape(len(w), -1), 2)


def save_figure(photographs, star_fields, titles):
    figure = Figure(figsize=(13, 9.2), layout="constrained")
    panels = figure.subplots(2, 3)
    for axes, image in zip(panels[0], photographs, strict=True):
        axes.imshow(image, cmap="gray", vmin=0, vmax=1)
    for axes, image in zip(panels[1], star_fields, strict=True):
        axes.set_facecolor("red")  # Bad pixels show through.
        axes.imshow(image, cmap="gray", norm="log", vmin=SKY_COUNTS, vmax=50 * SKY_COUNTS)
    for axes, title in zip(panels.flat, titles, strict=True):
        axes.set(title=title, xticks=[], yticks=[])
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/deblur.png")


def main(size=256):
    rng = np.random.default_rng(0)
    sharp, *others = photographs = restore_photograph(size, rng)
    before, after = (-10 * np.log10(np.mean((image - sharp) ** 2)) for image in others)
    print(f"blurred: {before:.1f} dB; restored: {after:.1f} dB")
    sky, *images = star_fields = restore_star_field(size, rng)
    is_star = sky > SKY_COUNTS
    shares = [np.nanmedian((image - SKY_COUNTS)[is_star] / sky[is_star]) for image in images]
    print(f"a star's light in its own pixel: {shares[0]:.0%} observed, {shares[1]:.0%} restored")
    largest, flattened = find_largest_singular_values()
    print(f"largest singular value: {largest:.3f}; of the flattened kernel: {flattened:.3f}")

    titles = ["photograph", f"blurred: {before:.1f} dB", f"restored by LSQR: {after:.1f} dB"]
    titles += ["star field", "observed, with bad pixels in red", "restored by Richardson-Lucy"]
    save_figure(photographs, star_fields, titles)
    return before, after, shares, largest, flattened


if __name__ == "__main__":
    main()
