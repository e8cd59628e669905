"""Seeded random calls, which combine all options."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import Any

from .._harness.arrays import FORMS, LAYOUTS
from .._harness.call import OPERATIONS, TRANSPOSED, Call
from .._harness.case import Case
from .._reference.layer import Layer, Shape, get_pad_widths

_MODES = ("reflect", "symmetric", "replicate", "circular", "mirror", "edge", "wrap", "constant")
_DEFAULTS = ("zeros", "shared", False, None)
_DTYPES: tuple[str | tuple[str, str], ...] = (
    *("float16", "complex64", "complex128", "int64", "uint16", "bool"),
    *(("uint8", "float32"), ("float64", "float32"), ("float32", "complex64")),
)


def iter_cases(seed: int, count: int) -> Iterator[Case]:
    for index in range(count):
        call = draw_call(Random(f"{seed}/{index}"), is_large=index % 4 == 3)
        yield call.to_case("random", str(index))


def draw_call(rng: Random, is_large: bool = False) -> Call:
    """A valid call. With `is_large` it has more channels and positions, and more defaults."""
    default_probability = 0.8 if is_large else 0.5

    def choose_biased(default: Any, others: Sequence[Any]) -> Any:
        return default if rng.random() < default_probability else rng.choice(others)

    rank = rng.choice([1, 2, 2, 2, 3] if is_large else [1, 1, 2, 2, 2, 3, 4])
    max_size = {1: 200, 2: 22, 3: 9}[rank] if is_large else {1: 24, 2: 9, 3: 5, 4: 3}[rank]
    kernels = [(3,) * rank, tuple(rng.randint(1, 7 - rank) for _ in range(rank))]
    kernel = rng.choice(kernels)
    options: dict[str, Any] = {
        "stride": tuple(choose_biased(1, [2, 2, 3]) for _ in range(rank)),
        "dilation": tuple(choose_biased(1, [1, 2, 3]) for _ in range(rank)),
        "padding": _draw_padding(rng, rank),
        "padding_mode": choose_biased(
            "zeros", [*_MODES, *[tuple(rng.choices(_MODES, k=rank))] * 3]
        ),
        "sharing": choose_biased("shared", ["tiled", "interpolated", *["local"] * (not is_large)]),
        "channels_last": choose_biased(False, [True]),
    }
    size = tuple(_draw_input_size(rng, axis, kernel, options, max_size) for axis in range(rank))
    channels, outputs, group_inputs = _draw_channels(rng, 20 if is_large else 3, options)
    batch = choose_biased((2,), [(), (0,), (1,), (1,), (3,)])
    x = (*batch, *size, channels) if options["channels_last"] else (*batch, channels, *size)

    shared = Layer(x, (outputs, group_inputs, *kernel), **{**options, "sharing": "shared"})
    periods = tuple(rng.randint(1, min(3, n)) for n in shared.output_size)
    w = {
        "shared": shared.w_shape,
        "tiled": shared.w_shape + periods,
        "interpolated": shared.w_shape + periods,
        "local": (outputs, *shared.output_size, group_inputs, *kernel),
    }[options["sharing"]]
    if options["sharing"] == "interpolated":
        options["nodes"] = choose_biased(None, [_draw_nodes(rng, periods, shared.output_size)])

    bias_periods = {"tiled": periods, "local": shared.output_size}.get(
        options["sharing"], (1,) * rank
    )

    function = rng.choice(OPERATIONS * 2 + TRANSPOSED)
    if function in TRANSPOSED:
        x, options["output_size"] = shared.y_shape, size
    if function.endswith("kernel_grad") and batch:
        options["per_sample"] = choose_biased(False, [True])
    forms = [form for form in FORMS if batch != (0,) or form not in ("list", "mapped")]
    second_forms = forms if function.endswith("kernel_grad") else [*forms, "prepared", "prepared"]
    call = Call(
        function,
        x,
        w,
        {name: value for name, value in options.items() if value not in _DEFAULTS},
        dtype=choose_biased(rng.choice(["float32", "float64"]), _DTYPES),
        forms=(choose_biased("plain", forms), choose_biased("plain", second_forms)),
        out=choose_biased("plain", [None, None, *(form for form in forms if form in LAYOUTS)]),
        seed=rng.randrange(10_000),
    )
    if function == "conv" and rng.random() < 0.5:
        return replace(call, bias=_draw_bias(rng, outputs, bias_periods, shared.output_size))
    if function == "conv_transpose" and rng.random() < 0.5:
        return replace(call, bias=_draw_bias(rng, channels, (1,) * rank, size))
    return call


def _draw_padding(rng: Random, rank: int) -> Any:
    return rng.choice([
        rng.choice(["valid", "same", "SAME", "full", "causal"]),
        rng.randint(0, 2),
        tuple(rng.randint(-1, 3) for _ in range(rank)),
        [(rng.randint(-2, 4), rng.randint(-2, 4)) for _ in range(rank)],
    ])  # fmt: skip


def _draw_nodes(rng: Random, grid: Shape, size: Shape) -> list[list[float]]:
    """Whole and half coordinates, some outside the outputs."""
    pairs = zip(grid, size, strict=True)
    return [sorted(i / 2 for i in rng.sample(range(-3, 2 * n + 3), count)) for count, n in pairs]


def _draw_input_size(
    rng: Random, axis: int, kernel: Shape, options: dict[str, Any], max_size: int
) -> int:
    """An input size, grown until one window fits."""
    padding = options["padding"]
    padding = padding if isinstance(padding, int | str) else padding[axis]
    span = (kernel[axis] - 1) * options["dilation"][axis] + 1
    size = rng.randint(1, max_size)
    while size + sum(get_pad_widths(padding, size, span, options["stride"][axis])) < span:
        size += rng.randint(1, 3)
    return size


def _draw_channels(rng: Random, max_channels: int, options: dict[str, Any]) -> tuple[int, int, int]:
    """The input, output and per-group input channel counts. Sets `groups` or `connections`."""
    channels, outputs = rng.randint(1, max_channels), rng.randint(1, max_channels)
    match rng.choice(["dense", "dense", "dense", "groups", "depthwise", "table", "lists"]):
        case "groups":
            groups = options["groups"] = rng.randint(2, 3)
            return channels * groups, outputs * groups, channels
        case "depthwise":
            options["groups"] = channels
            return channels, channels * rng.randint(1, 2), 1
        case "table":
            table = [[rng.random() < 0.6 for _ in range(channels)] for _ in range(outputs)]
            table[0][-1] = True
            options["connections"] = table
        case "lists":
            lists = [rng.sample(range(channels), rng.randint(1, channels)) for _ in range(outputs)]
            options["connections"] = lists
            return 1 + max(map(max, lists)), outputs, max(map(len, lists))
    return channels, outputs, channels


def _draw_bias(rng: Random, channels: int, periods: Shape, size: Shape) -> Shape:
    spatial = [rng.choice([1, period, n]) for period, n in zip(periods, size, strict=True)]
    return rng.choice([(channels,), (channels, *spatial)])
