"""Checking and converting a call's operands, without computing any of them."""

from __future__ import annotations

from math import isnan

import dask.array as da

from ..._core import operands
from ..._core.arrays import get_common_device, get_result_dtype
from ..._core.overlap import find_memory_map
from ..._core.problem import Array, ArrayLike, Device, Shape
from ..._frontend.prepared_kernel import PreparedKernel

#: A Dask array, or a view of a memory map, which tasks read directly.
type Operand = da.Array | Array

#: Smaller memory maps are copied into the graph, so that workers need no access to their files.
_MIN_MAPPED_BYTES = 2**20


def as_array(name: str, value: ArrayLike) -> da.Array | Array:
    """A Dask array as it is, and anything else as a plain array."""
    if isinstance(value, PreparedKernel):
        return value.array
    if not isinstance(value, da.Array):
        return operands.as_array(name, value)
    if any(map(isnan, value.shape)):
        raise ValueError(
            f"{name} has shape {value.shape}, with chunks of unknown size; call "
            f"{name}.compute_chunk_sizes() first"
        )
    operands.as_array(name, value._meta)
    return value


def as_operands(named: dict[str, ArrayLike]) -> tuple[list[Operand], Device]:
    """The named values as operands of a graph, and the device that their chunks are on."""
    arrays = {name: as_array(name, value) for name, value in named.items()}
    get_result_dtype({name: array.dtype for name, array in arrays.items()})
    device = get_common_device({name: get_meta(array) for name, array in arrays.items()})
    return list(map(_as_operand, arrays.values())), device


def _as_operand(array: da.Array | Array) -> Operand:
    is_mapped = find_memory_map(array) is not None and array.nbytes >= _MIN_MAPPED_BYTES
    return array if is_mapped or isinstance(array, da.Array) else da.from_array(array, chunks=-1)


def get_chunks(array: Operand) -> tuple[Shape, ...]:
    return array.chunks if isinstance(array, da.Array) else tuple((n,) for n in array.shape)


def get_meta(array: Operand) -> Array:
    """An array of the type and dtype of the chunks, with no elements."""
    if isinstance(array, da.Array):
        return array._meta  # type: ignore[no-any-return]
    return array[None][:0].copy()
