"""Compile the CPU kernels of common layers into the disk cache, so that first calls are fast."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from .. import (
    avg_pool,
    avg_pool_grad,
    conv,
    conv_input_grad,
    conv_kernel_grad,
    get_num_threads,
    max_pool,
    max_pool_grad,
)
from ..backend import get_cache_directory


class _Layer(NamedTuple):
    in_channels: int
    out_channels: int
    kernel_size: int
    stride: int = 1
    groups: int = 1
    size: int = 28


#: Kernels are compiled per register tile and window, not per shape, so few layers cover most.
_LAYERS = [
    *(_Layer(channels, channels, size) for channels in (8, 16, 24, 64) for size in (1, 3, 7)),
    *(_Layer(64, 64, size, stride, 64) for size in (3, 5, 7) for stride in (1, 2)),
    *(_Layer(64, 64, size, groups=64, size=14) for size in (3, 5, 7)),
    *(_Layer(1, 1, size, size=256) for size in (3, 5, 7, 25)),
    _Layer(64, 128, 3, stride=2),
    _Layer(64, 64, 3, groups=8),
    _Layer(3, 32, 3, stride=2, size=112),
    _Layer(3, 64, 7, stride=2, size=112),
    _Layer(32, 32, 15, size=64),
]
_BATCH = 4
#: Enough calls in progress to keep the compiler processes busy.
_MAX_CONCURRENT_CALLS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", nargs="+", choices=["float32", "float64"], default=["float32"])


def run(args: argparse.Namespace) -> int:
    directory = get_cache_directory()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        TemporaryFile(dir=directory).close()
    except OSError as error:
        message = f"cannot write to {directory} ({error.strerror}): set CONVDISPATCH_CACHE_DIR"
        raise argparse.ArgumentError(None, message) from error

    cases = list(product(_LAYERS, args.dtype, (False, True)))
    executor = ThreadPoolExecutor(min(get_num_threads() + 1, _MAX_CONCURRENT_CALLS))
    try:
        results = executor.map(lambda case: _run_layer(*case), cases)
        list(tqdm(results, "compiling", len(cases), leave=False, disable=None))
    finally:
        executor.shutdown(cancel_futures=True)

    print(f"{len(list(directory.iterdir()))} compiled kernels in {directory}")
    return 0


def _run_layer(layer: _Layer, dtype: str, channels_last: bool) -> None:
    """Run one layer's three operations, and pooling of its input."""

    def make_image(channels: int, size: tuple[int, ...]) -> Any:
        return np.ones(
            (_BATCH, *size, channels) if channels_last else (_BATCH, channels, *size), dtype
        )

    size, kernel_size = (layer.size,) * 2, (layer.kernel_size,) * 2
    geometry: dict[str, Any] = {"stride": layer.stride, "padding": layer.kernel_size // 2}
    common: dict[str, Any] = {"channels_last": channels_last, "backend": "numba"}
    options: dict[str, Any] = geometry | common | {"groups": layer.groups}
    x = make_image(layer.in_channels, size)
    w = np.ones((layer.out_channels, layer.in_channels // layer.groups, *kernel_size), dtype)
    y = conv(x, w, np.ones(layer.out_channels, dtype), **options)
    conv(x, w, **options)
    conv_input_grad(y, w, x.shape, **options)
    conv_kernel_grad(y, x, w.shape, **options)
    for window in (2, 3, layer.size):
        max_pool_grad(max_pool(x, window, **common), x, window, **common)
        avg_pool_grad(avg_pool(x, window, **common), x.shape, window, **common)
