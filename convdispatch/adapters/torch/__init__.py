"""The adapter for PyTorch: tensors in and out, through operators registered with `torch.library`.

`torch.compile` traces `run_call`, which therefore reads no cache and no context variable before
`is_eager` has held.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy

from ..._core.operands import check_no_metadata
from ..._core.overlap import find_memory_map
from ..._core.problem import Array, ArrayLike
from ..._frontend import call as frontend
from ..._frontend.functions import FUNCTIONS, CallArguments
from ._autograd import apply_operator, get_gradients, is_eager
from ._call import SIGNATURES, Call, Settings
from ._choice import get_choice
from ._operands import as_lengths, check_devices, fill
from ._operands import as_tensor as as_array
from ._operators import OPERATORS
from ._prepared import PreparedTensor
from ._resolved import resolve_tensor_call
from ._threads import run_on_threads
from ._views import DTYPE_NAMES, as_view, wrap_array

__all__ = [
    "OPERATORS",
    "Call",
    "PreparedTensor",
    "Settings",
    "apply_operator",
    "as_array",
    "fill",
    "get_choice",
    "get_gradients",
    "is_eager",
    "prepare",
    "resolve_tensor_call",
    "run_call",
    "run_whole_filter",
    "view_on_host",
    "xp",
]

xp: Any = torch


def run_call(arguments: CallArguments) -> Any:
    function, a, b, bias, shape, options, out, backend, algorithm = arguments
    has_arrays = not isinstance(a, Tensor) or not (b is None or isinstance(b, Tensor))
    if (has_arrays or out is not None) and function in FUNCTIONS:
        arrays = {"a": a, "b": b, "bias": bias, "out": out}
        if _can_stream(arrays):
            return _run_on_views(lambda **v: frontend.run_call(arguments._replace(**v)), arrays)
    if shape_name := SIGNATURES[function].names[2]:
        shape = as_lengths(shape_name, shape)
    call = Call(function, a, b, bias, shape, Settings.freeze(options, backend, algorithm))
    if out is None:
        return apply_operator(call)
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        result = apply_operator(call)
    return (fill(out, result[0]), result[1]) if type(result) is tuple else fill(out, result)


def run_whole_filter(
    function: Callable[..., Any], arrays: dict[str, ArrayLike], options: dict[str, Any]
) -> ArrayLike:
    """The result of a filter that cannot be made of operators, or None for any other.

    A `torch.fx` trace cannot follow its tests of shapes, and operators would load a stored array.
    """
    for name, value in arrays.items():
        if not isinstance(value, Tensor | Proxy) and getattr(value, "unit", None) is not None:
            check_no_metadata(name, value)  # A tensor cannot carry the result's unit.
    proxies = [value for value in arrays.values() if isinstance(value, Proxy)]
    if proxies:
        tensors = {name: as_array(name, v) for name, v in arrays.items() if v is not None}
        dtype = options["dtype"] if options["dtype"] is None else options["dtype"].name
        keywords = tensors | options | {"dtype": dtype}
        return proxies[0].tracer.create_proxy("call_function", function, (), keywords)
    return _run_on_views(partial(function, **options), arrays) if _can_stream(arrays) else None


def view_on_host(value: ArrayLike) -> Array | None:
    """A tensor's values, if reading them neither waits for a device nor breaks a trace."""
    tensor = _unwrap(value)
    return as_view(tensor) if is_eager(tensor) and tensor.is_cpu else None


def _can_stream(arrays: dict[str, ArrayLike]) -> bool:
    """Whether an array is a memory map or chunked, and the tensors beside it need no operator."""
    tensors = [t for t in map(_unwrap, arrays.values()) if isinstance(t, Tensor | Proxy)]
    return (
        is_eager(*tensors)
        and any(find_memory_map(v) is not None or hasattr(v, "chunks") for v in arrays.values())
        and all(t.is_cpu and t.dtype in DTYPE_NAMES for t in tensors)
        and not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))
        and not (arrays["out"] is None and torch.is_autocast_enabled("cpu"))
    )


def _run_on_views(function: Callable[..., Any], arrays: dict[str, ArrayLike]) -> ArrayLike:
    """Call `function` with the named arrays, each tensor as a NumPy view."""
    views = {
        name: as_view(value) if isinstance(value, Tensor) else value
        for name, value in zip(arrays, map(_unwrap, arrays.values()), strict=True)
    }
    result, out = run_on_threads(partial(function, **views)), arrays["out"]
    if isinstance(out, Tensor):
        torch.autograd.graph.increment_version(out)
        return out
    return wrap_array(result) if out is None and type(result) is np.ndarray else result


def _unwrap(value: ArrayLike) -> ArrayLike:
    return value.tensor if isinstance(value, PreparedTensor) else value


def prepare(w: ArrayLike) -> PreparedTensor:
    w = as_array("w", w)
    check_devices({"w": w})
    if w.requires_grad:
        raise TypeError(
            "w requires grad, but prepare makes a frozen copy that no gradient would reach and no "
            "optimiser would update; pass w itself to train it, or prepare(w.detach())"
        )
    return PreparedTensor(w)
