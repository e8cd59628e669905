"""The interpreter's threads: barriers, work stealing, signals, floating-point modes and memory."""

import ctypes
import os
import signal
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import convdispatch as cd
from convdispatch._core.cache import get_used_bytes
from convdispatch.backend import host_thread_team
from convdispatch_numba.kernels.jit import Kernel
from convdispatch_numba.kernels.simd import Table, Values
from convdispatch_numba.kernels.system import (
    atomic_add,
    atomic_load,
    get_thread_id,
    pause,
    read_clock,
)
from convdispatch_numba.runtime.addresses import INDEX, OUT, A, B
from convdispatch_numba.runtime.program import Schedule

FLOAT32 = np.dtype(np.float32)
TABLES = {A: "int64", B: "int64", OUT: "int64"}
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and fork")


@Kernel
def count_task(counters: Table, out: Table, index: int) -> None:
    """Record how many tasks had completed before this one."""
    out[index] += atomic_add(counters, 1) + 1


@Kernel
def rendezvous(arrivals: Table, ids: Table, values: Values, thread_count: int) -> None:
    """Wait until `thread_count` threads are here, so each runs one task. Halve a value."""
    atomic_add(arrivals, 1)
    deadline = read_clock() + 30 * 10**9
    while atomic_load(arrivals) < thread_count and read_clock() < deadline:
        pause()
    ids[0], values[0] = get_thread_id(), values[0] * values[1]


@Kernel
def spin(calls: Table, nanoseconds: int) -> None:
    atomic_add(calls, 1)
    deadline = read_clock() + nanoseconds
    while read_clock() < deadline:
        pause()


def get_openmp_team():
    """A host's team of four threads, from PyTorch's OpenMP runtime."""
    torch = pytest.importorskip("torch")
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is None:
        pytest.skip("PyTorch does not use GNU OpenMP here")
    return lambda function, argument: parallel(ctypes.c_void_p(function), argument, 4, 0)


@pytest.fixture(params=["pool", "host team"])
def team(request):
    token = host_thread_team.set(get_openmp_team() if request.param == "host team" else None)
    cd.set_num_threads(4)
    yield
    cd.set_num_threads(None)
    host_thread_team.reset(token)


def check_stages(task_counts):
    schedule = Schedule(FLOAT32, 1.0, TABLES)
    program = schedule.add_program([count_task(A, OUT, INDEX)])
    ends = np.cumsum(task_counts)
    for count, end in zip(task_counts, ends, strict=True):
        schedule.add_stage(schedule.make_invocations(program, index=np.arange(end - count, end)))
    for _ in range(20):
        order = np.zeros(ends[-1], np.int64)
        assert schedule.run(np.zeros(1, np.int64), None, order)
        ranks = np.concatenate([np.sort(stage) for stage in np.split(order, ends)])
        assert ranks.tolist() == list(range(1, ends[-1] + 1))


def run_rendezvous(thread_count, value=1.0):
    """The identifier of each thread, and its half of `value`."""
    schedule = Schedule(FLOAT32, 1.0, {A: "int64", B: "int64"})
    program = schedule.add_program([rendezvous(A, B, OUT, thread_count)])
    indices = np.arange(thread_count)
    schedule.add_stage(schedule.make_invocations(program, b=indices, out=2 * indices))
    ids, values = np.zeros(thread_count, np.int64), np.full((thread_count, 2), 0.5, np.float32)
    values[:, 0] = value
    schedule.run(np.zeros(1, np.int64), ids, values)
    return set(ids.tolist()), values[:, 0]


@pytest.mark.parametrize("thread_count", [1, 2, 3, 7, 64])
def test_each_task_runs_once_and_after_the_previous_stage(team, thread_count):
    cd.set_num_threads(thread_count)
    check_stages([1, 200, 0, 3, 65, 2])


def test_concurrent_callers_share_the_pool(team):
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(check_stages, [[50, 7, 300]] * 8))


def test_parked_workers_wake_through_the_whole_tree():
    cd.set_num_threads(7)
    try:
        for _ in range(2):
            assert len(run_rendezvous(7)[0]) == 7
            threading.Event().wait(0.02)
    finally:
        cd.set_num_threads(None)


