"""A validated call on tensors: its result's layout, and how it reaches a backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from torch import Tensor

from ..._core.arrays import check_memory
from ..._core.cache import Cache
from ..._core.problem import Device, Shape
from ..._dispatch.preference import Preference
from ..._dispatch.selection import dispatch, observer
from ..._execution.lowering import Lowering
from ..._frontend.argmax import run_max_pool_argmax, run_max_pool_scatter
from ..._frontend.bias_grad import resolve_bias_grad, run_bias_grad
from ..._frontend.call import compute_result, resolve, resolve_cached, run_resolved
from ..._frontend.functions import CallArguments, ResolvedCall
from ._call import SIGNATURES, Call
from ._choice import use_choice
from ._cuda import run_on_stream
from ._operands import check_devices, check_tensor
from ._prepared import find_prepared
from ._threads import run_on_threads
from ._views import ARRAY_DTYPES, TORCH_DTYPES, ArrayLayout, wrap_array

_OPTIONAL_FUNCTIONS: dict[str, Callable[[CallArguments], Any]] = {
    "max_pool_argmax": run_max_pool_argmax,
    "max_pool_scatter": run_max_pool_scatter,
    "bias_grad": run_bias_grad,
}

_resolved_calls: Cache[Hashable, ResolvedTensorCall] = Cache()


def resolve_tensor_call(call: Call) -> ResolvedTensorCall:
    """`describe_call` for tensors that have memory, cached."""
    function, a, b, bias, shape, settings, _ = call
    key = (
        (function, settings, shape, a.shape, a.stride(), a.dtype, a.device),
        None if b is None else (b.shape, b.stride(), b.dtype, b.device),
        None if bias is None else (bias.shape, bias.stride(), bias.dtype, bias.device),
    )
    resolved = _resolved_calls.entries.get(key)
    if resolved is None:
        resolved = describe_call(call)
        if a.is_cpu:
            check_memory("the result", prod(resolved.shape) * resolved.dtype.itemsize)
        _resolved_calls.put(key, resolved, resolved.table_bytes)
    return resolved


def describe_call(call: Call) -> ResolvedTensorCall:
    """Validate a call without reading any values. Its lengths may be symbolic."""
    return _OptionalCall(call) if call.function in _OPTIONAL_FUNCTIONS else ProblemCall(call)


def are_symbolic(shapes: Iterable[Sequence[int] | None]) -> bool:
    """Whether the compiler left some lengths symbolic. Those have no hash, so they key no cache."""
    return any(type(length) is not int for shape in shapes for length in shape or ())


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether a tensor of shape `(N, C, *spatial)` is contiguous as `(N, *spatial, C)`.

    If it is contiguous in both formats, a single channel's stride decides, as in PyTorch.
    """

    def has_format(channels_last: bool) -> bool:
        pairs = zip(shape, strides, _get_strides(shape, channels_last), strict=True)
        return all(length == 1 or actual == expected for length, actual, expected in pairs)

    if len(shape) < 3 or shape[0] == 0 or not has_format(True):
        return False
    return not has_format(False) or (strides[1] == 1 and any(n != 1 for n in shape[2:]))


def _get_strides(shape: Sequence[int], channels_last: bool, channel_axis: int = 1) -> Shape:
    order = [*reversed(range(len(shape)))]
    if channels_last:
        order.insert(0, order.pop(order.index(channel_axis)))
    strides, stride = [0] * len(shape), 1
    for axis in order:
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


