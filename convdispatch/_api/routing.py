"""Handing a call to the adapter for its arrays, or else to the front end.

An adapter is imported when one of its arrays first appears. It gets the call before any cache or
context variable is read, so that `torch.compile` can trace it.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import cast

from numpy import ndarray

from .._core.imports import import_atomically
from .._core.problem import ArrayLike
from .._frontend.call import run_call
from .._frontend.functions import CallArguments
from ..adapters import Adapter


def route_call(call: CallArguments) -> ArrayLike:
    _, a, b, bias, _, _, out, _, _ = call
    if (
        type(a) is ndarray
        and (type(b) is ndarray or b is None)
        and (bias is None or type(bias) is ndarray)
        and (out is None or type(out) is ndarray)
    ) or not (adapter := find_adapter(a, b, bias, out)):
        return run_call(call)
    return adapter.run_call(call)


def find_adapter(*arrays: object) -> Adapter | None:
    """The adapter that has to take a call on these arrays, if any."""
    if _has_instance(arrays, "dask.array", "Array"):
        return _import_adapter("dask")
    if "torch" in sys.modules and (
        _has_instance(arrays, "torch", "Tensor")
        or _has_instance(arrays, "convdispatch.adapters.torch", "PreparedTensor")
        or _has_instance(arrays, "torch.fx", "Proxy")
    ):
        if not sys.modules["torch"].compiler.is_dynamo_compiling():
            return _import_adapter("torch")
        from ..adapters import torch  # The compiler follows only this kind of import.

        return torch
    if _has_instance(arrays, "jax", "Array"):
        return _import_adapter("jax")
    return None


@cache
def _import_adapter(name: str) -> Adapter:
    return cast(Adapter, import_atomically(f"convdispatch.adapters.{name}"))


def _has_instance(arrays: tuple[object, ...], module_name: str, class_name: str) -> bool:
    """A library that is not imported has made no arrays, so this imports nothing."""
    array_type = getattr(sys.modules.get(module_name), class_name, None)
    if array_type is not None:
        for array in arrays:
            if isinstance(array, array_type):
                return True
    return False
