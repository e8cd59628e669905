"""Preparing a kernel for repeated use."""

from __future__ import annotations

from typing import cast

from .._core.arrays import get_result_dtype
from .._core.operands import as_array
from .._core.problem import ArrayLike
from .._frontend.prepared_kernel import PreparedKernel
from .routing import find_adapter


def prepare(w: ArrayLike) -> PreparedKernel:
    """Copy a kernel for repeated use. It stands in for `w`, and is packed once, not in each call.

    >>> import convdispatch as cd
    >>> w = prepare([[[1.0, -1.0]]])
    >>> cd.conv([[1.0, 4.0, 9.0]], w)
    array([[-3., -5.]])

    Later changes to `w` do not reach the copy. It pickles as the kernel alone.
    """
    if isinstance(w, PreparedKernel):
        return w
    if adapter := find_adapter(w):
        return cast(PreparedKernel, adapter.prepare(w))
    array = as_array("w", w)
    get_result_dtype({"w": array.dtype})
    return PreparedKernel(array)
