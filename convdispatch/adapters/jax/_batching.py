"""The `vmap` rule: the mapped axis joins the batch or the groups, so that it stays one call."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from ..._frontend.functions import FUNCTIONS
from ._operation import Operation

#: A bias's gradient has one entry per channel, as a depthwise kernel's does.
_ROLES = {"bias_grad": "y-w", "max_pool_argmax": "x-y"}
_ROLES |= {name: function.roles for name, function in FUNCTIONS.items()}


def bind_mapped(
    bind: Callable[..., jax.Array],
    operation: Operation,
    arrays: Sequence[jax.Array],
    mapped_axes: Sequence[int | None],
) -> tuple[jax.Array, int]:
    """The result for each index of the arrays' mapped axes, and the result's mapped axis."""
    count = next(v.shape[i] for v, i in zip(arrays, mapped_axes, strict=True) if i is not None)
    shape, options = operation.result_shape, operation.options
    if not count:
        return jnp.zeros((0, *shape), operation.dtype), 0
    roles = _ROLES[operation.function]
    mapped_roles = {roles[2], *(roles[n] for n, i in enumerate(mapped_axes) if i is not None)}

    if "w" not in mapped_roles:
        merged_axes = {"x": 0, "y": 0}
    else:
        channel_axis = -1 if options.channels_last else 1
        merged_axes = {"x": channel_axis, "y": channel_axis, "w": 0}
        if roles[1] != "-":
            if options.connections is not None:
                return _bind_sequentially(bind, operation, arrays, mapped_axes), 0
            if "x" in mapped_roles or options.groups > 1:
                options = options._replace(groups=count * options.groups)
            else:
                del merged_axes["x"]  # More output channels read the same input.

    merged = [
        _merge_axis(array, mapped_axis, merged_axes[role], count) if role in merged_axes else array
        for array, mapped_axis, role in zip(arrays, mapped_axes, roles, strict=False)
    ]
    axis = merged_axes[roles[2]] % len(shape)
    before, length, after = shape[:axis], shape[axis], shape[axis + 1 :]
    operation = operation._replace(options=options, result_shape=(*before, count * length, *after))
    return bind(operation, *merged).reshape(*before, count, length, *after), axis


def _merge_axis(array: jax.Array, mapped_axis: int | None, axis: int, count: int) -> jax.Array:
    """`array` with `axis` `count` times as long, the mapped index varying slowest."""
    if mapped_axis is None:
        array, mapped_axis = jnp.broadcast_to(array, (count, *array.shape)), 0
    axis %= array.ndim - 1
    return jax.lax.collapse(jnp.moveaxis(array, mapped_axis, axis), axis, axis + 2)


def _bind_sequentially(
    bind: Callable[..., jax.Array],
    operation: Operation,
    arrays: Sequence[jax.Array],
    mapped_axes: Sequence[int | None],
) -> jax.Array:
    pairs = list(zip(arrays, mapped_axes, strict=True))

    def bind_one(slices: list[jax.Array | None]) -> jax.Array:
        return bind(
            operation, *(v if s is None else s for v, s in zip(arrays, slices, strict=True))
        )

    mapped = [None if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in pairs]
    return jnp.asarray(jax.lax.map(bind_one, mapped))
