"""Interleaved timing of several calls in one process."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping

type Call = Callable[[], object]
#: Runs a call once, to completion, and returns the seconds that it took.
type Clock = Callable[[Call], float]

ROUNDS = 5
BURST_SECONDS = 0.04
#: A baseline this many times slower than the best is pruned: after one round, and after more.
FIRST_PRUNE_RATIO, PRUNE_RATIO = 5.0, 2.0


def time_wall_clock(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def wait_for_idle_threads() -> None:
    """Wait until this process's BLAS and OpenMP threads stop spinning, for at most 0.5 s."""
    sleep_seconds = 0.01
    for _ in range(50):
        before = time.process_time()
        time.sleep(sleep_seconds)
        if time.process_time() - before < sleep_seconds / 5:
            return


def time_interleaved(
    calls: Mapping[str, Call],
    *,
    baselines: Collection[str] = (),
    rounds: int = ROUNDS,
    clock: Clock = time_wall_clock,
) -> dict[str, float]:
    """Each call's best time in seconds. The caller has run each once before.

    Of the names in `baselines` only the fastest matters, so slow ones are pruned early.
    """
    best = dict.fromkeys(calls, float("inf"))
    running = list(calls)
    for earlier_rounds in range(rounds):
        for name in running:
            wait_for_idle_threads()
            best[name] = min(best[name], _time_burst(calls[name], clock))
        factor = PRUNE_RATIO if earlier_rounds else FIRST_PRUNE_RATIO
        limit = factor * min((best[name] for name in baselines), default=0.0)
        running = [name for name in running if name not in baselines or best[name] <= limit]
    return best


def _time_burst(call: Call, clock: Clock) -> float:
    """The best of a burst of calls. The first wakes the threads, so a short one is not the last."""
    times = [clock(call)]
    total_seconds = times[0]
    while total_seconds < BURST_SECONDS or (len(times) < 3 and total_seconds < 5 * BURST_SECONDS):
        times.append(clock(call))
        total_seconds += times[-1]
    return min(times)
