"""A frozen layer's call for one input shape, resolved down to the backend's algorithm.

At batch 1 the general path through the adapter takes as long as many layers do.
"""

from __future__ import annotations

from math import prod
from typing import Any

from torch import Tensor

from ..._dispatch.selection import dispatch
from ..._frontend.call import resolve_cached
from ...adapters.torch import Call, PreparedTensor, resolve_tensor_call
from ...adapters.torch._views import ARRAY_DTYPES, ArrayLayout, as_view
from .workspace import Workspace


class BoundCall:
    """Runs `call` on other CPU tensors like `call.a`, within the adapter's `run_on_threads`.

    Attributes:
        is_supported: Whether the algorithm takes the call as it is. Only then may it be run.
        applies_activation: Whether the algorithm applies `activation` as it stores its results.
    """

    def __init__(self, call: Call, slot: int | None, activation: str = "") -> None:
        function, x, kernel, bias, _, settings, _ = call
        prepared: PreparedTensor | None = kernel
        result = resolve_tensor_call(call._replace(b=prepared and prepared.tensor))
        self._shape, self._strides, is_moved = result.shape, result.strides, result.is_moved
        self._slot, self._element_count = slot, prod(result.shape)
        x_layout = ArrayLayout(x.shape, x.stride(), x.dtype, is_moved=is_moved)
        y_layout = ArrayLayout(result.shape, result.strides, x.dtype, is_moved=is_moved)
        self._view_input, self._view_result = x_layout.make_view, y_layout.make_view

        options = settings.options._replace(channels_last=True) if is_moved else settings.options
        shapes = x_layout.shape, None if prepared is None else prepared.shape, None
        dtypes = (ARRAY_DTYPES[x.dtype],) * (1 if prepared is None else 2)
        problem = resolve_cached(function, shapes, dtypes, None, options).problem
        lowering = dispatch(problem, "cpu", "auto", None)
        self.is_supported = (
            lowering.is_identity
            and (prepared is None or lowering.fuses_bias)
            and x_layout.make_view(x).flags.c_contiguous
            and problem.shapes[0] == x_layout.shape
        )
        variant = None
        if self.is_supported and activation:
            variant = lowering.find_variant(("activation", activation))
        self.applies_activation = variant is not None

        self.problem, self._run = variant or problem, lowering.algorithm.run
        self._bias = None if bias is None else as_view(bias.contiguous())
        self._packed: Any = None
        if prepared is not None and self.is_supported:
            cache = prepared.weight_cache
            self._packed = cache.get_packed(lowering.algorithm, problem, lambda: prepared.array)

    def __call__(self, x: Tensor, workspace: Workspace) -> Tensor:
        y = workspace.allocate(self._slot, x, self._shape, self._strides, self._element_count)
        self._run(self.problem, self._view_input(x), self._packed, self._view_result(y), self._bias)
        return y
