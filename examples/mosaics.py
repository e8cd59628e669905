"""Labelled test images: random regions cut from photographs of brick, grass and gravel.

The photographs come with scikit-image, from CC0Textures, under the CC0 licence.
"""

import numpy as np
from skimage import data

TEXTURES = ("brick", "grass", "gravel")
LEFT_HALF, RIGHT_HALF = slice(0, 256), slice(256, 512)


def make_mosaics(count, columns, seed, size=64, regions=6):
    """uint8 images `(count, 1, size, size)` cut from the given columns, and their labels.

    Each pixel belongs to the nearest of `regions` random points, and each region shows a random
    part of a random photograph.
    """
    rng = np.random.default_rng(seed)
    photographs = np.stack([getattr(data, name)()[:, columns] for name in TEXTURES])
    y, x = np.mgrid[:size, :size]
    images, labels = [], []
    for _ in range(count):
        centre_y, centre_x = rng.uniform(0, size, (2, regions, 1, 1))
        region = np.hypot(y - centre_y, x - centre_x).argmin(axis=0)
        texture = rng.integers(len(TEXTURES), size=regions)[region]
        top, left = (rng.integers(n - size + 1, size=regions) for n in photographs.shape[1:])
        images.append(photographs[texture, top[region] + y, left[region] + x])
        labels.append(texture)
    return np.stack(images)[:, None], np.stack(labels)
