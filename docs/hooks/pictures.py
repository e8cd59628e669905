"""A MkDocs hook that draws the pictures of variants.md, all from the library's own results."""

import io

import numpy as np
from matplotlib.figure import Figure
from mkdocs.structure.files import File
from skimage import data

import convdispatch as cd


def on_files(files, config):
    for draw in (
        draw_sharing,
        draw_geometry,
        draw_borders,
        draw_channels,
        draw_interleaving,
        draw_source_blur,
    ):
        picture = io.BytesIO()
        draw().savefig(picture, format="png", dpi=140)
        path = f"pictures/{draw.__name__.removeprefix('draw_')}.png"
        files.append(File.generated(config, path, content=picture.getvalue()))


def make_panels(titles, height, columns=None):
    columns = columns or len(titles)
    figure = Figure(figsize=(9, height), layout="constrained")
    row = figure.subplots(len(titles) // columns, columns).ravel()
    for axes, title in zip(row, titles, strict=True):
        axes.set(xticks=[], yticks=[])
        axes.set_title(title, fontsize=11)
    return figure, row


def show_matrix(axes, shape, length, **options):
    """The matrix of a kernel of `shape`, whose weights are numbered from 1."""
    w = 1 + np.arange(np.prod(shape)).reshape(shape)
    matrix = cd.conv_matrix(w, (1, length), **options).toarray()
    colours = np.ma.masked_where(matrix == 0, (matrix - 1) % 12)
    axes.imshow(colours, cmap="Set3", vmin=-0.5, vmax=11.5)
    for row, column in zip(*matrix.nonzero(), strict=True):
        axes.text(column, row, matrix[row, column], ha="center", va="center", fontsize=10)
    axes.set(xlabel="input", ylabel="output")


def draw_sharing():
    shapes = {"shared": (1, 1, 3), "tiled": (1, 1, 3, 2), "local": (1, 6, 1, 3)}
    figure, row = make_panels([f'"{name}", w of {shape}' for name, shape in shapes.items()], 2.6)
    for axes, (name, shape) in zip(row, shapes.items(), strict=True):
        show_matrix(axes, shape, 8, sharing=name)
    return figure


def draw_geometry():
    settings = [{"padding": name} for name in ("same", "causal", "full")]
    settings += [{"padding": "valid"}, {"stride": 2}, {"dilation": 2}]
    titles = [f"{name}={value!r}" for options in settings for name, value in options.items()]
    figure, row = make_panels(titles, 5, columns=3)
    for axes, options in zip(row, settings, strict=True):
        show_matrix(axes, (1, 1, 3), 7, **options)
    return figure


def draw_borders():
    modes = ["zeros", "reflect", "symmetric", "replicate", "circular"]
    figure, row = make_panels(modes, 2.1)
    for axes, mode in zip(row, modes, strict=True):
        face = data.astronaut()[40:200:2, 150:310:2]
        axes.imshow(cd.correlate(face, [[1]], channel_axis=-1, padding=36, padding_mode=mode))
    return figure


def draw_channels():
    variants = {
        "dense": (6, {}),
        "groups=2": (3, {"groups": 2}),
        "groups=6 (depthwise)": (1, {"groups": 6}),
        "connections": (3, {"connections": [[(o + c) % 6 for c in range(3)] for o in range(6)]}),
    }
    figure, row = make_panels(list(variants), 2.5)
    for axes, (width, options) in zip(row, variants.values(), strict=True):
        matrix = cd.conv_matrix(np.ones((6, width, 1)), (6, 1), **options).toarray()
        axes.pcolor(matrix[::-1], cmap="Blues", vmin=-0.1, vmax=1.5, edgecolor="white", linewidth=2)
        axes.set(xlabel="input channel", ylabel="output channel", aspect="equal")
    return figure


def draw_interleaving():
    titles = ['"tiled", 2 by 2 kernels', '"local", one kernel per quadrant']
    figure, row = make_panels(titles, 3.2)
    kernels = np.array([[[[0, 1], [2, 3]]]])
    quadrants = kernels[0, 0].repeat(4, axis=0).repeat(4, axis=1)[..., None, None]
    for axes, kernel, name in zip(row, (kernels, quadrants), ("tiled", "local"), strict=True):
        used = cd.correlate(np.ones((8, 8), int), kernel, sharing=name)
        axes.imshow(used, cmap="Set3", vmin=-0.5, vmax=11.5)
        for (i, j), index in np.ndenumerate(used):
            axes.text(j, i, index, ha="center", va="center")
    return figure


def draw_source_blur():
    """Two points of light, each beside the border between a sharp half and a blurred half."""
    figure, row = make_panels(
        ["two points", "conv: each pixel gathers", "conv_transpose: each spreads"], 3.7
    )
    points = np.zeros((1, 32, 32))
    points[0, 8, 14] = points[0, 23, 17] = 1
    widths = np.where(np.arange(32) < 16, 0.6, 2.5)[:, None, None]
    kernels = np.exp(-(np.mgrid[-6:7, -6:7] ** 2).sum(axis=0) / (2 * widths**2))
    kernels /= kernels.sum(axis=(1, 2), keepdims=True)
    w = np.broadcast_to(kernels[:, None], (1, 32, 32, 1, 13, 13))
    blurred = [f(points, w, sharing="local", padding="same") for f in (cd.conv, cd.conv_transpose)]
    for axes, image in zip(row, [points, *blurred], strict=True):
        axes.imshow(image[0], cmap="magma", vmin=0, vmax=0.03)
        axes.axvline(15.5, color="white", linewidth=0.6, linestyle=":")
        axes.set_xlabel(
            f"light in each point: {image[0, :16].sum():.2f}, {image[0, 16:].sum():.2f}"
        )
    return figure
