"""The base class of configurations that access the images in place."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from convdispatch.backend import Problem

from .config import Config
from .cost_model import NOMINAL_THREADS


@dataclass(frozen=True, eq=False)
class InPlaceConfig(Config):
    """`thread_count` is the number of threads to divide the channels for. It affects no sum."""

    thread_count: int = field(default=NOMINAL_THREADS, kw_only=True)

    def supports(self, feature: str) -> bool:
        return True

    def partition(self, thread_count: int) -> Config:
        return replace(self, thread_count=thread_count)


def supports_masked_loads(problem: Problem, feature: str) -> bool:
    """Masked loads of narrower elements are not vectorised below AVX-512."""
    return feature != "storage_dtypes" or set(problem.storage_dtypes[:2]) <= {problem.dtype.name}
