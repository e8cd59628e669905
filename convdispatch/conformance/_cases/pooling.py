"""Pooling: known edge cases, common layers on adversarial values, and seeded random calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from random import Random
from typing import Any

import numpy as np
from numpy.random import Generator

import convdispatch as cd

from ..._core.threads import use_num_threads
from ...backend import POOLINGS
from .. import oracle
from .._harness.arrays import (
    FILLS,
    FORMS,
    LAYOUTS,
    copy_to_form,
    draw_normal,
    get_poison,
    require_guards_intact,
)
from .._harness.case import Case, Error, Size, Target, require
from .._harness.compare import (
    MIN_NORM_SAMPLES,
    get_locality_tolerance,
    require_close,
    require_equal,
    require_same_bits,
)
from .._reference.layer import Array, Shape
from .._reference.pooling import Windows

FUNCTIONS = ("max_pool", "max_pool_grad", "avg_pool", "avg_pool_grad")
_RANDOM_CASES = 80


def _make_sparse_fill(value: float) -> Callable[[Generator, Array], Array]:
    return lambda rng, array: np.where(rng.random(array.shape) < 0.1, value, array)


_FILLS = FILLS | {
    "ties": lambda rng, array: np.sign(array) - 2,
    "many-nans": _make_sparse_fill(np.nan),
    "minus-infinity": lambda rng, array: np.where(array > 1.5, array, -np.inf),
}


@dataclass(frozen=True, eq=False)
class PoolingCall:
    """A call on seeded operands, checked repeatedst the oracle. `data` is for the array pooled."""

    function: str
    x: Shape
    window: Any
    options: dict[str, Any] = field(default_factory=dict)
    dtype: str = "float32"
    data: str = "normal"
    form: str = "plain"
    out: str = "plain"
    seed: int = 0

    def __call__(self, target: Target) -> Error | None:
        originals, exact, scale = _compute_reference(self)
        operands = [
            copy_to_form(v, self.form) if isinstance(v, np.ndarray) else v for v in originals
        ]
        dtype = np.dtype(self.dtype)
        if dtype.kind in "biu" and self.function != "max_pool":
            dtype = exact.dtype
        out = LAYOUTS[self.out](exact.shape, dtype)
        out[...] = get_poison(dtype)
        function = getattr(cd, self.function)
        with use_num_threads(3):
            result = target(function, *operands, self.window, **self.options, out=out)
        require(result is out, "the result is not the array passed as out=")
        for operand, original in zip(operands, originals, strict=True):
            require_equal(np.asarray(operand), original)
        if self.out == "plain":
            require_guards_intact(result)
        with use_num_threads(1):
            repeated = target(function, *originals, self.window, **self.options)
        require_same_bits(
            np.asarray(result, order="C"), repeated, "with the threads or the arrays' form"
        )
        if self.function.startswith("max"):
            self._check_with_indices(target, operands, exact, scale)
        return self._check(repeated, exact, scale)

    def _check_with_indices(
        self, target: Target, operands: list[Any], exact: Array, scale: Array
    ) -> None:
        indices = _compute_indices(self)
        if self.function == "max_pool":
            call = partial(target, cd.max_pool, return_indices=True)
            result, actual_indices = call(*operands, self.window, **self.options)
            require_equal(actual_indices, indices)
        else:
            call = partial(target, cd.max_pool_grad, indices=indices)
            result = call(*operands, self.window, **self.options)
        self._check(result, exact, scale)

    def _check(self, result: Array, exact: Array, scale: Array) -> Error | None:
        if self.function == "max_pool" or result.dtype.kind == "i":
            require_equal(result, exact)
            return None
        finite = np.isfinite(exact)
        require_equal(np.isfinite(result), finite)
        info = np.finfo(result.dtype)
        result, exact, scale = result[finite], exact[finite], scale[finite]
        allowed = (get_locality_tolerance(result.dtype) + float(info.eps) / 2) * scale
        allowed += float(info.smallest_subnormal) * (scale > 0)
        require((abs(result - exact) <= allowed).all(), "an entry exceeds the locality bound")
        is_norm_unreliable = result.dtype == np.float16 or result.size < MIN_NORM_SAMPLES
        return None if is_norm_unreliable or self.data != "normal" else require_close(result, exact)

    def iter_cases(self, name: str) -> Iterator[Case]:
        for function in FUNCTIONS:
            call = replace(self, function=function)
            if function.startswith("max"):
                if np.dtype(self.dtype).kind == "c":
                    continue
                options = {k: v for k, v in self.options.items() if k != "count_include_pad"}
                call = replace(call, options=options)
            size: Size = "large" if np.prod(self.x) > 1e5 else "small"
            yield Case("pooling", f"{name}/{function}", call, size, operations=POOLINGS)


@lru_cache(maxsize=1)
@np.errstate(invalid="ignore")
def _compute_reference(call: PoolingCall) -> tuple[list[Any], Array, Array]:
    """The operands, the exact result, and the same of the first operand's magnitudes."""
    rng = np.random.default_rng(call.seed)
    y_shape = Windows(call.x, call.window, **call.options).y_shape
    x, grad = (draw_normal(rng, shape, call.dtype) for shape in (call.x, y_shape))
    x, filled_grad = (_FILLS[call.data](rng, array.copy()) for array in (x, grad))
    by_function: dict[str, list[Any]] = {
        "max_pool_grad": [filled_grad if call.data in FILLS else grad, x],
        "avg_pool_grad": [filled_grad, call.x],
    }
    first, *others = operands = by_function.get(call.function, [x])
    exact, scale = (
        getattr(oracle, call.function)(array, *others, call.window, **call.options)
        for array in (first, abs(first))
    )
    return operands, exact, scale


