"""Running CuPy on PyTorch's device, stream and allocator."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._core.cache import memoize
from ..._core.protocol import BackendError


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise BackendError(
            "CUDA tensors need CuPy: pip install 'convdispatch[cuda12]', or [cuda13]"
        ) from error
    return cupy


def run_on_stream[T](like: Tensor, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` with CuPy on the device of `like`, and on PyTorch's current stream there.

    CuPy allocates from PyTorch meanwhile, so that a CUDA graph owns the scratch that it replays on.
    """
    cuda, index = import_cupy().cuda, like.get_device()
    with (
        cuda.Device(index),
        _wrap_stream(index, torch._C._cuda_getCurrentRawStream(index)),
        cuda.using_allocator(partial(_allocate, like)),
    ):
        return function(*arguments)


@contextmanager
def share_with_cupy(index: int) -> Iterator[bool]:
    """A context on PyTorch's current stream of device `index`, for using a caller's CuPy array.

    Its work is ordered after the earlier work of CuPy's current stream, and before the later work.
    It yields whether the two streams differ. A graph capture cannot wait for another stream, and
    synchronizes the device when it begins.
    """
    cuda = import_cupy().cuda
    with cuda.Device(index):
        outer, inner = cuda.get_current_stream(), get_stream_address(index)
        is_separate = inner not in (None, outer.ptr)
        with _wrap_stream(index, torch._C._cuda_getCurrentRawStream(index)) as stream:
            if is_separate:
                stream.wait_event(outer.record())
            yield is_separate
            if is_separate:
                outer.wait_event(stream.record())


def get_stream_address(index: int) -> int | None:
    """PyTorch's current stream on device `index`, or None while a CUDA graph is being captured."""
    if torch.cuda.is_current_stream_capturing():
        return None
    return torch._C._cuda_getCurrentRawStream(index)


@memoize()
def _wrap_stream(index: int, address: int) -> Any:
    """PyTorch's current stream, which is at `address`, as CuPy's."""
    return import_cupy().cuda.Stream.from_external(torch.cuda.current_stream(index))


def _allocate(like: Tensor, size_bytes: int) -> Any:
    cuda, block = import_cupy().cuda, like.new_empty((size_bytes,), dtype=torch.uint8)
    memory = cuda.UnownedMemory(block.data_ptr(), size_bytes, block, like.get_device())
    return cuda.MemoryPointer(memory, 0)