class ResolvedTensorCall(ABC):
    """What follows from a call's function and settings, and from its tensors' metadata.

    Attributes:
        shape: The result's, like `strides` and `dtype`.
        is_batched: Whether the images have the batch axis.
        is_moved: Whether the images have the channels last in memory, though not in their shape.
            The backend then gets them with `channels_last=True`.
    """

    table_bytes = 0

    def __init__(self, call: Call) -> None:
        self.function, self.settings = call.function, call.settings
        signature = SIGNATURES[call.function]
        names = (*signature.names[:2], "bias")
        tensors = {name: t for name, t in zip(names, call[1:4], strict=True) if t is not None}
        for name, tensor in tensors.items():
            check_tensor(name, tensor)
        check_devices(tensors)
        self.device: Device = "cuda" if call.a.is_cuda else "cpu"
        self._roles = signature.roles
        self._operands: list[Any] = [
            None if t is None else (tuple(t.shape), t.stride(), t.dtype) for t in call[1:4]
        ]
        self._shape_argument = None if call.shape is None else tuple(call.shape)
        self._dtypes = tuple(ARRAY_DTYPES[tensor.dtype] for tensor in tensors.values())
        self.shape, dtype, self.is_batched = self._resolve()
        self.dtype = TORCH_DTYPES[dtype.name]

        # Of two images, the second has the layout that the forward call saw.
        image = call.b if self._roles[1] in "xy" else call.a
        self.is_moved = (
            self.is_batched
            and not call.settings.options.channels_last
            and is_channels_last(image.shape, image.stride())
        )
        if self._roles[2] == "w":  # Per-sample gradients have a batch axis first.
            axis = 1 + len(self.shape) - len(self._shape_argument or ())
            self.strides = _get_strides(self.shape, call.settings.kernel_channels_last, axis)
        else:
            self.strides = _get_strides(self.shape, self.is_moved and self._roles[2] in "xy")

    @abstractmethod
    def _resolve(self) -> tuple[Shape, np.dtype[Any], bool]:
        """Validate the call. Return the result's shape and dtype, and `is_batched`."""

    @abstractmethod
    def _compute(
        self, a: Tensor, b: Tensor | None, bias: Tensor | None, choice: Preference
    ) -> Any: ...

    def run(self, a: Tensor, b: Tensor | None, bias: Tensor | None, choice: Preference) -> Any:
        """The result for plain tensors with this call's metadata, unseen by autograd.

        That of "max_pool_argmax" is a pair.
        """
        if self.device == "cuda":
            return run_on_stream(a, self._compute, a, b, bias, choice)
        return run_on_threads(self._compute, a, b, bias, choice)

    def allocate(self, like: Tensor) -> Tensor:
        """An uninitialised result on the device of `like`."""
        return like.new_empty_strided(self.shape, self.strides, dtype=self.dtype)

    def _resolve_function(
        self, function: str, shapes: Any, dtypes: tuple[np.dtype[Any], ...], bias: Shape | None
    ) -> tuple[Shape, np.dtype[Any], bool]:
        options = self.settings.options
        if are_symbolic((*shapes, bias)):  # The bias is checked when the graph runs.
            resolved = resolve(function, shapes, dtypes, None, options)
        else:
            resolved = resolve_cached(function, shapes, dtypes, bias, options)
        self.problem, self.table_bytes = resolved.problem, resolved.problem.table_bytes
        return resolved.result_shape, resolved.result_dtype, resolved.is_batched

    @cached_property
    def _layouts(self) -> list[Any]:
        """The `ArrayLayout`, or None, of `a`, `b`, the bias and the result."""
        roles = self._roles[0], self._roles[1], "c", self._roles[2]
        tensors = [*self._operands, (self.shape, self.strides, self.dtype)]
        return [
            tensor and ArrayLayout(*tensor, is_moved=self.is_moved and role in "xy")
            for tensor, role in zip(tensors, roles, strict=True)
        ]

    @cached_property
    def _arguments(self) -> CallArguments:
        """The call on arrays, without the arrays."""
        options, preference, algorithm, _ = self.settings
        options = options._replace(channels_last=True) if self.is_moved else options
        shape = self._shape_argument
        if shape is not None and self._roles[2] in "xy":
            shape = self._layouts[3].shape
        backend = "auto" if preference == () else preference
        return CallArguments(
            self.function, None, None, None, shape, options, None, backend, algorithm
        )


