"""`correlate` and `convolve`: each of their own options, and seeded combinations of them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

import numpy as np

import convdispatch as cd

from .. import oracle
from .._harness.arrays import draw_normal
from .._harness.case import Case, Error, Target, require
from .._harness.compare import get_accuracy_tolerance, require_close, require_equal
from .._reference.layer import Shape

_RANDOM_CASES = 30
_IMAGE, _KERNEL = (13, 17), (4, 3)

_FILTERS: dict[str, tuple[Shape, Shape, dict[str, Any]]] = {
    "same": (_IMAGE, _KERNEL, {}),
    "same-strided": (_IMAGE, _KERNEL, {"stride": (2, 3), "dilation": (1, 2)}),
    "causal": ((40,), (6,), {"padding": "causal"}),
    "channel-axis": ((*_IMAGE, 3), _KERNEL, {"channel_axis": -1}),
    "axes": ((9, 2, 11, 3), _KERNEL, {"axes": (2, 0)}),
    "one-axis": ((3, 20, 5), (4,), {"axes": 1, "padding": "full"}),
    "mode-per-axis": (_IMAGE, _KERNEL, {"padding_mode": ("circular", "replicate")}),
    "padding-value": (
        _IMAGE,
        _KERNEL,
        {"padding_value": 2.5, "padding_mode": ("reflect", "zeros")},
    ),
    "omit": (_IMAGE, _KERNEL, {"nan_policy": "omit"}),
    "omit-large-kernel": ((60, 70), (25, 31), {"nan_policy": "omit", "padding_mode": "reflect"}),
    "to-float64": (_IMAGE, _KERNEL, {"dtype": "float64"}),
    "to-int8": (_IMAGE, _KERNEL, {"dtype": "int8"}),
    "tiled": (_IMAGE, (*_KERNEL, 2, 3), {"sharing": "tiled"}),
    "local": (_IMAGE, (*_IMAGE, *_KERNEL), {"sharing": "local"}),
    "interpolated": (_IMAGE, (*_KERNEL, 3, 2), {"sharing": "interpolated"}),
}


def _check_filter(
    function: str,
    image_shape: Shape,
    kernel_shape: Shape,
    options: dict[str, Any],
    seed: int,
    target: Target,
) -> Error | None:
    rng = np.random.default_rng(seed)
    image, kernel = 20 * draw_normal(rng, image_shape), draw_normal(rng, kernel_shape)
    omits_nan, dtype = options.get("nan_policy") == "omit", np.dtype(options.get("dtype", "f4"))
    if omits_nan:
        kernel = 1 + abs(kernel)
        image[rng.random(image_shape) < 0.1] = np.nan
        if dtype.kind == "f":
            image[tuple(slice(2, 8) for _ in image_shape)] = np.nan  # Some windows are empty.
    result = target(getattr(cd, function), image, kernel, **options)
    exact = getattr(oracle, function)(image, kernel, **{**options, "dtype": None})
    require(result.dtype == dtype, f"dtype {result.dtype}, not {dtype}")
    if dtype.kind in "iu":
        error = abs(result - exact.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)).max()
        require(error <= 0.501, f"an entry is {error:.3f} from the exact value, before rounding")
        return None
    require_equal(np.isnan(result), np.isnan(exact))
    # With "omit", a result is made of three sums.
    tolerance = get_accuracy_tolerance(dtype) * (3 if omits_nan else 1)
    return require_close(np.nan_to_num(result), np.nan_to_num(exact), tolerance)


def integers_round_half_to_even_and_saturate(target: Target) -> None:
    image = np.array([-7, 1, 3, 5, 509, 511, 900], np.float32)
    result = target(cd.correlate, image, np.array([0.5], np.float32), dtype=np.uint8)
    require_equal(result, [0, 0, 2, 2, 254, 255, 255])


def convolve_is_the_transpose_of_correlate(target: Target) -> Error:
    kernel, identity = draw_normal(np.random.default_rng(0), (4,)), np.eye(9, dtype=np.float32)
    matrix = oracle.correlate(identity, kernel, axes=0)
    return require_close(target(cd.convolve, identity, kernel, axes=0), matrix.T)


def _draw_filter(rng: Random) -> tuple[Shape, Shape, dict[str, Any]]:
    image = tuple(rng.randint(9, 14) for _ in range(rng.randint(1, 3)))
    axes = rng.sample(range(len(image)), rng.randint(1, len(image)))
    sharing = rng.choice(["shared", "shared", "tiled", "interpolated"])
    kernel = [rng.randint(2, 5) for _ in axes]
    kernel += [] if sharing == "shared" else [rng.randint(1, 3) for _ in axes]
    modes = ("zeros", "constant", "reflect", "symmetric", "replicate", "circular")
    options = {
        "axes": tuple(axes),
        "sharing": sharing,
        "stride": rng.choice([1, 1, 2]),
        "dilation": rng.choice([1, 1, 2]),
        "padding": rng.choice(["same", "same", "valid", "full", "causal", 3]),
        "padding_mode": tuple(rng.choice(modes) for _ in axes),
        "padding_value": rng.choice([0, -30.5]),
        "nan_policy": rng.choice(["propagate", "omit"]),
        "dtype": rng.choice(["float32", "float64"]),
    }
    return image, tuple(kernel), options


def iter_cases(seed: int) -> Iterator[Case]:
    for check in (integers_round_half_to_even_and_saturate, convolve_is_the_transpose_of_correlate):
        yield Case("filters", check.__name__.replace("_", "-"), check)
    drawn = {f"random-{i}": _draw_filter(Random(f"{seed}/{i}")) for i in range(_RANDOM_CASES)}
    for name, arguments in (_FILTERS | drawn).items():
        for function in ("correlate", "convolve"):
            check_filter = partial(_check_filter, function, *arguments, seed)
            yield Case("filters", f"{name}/{function}", check_filter)
