"""The results of `Algorithm.pack` for one kernel."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from .._core.cache import Cache
from .._core.problem import Array, Problem
from .._core.protocol import Algorithm


class PackedWeightCache:
    """Owns the latest packed weights of each algorithm and operation.

    Earlier ones count towards the cache budget, so that a stream of new sizes cannot leak.
    """

    def __init__(self) -> None:
        self._latest: dict[Hashable, tuple[Hashable, Algorithm, Any]] = {}
        self._earlier: Cache[Hashable, tuple[Hashable, Algorithm, Any]] = Cache()

    def get_packed(
        self,
        algorithm: Algorithm,
        problem: Problem,
        get_kernel: Callable[[], Array],
        is_conjugate: bool = False,
    ) -> Any:
        # Entries hold their algorithm, so that its id is not reused.
        usage = id(algorithm), problem.operation
        key = id(algorithm), problem.dtype, is_conjugate, algorithm.pack_key(problem)
        latest = self._latest.get(usage)
        if latest and latest[0] == key:
            return latest[2]
        candidates = (entry for entry in list(self._latest.values()) if entry[0] == key)
        entry = next(candidates, None) or self._earlier.pop(key)
        self._latest[usage] = entry = entry or (
            key,
            algorithm,
            algorithm.pack(problem, get_kernel()),
        )
        if latest:
            self._earlier.put(latest[0], latest, _count_bytes(latest[2], set()))
        return entry[2]

    def __del__(self) -> None:
        with suppress(AttributeError, TypeError):  # The interpreter is shutting down.
            self._earlier.clear()


def _count_bytes(value: Any, visited: set[int]) -> int:
    """The size of the arrays in a packed kernel, whose type is up to its algorithm."""
    if id(value) in visited:
        return 0
    visited.add(id(value))
    if isinstance(size := getattr(value, "nbytes", None), int):
        return size
    if isinstance(value, tuple | list):
        return sum(_count_bytes(item, visited) for item in value)
    attributes = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sys.getsizeof(value) + sum(_count_bytes(item, visited) for item in attributes.values())
