"""Arrays of other libraries. Each adapter unwraps its arrays, and calls the front end."""

from __future__ import annotations

from typing import Any, Protocol

from .._core.problem import ArrayLike
from .._frontend.functions import CallArguments


class Adapter(Protocol):
    """What an adapter's package exports. Arguments arrive as the user passed them."""

    #: The array namespace, with NumPy's functions, for what `as_array` returns.
    xp: Any

    def run_call(self, call: CallArguments) -> ArrayLike:
        """A convolution, a pooling, or one of their gradients."""

    def prepare(self, w: ArrayLike) -> Any: ...

    def as_array(self, name: str, value: ArrayLike) -> ArrayLike:
        """An operand of any kind, as an array that the filters can index and pass to `conv`."""

    def fill(self, out: ArrayLike, result: ArrayLike) -> ArrayLike:
        """Check `out`, write `result` to it and return it."""
