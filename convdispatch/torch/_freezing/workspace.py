"""The buffers that frozen models reuse for their activations, from layer to layer and call to call.

The allocator returns large blocks to the system, and faulting them in again can take as long as the
convolution that fills them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..._core.cache import DEFAULT_LIMIT_BYTES, Cache
from ..._core.problem import Shape

#: Leaves the other half of the default cache budget to plans.
_MAX_WORKSPACE_BYTES = DEFAULT_LIMIT_BYTES // 2


class Workspace:
    """A growing buffer for each slot and dtype. Results with disjoint lifetimes share a slot."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[int, torch.dtype], Tensor] = {}
        self.size_bytes = 0

    def allocate(
        self, slot: int | None, like: Tensor, shape: Shape, strides: Shape, element_count: int
    ) -> Tensor:
        """An uninitialised dense tensor; in memory of its own if `slot` is None."""
        if slot is not None:
            buffer = self._buffers.get((slot, like.dtype))
            old_count = 0 if buffer is None else buffer.numel()
            growth_bytes = (element_count - old_count) * like.element_size()
            if 0 < growth_bytes <= _MAX_WORKSPACE_BYTES - self.size_bytes:
                with torch.inference_mode(False):  # Later calls may run outside inference mode.
                    buffer = torch.empty(element_count, dtype=like.dtype, device=like.device)
                self._buffers[slot, like.dtype] = buffer
                self.size_bytes += growth_bytes
                old_count = element_count
            if buffer is not None and element_count <= old_count:
                return buffer.as_strided(shape, strides)
        return like.new_empty_strided(shape, strides)


_idle: Cache[None, Workspace] = Cache()


@contextmanager
def borrow_workspace() -> Iterator[Workspace]:
    """The workspace that all frozen models share, or a new one while another call has it."""
    workspace = _idle.pop(None) or Workspace()
    try:
        yield workspace
    finally:
        _idle.put(None, workspace, workspace.size_bytes)
