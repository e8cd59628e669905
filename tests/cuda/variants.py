"""The compile-time variants of the kernels, each with a call that reaches it."""

from itertools import product
from typing import NamedTuple

import numpy as np

from convdispatch.conformance import Call
from convdispatch_cupy import _gemm
from convdispatch_cupy._kernel import Program

FUNCTIONS = ("conv", "conv_input_grad", "conv_kernel_grad")
INDEX32, INDEX64 = np.dtype("i4"), np.dtype("i8")
FLOATS, COMPLEX = ("f4", "f8"), ("c8", "c16")
INTEGERS = ("i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1", "?")

GENERAL_DTYPES = {
    "direct.cu": (*FLOATS, "f2", *COMPLEX, INTEGERS[0]),
    "splits.cu": (*FLOATS, "f2", *COMPLEX, INTEGERS[0]),
    "avg_pool.cu": (*FLOATS, "f2", *COMPLEX),
    "max_pool.cu": (*FLOATS, "f2", *INTEGERS),
}


def iter_general_programs():
    """Ranks are unbounded, so rank 4 stands for all above 3."""
    for (file, dtypes), index in product(GENERAL_DTYPES.items(), (INDEX32, INDEX64)):
        for dtype, rank in [*product(dtypes, (2, 3)), (dtypes[0], 4)]:
            if rank == 2 or file != "splits.cu":
                padding = "PERIODIC" if (file, rank) == ("direct.cu", 3) else "ZEROS"
                yield Program(file, np.dtype(dtype), index, (("RANK", rank), ("PADDING", padding)))


def get_label(program):
    values = [value for _, value in program.macros]
    return "-".join(map(str, (program.file, program.dtype, program.index, *values)))


class Variant(NamedTuple):
    """A call that overhangs its algorithm's tiles on every side. `tile` is the GEMM's only one."""

    label: str
    algorithm: str
    call: Call
    tile: _gemm.Tile | None = None

    def select_tile(self, monkeypatch):
        if self.tile:
            monkeypatch.setitem(
                _gemm.TILES, max(np.dtype(self.call.dtype).itemsize, 4), (self.tile,)
            )


def _iter_layers(dtype, rank):
    """Each tuned variant's label, algorithm, shapes of x and w, options and GEMM tile."""
    twos, ones = (2,) * (rank - 2), (1,) * (rank - 2)
    for tile in _gemm.TILES[max(np.dtype(dtype).itemsize, 4)]:
        options = {"groups": 2, "padding": [(1, 0), (0, 1), *[(0, 0)] * (rank - 2)]}
        yield (
            f"{tile.rows}x{tile.columns}",
            "gemm",
            (3, 134, 7, 7, *twos),
            (138, 67, 2, 1, *ones),
            options,
            tile,
        )
    for channels, taps in product((1, 5), (5, 17)):
        x, w = (9, 2 * channels, 59, 5, *twos), (2 * channels, channels, taps, 2, *twos)
        options = {"groups": 2, "padding": 1, "stride": (2, 1, *twos), "dilation": (3, 2, *twos)}
        yield f"{channels}x{taps}", "depthwise", x, w, options, None
    w = (22, 5, 6, *(3 for _ in twos), 5, 3, 3, *twos)
    yield (
        "streaming",
        "local",
        (3, 10, 5, 6, *twos),
        w,
        {"groups": 2, "padding": 1, "sharing": "local"},
        None,
    )
    yield (
        "blocks",
        "fft",
        (9, 10, 9, 7, *twos),
        (10, 5, 4, 3, *twos),
        {"groups": 2, "padding": 1},
        None,
    )
    if rank == 2:
        yield "single", "fft", (1, 1, 9, 7), (1, 1, 4, 3), {"padding": 1}, None
        for kernel in ((3, 3), (5, 1)):
            yield (
                "x".join(map(str, kernel)),
                "winograd",
                (3, 67, 11, 9),
                (5, 67, *kernel),
                {"padding": 1},
                None,
            )


def iter_tuned_variants():
    """Every tile in float32 and float64, and each algorithm with all native features at once."""
    for (dtype, rank), function in product([*product(FLOATS, (2, 3)), ("f2", 2)], FUNCTIONS):
        layers = list(_iter_layers(dtype, rank))
        if dtype == "f2":
            layers = list({layer[1]: layer for layer in layers}.values())
        for label, algorithm, x, w, options, tile in layers:
            if dtype == "f2":
                x = (x[0], *x[2:], x[1])
                options |= {"channels_last": True, "padding_mode": "symmetric"}
            call = Call(function, x, w, options, dtype, bias=w[:1] if function == "conv" else None)
            yield Variant(f"{algorithm}-{label}-{dtype}-{rank}d-{function}", algorithm, call, tile)
