"""The interpreter that every thread runs, with work stealing, and the entry points of threads.

Each stage's tasks are split into one contiguous range per thread. A thread runs its own range and
then takes tasks from the others, so a job completes however many threads arrive. Index 0 is the
calling thread, which polls for Ctrl-C between instructions. `layout` describes the records.
"""

from . import layout
from .jit import MAX_ARGUMENTS, Kernel, inlined
from .layout import REGISTER_COUNT
from .prefetch import CURSOR_WORDS
from .simd import Table, cast_to_table, get_address, stack_alloc
from .synchronization import (
    back_off,
    poll_caller_events,
    release_pool,
    wait_for_generation,
    wake_children,
)
from .system import (
    FLOAT_ENVIRONMENT_WORDS,
    atomic_add,
    atomic_exchange,
    atomic_load,
    call_kernel,
    compare_and_swap,
    get_thread_id,
    load_float_environment,
    read_clock,
    save_float_environment,
)

#: In NumPy's ABI, an array's data pointer directly follows the Python object's header.
_ARRAY_DATA_OFFSET = object.__basicsize__


@inlined
def _run_program(
    job: Table, thread_index: int, bases: Table, invocation: Table, program: int
) -> None:
    registers, arguments = stack_alloc(job, REGISTER_COUNT), stack_alloc(job, MAX_ARGUMENTS)
    item_sizes = cast_to_table(job[layout.JOB_ITEM_SIZES])
    for i in range(REGISTER_COUNT):
        offset = invocation[1 + i] * item_sizes[i] if i < layout.OPERAND_COUNT else 0
        registers[i] = bases[i] + offset
    instruction = cast_to_table(program) + layout.PROGRAM_HEADER_WORDS
    while instruction[0] and not atomic_load(job + layout.JOB_EXCEPTION):
        for i in range(instruction[1]):
            arguments[i] = registers[instruction[2 + 2 * i]] + instruction[3 + 2 * i]
        call_kernel(cast_to_table(instruction[0])[0], arguments)
        instruction = instruction + (2 + 2 * instruction[1])
        if thread_index == 0:
            poll_caller_events(job)


@inlined
def _run_task(
    job: Table, thread_index: int, bases: Table, stage: Table, task: int, range_stop: int
) -> None:
    """Run one task's invocations. The tasks up to `range_stop` probably follow on this thread."""
    starts, invocations = cast_to_table(stage[1]), cast_to_table(stage[2])
    for current in range(starts[task], starts[task + 1]):
        invocation = invocations + current * layout.INVOCATION_WORDS
        # While this program computes, prefetch for all invocations up to the next that does.
        ahead, is_prefetching = current + 1, cast_to_table(invocation[0])[1] != 0
        while is_prefetching and ahead < starts[range_stop]:
            following = invocations + ahead * layout.INVOCATION_WORDS
            header = cast_to_table(following[0])
            if header[0]:
                _run_program(job, thread_index, bases, following, header[0])
            ahead, is_prefetching = ahead + 1, header[1] == 0
        _run_program(job, thread_index, bases, invocation, invocation[0])


@inlined
def _run_stage(job: Table, thread_index: int, bases: Table, stage: Table, first_task: int) -> None:
    """Run tasks until all are claimed. Tasks are numbered across stages, from `first_task`."""
    thread_count, done_count = job[layout.JOB_THREAD_COUNT], 0
    for distance in range(thread_count):
        owner = (thread_index + distance) % thread_count
        counter = job + (layout.JOB_THREADS + owner * layout.LINE_WORDS + layout.THREAD_NEXT_TASK)
        start, stop = stage[0] * owner // thread_count, stage[0] * (owner + 1) // thread_count
        while not atomic_load(job + layout.JOB_EXCEPTION):
            claimed = atomic_load(counter)
            task = max(claimed - first_task, start)
            if task >= stop:
                break
            if compare_and_swap(counter, claimed, first_task + task + 1):
                _run_task(job, thread_index, bases, stage, task, stop)
                done_count += 1
    if done_count:
        atomic_add(job + layout.JOB_DONE_COUNT, done_count)


