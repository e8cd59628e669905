"""The filters' own algorithms: stencils, separable passes and overlap-save."""

from __future__ import annotations

from functools import partial

import numpy as np

import convdispatch as cd


class Filters:
    params = (("sobel-uint8", "gaussian", "large-kernel-with-outliers", "long-signal"),)
    param_names = ("case",)
    timeout = 300

    def setup(self, case: str) -> None:
        draw = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
        image, kernel, options = draw((1024, 1024)), draw((65, 65)), {}
        if case == "sobel-uint8":
            image, kernel = np.uint8(abs(40 * image)), np.outer([1, 2, 1], [-1, 0, 1])
            options["dtype"] = np.int16
        elif case == "gaussian":
            line = np.exp(-(np.linspace(-3, 3, 25, dtype=np.float32) ** 2) / 2)
            kernel = np.outer(line, line)
        elif case == "long-signal":
            image, kernel = image.ravel(), kernel.ravel()
        else:
            image[100, 200], image[700, 300] = 1e8, np.nan
        self.call = partial(cd.correlate, image, kernel, **options)
        self.call()

    def time_call(self, case: str) -> None:
        self.call()
