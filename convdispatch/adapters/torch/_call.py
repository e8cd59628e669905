"""One call on tensors, and its form as the arguments of an operator in `torch.ops.convdispatch`."""

from __future__ import annotations

import operator
from ast import literal_eval
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.cache import memoize
from ..._core.problem import CONVOLUTIONS
from ..._dispatch.preference import BackendChoice, Preference, as_preference
from ..._frontend.functions import FUNCTIONS, Function
from ..._frontend.options import BiasOptions, ConnectionTable, Options, PoolingOptions
from ._choice import Choice, as_choice_tensor, get_preference, get_preference_index

#: Every function that is an operator. Role "c" is shaped like a bias.
SIGNATURES = FUNCTIONS | {
    "max_pool_argmax": Function("max_pool_argmax", "x-y", ("x", "", "")),
    "max_pool_scatter": Function("max_pool_scatter", "yyx", ("grad", "indices", "input_shape")),
    "bias_grad": Function("bias_grad", "y-c", ("grad", "", "bias_shape")),
}


class Settings(NamedTuple):
    """A call's keyword arguments, as hashable values.

    Attributes:
        options: Frozen `Options`, `PoolingOptions` or `BiasOptions`.
        backend: The backends that the call names, or None if it names none.
        kernel_channels_last: Whether a kernel gradient gets the channels-last memory format.
    """

    options: Any
    backend: Preference | None = None
    algorithm: str | None = None
    kernel_channels_last: bool = False

    @staticmethod
    def freeze(
        options: Any, backend: BackendChoice = None, algorithm: str | None = None
    ) -> Settings:
        """Validate and convert the arguments as the user passed them."""
        if algorithm is not None and not isinstance(algorithm, str):
            raise TypeError(f"algorithm must be a name, but got {algorithm!r}")
        preference = None if backend is None else as_preference(backend)
        return Settings(options.freeze(), preference, algorithm)


Settings.__module__ = "convdispatch.adapters.torch"  # Pickles name it.


class Call(NamedTuple):
    """A call of one of `SIGNATURES`.

    Attributes:
        shape: The result's shape, for functions that are given it.
        choice: For a derivative, the default backend choice of the call that it differentiates.
    """

    function: str
    a: Any
    b: Any
    bias: Any
    shape: Sequence[int] | None
    settings: Settings
    choice: Choice | None = None


def call_operator(call: Call) -> tuple[Tensor, ...]:
    """Run through PyTorch's dispatcher. The last output is the choice that the call ran with."""
    function, a, b, bias, shape, settings, choice = call
    overload = getattr(torch.ops.convdispatch, function).default
    return overload(a, b, bias, shape, _encode(settings), as_choice_tensor(choice))  # type: ignore[no-any-return]


def parse_arguments(function: str, arguments: Sequence[Any]) -> Call:
    """The call for an operator's arguments."""
    a, b, bias, shape, text, choice = arguments
    shape = None if shape is None else tuple(shape)
    return Call(function, a, b, bias, shape, _decode(function, text), choice)


def _encode(settings: Settings) -> str:
    """A Python literal. Exported programs store it, so only append optional items."""
    options, preference, algorithm, kernel_channels_last = settings
    backend: object = None
    if preference is not None:
        if all(isinstance(name, str) for name in preference):
            backend = tuple(str(name) for name in preference) or "auto"
        else:
            backend = get_preference_index(preference)  # A `Backend` object has no literal.
    items = _as_literal(options), backend, algorithm and str(algorithm)
    return f"{(*items, True) if kernel_channels_last else items}"


def _as_literal(value: Any) -> Any:
    """Plain tuples, with the ints specialised that the compiler would leave symbolic."""
    if isinstance(value, tuple):
        return tuple(_as_literal(item) for item in value)
    return operator.index(value) if type(value) is int else value


def _count_table_bytes(settings: Settings) -> int:
    table = getattr(settings.options, "connections", None)
    return 24 * sum(map(len, table.rows)) if table else 0


@memoize(_count_table_bytes)
def _decode(function: str, text: str) -> Settings:
    literals, backend, *rest = literal_eval(text)
    options: Any
    if function == "bias_grad":
        options = BiasOptions(*literals)
    elif SIGNATURES[function].operation not in CONVOLUTIONS:
        options = PoolingOptions(*literals)
    else:
        options = Options(*literals)
        if options.connections:
            options = options._replace(connections=ConnectionTable(*options.connections))
    if isinstance(backend, int):
        return Settings(options, get_preference(backend), *rest)
    return Settings(options, backend and as_preference(backend), *rest)
