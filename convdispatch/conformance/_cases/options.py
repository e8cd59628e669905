"""Each option, dtype and array form on its own, on small layers, so that a failure names it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .._harness.arrays import FORMS, LAYOUTS
from .._harness.call import OPERATIONS, TRANSPOSED, Call
from .._harness.case import Case
from .._reference.layer import Shape

type Layers = dict[str, tuple[Shape, Shape, dict[str, Any]]]

X, W = (2, 3, 9, 11), (4, 3, 3, 3)
_TABLE = [[True, False, True], [False, True, False], [True, True, True], [False, False, False]]
_LISTS = [[2, 0], [1], [0, 1], [2]]
_INTERPOLATED = {"sharing": "interpolated"}
_MODES = ("reflect", "symmetric", "replicate", "circular")

FEATURES: dict[str, Layers] = {
    "geometry": {
        "1d": ((2, 3, 17), (4, 3, 3), {}),
        "2d": (X, W, {}),
        "3d": ((2, 2, 5, 6, 7), (3, 2, 3, 3, 3), {"padding": 1}),
        "4d": ((1, 2, 4, 3, 5, 4), (2, 2, 2, 1, 3, 2), {"stride": (1, 2, 1, 2)}),
        "even-kernel": (X, (4, 3, 2, 4), {}),
        "one-output": ((2, 3, 3, 3), W, {}),
        "one-input": ((1, 1, 1, 1), (1, 1, 3, 3), {"padding": 2}),
        "no-batch-axis": (X[1:], W, {}),
        "empty-batch": ((0, *X[1:]), W, {}),
        "stride": (X, W, {"stride": (2, 3)}),
        "stride-past-kernel": (X, W, {"stride": 4}),
        "dilation": (X, W, {"dilation": (2, 3)}),
        "stride-and-dilation": (X, W, {"stride": (2, 3), "dilation": (2, 2), "padding": 2}),
    },
    "padding": {
        "per-axis": (X, W, {"padding": (1, 2)}),
        "uneven": (X, W, {"padding": [(2, 0), (1, 3)]}),
        "negative": (X, W, {"padding": [(-1, 2), (-2, -1)]}),
        "past-kernel": (X, W, {"padding": 5}),
        "same": (X, (4, 3, 4, 3), {"padding": "same", "stride": (1, 2)}),
        "full": (X, W, {"padding": "full", "dilation": (1, 2)}),
        "causal": (X, W, {"padding": "causal", "dilation": (2, 1)}),
        **{mode: (X, W, {"padding": [(2, 1), (-1, 2)], "padding_mode": mode}) for mode in _MODES},
        **{
            f"wide-{mode}": ((2, 3, 3, 1), W, {"padding": [(8, 5), (2, 3)], "padding_mode": mode})
            for mode in _MODES
        },
        "mode-per-axis": (X, W, {"padding": 2, "padding_mode": ("reflect", "circular")}),
        "zeros-on-one-axis": (
            X,
            W,
            {"padding": [(2, 1), (3, -1)], "padding_mode": ("zeros", "edge")},
        ),
    },
    "sharing": {
        "tiled": (X, (*W, 2, 3), {"sharing": "tiled", "padding": 1}),
        "tiled-strided": (X, (*W, 3, 2), {"sharing": "tiled", "stride": 2, "dilation": (1, 2)}),
        "tiled-grouped": ((2, 4, 13), (6, 2, 3, 4), {"sharing": "tiled", "groups": 2}),
        "local": (X, (4, 7, 9, 3, 3, 3), {"sharing": "local"}),
        "local-strided": (X, (4, 5, 6, 3, 3, 3), {"sharing": "local", "stride": 2, "padding": 1}),
        "local-grouped": ((2, 4, 13), (6, 11, 2, 3), {"sharing": "local", "groups": 2}),
        "interpolated": (X, (*W, 2, 3), {**_INTERPOLATED, "padding": 1}),
        "interpolated-nodes": (X, (*W, 3, 2), {**_INTERPOLATED, "nodes": [[-2, 2.5, 40], [3, 4]]}),
        "interpolated-strided": (X, (*W, 1, 3), {**_INTERPOLATED, "stride": 2, "dilation": (1, 2)}),
        "interpolated-fine": ((2, 4, 13), (6, 2, 3, 14), {**_INTERPOLATED, "groups": 2}),
    },
    "channels": {
        "groups": ((2, 6, 9, 11), (4, 3, 3, 3), {"groups": 2}),
        "depthwise": (X, (3, 1, 3, 3), {"groups": 3, "padding": 1}),
        "multiplier": (X, (6, 1, 3, 3), {"groups": 3}),
        "table": (X, W, {"connections": _TABLE}),
        "lists": (X, (4, 2, 3, 3), {"connections": _LISTS}),
        "local-lists": ((2, 3, 7), (4, 5, 2, 3), {"connections": _LISTS, "sharing": "local"}),
        "last": ((2, 9, 11, 3), W, {"channels_last": True, "padding": 1}),
        "last-no-batch-axis": ((9, 11, 3), W, {"channels_last": True}),
    },
}

_DTYPES: tuple[str | tuple[str, str], ...] = (
    *("float16", "float64", "complex64", "complex128", "int64", "uint8", "bool"),
    *(("uint8", "float32"), ("int32", "float32"), ("float32", "float64"), ("int8", "uint64")),
    *(("float32", "complex64"), ("complex64", "float64"), ("float16", "float32")),
)


def iter_cases(seed: int) -> Iterator[Case]:
    for feature, layers in FEATURES.items():
        for name, (x, w, options) in layers.items():
            for function in OPERATIONS:
                yield Call(function, x, w, options, seed=seed).to_case(feature, name)
            conv = Call("conv", x, w, options, seed=seed)
            yield from _iter_transposed_cases(conv, f"{feature}-{name}")
            if conv.layer.batch:
                call = Call("conv_kernel_grad", x, w, {**options, "per_sample": True}, seed=seed)
                yield call.to_case("per-sample", f"{feature}-{name}")
    yield from _iter_transposed_size_cases(seed)
    yield from _iter_bias_cases(seed)
    yield from _iter_dtype_and_form_cases(seed)


def _iter_transposed_cases(conv: Call, name: str) -> Iterator[Case]:
    options = {**conv.options, "output_size": conv.layer.input_size}
    for function in TRANSPOSED:
        call = Call(function, conv.layer.y_shape, conv.w, options, seed=conv.seed)
        yield call.to_case("transpose", name)


def _iter_transposed_size_cases(seed: int) -> Iterator[Case]:
    sizes: dict[str, dict[str, Any]] = {
        "default-size": {"stride": (2, 3), "padding": 1},
        "same-size": {"stride": (2, 4), "padding": "same"},
        "output-padding": {"stride": (2, 3), "output_padding": (1, 2), "padding": [(0, 1), (2, 1)]},
        "output-padding-past-stride": {"stride": (1, 2), "dilation": 4, "output_padding": 3},
    }
    for name, options in sizes.items():
        for function in TRANSPOSED:
            yield Call(function, (2, 4, 5, 6), W, options, seed=seed).to_case("transpose", name)


def _iter_bias_cases(seed: int) -> Iterator[Case]:
    tiled, w = {"sharing": "tiled", "stride": 2}, (*W, 2, 3)
    last = {"channels_last": True}
    calls = {
        "per-channel": Call("conv", X, W, bias=(4,), seed=seed),
        "per-location": Call("conv", X, W, bias=(4, 7, 9), seed=seed),
        "per-row": Call("conv", X, W, bias=(4, 7, 1), seed=seed),
        "per-tile": Call("conv", X, w, tiled, bias=(4, 2, 3), seed=seed),
        "last": Call("conv", (2, 9, 11, 3), W, last, bias=(4,), seed=seed),
        "last-per-location": Call("conv", (2, 9, 11, 3), W, last, bias=(4, 7, 9), seed=seed),
        "wider-dtype": Call("conv", X, W, {}, ("float32", "float32", "float64"), bias=(4,)),
        "integer": Call("conv", X, W, {}, "int16", bias=(4,), seed=seed),
        "transposed": Call("conv_transpose", (2, 4, 5, 6), W, {"stride": 2}, bias=(3,), seed=seed),
        "transposed-per-tile": Call("conv_transpose", (2, 4, 5, 6), w, tiled, bias=(3, 4, 6)),
    }
    for name, call in calls.items():
        yield call.to_case("bias", name)


def _iter_dtype_and_form_cases(seed: int) -> Iterator[Case]:
    options = {"padding": 1}
    for function in OPERATIONS + TRANSPOSED:
        x = (2, 4, 9, 11) if function in TRANSPOSED else X
        for dtype in _DTYPES:
            name = dtype if isinstance(dtype, str) else "-".join(dtype)
            yield Call(function, x, W, options, dtype, seed=seed).to_case("dtypes", name)
    for function in OPERATIONS:
        for form in FORMS:
            call = Call(function, X, W, options, forms=(form, form), out=None, seed=seed)
            yield call.to_case("arrays", form)
        for layout in LAYOUTS:
            call = Call(function, X, W, options, out=layout, seed=seed)
            yield call.to_case("arrays", f"out-{layout}")
    for function in OPERATIONS[:2]:
        call = Call(function, X, W, options, forms=("plain", "prepared"), seed=seed)
        yield call.to_case("arrays", "prepared")
