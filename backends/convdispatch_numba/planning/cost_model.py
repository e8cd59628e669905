"""Estimating processor cycles: each kind of work that a configuration does has a rate.

`benchmarks/fit_rates.py` fits the rates to measured times. They rank configurations and algorithms
and size the tasks, so a machine on which they are inaccurate loses speed, never correctness.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import log2

from convdispatch.backend import ceil_div

from ..hardware import (
    L1_BYTES,
    L2_BYTES,
    L3_BYTES,
    get_remainder_mr,
    get_sliding_mr,
    iter_panels,
)
from .polyphase import PolyphaseAxis

#: Whatever affects the order of sums is chosen for this many threads, whatever the machine has.
NOMINAL_THREADS = 2
#: Every stage can be divided among this many threads, if it has the work for them.
MAX_THREADS = 64
#: The terms in one running sum in a transformed domain. The guard's error bound depends on it.
REDUCTION_CHUNK = 64


@dataclass(slots=True)
class Rates:
    """Cycles per unit of work."""

    call: float = 60_100
    instruction: float = 63.0
    # The micro-kernels: vector multiply-adds, the loads that those do not hide, and results.
    multiply_add: float = 0.403
    load: float = 0.236
    unaligned_load: float = 0.391
    result: float = 0.265
    tile: float = 23.2
    sliding_multiply_add: float = 0.411
    sliding_load: float = 0.0902
    # Vectors into and out of scratch, starts of contiguous runs, and single values.
    transpose: float = 3.52
    copy: float = 2.71
    run: float = 4.25
    scalar: float = 1.13
    pack_weights: float = 14.3
    reduce: float = 12.1
    # Vectors through a transform, and through the guard.
    winograd: float = 3.65
    winograd_second_axis: float = 1.35
    fft_load: float = 3.5
    fft_level: float = 0.9
    guard: float = 0.908
    # Vectors that miss each level of cache.
    l1_miss: float = 0.151
    l2_miss: float = 0.819
    l3_miss: float = 3.49
    weights_l2_miss: float = 0.783
    memory: float = 7.43


RATES = Rates()


def estimate_thread_share(task_count: float, thread_count: int = NOMINAL_THREADS) -> float:
    """The fraction of `task_count` equal tasks that the last thread to finish runs."""
    return (-(-task_count // thread_count) + 0.2 * (task_count > 1)) / task_count


def estimate_miss_rate(working_set_bytes: float, cache_bytes: float) -> float:
    """From 0 while the working set fits in the cache, to 1 at four times the cache's size."""
    ratio = working_set_bytes / cache_bytes
    return 0.0 if ratio <= 1 else 1.0 if ratio >= 4 else log2(ratio) / 2


def estimate_traffic(vector_count: float, working_set_bytes: float) -> float:
    """The cycles of the cache misses in reading or writing `vector_count` vectors."""
    return vector_count * (
        RATES.l1_miss * estimate_miss_rate(working_set_bytes, L1_BYTES)
        + RATES.l2_miss * estimate_miss_rate(working_set_bytes, L2_BYTES)
        + RATES.l3_miss * estimate_miss_rate(working_set_bytes, L3_BYTES)
    )


def estimate_igemm(
    m: int, n: int, k: float, vectorize_groups: bool, unaligned_loads: float = 0
) -> float:
    """The cycles for `m` rows of `n` vectors, with `unaligned_loads` per multiply-add."""
    cycles, chunk_count = 0.0, 1 + (k - 1) // REDUCTION_CHUNK
    per_vector = k * (RATES.multiply_add + unaligned_loads * RATES.unaligned_load)
    per_vector += chunk_count * RATES.result
    for mr, nr, panel_count in iter_panels(n, vectorize_groups):
        remainder, remainder_mr = m % mr, get_remainder_mr(mr, nr)
        row_count = m - remainder
        row_count += mr if remainder > remainder_mr else remainder_mr * (remainder > 0)
        per_tile = k * max(mr + nr + 2 - mr * nr / 2, 0) * RATES.load + chunk_count * RATES.tile
        cycles += panel_count * (row_count * nr * per_vector + ceil_div(m, mr) * per_tile)
    return cycles


def estimate_sliding_window(
    axis: PolyphaseAxis, length: int, terms_per_tap: float, is_aligned: bool
) -> float:
    """The cycles for one line of `length` outputs in every phase of the sliding `axis`."""
    mr, cycles = get_sliding_mr(), 0.0
    load = RATES.sliding_load + (not is_aligned) * RATES.unaligned_load
    for phase in axis.phases:
        components, tap_stride = axis.split_components(phase)
        per_term = len(phase.offsets) * RATES.sliding_multiply_add + len(components) * load
        output_count = ceil_div(length, mr * tap_stride) * tap_stride * mr
        cycles += output_count * (terms_per_tap * per_term + RATES.result)
    return cycles
