"""Applying an operator: eagerly where nothing observes the dispatcher, and with its derivatives.

Derivatives are made of operators, so that they have derivatives too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add, or_
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from ..._core.problem import CONVOLUTIONS
from ..._frontend.options import BiasOptions
from ..derivatives import GRADIENTS, Gradient
from ._batching import apply_mapped, merge_axes
from ._call import SIGNATURES, Call, Settings, call_operator
from ._choice import get_choice
from ._operands import PLAIN_TENSOR_TYPES, as_tensor
from ._resolved import is_channels_last, resolve_tensor_call

#: One value, or None, for each of `a`, `b` and `bias`.
type PerOperand[T] = Sequence[T | None]

AUTOCAST_FUNCTIONS = ("conv", "conv_transpose")

#: For the derivatives of "max_pool_argmax", `b` is the indices that it returned.
_GRADIENTS = GRADIENTS | {"max_pool_argmax": (Gradient("max_pool_scatter", "cotangent", "b"), None)}


def _get_other_keys(*names: str) -> int:
    """The bit mask of all dispatch keys but the named ones."""
    keys = (DispatchKeySet(getattr(DispatchKey, name)) for name in names)
    return ~reduce(or_, keys).raw_repr()


_SPECIAL_THREAD_KEYS = _get_other_keys("BackendSelect", "ADInplaceOrView")
_SPECIAL_TENSOR_KEYS = _get_other_keys(
    *("CPU", "AutogradCPU", "AutocastCPU", "CUDA", "AutogradCUDA", "AutocastCUDA"),
    "ADInplaceOrView",
)


def is_eager(*operands: object) -> bool:
    """Whether each operand is None or a plain tensor, and no mode or transform is active."""
    if torch.compiler.is_dynamo_compiling():
        return False
    for operand in operands:
        if operand is not None and (
            type(operand) not in PLAIN_TENSOR_TYPES
            or torch._C._dispatch_keys(operand).raw_repr() & _SPECIAL_TENSOR_KEYS  # type: ignore[arg-type]
        ):
            return False
    return not (
        torch._C._dispatch_tls_local_include_set().raw_repr() & _SPECIAL_THREAD_KEYS
        or forward_ad._current_level >= 0
        or (torch._C._is_torch_function_mode_enabled() and _has_observing_mode())
    )


def _has_observing_mode() -> bool:
    """Whether a `TorchFunctionMode` does more than set the default device."""
    return any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())  # type: ignore[no-untyped-call]


def apply_operator(call: Call) -> Any:
    """The differentiable result of a call, whose operands may be arrays of any kind.

    That of "max_pool_argmax" is a pair.
    """
    function, a, b, bias, _, _, choice = call
    if not is_eager(a, b, bias):
        a_name, b_name, _ = SIGNATURES[function].names
        a, b = as_tensor(a_name, a), as_tensor(b_name, b) if b_name else None
        bias = None if bias is None else as_tensor("bias", bias)
        call = Call(function, a, b, bias, call.shape, call.settings, choice)
        if not is_eager(a, b, bias):
            outputs = call_operator(call)
            return outputs[:2] if function == "max_pool_argmax" else outputs[0]
    if torch.autograd._profiler_enabled():  # type: ignore[attr-defined]
        with torch.profiler.record_function(f"convdispatch::{function}"):
            return _apply_eagerly(call)
    return _apply_eagerly(call)


def _apply_eagerly(call: Call) -> Any:
    function, a, b, bias, _, _, choice = call
    resolved: Any = resolve_tensor_call(call)
    preference = get_choice(choice)
    if torch.is_grad_enabled() and (
        a.requires_grad
        or (b is not None and b.requires_grad)
        or (bias is not None and bias.requires_grad)
    ):
        if function == "max_pool" and resolved.has_native_argmax(preference):
            return _apply_eagerly(call._replace(function="max_pool_argmax", choice=preference))[0]
        result = Convdispatch.apply(
            a, b, bias, call, lambda: (resolved.run(a, b, bias, preference), preference)
        )
    else:
        result = resolved.run(a, b, bias, preference)
    if torch._C._is_any_autocast_enabled() and choice is None and function in AUTOCAST_FUNCTIONS:
        return round_for_autocast(result, resolved.device)
    return result


def round_for_autocast(result: Tensor, device_type: str) -> Tensor:
    """Rounding the operands too would cost time and gain nothing."""
    is_eligible = result.is_floating_point() and result.dtype != torch.float64
    if is_eligible and torch.is_autocast_enabled(device_type):
        return result.to(torch.get_autocast_dtype(device_type))
    return result


class _Derivatives:
    """The methods of an `autograd.Function`. `run` returns the outputs, and the choice it made."""

    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor | None,
        bias: Tensor | None,
        call: Call,
        run: Callable[[], tuple[Any, Any]],
    ) -> Any:
        outputs, choice = run()
        result, *others = outputs if type(outputs) is tuple else (outputs,)
        operands = a, b, bias
        if call.function == "max_pool_argmax":
            b = others[0]  # Its derivatives read the indices.
        needed = ctx.needs_input_grad
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(a if needed[1] or call.function == "max_pool" else None, b)
        ctx.save_for_forward(a, b)
        ctx.call_metadata = call.function, call.shape, call.settings, choice
        ctx.shapes = [t.shape if n else None for t, n in zip(operands, needed, strict=False)]  # type: ignore[union-attr]
        ctx.are_real = [t is not None and not t.is_complex() for t in operands]
        ctx.result_metadata = result.shape, result.dtype, len(others)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        function, *rest = ctx.call_metadata
        a, b = ctx.saved_tensors
        gradients = get_gradients(Call(function, a, b, None, *rest), grad, ctx.shapes)
        if grad.is_complex():
            pairs = zip(gradients, ctx.are_real, strict=True)
            gradients = [t.real if t is not None and is_real else t for t, is_real in pairs]
        return *gradients, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        function, *rest = ctx.call_metadata
        shape, dtype, other_count = ctx.result_metadata
        # This method runs with forward mode off, which would hide it from an outer `jvp`.
        with forward_ad._set_fwd_grad_enabled(True):
            a, b = (t if t is None else torch._unpack_dual(t, 0)[0] for t in ctx.saved_tensors)
            tangent = _get_tangent(Call(function, a, b, None, *rest), tangents[:3], shape)
            return tangent.to(dtype), *(None,) * other_count


class Convdispatch(_Derivatives, torch.autograd.Function):
    """Its name is shown in a result's `grad_fn`."""


