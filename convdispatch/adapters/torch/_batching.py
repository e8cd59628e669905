"""The `vmap` rule. The mapped axis joins the batch or the groups, so that there is one call."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..._core.cache import memoize
from ..._frontend.options import ConnectionTable
from ._call import SIGNATURES, Call, Settings, call_operator
from ._resolved import ResolvedTensorCall, are_symbolic, describe_call


def apply_mapped(call: Call, dims: Sequence[int | None], size: int) -> tuple[Tensor, ...]:
    """The outputs, mapped over axis 0 but for the choice, given each operand's mapped axis."""
    a, b, bias = (t.movedim(d, 0) if d else t for t, d in zip(call[1:4], dims, strict=True))
    are_mapped = [dim is not None for dim in dims]
    samples = tuple(
        None if t is None else (t.shape[is_mapped:], t.dtype)
        for t, is_mapped in zip((a, b, bias), are_mapped, strict=True)
    )
    shapes = [call.shape, *(sample and sample[0] for sample in samples)]
    describe = _describe_sample if are_symbolic(shapes) else _describe_sample_cached
    sample = describe(call.function, samples, call.shape and tuple(call.shape), call.settings)
    call = call._replace(a=a, b=b, bias=bias)
    roles = SIGNATURES[call.function].roles
    if roles[2] in "xy" and not (roles[1] == "w" and any(are_mapped[1:])):
        return _fold_into_batch(call, sample, are_mapped, size)
    if size == 0:  # There cannot be 0 groups.
        result = call.a.new_empty((0, *sample.shape), dtype=sample.dtype)
        return result, torch.zeros((), dtype=torch.int64, device="cpu")
    return _fold_into_channels(call, sample, are_mapped, size)


def _describe_sample(
    function: str, operands: Any, shape: Any, settings: Settings
) -> ResolvedTensorCall:
    """Validate the call for one index of the mapped axis, given each operand's shape and dtype."""
    a, b, bias = (t and torch.empty(t[0], dtype=t[1], device="meta") for t in operands)
    return describe_call(Call(function, a, b, bias, shape, settings))


_describe_sample_cached = memoize(lambda sample: sample.table_bytes)(_describe_sample)


def _fold_into_batch(
    call: Call, sample: ResolvedTensorCall, are_mapped: Sequence[bool], size: int
) -> tuple[Tensor, ...]:
    batch = (size, sample.shape[0]) if sample.is_batched else (size,)

    def fold(images: Tensor, is_mapped: bool) -> Tensor:
        return merge_axes(_expand(images, is_mapped, size), 0, len(batch))

    a, has_two_images = fold(call.a, are_mapped[0]), SIGNATURES[call.function].roles[1] in "xy"
    b = fold(call.b, are_mapped[1]) if has_two_images else call.b
    shape = call.shape and (a.shape[0], *call.shape[sample.is_batched :])
    *results, choice = call_operator(call._replace(a=a, b=b, shape=shape))
    return *(result.reshape(size, *sample.shape) for result in results), choice


def _fold_into_channels(
    call: Call, sample: ResolvedTensorCall, are_mapped: Sequence[bool], size: int
) -> tuple[Tensor, ...]:
    options, roles = call.settings.options, SIGNATURES[call.function].roles
    is_convolution = "w" in roles
    # Many kernels on one `x` are more output channels. Otherwise each gets groups of its own.
    is_x_shared = "x" in roles[:2] and not are_mapped[roles.index("x")] and options.groups == 1

    def get_channel_axis(role: str, ndim: int) -> int:
        if role not in "xy":
            return 0
        return ndim - 1 if options.channels_last else int(sample.is_batched)

    def fold(tensor: Tensor | None, role: str, is_mapped: bool) -> Tensor | None:
        if tensor is None or (role == "x" and is_x_shared):
            return tensor
        axis = get_channel_axis(role, tensor.ndim - is_mapped)
        tensor = _expand(tensor, is_mapped, size)
        return merge_axes(tensor.movedim(0, axis) if axis else tensor, axis, 2)

    a, b, bias = map(fold, call[1:4], (*roles[:2], "c"), are_mapped)
    axis, shape = get_channel_axis(roles[2], len(sample.shape)), call.shape
    if shape is not None:
        shape = (*shape[:axis], size * shape[axis], *shape[axis + 1 :])
        axis += len(sample.shape) - len(shape)  # Per-sample gradients have a batch axis first.
    if is_convolution:
        options = _repeat_groups(options, size, is_x_shared)
    settings = call.settings._replace(options=options)
    result, choice = call_operator(Call(call.function, a, b, bias, shape, settings, call.choice))
    return result.reshape(*sample.shape[:axis], size, *sample.shape[axis:]).movedim(axis, 0), choice


def merge_axes(tensor: Tensor, first: int, count: int) -> Tensor:
    """`flatten`, for which the `vmap` of `torch.autograd.functional` has no rule."""
    shape, stop = tensor.shape, first + count
    return tensor.reshape(*shape[:first], prod(shape[first:stop]), *shape[stop:])


def _expand(tensor: Tensor, is_mapped: bool, size: int) -> Tensor:
    return tensor if is_mapped else tensor.expand(size, *tensor.shape)


def _repeat_groups(options: Any, count: int, is_x_shared: bool) -> Any:
    """The options for `count` convolutions whose channels are concatenated."""
    if options.connections is None:
        return options if is_x_shared else options._replace(groups=int(count) * options.groups)
    rows, in_channels = options.connections
    stride = 0 if is_x_shared else in_channels
    repeated = tuple(
        tuple(channel + i * stride if channel >= 0 else -1 for channel in row)
        for i in range(count)
        for row in rows
    )
    table = ConnectionTable(repeated, in_channels + (int(count) - 1) * stride)
    return options._replace(connections=table)