class ProblemCall(ResolvedTensorCall):
    """A call of one of `FUNCTIONS`, which writes to a result from PyTorch's allocator."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._lowerings: dict[Preference, Lowering] = {}

    def _resolve(self) -> tuple[Shape, np.dtype[Any], bool]:
        a, b, bias = (operand and operand[0] for operand in self._operands)
        shapes = a, b, self._shape_argument
        return self._resolve_function(self.function, shapes, self._dtypes, bias)

    @cached_property
    def _array_call(self) -> ResolvedCall:
        a, b, bias, _ = (layout and layout.shape for layout in self._layouts)
        shapes = a, b, self._arguments.result_shape
        return resolve_cached(self.function, shapes, self._dtypes, bias, self._arguments.options)

    def get_lowering(self, choice: Preference) -> Lowering:
        lowering = self._lowerings.get(choice)
        if lowering is None or observer.get() is not None:
            *_, backend, algorithm = self._arguments
            with use_choice(choice):
                lowering = dispatch(self._array_call.problem, self.device, backend, algorithm)
            self._lowerings[choice] = lowering
        return lowering

    def estimate_seconds(self, choice: Preference) -> float:
        return self.get_lowering(choice).estimate_seconds()

    def has_native_argmax(self, choice: Preference) -> bool:
        """For "max_pool": whether its algorithm gives the indices in the same pass."""
        lowering = self.get_lowering(choice)
        is_direct = lowering.is_identity and not self._array_call.needs_conversion
        return is_direct and lowering.find_variant(("operation", "max_pool_argmax")) is not None

    def _compute(
        self, a: Tensor, b: Tensor | None, bias: Tensor | None, choice: Preference
    ) -> Tensor:
        a_layout, b_layout, bias_layout, result_layout = self._layouts
        resolved, lowering = self._array_call, self.get_lowering(choice)
        result = self.allocate(a)
        lhs, rhs, weight_cache = a_layout.make_view(a), None, None
        if b is not None:
            if self._roles[1] == "w" and (prepared := find_prepared(b)):
                rhs, weight_cache = prepared.array, prepared.weight_cache
            else:
                rhs = b_layout.make_view(b)
        biases = None if bias is None else bias_layout.make_view(bias)
        out = result_layout.make_view(result)
        if lowering.backend.device == self.device and resolved.problem.dtype.kind != "i":
            if resolved.is_swapped:
                lhs, rhs = rhs, lhs
            compute_result(resolved, lowering, lhs, rhs, biases, weight_cache, out)
            return result
        *_, backend, algorithm = self._arguments
        with use_choice(choice):  # This also moves the arrays, and checks for overflow.
            run_resolved(
                resolved, lhs, rhs, biases, out, self.device, backend, algorithm, weight_cache
            )
        return result


class _OptionalCall(ResolvedTensorCall):
    """A call of one of `OPTIONAL_OPERATIONS`, for which the front end allocates the results."""

    def _resolve(self) -> tuple[Shape, np.dtype[Any], bool]:
        shape, dtype = self._operands[0][0], self._dtypes[0]
        if self.function == "max_pool_argmax":
            return self._resolve_function("max_pool", (shape, None, None), (dtype,), None)
        if self.function == "max_pool_scatter":
            shapes = shape, self._shape_argument, None
            return self._resolve_function("max_pool_grad", shapes, (dtype, dtype), None)
        options = self.settings.options
        bias_shape, dtype = resolve_bias_grad(shape, dtype, self._shape_argument, options)
        return (*shape[: options.per_sample], *bias_shape), dtype, True

    def _compute(self, a: Tensor, b: Tensor | None, bias: Tensor | None, choice: Preference) -> Any:
        lhs = self._layouts[0].make_view(a)
        rhs = None if b is None else self._layouts[1].make_view(b)
        with use_choice(choice):
            arrays = _OPTIONAL_FUNCTIONS[self.function](self._arguments._replace(a=lhs, b=rhs))
        return tuple(map(self._wrap, arrays)) if type(arrays) is tuple else self._wrap(arrays)

    def _wrap(self, array: Any) -> Tensor:
        if self.is_moved and self._roles[2] in "xy":
            array = array.transpose(0, array.ndim - 1, *range(1, array.ndim - 1))
        # Only memory from PyTorch's allocator can be resized, or be kept for another stream.
        if self.function == "bias_grad" or self.device == "cuda":
            return wrap_array(array).clone()
        return wrap_array(array).detach()  # Autograd forbids writing to a view that a rule returns.
