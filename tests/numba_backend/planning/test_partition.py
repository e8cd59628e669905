"""The task graph's critical path, by list scheduling with a fixed cost for each instruction."""

import heapq
import itertools

import numpy as np
import pytest

import convdispatch as cd
from convdispatch_numba.convolution.executable import build_executable
from convdispatch_numba.hardware import CYCLES_PER_SECOND, get_lane_count, get_register_tiles
from convdispatch_numba.kernels import pack, winograd
from convdispatch_numba.kernels.igemm import get_igemm
from convdispatch_numba.planning.search import find_config
from convdispatch_numba.runtime.program import Schedule
from tests.numba_backend.problems import OPERATIONS, make_problem

LANES = get_lane_count(np.dtype(np.float32))
#: The shape of `x`. Each layer has as many output channels, and a kernel of 3 taps on each axis.
SHAPES = [(1, 64, 56, 56), (8, 64, 56, 56), (8, 512, 7, 7), (64, 256, 14, 14), (1, 32, 32, 32, 32)]


def estimate_cycles(instruction):
    """Rough cycles, from the sizes of the tables. Those that the guard writes count as empty."""
    kernel, arguments, _ = instruction
    sizes = [argument.size if isinstance(argument, np.ndarray) else 0 for argument in arguments]
    for vectorize_groups in False, True:
        for nr, mr in get_register_tiles(vectorize_groups).items():
            if kernel is get_igemm(mr, nr, vectorize_groups):
                return sizes[3] // 3 * sizes[4] * sizes[6] * nr / 2
    transforms = winograd.transform_input, winograd.transform_filter, winograd.transform_output
    if kernel in map(winograd.get_transform, transforms):
        return sizes[2] // 2 * arguments[3] / LANES * 36 * 4
    if kernel in (pack.gather_channels, pack.scatter_channels):
        return sizes[2] * arguments[3] / LANES * 3
    if kernel is pack.sum_partials:
        return arguments[2] / LANES * sizes[3] * sizes[4] * 6
    return sizes[1] * arguments[2] / LANES if kernel is pack.clear_rows else max(sizes)


@pytest.fixture
def program_cycles(monkeypatch):
    cycles, add_program = {}, Schedule.add_program

    def record_program(schedule, instructions):
        instructions = list(instructions)
        address = add_program(schedule, instructions)
        cycles[address] = sum(map(estimate_cycles, instructions))
        return address

    cd.clear_caches()
    monkeypatch.setattr(Schedule, "add_program", record_program)
    return cycles


def compute_critical_path(config, thread_count, program_cycles):
    executable, total = build_executable(config, False, thread_count), 0
    packing = executable.weights.packing.stages if executable.config.shares_weights else []
    for invocations, task_starts in (*packing, *executable.schedule.stages):
        cycles, finish_times = [*map(program_cycles.get, invocations[:, 0])], [0] * thread_count
        for start, stop in itertools.pairwise(task_starts):
            heapq.heapreplace(finish_times, finish_times[0] + sum(cycles[start:stop]))
        total += max(finish_times)
    return total


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_critical_path_shrinks_with_the_threads(shape, operation, program_cycles):
    problem = make_problem(operation, shape, shape[1], (3,) * len(shape[2:]), np.float32, padding=1)
    config = find_config(problem, "winograd")
    serial, *parallel = (compute_critical_path(config, n, program_cycles) for n in (1, 16, 64))
    # A kernel gradient's blocks cannot follow the thread count, and one small image has few.
    has_few_blocks = operation == "kernel_grad" and shape == SHAPES[0]
    for path, min_speedup in zip(parallel, (7, 11) if has_few_blocks else (9, 28), strict=True):
        assert serial / path >= min_speedup


def test_no_instruction_delays_an_interrupt(monkeypatch):
    """The interpreter checks for Ctrl-C between instructions."""
    options = {"period": 8, "padding": 28, "padding_mode": "reflect"}
    problem = make_problem("kernel_grad", (14423, 1, 7, 7), 1, (57, 57), np.float32, **options)
    instructions = []
    monkeypatch.setattr(
        Schedule, "add_program", lambda _, program: instructions.extend(program) or 0
    )
    cd.clear_caches()
    build_executable(find_config(problem, None), False)
    cd.clear_caches()
    assert 0 < max(map(estimate_cycles, instructions)) < 0.1 * CYCLES_PER_SECOND
