"""Data on which transform algorithms leak error from one window into another."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from .._harness.call import OPERATIONS, Call
from .._harness.case import Case
from .layers import INTERPOLATED, SAME, TILED
from .options import Layers

LAYERS: Layers = {
    "3x3": ((2, 5, 21, 27), (9, 5, 3, 3), SAME),
    "3x3-many-channels": ((1, 19, 14, 18), (17, 19, 3, 3), SAME),
    "5x5": ((1, 2, 22, 25), (8, 2, 5, 5), SAME),
    "1d": ((2, 3, 150), (5, 3, 3), SAME),
    "3d": ((1, 2, 9, 10, 13), (8, 2, 3, 3, 3), SAME),
    "strided": ((1, 3, 27, 31), (8, 3, 5, 3), {"stride": 2, "padding": 1}),
    "dilated": ((1, 3, 23, 26), (5, 3, 3, 3), {"dilation": 2, **SAME}),
    "tiled": ((1, 3, 21, 24), (5, 3, 3, 3, 2, 2), TILED),
    "interpolated": ((1, 2, 40, 45), (3, 2, 5, 5, 2, 2), INTERPOLATED),
    "depthwise": ((2, 5, 20, 27), (5, 1, 7, 7), {"groups": 5, **SAME}),
    "grouped": ((1, 12, 14, 19), (12, 4, 3, 3), {"groups": 3, **SAME}),
    "long-1d": ((2, 2, 1200), (3, 2, 65), SAME),
    "long-2d": ((1, 1, 50, 58), (2, 1, 11, 11), SAME),
}

_OUTLIER_FILLS = (
    "hot",
    "no-data",
    "non-finite",
    "corner",
    "zero-regions",
    "graded-pixels",
    "graded-planes",
)
_RAMP_FILLS = ("gentle-ramp", "steep-ramp", "exponential", "piecewise-constant")

#: The fills of the two operands. A single tap gives the tightest locality bound.
_DATA_FILLS = (
    *product(_OUTLIER_FILLS + _RAMP_FILLS, ["single-tap"]),
    *product(["no-data", "non-finite", "offset"], ["normal"]),
    ("near-overflow", "tiny"),
)
_KERNEL_GRAD_FILLS = (
    *product(["single-tap"], ("hot", "corner", "zero-regions", "graded-pixels", *_RAMP_FILLS)),
    *product(["normal"], ["non-finite", "graded-planes"]),
    *product(["non-finite", "graded-planes", "corner"], ["normal"]),
    ("graded-pixels", "graded-pixels"),
    ("no-data", "zero-regions"),
    ("masking", "no-data"),
    ("tiny", "near-overflow"),
)


def iter_cases(seed: int) -> Iterator[Case]:
    for name, fill in product(("depthwise", "long-2d"), ("normal", *_OUTLIER_FILLS)):
        call = Call("conv", *LAYERS[name], data=(fill, "separable"), seed=seed)
        yield call.to_case("locality", f"{name}-{fill}-separable")
    for (name, (x, w, options)), function in product(LAYERS.items(), OPERATIONS):
        fills = _KERNEL_GRAD_FILLS if function == "conv_kernel_grad" else _DATA_FILLS
        for data, dtype in product(fills, ("float32", "float64")):
            call = Call(function, x, w, options, dtype, data, seed=seed)
            yield call.to_case("locality", "-".join((name, *data, dtype)))
