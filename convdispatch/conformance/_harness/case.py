"""The suite's records: a case, the target that it runs on, and the error that it measures."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..._dispatch.preference import get_entry
from ...backend import CONVOLUTIONS, Backend

type Size = Literal["small", "large", "huge"]
SIZES: tuple[Size, ...] = ("small", "large", "huge")


class Declined(Exception):
    """A case does not apply to a target, for a reason other than the target's own refusal."""


class Error(NamedTuple):
    """A measured error and its upper limit."""

    value: float
    limit: float

    @property
    def fraction_of_limit(self) -> float:
        return self.value / self.limit


@dataclass(frozen=True)
class Target:
    """One algorithm of one backend. `target(cd.conv, x, w)` forces a call onto it."""

    backend: str | Backend
    algorithm: str

    def __call__(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return function(*arguments, **options, backend=self.backend, algorithm=self.algorithm)

    def __str__(self) -> str:
        return f"{self.name}/{self.algorithm}"

    @property
    def name(self) -> str:
        """The backend's name."""
        return self.backend if isinstance(self.backend, str) else self.backend.name

    @property
    def device(self) -> str:
        backend = get_entry(self.backend).describe()
        return backend.device if backend else "cpu"

    @property
    def operations(self) -> frozenset[str]:
        backend = get_entry(self.backend).describe()
        algorithms = {each.name: each for each in backend.algorithms} if backend else {}
        return algorithms[self.algorithm].operations


@dataclass(frozen=True)
class Case:
    """One check. It fails by raising, and may return the error that it measured.

    "small" cases take at most about a million multiply-adds, and "huge" ones minutes. An algorithm
    that implements none of the `operations` is skipped.
    """

    feature: str
    name: str
    check: Callable[[Target], Error | None]
    size: Size = "small"
    operations: frozenset[str] = CONVOLUTIONS

    @property
    def id(self) -> str:
        return f"{self.feature}/{self.name}"


def require(condition: object, message: str) -> None:
    """`assert`, but also under `python -O`."""
    if not condition:
        raise AssertionError(message)