@inlined
def _run_stages(job: Table, thread_index: int) -> None:
    """Work on each stage. Only the calling thread waits for the last one to complete."""
    bases = stack_alloc(job, REGISTER_COUNT)
    for i in range(layout.INDEX):
        array = job[layout.JOB_ARRAYS + i]
        bases[i] = cast_to_table(array + _ARRAY_DATA_OFFSET)[0] if array else 0
    bases[layout.INDEX] = bases[layout.CONSTANT] = 0
    bases[layout.SCRATCH] = job[layout.JOB_SCRATCH] + thread_index * job[layout.JOB_SCRATCH_STRIDE]
    bases[layout.FALLBACK_FLAG] = get_address(job + layout.JOB_FALLBACK_FLAG)
    for i in range(CURSOR_WORDS):
        cast_to_table(bases[layout.SCRATCH])[i] = 0

    task_count = 0
    for index in range(job[layout.JOB_STAGE_COUNT]):
        stage = cast_to_table(job[layout.JOB_STAGES]) + index * layout.STAGE_WORDS
        _run_stage(job, thread_index, bases, stage, task_count)
        task_count += stage[0]
        if thread_index == 0 or index + 1 < job[layout.JOB_STAGE_COUNT]:
            start_time = read_clock()
            while atomic_load(job + layout.JOB_DONE_COUNT) < task_count:
                if atomic_load(job + layout.JOB_EXCEPTION):
                    return
                if thread_index == 0:
                    poll_caller_events(job)
                back_off(cast_to_table(job[layout.JOB_POOL]), start_time)


@Kernel
def run_job(job: Table) -> None:
    """The calling thread's entry point. It returns when no worker accesses the job any more."""
    save_float_environment(job + layout.JOB_FLOAT_ENVIRONMENT)
    job[layout.JOB_NEEDS_POOL] = job[layout.JOB_THREAD_COUNT] > 1
    poll_caller_events(job)
    _run_stages(job, 0)
    release_pool(job)


@Kernel
def serve_pool(pool: Table, index: int) -> None:
    """A worker's entry point. It never returns."""
    generation = 0
    while True:
        generation = wait_for_generation(pool, index, generation)
        wake_children(pool, index, generation % layout.GENERATION_STRIDE)
        atomic_add(pool + layout.POOL_ACTIVE_COUNT, 1)
        job = cast_to_table(atomic_load(pool + layout.POOL_JOB))
        if get_address(job) and index < job[layout.JOB_THREAD_COUNT]:
            load_float_environment(job + layout.JOB_FLOAT_ENVIRONMENT)
            _run_stages(job, index)
        atomic_add(pool + layout.POOL_ACTIVE_COUNT, -1)


@inlined
def _take_thread_index(job: Table, thread_id: int) -> int:
    """A free index or -1. The thread's previous one is preferred: its data may be in its cache."""
    previous_ids = cast_to_table(job[layout.JOB_POOL]) + layout.POOL_HOST_THREAD_IDS
    for accepts_any in range(2):
        for index in range(1, job[layout.JOB_THREAD_COUNT]):
            is_taken = job + (
                layout.JOB_THREADS + index * layout.LINE_WORDS + layout.THREAD_IS_TAKEN
            )
            is_previous = atomic_load(previous_ids + index) == thread_id
            if (is_previous or accepts_any) and not atomic_exchange(is_taken, 1):
                if not is_previous:
                    atomic_exchange(previous_ids + index, thread_id)
                return index
    return -1


@Kernel
def join_job(job: Table) -> None:
    """The entry point of each thread of a host's team, which includes the calling thread."""
    thread_id = get_thread_id()
    index = 0 if thread_id == job[layout.JOB_CALLER_ID] else _take_thread_index(job, thread_id)
    if index >= 0:
        own_environment = stack_alloc(job, FLOAT_ENVIRONMENT_WORDS)
        save_float_environment(own_environment)
        load_float_environment(job + layout.JOB_FLOAT_ENVIRONMENT)
        _run_stages(job, index)
        load_float_environment(own_environment)
