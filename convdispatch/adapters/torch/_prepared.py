"""Prepared kernels in operators, which take only tensors."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..._core.problem import Array
from ..._execution.weight_cache import PackedWeightCache
from ..._frontend.prepared_kernel import PreparedKernel
from ._cuda import get_stream_address
from ._views import as_view, wrap_array

#: Each prepared kernel that has been used as a tensor. It owns that memory and never changes it,
#: so while it lives, the address identifies it.
_kernels: WeakValueDictionary[Hashable, PreparedKernel] = WeakValueDictionary()


class PreparedTensor(PreparedKernel):
    """What `prepare` makes of a tensor. Like that tensor, it makes a call's result a tensor."""

    __module__ = "convdispatch.adapters.torch"  # Pickles name it.

    def __init__(self, w: Tensor) -> None:
        with torch.inference_mode(False):  # Autograd may save it later.
            self.tensor = w.detach().clone(memory_format=torch.contiguous_format)
        self.array, self.weight_cache = as_view(self.tensor), PackedWeightCache()
        if not w.is_cuda:
            self.array.flags.writeable = False
        elif get_stream_address(w.get_device()) is not None:
            torch.cuda.current_stream(w.get_device()).synchronize()  # Any stream may now read it.
        register_prepared(self.tensor, self)

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return PreparedTensor, (self.tensor,)


def register_prepared(w: Tensor, kernel: PreparedKernel) -> None:
    if (key := _get_key(w)) is not None:
        _kernels[key] = kernel


def find_prepared(w: Tensor) -> PreparedKernel | None:
    """The prepared kernel that `w` came from, if this call may use its packed weights."""
    return _kernels.get(_get_key(w)) if _kernels else None


def _get_key(w: Tensor) -> Hashable:
    """Weights are packed on first use, which neither another stream nor a graph is ordered with."""
    stream = get_stream_address(w.get_device()) if w.is_cuda else 0
    return None if stream is None else (w.data_ptr(), w.dtype, w.shape, w.stride(), stream)


def _unpickled(array: Array, dtype: torch.dtype) -> PreparedTensor:
    """Stored data of format version 1 names this function and this module."""
    return PreparedTensor(wrap_array(array).to(dtype))
