"""Registering `torch.ops.convdispatch`, with every rule on the operator itself.

Compiled, exported and traced graphs call the operators directly, and so transform as eager code.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._C._functorch import _add_batch_dim, _unwrap_batched
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils import flop_counter

from ..._core.problem import CONVOLUTIONS
from ._autograd import (
    AUTOCAST_FUNCTIONS,
    Convdispatch,
    SingleLevelConvdispatch,
    round_for_autocast,
)
from ._batching import apply_mapped
from ._call import SIGNATURES, parse_arguments
from ._choice import as_choice_tensor, get_choice
from ._resolved import ProblemCall, describe_call, resolve_tensor_call

#: Exported programs store these arguments. The outputs are the result, any indices, and the choice.
_ARGUMENTS = "(Tensor a, Tensor? b, Tensor? bias, SymInt[]? shape, str settings, Tensor? choice)"
# A graph of `torch.compile` reads the choice on the host in each run, which a replay would skip.
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe

_library = torch.library.Library("convdispatch", "FRAGMENT")  # type: ignore[no-untyped-call]


class _Operator:
    """One function's kernels for PyTorch's dispatcher. Each takes the schema's arguments last."""

    def __init__(self, function: str) -> None:
        self.function, name = function, f"convdispatch::{function}"
        register: Any = _library.impl
        self.has_indices = function == "max_pool_argmax"
        outputs = "(Tensor, Tensor, Tensor)" if self.has_indices else "(Tensor, Tensor)"
        torch.library.define(name, f"{_ARGUMENTS} -> {outputs}", lib=_library, tags=_TAGS)
        packet = getattr(torch.ops.convdispatch, function)
        self.overload = packet.default
        register(function, self._compute, "CompositeExplicitAutograd")
        register(function, self._differentiate, "Autograd", with_keyset=True)
        register(function, self._map, "FuncTorchBatched")
        torch.library.register_fake(name, self._allocate, lib=_library)
        if function in AUTOCAST_FUNCTIONS:
            register(function, partial(self._autocast, "cpu"), "AutocastCPU")
            register(function, partial(self._autocast, "cuda"), "AutocastCUDA")
        if SIGNATURES[function].operation in CONVOLUTIONS:
            flop_counter.register_flop_formula(packet, get_raw=True)(self._count_flops)
            torch.library.register_torch_dispatch(
                name, flop_counter._FlopCounterMode, self._run_counted, lib=_library
            )

    def _compute(self, *arguments: Any) -> tuple[Tensor | None, ...]:
        operands = (t if t is None else t.resolve_conj().resolve_neg() for t in arguments[:3])
        call = parse_arguments(self.function, (*operands, *arguments[3:]))
        preference = get_choice(call.choice)
        results = resolve_tensor_call(call).run(*call[1:4], preference)
        return *(results if self.has_indices else (results,)), as_choice_tensor(preference)

    def _allocate(self, *arguments: Any) -> tuple[Tensor, ...]:
        call = parse_arguments(self.function, arguments)
        result = describe_call(call).allocate(call.a)
        indices = [torch.empty_like(result, dtype=torch.int64)] if self.has_indices else []
        return result, *indices, torch.empty((), dtype=torch.int64, device="cpu")

    def _differentiate(self, keys: DispatchKeySet, *arguments: Any) -> Any:
        """`register_autograd` would serve neither forward mode nor `torch.func`."""
        call = parse_arguments(self.function, arguments)
        is_reverse, is_forward = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

        def run() -> tuple[tuple[Tensor, ...], Tensor]:
            # A `Function` turns both modes off, but the next level of `torch.func` needs them.
            with (
                torch.set_grad_enabled(is_reverse),
                forward_ad._set_fwd_grad_enabled(is_forward),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                outputs = self.overload.redispatch(
                    keys & torch._C._after_autograd_keyset, *arguments
                )
            return outputs, outputs[-1]

        if not torch._C._are_functorch_transforms_active():
            return Convdispatch.apply(*call[1:4], call, run)
        with enable_single_level_autograd_function():
            return SingleLevelConvdispatch.apply(*call[1:4], call, run)  # type: ignore[attr-defined]

    def _map(self, *arguments: Any) -> Any:
        """`register_vmap` would add several traversals of the arguments to each call."""
        interpreter: Any = retrieve_current_functorch_interpreter()
        level = interpreter.level()
        pairs = [(t, None) if t is None else _unwrap_batched(t, level) for t in arguments[:3]]
        operands, dims = zip(*pairs, strict=True)
        with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.FuncTorchBatched)):
            if dims == (None, None, None):
                return self.overload(*arguments)
            call = parse_arguments(self.function, (*operands, *arguments[3:]))
            *results, choice = apply_mapped(call, dims, interpreter.batch_size())
        return *(_add_batch_dim(result, 0, level) for result in results), choice

    def _autocast(self, device_type: str, *arguments: Any) -> tuple[Tensor, Tensor]:
        key = getattr(DispatchKey, f"Autocast{device_type.upper()}")
        with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(key)):
            result, choice = self.overload(*arguments)
        is_derivative = arguments[-1] is not None
        return result if is_derivative else round_for_autocast(result, device_type), choice

    def _count_flops(self, *arguments: Any, out_val: object) -> int:
        return 2 * ProblemCall(parse_arguments(self.function, arguments)).problem.multiply_adds

    def _run_counted(self, mode: Any, overload: Any, *arguments: Any) -> Any:
        """A counter copies the formulas when it is made, which may be before this import."""
        packet = overload.overloadpacket
        mode.counter.flop_registry.setdefault(packet, flop_counter.flop_registry[packet])
        return mode.__torch_dispatch__(overload, *arguments)


OPERATORS = {function: _Operator(function).overload for function in SIGNATURES}