@lru_cache(maxsize=1)
def _compute_indices(call: PoolingCall) -> Array:
    x = _compute_reference(call)[0][-1]
    return np.asarray(oracle.max_pool(x, call.window, return_indices=True, **call.options)[1])


def ceil_mode_adds_no_window_past_the_input(target: Target) -> None:
    x = np.arange(42, dtype=np.float32).reshape(1, 1, 6, 7)
    require_equal(target(cd.max_pool, x, 1, stride=2, ceil_mode=True), x[:, :, ::2, ::2])


def an_overhang_does_not_count(target: Target) -> None:
    require_equal(target(cd.avg_pool, [[1, 2, 3, 4, 5]], (2,), ceil_mode=True), [[1.5, 3.5, 5]])


def nan_propagates_in_every_channel(target: Target) -> None:
    x = np.tile(np.array([[1, np.nan, 2, 3], [4, 5, 6, 7]], np.float32), (1, 3, 1, 1))
    require_equal(target(cd.max_pool, x, 2), np.tile([np.nan, 7], (1, 3, 1, 1)))


def a_tie_goes_to_the_first_in_row_major_order(target: Target) -> None:
    require_equal(
        target(cd.max_pool_grad, [[[5.0]]], [[[0.0, 1], [1, 1]]], (2, 2)), [[[0, 5], [0, 0]]]
    )


def float16_sums_in_float32(target: Target) -> None:
    require_equal(target(cd.avg_pool, np.ones((1, 1, 64, 64), np.float16), 64), [[[[1]]]])


def long_sums_stay_accurate(target: Target) -> Error:
    flat = np.full((1, 2, 500_000), 0.7, np.float32)
    return require_close(target(cd.avg_pool, flat, (500_000,)), flat[:, :, :1])


_KNOWN = (
    ceil_mode_adds_no_window_past_the_input,
    an_overhang_does_not_count,
    nan_propagates_in_every_channel,
    a_tie_goes_to_the_first_in_row_major_order,
    float16_sums_in_float32,
    long_sums_stay_accurate,
)

#: Most have rows that are longer than any vector, and no multiple of one.
_LAYERS: dict[str, tuple[Shape, Any, dict[str, Any]]] = {
    "halving": ((2, 3, 6, 75), 2, {}),
    "overlapping": ((2, 3, 7, 70), 3, {"stride": 2, "padding": 1}),
    "unit-stride": ((1, 19, 6, 37), 3, {"stride": 1, "padding": 1, "count_include_pad": False}),
    "global": ((3, 37, 7, 7), 7, {}),
    "global-long": ((2, 3, 1024), (1024,), {}),
    "global-short": ((5, 7, 3), (3,), {}),
    "volume": ((1, 2, 5, 5, 41), (2, 3, 2), {"ceil_mode": True}),
    "channels-last": ((2, 6, 7, 37), 3, {"stride": 2, "padding": 1, "channels_last": True}),
}
_FILL_NAMES = ("normal", "ties", "many-nans", "minus-infinity", "non-finite", "no-data")


def _draw_call(rng: Random) -> PoolingCall:
    rank = rng.choice([1, 1, 2, 2, 2, 3, 4])
    size = [rng.randint(1, {1: 90, 2: 14, 3: 6, 4: 4}[rank]) for _ in range(rank)]
    window = tuple(rng.randint(1, 7 - rank) for _ in range(rank))
    pairs = [(rng.randint(-1, 3), rng.randint(-2, 3)) for _ in range(rank)]
    options: dict[str, Any] = {
        "stride": rng.choice([None, 1, 2, tuple(rng.randint(1, 5) for _ in range(rank))]),
        "padding": rng.choice([0, 1, "same", "full", "causal", pairs, pairs]),
        "dilation": tuple(rng.choice([1, 1, 1, 2, 3]) for _ in range(rank)),
        **{
            flag: rng.random() < 0.4 for flag in ("ceil_mode", "channels_last", "count_include_pad")
        },
    }
    batch, channels = rng.choice([(), (1,), (3,)]), rng.choice([1, 2, 3, 17])
    x = (*batch, *size, channels) if options["channels_last"] else (*batch, channels, *size)
    if not Windows(x, window, **options).is_valid:
        return _draw_call(rng)
    rare = ["float16", "complex64", "uint8", "int16", "int64", "bool"]
    dtype = rng.choice(["float32", "float64"] * 6 + rare)
    data = "normal" if dtype in rare else rng.choice(_FILL_NAMES)
    forms = [form for form in FORMS if form not in ("list", "broadcast")]
    form, out = (rng.choice(["plain", rng.choice(list(names))]) for names in (forms, LAYOUTS))
    return PoolingCall("", x, window, options, dtype, data, form, out, rng.randrange(10_000))


def iter_cases(seed: int) -> Iterator[Case]:
    for check in _KNOWN:
        yield Case("pooling", check.__name__.replace("_", "-"), check, operations=POOLINGS)
    for name, layer in _LAYERS.items():
        for data in _FILL_NAMES:
            call = PoolingCall("", *layer, data=data, seed=seed)
            yield from call.iter_cases(f"{name}/{data}")
    threaded = PoolingCall("", (4, 150, 33, 35), 3, {"stride": 2, "padding": 1}, seed=seed)
    yield from threaded.iter_cases("many-planes")
    for index in range(_RANDOM_CASES):
        yield from _draw_call(Random(f"{seed}/{index}")).iter_cases(f"random-{index}")
