"""Encoding: the size of a schedule, and the order of its prefetches."""

import numpy as np
import pytest

from convdispatch_numba.kernels.jit import Kernel
from convdispatch_numba.kernels.simd import Table, Values, get_address
from convdispatch_numba.runtime.addresses import OUT, PREFETCH_CURSORS, A
from convdispatch_numba.runtime.program import Schedule


@Kernel
def read_nothing(src: Values, offsets: Table) -> None:
    pass


@Kernel
def record_cursor(cursors: Table, out: Table, src: Values) -> None:
    """The pending prefetch for A: its distance from `src` in bytes, and its number of lines."""
    out[0], out[1] = cursors[0] - get_address(src), (cursors[2] - cursors[1]) // 8


def test_nbytes_counts_each_table_once():
    schedule, offsets = Schedule(np.dtype(np.float32), 0), np.arange(10_000)
    program = schedule.add_program([read_nothing(A, offsets)] * 3)
    schedule.add_stage(schedule.make_invocations([program]))
    assert offsets.nbytes < schedule.nbytes < 1.01 * offsets.nbytes


@pytest.mark.parametrize(("storage", "line_count"), [("float32", 15), ("uint8", 6)])
def test_the_next_tasks_input_is_enqueued_before_the_arithmetic(storage, line_count):
    schedule, offsets = Schedule(np.dtype(np.float32), 0, {A: storage, OUT: "int64"}), np.arange(64)
    copy = read_nothing(A, offsets).with_memory_access(A, offsets, 3, 1000)
    program = schedule.add_program([copy, record_cursor(PREFETCH_CURSORS, OUT, A)])
    schedule.add_stage(schedule.make_invocations(program, a=[0, 64, 256], out=[0, 2, 4]))
    src, records = np.zeros(3000, storage), np.zeros((3, 2), np.int64)
    schedule.run(src, None, records)
    assert records[:2].tolist() == [[gap * src.itemsize, line_count] for gap in (64, 192)]
