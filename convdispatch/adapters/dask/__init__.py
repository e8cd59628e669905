"""Dask arrays in, lazy Dask arrays out.

A call is resolved as a whole and sliced along its chunks. Each task reads the halo of its
subproblem from the neighbouring chunks, and then runs that `Problem` on plain arrays.
"""

from __future__ import annotations

from typing import NoReturn

from ..._core.problem import ArrayLike
from ..._frontend.functions import CallArguments
from . import _namespace as xp
from ._argmax import build_max_indices
from ._bias import build_bias_grad
from ._call import build_result
from ._operands import as_array

__all__ = ["as_array", "fill", "prepare", "run_call", "xp"]


def run_call(call: CallArguments) -> ArrayLike:
    if call.out is not None:
        fill(call.out, None)
    if call.function == "max_pool_scatter":
        raise TypeError(
            "indices cannot be used in a call on Dask arrays; leave it out, and each chunk finds "
            "its own maxima in x"
        )
    if call.function == "max_pool_argmax":
        return build_result(call._replace(function="max_pool")), build_max_indices(call)
    return build_bias_grad(call) if call.function == "bias_grad" else build_result(call)


def fill(out: ArrayLike, result: ArrayLike) -> NoReturn:
    raise TypeError(
        "out cannot be filled in a call on Dask arrays, whose result is lazy; leave it out, and "
        "write the result with dask.array.store(result, target) or result.to_zarr(...)"
    )


def prepare(w: ArrayLike) -> NoReturn:
    raise TypeError(
        "w is a Dask array, and prepare keeps a kernel in memory; pass w.compute() to it, or use w "
        "as it is"
    )
