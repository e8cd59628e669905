"""Converting and validating what users pass beside and as tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy
from torch.masked import MaskedTensor

from ..._core.arrays import get_common_device, get_device, get_result_dtype
from ..._core.operands import as_array, check_out
from ..._core.problem import ArrayLike
from ..._frontend.options import as_shape
from ..._frontend.prepared_kernel import PreparedKernel
from ._cuda import share_with_cupy
from ._prepared import PreparedTensor, register_prepared
from ._views import DTYPE_NAMES, as_view, wrap_array

PLAIN_TENSOR_TYPES = (Tensor, torch.nn.Parameter)


def as_tensor(name: str, value: ArrayLike) -> Tensor:
    """An operand of any kind as a dense tensor of a supported dtype, a view where it can be."""
    if isinstance(value, Tensor):
        check_tensor(name, value)
        return value
    if isinstance(value, PreparedTensor):
        return value.tensor
    if isinstance(value, Proxy):  # The operator validates it when the traced graph runs.
        return value  # type: ignore[return-value]
    if isinstance(value, PreparedKernel):
        tensor = as_tensor(name, value.array)
        is_traced = torch.compiler.is_dynamo_compiling()
        if not is_traced and (not tensor.is_cuda or tensor.data_ptr() == value.array.data.ptr):  # type: ignore[attr-defined]
            register_prepared(tensor, value)
        return tensor
    if torch.compiler.is_dynamo_compiling():
        if isinstance(value, list | tuple) or type(value) is np.ndarray:
            return torch.as_tensor(np.asarray(value))
        return torch.compiler.disable(as_tensor)(name, value)  # type: ignore[no-any-return, no-untyped-call]
    if hasattr(type(value), "__torch_function__") and hasattr(value, "value"):
        return as_tensor(name, value.value)  # A variable, as Keras has on PyTorch.
    return _import_array(name, as_array(name, value))


def _import_array(name: str, array: Any) -> Tensor:
    get_result_dtype({name: array.dtype})
    dtype = array.dtype.newbyteorder("=")
    is_viewable = array.dtype == dtype and not any(
        stride < 0 or stride % dtype.itemsize for stride in array.strides
    )
    if get_device(array) == "cpu":
        return wrap_array(array if is_viewable else array.astype(dtype, order="C"))
    with share_with_cupy(array.device.id) as is_separate:
        tensor = wrap_array(array if is_viewable else array.astype(dtype, order="C"))
        # CuPy's stream may overwrite or reuse the array before the backward pass has read it.
        return tensor.clone() if is_separate else tensor


def check_tensor(name: str, tensor: Tensor) -> None:
    if type(tensor) not in PLAIN_TENSOR_TYPES:
        _check_no_metadata(name, tensor)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, but is sparse or nested")
    if tensor.dtype not in DTYPE_NAMES:
        raise TypeError(
            f"{name} has dtype {tensor.dtype}, which is unsupported; convert it with {name}.to(...)"
        )


def _check_no_metadata(name: str, tensor: Tensor) -> None:
    """Refuse a subclass with a mask or a unit. Others see the operator, as they do PyTorch's."""
    kind = type(tensor).__name__
    if isinstance(tensor, MaskedTensor):
        raise TypeError(
            f"{name} is a {kind}, and this call cannot honour its mask; say what the masked values "
            f"should count as, with {name}.to_tensor(0)"
        )
    for attribute in ("mask", "unit", "units"):
        if (value := getattr(tensor, attribute, None)) is not None and not callable(value):
            raise TypeError(
                f"{name} ({kind}) has the attribute {attribute!r}, which this call would drop; "
                f"pass its bare numbers, with {name}.as_subclass(torch.Tensor)"
            )


def check_devices(tensors: dict[str, Tensor]) -> None:
    """Refuse named operands that are not all on one device that we can compute on."""
    name, device = next((name, tensor.device) for name, tensor in tensors.items())
    if any(tensor.device != device for tensor in tensors.values()):
        listing = ", ".join(f"{name} on {tensor.device}" for name, tensor in tensors.items())
        raise TypeError(f"the arrays are on different devices ({listing}); move them to one")
    if device.type not in ("cpu", "cuda", "meta"):
        raise TypeError(f"{name} is on {device}, but must be on the CPU or a CUDA device")


def as_lengths(name: str, shape: Any) -> Sequence[int]:
    """`as_shape`, but the lengths of a traced tensor stay symbolic."""
    if isinstance(shape, torch.Size | Proxy):
        return shape  # type: ignore[return-value]
    if isinstance(shape, tuple | list) and any(isinstance(n, torch.SymInt | Proxy) for n in shape):
        return tuple(shape)
    return as_shape(name, shape)


def fill(out: ArrayLike, result: Tensor) -> ArrayLike:
    """Check `out`, write `result` to it and return it."""
    if isinstance(result, Proxy):
        return out.copy_(result)
    is_tensor = isinstance(out, Tensor)
    if result.requires_grad or (is_tensor and out.requires_grad and torch.is_grad_enabled()):
        raise ValueError(
            "out= does not support automatic differentiation, but an array requires grad; "
            "use the returned tensor, or call within torch.no_grad()"
        )
    if not is_tensor:
        return _fill_array(out, result)
    check_tensor("out", out)
    check_devices({"the result": result, "out": out})
    if out.shape != result.shape:
        raise ValueError(f"out has shape {(*out.shape,)}, but the result's is {(*result.shape,)}")
    if out.dtype != result.dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the result's is {result.dtype}")
    if any(stride == 0 and n > 1 for stride, n in zip(out.stride(), out.shape, strict=True)):
        raise ValueError("out is a broadcast view, whose elements share memory; pass a real array")
    return out.copy_(result)


def _fill_array(out: ArrayLike, result: Tensor) -> ArrayLike:
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_fill_array)(out, result)  # type: ignore[no-untyped-call]
    if torch.autograd.forward_ad.unpack_dual(result).tangent is not None:  # type: ignore[no-untyped-call]
        raise ValueError("out= is an array, which cannot hold the tangent; use the returned tensor")
    is_widened = result.dtype == torch.bfloat16 and getattr(out, "dtype", None) == np.float32
    array = as_view(result.float() if is_widened else result)
    target = check_out(out, array.shape, array.dtype)
    get_common_device({"the result": array, "out": target})
    if result.is_cuda:
        with share_with_cupy(result.get_device()):
            target[...] = array
    else:
        target[...] = array
    return out
