"""Bounded scratch and wide indices, on arrays too large for the whole oracle."""

from __future__ import annotations

import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any

import numpy as np

import convdispatch as cd

from ..._core.threads import use_num_threads
from .. import oracle
from .._harness.arrays import allocate_mapped, draw_normal
from .._harness.case import Case, Error, Target, require
from .._harness.compare import require_close
from .._reference.layer import Array, Shape
from .identities import check_inner_products

MIB = 2**20
MAX_SCRATCH_BYTES = 64 * MIB


def _check_peak_memory(call: Callable[[], Array], operand_bytes: int) -> Array:
    """The result of `call`, which may also allocate the scratch and `operand_bytes`."""
    cd.clear_caches()
    tracemalloc.start()
    try:
        with use_num_threads(2):
            result = call()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    result_bytes = 0 if isinstance(result, np.memmap) else result.nbytes
    scratch = peak - operand_bytes - result_bytes
    require(
        scratch <= MAX_SCRATCH_BYTES,
        f"{scratch // MIB} MiB of scratch, over {MAX_SCRATCH_BYTES // MIB}",
    )
    return result


def _check_sampled_outputs(y: Array, x: Array, w: Array, **options: Any) -> Error:
    """Check `y` at its first and last position, and at 100 others."""
    size = np.array(y.shape[2:])
    positions = np.vstack(
        [0 * size, size - 1, np.random.default_rng(0).integers(size, size=(100, len(size)))]
    )
    return require_close(
        np.asarray(y[:, :, *positions.T]), oracle.conv_at(x, w, positions, **options)
    )


def _check_scratch(
    function: str, x_shape: Shape, w_shape: Shape, dilation: int, seed: int, target: Target
) -> Error:
    rng, options = np.random.default_rng(seed), {"padding": "same", "dilation": dilation}
    x, w = draw_normal(rng, x_shape), draw_normal(rng, w_shape)
    grad = draw_normal(rng, (len(x), len(w), *x_shape[2:]))

    def call(region: Any = ...) -> Array:
        arguments = {
            "conv": (x[region], w),
            "conv_input_grad": (grad[region], w, x[region].shape),
            "conv_kernel_grad": (grad[region], x[region], w_shape),
        }[function]
        return np.asarray(target(getattr(cd, function), *arguments, **options))

    call(np.s_[:, :, : w_shape[2]])  # Compiling is not scratch.
    result = _check_peak_memory(call, x.nbytes + w.nbytes + grad.nbytes)
    if function == "conv":
        return _check_sampled_outputs(result, x, w, **options)
    y = target(cd.conv, x, w, **options)
    return check_inner_products(grad, y, x if function == "conv_input_grad" else w, result)


def _check_memory_map(seed: int, target: Target) -> Error:
    """A big-endian file, which needs converting but must not be copied whole."""
    rng = np.random.default_rng(seed)
    w, options = draw_normal(rng, (1, 1, 3, 3)), {"padding": 1, "padding_mode": "reflect"}
    x, y = allocate_mapped((1, 1, 4200, 4200), ">f4"), allocate_mapped((1, 1, 4200, 4200), "f4")
    target(cd.conv, x[:, :, :8], w, **options)
    x[0, 0] = rng.standard_normal(x.shape[2:], np.float32)
    _check_peak_memory(lambda: target(cd.conv, x, w, out=y, **options), w.nbytes)
    return _check_sampled_outputs(y, x, w, **options)


def _check_wide_strides(seed: int, target: Target) -> Error:
    """A few rows of a sparse file, the last more than 2**31 elements from the first."""
    rng = np.random.default_rng(seed)
    x = allocate_mapped((1, 1, 9, 2**28 + 1), np.float32)[..., :40]
    x[...], w = draw_normal(rng, x.shape), draw_normal(rng, (2, 1, 3, 3))
    return require_close(target(cd.conv, x, w), oracle.conv(x, w))


def _check_wide_offsets(seed: int, target: Target) -> Error:
    """A whole file of more than 2**31 elements, read at a stride."""
    rng = np.random.default_rng(seed)
    x, w, stride = (
        allocate_mapped((1, 1, 2**31 + 2**27), np.float32),
        draw_normal(rng, (2, 1, 3)),
        2**22,
    )
    windows = x.reshape(-1, stride)[:, :3]
    windows[...] = draw_normal(rng, (prod(x.shape) // stride, 3))
    exact = w[:, 0].astype(float) @ windows.T
    return require_close(target(cd.conv, x, w, stride=stride)[0], exact)


def iter_cases(seed: int) -> Iterator[Case]:
    for function in ("conv", "conv_input_grad", "conv_kernel_grad"):
        for name, x, w, dilation in (
            ("3x3", (1, 16, 440, 440), (4, 16, 3, 3), 1),
            ("13x13", (1, 1, 450, 450), (1, 1, 13, 13), 1),
            ("dilated", (1, 64, 10, 10), (4, 64, 3, 3), 500),
        ):
            yield Case(
                "memory",
                f"{name}/{function}",
                partial(_check_scratch, function, x, w, dilation, seed),
                "large",
            )
    yield Case("memory", "memory-map", partial(_check_memory_map, seed), "large")
    volume = partial(_check_scratch, "conv", (1, 1, 134, 284, 284), (1, 1, 25, 25, 25), 1, seed)
    yield Case("memory", "25x25x25/conv", volume, "huge")
    yield Case("index-width", "view-past-31-bits", partial(_check_wide_strides, seed), "huge")
    yield Case("index-width", "array-past-31-bits", partial(_check_wide_offsets, seed), "huge")
