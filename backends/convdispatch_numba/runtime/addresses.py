"""Addresses in instructions, relative to the arrays of a run."""

from dataclasses import dataclass
from typing import Any

from ..kernels import layout


@dataclass(slots=True, unsafe_hash=True)  # A frozen one takes three times as long to create.
class Address:
    """An offset in elements into one of the arrays of a run. It is never modified."""

    register: int
    offset: int = 0

    def __add__(self, element_count: Any) -> "Address":
        return Address(self.register, self.offset + int(element_count))


A, B, OUT, BIAS = map(Address, (layout.A, layout.B, layout.OUT, layout.BIAS))
#: Memory that all threads access: packed kernels, or partial sums.
SHARED = Address(layout.SHARED)
#: For an `int` parameter: the invocation's `index`.
INDEX = Address(layout.INDEX)
#: An int64 that a kernel sets to report that the run's result is not accurate.
FALLBACK_FLAG = Address(layout.FALLBACK_FLAG)
#: The start of each thread's scratch, which holds its pending prefetches.
PREFETCH_CURSORS = Address(layout.SCRATCH)
