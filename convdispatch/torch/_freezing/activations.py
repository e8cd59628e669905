"""The activations that a frozen layer can apply itself."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from .tracing import get_function_name


def apply_gelu_in_place(x: Tensor, approximate: str = "none") -> Tensor:
    return torch.ops.aten.gelu_.default(x, approximate=approximate)  # type: ignore[no-any-return]


#: PyTorch's in-place function for each value of `Problem.activation`.
IN_PLACE_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "relu6": partial(functional.relu6, inplace=True),
    "hardsigmoid": partial(functional.hardsigmoid, inplace=True),
    "hardswish": partial(functional.hardswish, inplace=True),
    "sigmoid": torch.sigmoid_,
    "silu": partial(functional.silu, inplace=True),
    "gelu": apply_gelu_in_place,
}


def find_activation(node: fx.Node) -> str:
    """The key of `IN_PLACE_ACTIVATIONS` that `node` applies to its first argument, or else ""."""
    name = get_function_name(node).removesuffix("_")
    defaults: dict[str, Any] = {"inplace": node.kwargs.get("inplace"), "approximate": "none"}
    if name == "hardtanh":
        bounds = node.args[1:3] or (node.kwargs.get("min_val"), node.kwargs.get("max_val"))
        return "relu6" if bounds == (0, 6) else ""
    has_defaults = len(node.args) == 1 and all(
        key in defaults and value == defaults[key] for key, value in node.kwargs.items()
    )
    return name if name in IN_PLACE_ACTIVATIONS and has_defaults else ""
