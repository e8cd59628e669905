"""Jitted JAX on the CPU, given its operands in XLA's own layout: channels last."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial, singledispatch
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from convdispatch.backend import ceil_div

from ...workload import Arrays, Convolution, Workload
from ..measurement import Peer

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_platforms", "cpu")


@singledispatch
def iter_peers(workload: Workload, operation: str, arrays: Arrays) -> Iterator[Peer]:
    return iter(())


@iter_peers.register
def _(workload: Convolution, operation: str, arrays: Arrays) -> Iterator[Peer]:
    if operation == "kernel_grad" and 1 < workload.groups < workload.in_channels:
        return  # XLA takes seconds here, a thousand times PyTorch's time, and cannot be stopped.
    forward = make_forward(workload)
    kernel_axes = get_kernel_axes(workload)
    x, grad = (jnp.asarray(np.moveaxis(arrays[name], 1, -1)) for name in ("x", "grad"))
    w = jnp.asarray(arrays["w"].transpose(kernel_axes))

    def input_grad(grad: jax.Array, w: jax.Array) -> Any:
        return jax.linear_transpose(lambda x: forward(x, w), x)(grad)[0]

    def kernel_grad(grad: jax.Array, x: jax.Array) -> Any:
        return jax.linear_transpose(lambda w: forward(x, w), w)(grad)[0]

    if operation == "kernel_grad":
        our_order = np.argsort(kernel_axes)
        yield Peer(
            "jax", jit_call(kernel_grad, grad, x), lambda dw: np.asarray(dw).transpose(our_order)
        )
    elif operation == "input_grad":
        yield Peer("jax", jit_call(input_grad, grad, w), to_channels_first)
    else:
        yield Peer("jax", jit_call(forward, x, w), to_channels_first)


def make_forward(layer: Convolution) -> Callable[[jax.Array, jax.Array], jax.Array]:
    by_sharing = {"shared": _convolve_shared, "tiled": _convolve_tiled, "local": _convolve_local}
    return partial(by_sharing[layer.sharing], layer)


def jit_call(function: Callable[..., Any], *operands: jax.Array) -> Callable[[], Any]:
    compiled = jax.jit(function)
    return lambda: jax.block_until_ready(compiled(*operands))


def to_channels_first(images: jax.Array) -> Any:
    return np.moveaxis(np.asarray(images), -1, 1)


def get_kernel_axes(layer: Convolution) -> tuple[int, ...]:
    """Our kernel's axes in JAX's order: output channels last, and tile phases first."""
    end = len(layer.shapes["w"])
    if layer.sharing == "local":
        return (*range(1, end), 0)
    return (*range(2 + layer.rank, end), *range(2, 2 + layer.rank), 1, 0)


def _get_geometry(layer: Convolution) -> dict[str, Any]:
    space = "DHW"[-layer.rank :]
    return {
        "window_strides": (layer.stride,) * layer.rank,
        "padding": [(layer.padding, layer.padding)] * layer.rank,
        "dimension_numbers": (f"N{space}C", f"{space}IO", f"N{space}C"),
    }


def _convolve_shared(layer: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    return jax.lax.conv_general_dilated(
        x, w, feature_group_count=layer.groups, **_get_geometry(layer)
    )


def _convolve_local(layer: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    matrices = w.reshape(*layer.output_size, -1, layer.out_channels)
    return jax.lax.conv_general_dilated_local(
        x, matrices, filter_shape=layer.kernel_size, **_get_geometry(layer)
    )


def _convolve_tiled(layer: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    """One strided convolution per tile phase, of images at stride 1, interleaved."""
    tiles, padding = layer.tiles, layer.padding
    height, width = layer.output_size
    rows, columns = ceil_div(height, tiles), ceil_div(width, tiles)

    def phase(i: int, j: int) -> jax.Array:
        # Every phase gets the same size, by running past the end where tiles do not divide it.
        pads = [
            (padding - start, padding + start + -n % tiles)
            for start, n in [(i, height), (j, width)]
        ]
        geometry = _get_geometry(layer) | {"window_strides": (tiles, tiles), "padding": pads}
        return jax.lax.conv_general_dilated(x, w[i, j], **geometry)

    phases = jnp.stack([phase(i, j) for i, j in product(range(tiles), repeat=2)], axis=3)
    y = phases.reshape(layer.batch, rows, columns, tiles, tiles, -1).swapaxes(2, 3)
    return y.reshape(layer.batch, rows * tiles, columns * tiles, -1)[:, :height, :width]
