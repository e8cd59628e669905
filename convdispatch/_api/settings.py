"""Process-wide limits on threads and on cached memory."""

from __future__ import annotations

from .._core.cache import DEFAULT_LIMIT_BYTES, set_limit_bytes
from .._core.threads import set_process_thread_count
from .._frontend.options import as_int


def set_num_threads(count: int | None) -> None:
    """Set the threads per call of our own CPU kernels; None restores the default.

    Results do not depend on it. The `numpy` backend's matrix products follow BLAS's own setting.
    """
    if count is not None and (count := as_int("count", count)) < 1:
        raise ValueError(f"count is {count}, but a call needs at least 1 thread")
    set_process_thread_count(count)


def set_cache_limit(size_bytes: int | None) -> None:
    """Set how much memory may be kept between calls; None restores the default of 256 MiB."""
    if size_bytes is not None and (size_bytes := as_int("size_bytes", size_bytes)) < 0:
        raise ValueError(f"size_bytes is {size_bytes}, but must not be negative")
    set_limit_bytes(DEFAULT_LIMIT_BYTES if size_bytes is None else size_bytes)
