"""Everything that is kept between calls, under one budget in bytes.

A full cache evicts at random. Least-recently-used eviction would miss on every lookup once a
cycle of shapes, such as a training step, exceeds the budget; random eviction degrades gradually,
and a hit needs no bookkeeping.
"""

from __future__ import annotations

import os
import random
import threading
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, cast

DEFAULT_LIMIT_BYTES = 256 * 2**20

#: The charge for an entry's key and Python objects, on top of the bytes that its owner reports.
ENTRY_BYTES = 4096


class Cache[K: Hashable, V]:
    """A mapping whose entries count towards the budget, and may be evicted at any time.

    Attributes:
        entries: The values by key, to read only.
    """

    def __init__(self) -> None:
        self.entries: dict[K, V] = {}

    def put(self, key: K, value: V, size_bytes: int = 0) -> None:
        """Keep `value`, which holds `size_bytes` of arrays, unless it alone exceeds the budget."""
        _budget.add(self, key, value, size_bytes + ENTRY_BYTES)

    def pop(self, key: K) -> V | None:
        """Remove and return the value for `key`, or None if there is none."""
        return cast(V | None, _budget.remove(self, key))

    def clear(self) -> None:
        for key in list(self.entries):
            _budget.remove(self, key)


class _Budget:
    """The size of every entry of every `Cache`.

    One dict holds all of the state that matters, so that a Ctrl-C or a finalizer between any two
    statements leaves it usable.
    """

    def __init__(self) -> None:
        self.limit_bytes, self.used_bytes = DEFAULT_LIMIT_BYTES, 0
        self._sizes: dict[tuple[Cache[Any, Any], Hashable], int] = {}
        self._eviction_order: list[tuple[Cache[Any, Any], Hashable]] = []
        self._random = random.Random(0)
        self.lock = threading.RLock()

    def add(self, cache: Cache[Any, Any], key: Hashable, value: Any, size_bytes: int) -> None:
        with self.lock:
            self.remove(cache, key)
            if size_bytes <= self.limit_bytes:
                self.evict_to(self.limit_bytes - size_bytes)
                self.used_bytes += size_bytes
                self._sizes[cache, key] = size_bytes
                cache.entries[key] = value

    def remove(self, cache: Cache[Any, Any], key: Hashable) -> Any:
        with self.lock:
            value = cache.entries.pop(key, None)
            size_bytes = self._sizes.pop((cache, key), 0)
            self.used_bytes -= size_bytes
            return value

    def evict_to(self, size_bytes: int) -> None:
        with self.lock:
            while self._sizes and self.used_bytes > size_bytes:
                if not self._eviction_order:  # Listing the entries is slow, so draw several.
                    entries = list(self._sizes)
                    self._eviction_order = self._random.sample(entries, len(entries) // 16 + 1)
                self.remove(*self._eviction_order.pop())
            if not self._sizes:
                self.used_bytes, self._eviction_order = 0, []


_budget = _Budget()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_budget.lock.acquire,
        after_in_parent=_budget.lock.release,
        after_in_child=_budget.lock.release,
    )


def memoize[F: Callable[..., Any]](
    get_size_bytes: Callable[[Any], int] = lambda result: 0,
) -> Callable[[F], F]:
    """Decorate a function of hashable positional arguments to keep its results in a `Cache`.

    Args:
        get_size_bytes: The bytes of arrays that a result holds.
    """

    def decorate(function: F) -> F:
        cache: Cache[Hashable, Any] = Cache()
        entries = cache.entries

        @wraps(function)
        def get_result(*arguments: Hashable) -> Any:
            try:
                return entries[arguments]
            except KeyError:
                pass
            result = function(*arguments)
            cache.put(arguments, result, get_size_bytes(result))
            return result

        return cast(F, get_result)

    return decorate


def set_limit_bytes(size_bytes: int) -> None:
    _budget.limit_bytes = size_bytes
    _budget.evict_to(size_bytes)


def get_used_bytes() -> int:
    return _budget.used_bytes


def clear_caches() -> None:
    """Release the plans, offset tables and scratch memory that are kept between calls.

    Later calls rebuild what they need, and give the same results. Compiled kernels stay loaded.
    """
    _budget.evict_to(0)
