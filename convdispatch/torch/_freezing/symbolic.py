"""The lengths of a traced tensor's axes, and the numbers that a model computes from them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx


class GuardFailure(Exception):
    """The model's Python code would take another path for these sizes than for the example's."""


def check_guard(actual: Any, expected: Any) -> None:
    if actual != expected:
        raise GuardFailure


def add_guard(node: fx.Node, expected: Any) -> None:
    """Make the graph raise `GuardFailure` unless the value of `node` is `expected`."""
    guard = node.graph.call_function(check_guard, (node, expected))
    guard.meta["has_side_effect"] = True


class SymbolicShape(tuple[Any, ...]):
    """Stands in for a `torch.Size`."""

    def numel(self) -> Any:
        return math.prod(self)


class SymbolicNumber:
    """A number whose arithmetic is recorded in a graph. Any other use of it adds a guard.

    Attributes:
        source: The node that computes it.
        value: Its value for the example.
    """

    def __init__(self, source: fx.Node, value: Any) -> None:
        self.source, self.value = source, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(length, int)` takes the same branch as without tracing."""
        return type(self.value)


#: PyTorch's argument parser takes its own symbolic types wherever it takes a number. The recorder
#: then gets the call before anything else is asked of them.
_NUMBER_TYPES = {
    value_type: type(base.__name__, (SymbolicNumber, base), {})
    for value_type, base in ((int, torch.SymInt), (float, torch.SymFloat), (bool, torch.SymBool))
}


def make_number(source: fx.Node, value: Any) -> Any:
    return _NUMBER_TYPES[type(value)](source, value)


def _record(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: SymbolicNumber, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return _specialize(function, is_reflected)(self, *others)
        operands = (*others, self) if is_reflected else (self, *others)
        sources: Any = tuple(getattr(operand, "source", operand) for operand in operands)
        value = function(*(getattr(operand, "value", operand) for operand in operands))
        return make_number(self.source.graph.call_function(function, sources), value)

    return method


def _specialize(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: SymbolicNumber, *others: Any) -> Any:
        if any(isinstance(other, torch.Tensor) for other in others):
            return NotImplemented  # The tensor's own method records the call.
        add_guard(self.source, self.value)
        return function(*others, self.value) if is_reflected else function(self.value, *others)

    return method


def _define_methods() -> None:
    methods: dict[str, Callable[..., Any]] = {}
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or"):
        function = getattr(operator, f"__{name}__")
        methods |= {name: _record(function), f"r{name}": _record(function, is_reflected=True)}
    for name in ("neg", "abs", "eq", "ne", "lt", "le", "gt", "ge", "lshift", "rshift"):
        methods[name] = _record(getattr(operator, name))
    methods |= {function.__name__: _record(function) for function in (math.ceil, math.floor)}
    conversions = bool, int, float, hash, round, str, repr, format, divmod, operator.index
    methods |= {function.__name__: _specialize(function) for function in conversions}
    for name, method in methods.items():
        setattr(SymbolicNumber, f"__{name}__", method)


_define_methods()