def test_every_thread_takes_the_callers_flush_mode(team):
    torch = pytest.importorskip("torch")
    smallest_normal = np.finfo(np.float32).tiny
    for flushes in (False, True, False):
        if not torch.set_flush_denormal(flushes):
            pytest.skip("the CPU cannot flush subnormals")
        try:
            ids, halves = run_rendezvous(4, smallest_normal)
        finally:
            torch.set_flush_denormal(False)
        assert len(ids) == 4
        assert (halves == (0 if flushes else smallest_normal / 2)).all()


@contextmanager
def handle_signal_during(calls, handler):
    """Send SIGINT to `handler` once `calls[0]` shows that a kernel has started."""

    def send_signal():
        while not calls[0]:
            threading.Event().wait(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, handler)
    (sender := threading.Thread(target=send_signal)).start()
    try:
        yield
    finally:
        sender.join()
        signal.signal(signal.SIGINT, previous)


def make_long_schedule(task_count, instruction_count, seconds):
    schedule = Schedule(FLOAT32, seconds, TABLES)
    program = schedule.add_program([spin(OUT, nanoseconds=10**7)] * instruction_count)
    schedule.add_stage(schedule.make_invocations([program] * task_count))
    return schedule


@needs_posix
@pytest.mark.parametrize(("task_count", "estimate"), [(1, 1e-9), (4, 1e-3)])
def test_ctrl_c_cancels_long_tasks_whatever_the_estimate(team, task_count, estimate):
    calls, schedule = np.zeros(1, np.int64), make_long_schedule(task_count, 3000, estimate)
    with pytest.raises(KeyboardInterrupt), handle_signal_during(calls, signal.default_int_handler):
        schedule.run(None, None, calls)
    assert calls[0] < 300 * task_count
    check_stages([9, 9])


@needs_posix
def test_a_signal_handler_may_run_a_job_of_its_own(team):
    calls, calls_at_signal = np.zeros(1, np.int64), []

    def handler(*_):
        calls_at_signal.append(int(calls[0]))
        check_stages([9, 9])

    with handle_signal_during(calls, handler):
        make_long_schedule(2, 60, 1.0).run(None, None, calls)
    assert calls_at_signal[0] < calls[0] == 120


@needs_posix
def test_a_forked_child_starts_its_own_workers(python):
    program = """
        import os, signal
        import convdispatch as cd
        from tests.numba_backend.runtime.test_thread_pool import run_rendezvous

        cd.set_num_threads(3)
        run_rendezvous(3)
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(len(run_rendezvous(3)[0]))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert python(program) == "3"


@pytest.mark.skipif(sys.platform != "linux", reason="reads thread affinities")
def test_workers_may_use_all_cpus_when_openmp_binds_the_caller(python):
    program = """
        import os
        from convdispatch_numba.runtime import thread_pool
        from tests.numba_backend.runtime.test_thread_pool import check_stages

        cpus = os.sched_getaffinity(0)
        thread_pool.get_usable_cpus = lambda: frozenset(cpus)
        os.sched_setaffinity(0, [min(cpus)])
        earlier = set(os.listdir("/proc/self/task"))
        check_stages([9])
        workers = set(os.listdir("/proc/self/task")) - earlier
        print([os.sched_getaffinity(int(i)) == cpus for i in workers], len(os.sched_getaffinity(0)))
    """
    check_stages([9])  # So that the child starts no compiler thread.
    assert python(program, OMP_NUM_THREADS=3) == "[True, True] 1"


@pytest.mark.parametrize("thread_count", [2, 16])
def test_scratch_is_bounded_counted_and_released(thread_count):
    schedule = Schedule(FLOAT32, 1.0, TABLES)
    schedule.reserve_scratch(20 * 2**20 // 4)
    program = schedule.add_program([spin(OUT, nanoseconds=0)])
    schedule.add_stage(schedule.make_invocations([program] * 64))
    cd.clear_caches()
    cd.set_num_threads(thread_count)
    tracemalloc.start()
    try:
        schedule.run(None, None, np.zeros(1, np.int64))
        counted_bytes, peak_bytes = get_used_bytes(), tracemalloc.get_traced_memory()[1]
        cd.clear_caches()
        remaining_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        cd.set_num_threads(None)
    assert counted_bytes >= 40 * 2**20
    assert peak_bytes <= (64 + 8 * (thread_count - 2)) * 2**20
    assert remaining_bytes < 4 * 2**20
