"""Layers large and odd enough to fill vector kernels and tiles, and to leave remainders."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .._harness.call import OPERATIONS, Call
from .._harness.case import Case
from .options import Layers

SAME = {"padding": "same"}
TILED = {"sharing": "tiled", **SAME}
LOCAL = {"sharing": "local"}
INTERPOLATED = {"sharing": "interpolated", **SAME}

FAMILIES: dict[str, Layers] = {
    "dense": {
        "3x3": ((2, 19, 21, 26), (21, 19, 3, 3), SAME),
        "3x3-valid": ((1, 16, 18, 34), (32, 16, 3, 3), {}),
        "3x3-many-channels": ((1, 67, 13, 15), (70, 67, 3, 3), SAME),
        "3x3-small-map": ((3, 131, 5, 7), (83, 131, 3, 3), SAME),
        "3x3-many-tiles": ((3, 5, 70, 83), (9, 5, 3, 3), {"padding": [(2, 0), (-1, 3)]}),
        "5x5": ((2, 17, 19, 22), (18, 17, 5, 5), SAME),
        "3x5": ((1, 18, 17, 23), (17, 18, 3, 5), {"padding": "full"}),
        "1x7": ((2, 17, 9, 33), (19, 17, 1, 7), SAME),
        "4x2": ((1, 20, 15, 18), (17, 20, 4, 2), SAME),
        "1d-3": ((2, 69, 203), (35, 69, 3), SAME),
        "1d-5": ((2, 18, 301), (17, 18, 5), {"padding": "causal"}),
        "3d-3": ((1, 17, 7, 9, 11), (19, 17, 3, 3, 3), SAME),
        "3d-5": ((1, 5, 9, 10, 11), (6, 5, 5, 5, 5), SAME),
        "pointwise": ((2, 71, 13, 15), (37, 71, 1, 1), {}),
        "reflect": ((1, 17, 14, 19), (18, 17, 3, 3), {"padding_mode": "reflect", **SAME}),
    },
    "strided": {
        "3x3": ((2, 19, 23, 28), (21, 19, 3, 3), {"stride": 2, "padding": 1}),
        "5x5": ((1, 17, 25, 30), (18, 17, 5, 5), {"stride": (2, 3), **SAME}),
        "stem": ((2, 3, 45, 50), (33, 3, 7, 7), {"stride": 2, "padding": 3}),
        "patches": ((2, 3, 33, 44), (35, 3, 4, 4), {"stride": 4}),
        "pointwise": ((2, 35, 13, 16), (19, 35, 1, 1), {"stride": 2}),
        "3d": ((1, 9, 9, 12, 13), (17, 9, 3, 3, 3), {"stride": (1, 2, 2), "padding": 1}),
        "dilated": ((1, 19, 22, 25), (17, 19, 3, 3), {"dilation": (2, 3), **SAME}),
        "dilated-1d": ((2, 17, 400), (18, 17, 5), {"dilation": 6, "stride": 4, **SAME}),
    },
    "grouped": {
        "depthwise-3": ((2, 37, 19, 43), (37, 1, 3, 3), {"groups": 37, **SAME}),
        "depthwise-7": ((2, 19, 21, 35), (19, 1, 7, 7), {"groups": 19, **SAME}),
        "depthwise-21": ((1, 5, 27, 35), (5, 1, 21, 21), {"groups": 5, **SAME}),
        "depthwise-strided": ((2, 18, 21, 39), (18, 1, 5, 5), {"groups": 18, "stride": 2, **SAME}),
        "depthwise-1d": ((2, 67, 150), (67, 1, 4), {"groups": 67, "padding": "causal"}),
        "depthwise-3d": ((1, 17, 6, 9, 19), (17, 1, 3, 3, 3), {"groups": 17, **SAME}),
        "multiplier": ((2, 9, 17, 21), (27, 1, 3, 3), {"groups": 9, **SAME}),
        "narrow": ((2, 36, 15, 22), (36, 4, 3, 3), {"groups": 9, **SAME}),
        "wide": ((1, 34, 14, 19), (38, 17, 3, 3), {"groups": 2, **SAME}),
    },
    "few-channels": {
        "one-image": ((1, 1, 97, 131), (1, 1, 5, 5), SAME),
        "one-input": ((9, 1, 28, 28), (6, 1, 5, 5), {}),
        "three-inputs": ((2, 3, 27, 37), (67, 3, 3, 3), SAME),
        "one-output": ((2, 33, 21, 37), (1, 33, 3, 3), SAME),
    },
    "long-kernels": {
        "1d": ((2, 3, 2100), (5, 3, 129), SAME),
        "1d-many-channels": ((1, 17, 700), (18, 17, 33), SAME),
        "1d-strided": ((2, 2, 3000), (3, 2, 100), {"stride": 3, "dilation": 2}),
        "2d": ((1, 2, 70, 85), (3, 2, 15, 12), SAME),
        "3d": ((1, 1, 15, 17, 20), (2, 1, 7, 7, 9), SAME),
    },
    "unshared": {
        "tiled-2x2": ((2, 19, 17, 22), (18, 19, 3, 3, 2, 2), TILED),
        "tiled-3x2-strided": ((1, 17, 25, 27), (19, 17, 5, 5, 3, 2), {"stride": 2, **TILED}),
        "tiled-1d": ((2, 18, 211), (17, 18, 3, 5), TILED),
        "interpolated": ((2, 9, 37, 41), (10, 9, 3, 3, 3, 2), INTERPOLATED),
        "interpolated-image": ((1, 1, 70, 85), (1, 1, 15, 12, 2, 3), INTERPOLATED),
        "local": ((35, 5, 9, 11), (17, 7, 9, 5, 3, 3), LOCAL),
        "local-one-sample": ((1, 17, 10, 13), (9, 6, 9, 17, 5, 5), LOCAL),
        "local-depthwise": ((3, 3, 12, 19), (3, 12, 19, 1, 3, 3), {"groups": 3, **LOCAL, **SAME}),
    },
}

#: Layers whose sums are too long for a single float32 accumulator.
LONG_SUMS: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {
    "conv": ((1, 20_000, 4, 6), (2, 20_000, 3, 3)),
    "conv_input_grad": ((1, 1, 6, 8), (20_000, 1, 3, 3)),
    "conv_kernel_grad": ((4, 1, 300, 330), (3, 1, 3, 3)),
}


def iter_cases(seed: int) -> Iterator[Case]:
    for family, layers in FAMILIES.items():
        for name, (x, w, options) in layers.items():
            for function in OPERATIONS:
                call = Call(function, x, w, options, seed=seed)
                yield call.to_case(family, name)
                yield replace(call, dtype="float64").to_case(family, f"{name}-float64")
                yield _add_options(call).to_case(family, f"{name}-channels-last")
    for function, (x, w) in LONG_SUMS.items():
        for dtype in ("float16", "float32", "float64"):
            yield Call(function, x, w, dtype=dtype, seed=seed).to_case("long-sums", dtype)


def _add_options(call: Call) -> Call:
    """Channels last, and whichever of a bias, `prepare` and `per_sample` the function takes."""
    x = tuple(np.take(call.x, [0, *range(2, len(call.x)), 1]).tolist())
    call = replace(call, x=x, options={**call.options, "channels_last": True})
    if call.function == "conv_kernel_grad":
        return replace(call, options={**call.options, "per_sample": x[0] == 2})
    bias = call.w[:1] if call.function == "conv" else None
    return replace(call, forms=("plain", "prepared"), bias=bias)
