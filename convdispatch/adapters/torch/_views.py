"""NumPy and CuPy arrays on a tensor's memory, made from its address, and the reverse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from ..._core.imports import import_atomically
from ..._core.problem import Array
from ._cuda import import_cupy

#: The supported dtypes, by the name that NumPy and PyTorch share.
TORCH_DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    )
}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


class _ArrayDtypes(dict[torch.dtype, np.dtype[Any]]):
    """The NumPy dtype for each of `TORCH_DTYPES`."""

    def __missing__(self, dtype: torch.dtype) -> np.dtype[Any]:
        if dtype == torch.bfloat16:
            import_atomically("ml_dtypes")  # It registers the name with NumPy.
        return self.setdefault(dtype, np.dtype(DTYPE_NAMES[dtype]))


ARRAY_DTYPES = _ArrayDtypes()


class _HostMemory:
    """Keeps a tensor alive under its view. `Tensor.numpy` would forbid resizing it afterwards."""

    __slots__ = ("__array_interface__", "tensor")
    __array_interface__: dict[str, Any]
    tensor: Tensor


class ArrayLayout:
    """Views tensors of one shape, strides and dtype as arrays.

    With `is_moved`, axis 1 of the tensor is the array's last.
    """

    def __init__(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, *, is_moved: bool
    ) -> None:
        order = (0, *range(2, len(shape)), 1) if is_moved else range(len(shape))
        self.shape, self.dtype = tuple(shape[axis] for axis in order), ARRAY_DTYPES[dtype]
        self._strides = tuple(strides[axis] * dtype.itemsize for axis in order)
        last_offset = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        self._span_bytes = 0 if 0 in shape else (last_offset + 1) * dtype.itemsize
        self._is_opaque = dtype == torch.bfloat16  # The array interface has no code for it.
        self._interface = {
            "shape": self.shape,
            "strides": self._strides,
            "typestr": self.dtype.str,
            "version": 3,
        }

    def make_view(self, tensor: Tensor) -> Array:
        if tensor.is_cuda:
            cupy = import_cupy()
            cuda = cupy.cuda
            memory = cuda.UnownedMemory(
                tensor.data_ptr(), self._span_bytes, tensor, tensor.get_device()
            )
            pointer = cuda.MemoryPointer(memory, 0)
            return cupy.ndarray(self.shape, self.dtype, pointer, self._strides)  # type: ignore[no-any-return]
        host = _HostMemory()
        host.tensor = tensor
        host.__array_interface__ = interface = self._interface.copy()
        interface["data"] = tensor.data_ptr(), False
        return np.asarray(host).view(self.dtype) if self._is_opaque else np.asarray(host)


def as_view(tensor: Tensor) -> Array:
    """The array for a tensor that may have a lazy conjugation or negation."""
    tensor = tensor.resolve_conj().resolve_neg()
    layout = ArrayLayout(tensor.shape, tensor.stride(), tensor.dtype, is_moved=False)
    return layout.make_view(tensor)


def wrap_array(array: Array) -> Tensor:
    """The tensor on an array's memory."""
    if array.dtype.name == "bfloat16":
        return from_dlpack(array.view(np.int16)).view(torch.bfloat16)
    return from_dlpack(array)