class SingleLevelConvdispatch(_Derivatives, _SingleLevelFunction):
    """For one level of `torch.func`, which calls the operator again for the next."""


def get_gradients(
    call: Call, grad: Tensor, shapes: PerOperand[Sequence[int]]
) -> PerOperand[Tensor]:
    """The gradients for the operands whose shape is given, from the result's `grad`."""
    options = call.settings.options
    if call.function == "bias_grad":
        assert shapes[0] is not None
        biases = grad if options.per_sample else grad[None]
        return _repeat_bias(biases, shapes[0], options), None, None
    if call.function == "max_pool_scatter":
        return _gather_at_indices(grad, call.b, options), None, None
    a_rule, b_rule = _GRADIENTS[call.function]
    da = None if shapes[0] is None else _apply_rule(a_rule, call, grad, shapes[0])
    db = None if shapes[1] is None else _apply_rule(b_rule, call, grad, shapes[1])
    if shapes[2] is None:
        return da, db, None
    images = grad if _is_batched(grad.ndim, call) else grad[None]
    settings = Settings(BiasOptions(options.channels_last))
    bias_call = Call("bias_grad", images, None, None, shapes[2], settings, call.choice)
    return da, db, apply_operator(bias_call)


def _apply_rule(rule: Gradient | None, call: Call, grad: Tensor, shape: Sequence[int]) -> Any:
    if rule is None:
        return grad.new_zeros(shape)
    sources = {"a": call.a, "b": call.b, "cotangent": grad, None: None}
    a, b = sources[rule.a], sources[rule.b]
    settings, signature = call.settings, SIGNATURES[rule.function]
    if signature.operation not in CONVOLUTIONS:
        result_shape = shape if signature.names[2] else None
        return apply_operator(Call(rule.function, a, b, None, result_shape, settings, call.choice))

    if signature.roles[2] == "w" and settings.options.sharing.lower() == "shared":
        # Autograd would copy a gradient whose strides differ from its parameter's.
        is_last = not call.b.is_contiguous() and is_channels_last(shape, call.b.stride())
        settings = settings._replace(kernel_channels_last=True) if is_last else settings
    if settings.options.per_sample:
        settings = settings._replace(options=settings.options._replace(per_sample=False))
        if grad.ndim > len(call.shape or ()):  # Each sample has its own kernel.
            sample_call = Call(rule.function, a, b, None, shape[1:], settings, call.choice)
            return apply_mapped(sample_call, (0, 0, None), shape[0])[0]
    return apply_operator(Call(rule.function, a, b, None, shape, settings, call.choice))


def _get_tangent(call: Call, tangents: PerOperand[Tensor], shape: Sequence[int]) -> Any:
    """The forward derivative of a result of `shape`. The call is linear in each operand."""
    da, db, dbias = tangents
    if call.function == "max_pool":
        return apply_operator(call._replace(function="max_pool_gather", a=da, b=call.a))
    if call.function == "max_pool_argmax":
        assert da is not None
        return _gather_at_indices(da, call.b, call.settings.options)
    terms = [] if da is None else [apply_operator(call._replace(a=da))]
    if db is not None and SIGNATURES[call.function].operation in CONVOLUTIONS:
        terms.append(apply_operator(call._replace(b=db)))
    if dbias is not None and _is_batched(len(shape), call):
        terms.append(_repeat_bias(dbias[None], shape, call.settings.options))
    elif dbias is not None:
        terms.append(_repeat_bias(dbias[None], (1, *shape), call.settings.options)[0])
    return reduce(add, terms) if terms else call.a.new_zeros(shape)


def _gather_at_indices(values: Tensor, indices: Tensor, options: Any) -> Tensor:
    """The elements of `values` that a max pooling's `indices` select."""
    rank = values.ndim - 2 if isinstance(options.window, int) else len(options.window)
    first = values.ndim - rank - options.channels_last
    planes, positions = (merge_axes(t, first, rank) for t in (values, indices.long()))
    return planes.gather(first, positions).view(indices.shape)


def _is_batched(image_ndim: int, call: Call) -> bool:
    """For a convolution whose `b` is the kernel."""
    axes_per_rank = 1 if call.settings.options.sharing.lower() == "shared" else 2
    return bool(image_ndim == (call.b.ndim - 2) // axes_per_rank + 2)


def _repeat_bias(biases: Tensor, shape: Sequence[int], options: Any) -> Tensor:
    """Images of `shape`, filled from biases that have a batch axis, of length 1 or N."""
    size = shape[1:-1] if options.channels_last else shape[2:]
    if biases.ndim == 2:
        biases = biases[(..., *(None,) * len(size))]
    for axis, length in enumerate(size, start=2):
        if biases.shape[axis] not in (1, length):
            positions = torch.arange(length, device=biases.device)
            biases = biases.index_select(axis, positions % biases.shape[axis])
    return (biases.movedim(1, -1) if options.channels_last else biases).expand(shape)
