"""How threads start, wait for and leave a job, in native code and without the GIL.

The caller publishes a job by advancing the pool's generation. A worker spins on the generation for
a bounded time, then parks on its own lock. Each thread wakes a few parked workers, as a tree.
"""

from . import layout
from .jit import inlined
from .simd import Table, cast_to_table, get_address
from .system import (
    acquire_lock,
    atomic_exchange,
    atomic_load,
    compare_and_swap,
    pause,
    read_clock,
    release_lock,
    run_signal_handlers,
    yield_cpu,
)

#: Waking a thread takes as long as a small layer, so a worker spins in case another job follows.
_IDLE_SPIN_NANOSECONDS = 300_000
#: The system may wake a worker on the caller's core, which the worker must then give back.
_YIELD_INTERVAL_NANOSECONDS = 10_000
#: A longer wait within a job suggests that threads share a core, so the waiter starts to sleep.
_BARRIER_SPIN_NANOSECONDS = 500_000
_SLEEP_MICROSECONDS = 50
#: Taking the GIL can cost 5 ms, Python's switch interval.
_SIGNAL_POLL_NANOSECONDS = 100_000_000
_WAKE_FAN_OUT = 4


@inlined
def _get_worker(pool: Table, index: int) -> Table:
    return pool + (layout.POOL_WORKERS + index * layout.LINE_WORDS)


@inlined
def wake_children(pool: Table, index: int, thread_count: int) -> None:
    child = _WAKE_FAN_OUT * index + 1
    while child < thread_count and child <= _WAKE_FAN_OUT * (index + 1):
        worker = _get_worker(pool, child)
        is_parked = worker + layout.WORKER_IS_PARKED
        if atomic_load(is_parked) and atomic_exchange(is_parked, 0):
            release_lock(worker[layout.WORKER_LOCK])
        child += 1


@inlined
def wait_for_generation(pool: Table, index: int, previous: int) -> int:
    """Wait for a generation other than `previous` that includes the worker `index`."""
    worker, deadline = _get_worker(pool, index), read_clock() + _IDLE_SPIN_NANOSECONDS
    is_parking, yield_time = False, 0
    while True:
        generation: int = atomic_load(pool + layout.POOL_GENERATION)
        is_ready = generation != previous and index < generation % layout.GENERATION_STRIDE
        if is_parking:
            # Whoever clears the flag first decides; if a waker did, it releases the lock.
            if not (is_ready and atomic_exchange(worker + layout.WORKER_IS_PARKED, 0)):
                acquire_lock(worker[layout.WORKER_LOCK], -1)
            is_parking, deadline = False, read_clock() + _IDLE_SPIN_NANOSECONDS
        elif is_ready:
            return generation
        elif read_clock() < yield_time:
            pause()
        elif yield_time < deadline:
            yield_cpu()
            yield_time = read_clock() + _YIELD_INTERVAL_NANOSECONDS
        else:  # Read the generation once more after setting the flag, or a wake-up could be lost.
            is_parking = True
            atomic_exchange(worker + layout.WORKER_IS_PARKED, 1)


@inlined
def poll_caller_events(job: Table) -> None:
    """On the calling thread: publish the job once the pool is free, and run signal handlers."""
    pool = cast_to_table(job[layout.JOB_POOL])
    if job[layout.JOB_NEEDS_POOL] and compare_and_swap(
        pool + layout.POOL_OWNER, 0, get_address(job)
    ):
        job[layout.JOB_NEEDS_POOL] = 0
        counter = pool[layout.POOL_GENERATION] // layout.GENERATION_STRIDE + 1
        generation = counter * layout.GENERATION_STRIDE + job[layout.JOB_THREAD_COUNT]
        atomic_exchange(pool + layout.POOL_JOB, get_address(job))
        atomic_exchange(pool + layout.POOL_GENERATION, generation)
        wake_children(pool, 0, job[layout.JOB_THREAD_COUNT])
    if job[layout.JOB_HANDLES_SIGNALS] and read_clock() > job[layout.JOB_NEXT_POLL_TIME]:
        if job[layout.JOB_NEXT_POLL_TIME]:
            atomic_exchange(job + layout.JOB_EXCEPTION, run_signal_handlers())
        job[layout.JOB_NEXT_POLL_TIME] = read_clock() + _SIGNAL_POLL_NANOSECONDS


@inlined
def back_off(pool: Table, start_time: int) -> None:
    """One iteration of a wait that began at `start_time`."""
    if read_clock() - start_time < _BARRIER_SPIN_NANOSECONDS:
        pause()
    else:
        acquire_lock(pool[layout.POOL_SLEEP_LOCK], _SLEEP_MICROSECONDS)


@inlined
def release_pool(job: Table) -> None:
    """If the job has the pool, wait until no worker can access the job's memory, and free it."""
    pool = cast_to_table(job[layout.JOB_POOL])
    if atomic_load(pool + layout.POOL_OWNER) == get_address(job):
        atomic_exchange(pool + layout.POOL_JOB, 0)
        start_time = read_clock()
        while atomic_load(pool + layout.POOL_ACTIVE_COUNT):
            back_off(pool, start_time)
        atomic_exchange(pool + layout.POOL_OWNER, 0)
