"""Encoding programs of kernel calls, and the stages of tasks that run them.

An algorithm is planned once per problem, in NumPy, as instructions with tables of offsets. So the
kernels know nothing of ranks, strides or padding, and none is compiled per shape. A *program* is a
list of instructions, an *invocation* runs one with the arrays offset, and a *task* is a list of
invocations that one thread runs in order, on its own scratch.
"""

import struct
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from convdispatch.backend import Array, ceil_div, get_num_threads

from ..compilation.conversions import get_item_size
from ..compilation.loader import NativeFunction, link
from ..kernels import layout
from ..kernels.jit import Instruction
from ..kernels.prefetch import CURSOR_WORDS
from .addresses import Address
from .memory import ALIGNMENT_BYTES
from .prefetch import PrefetchPlanner
from .thread_pool import run_job

#: The work that repays one more thread.
_SECONDS_PER_THREAD = 1.5e-5
#: The Memory guarantee allows this much scratch for each thread beyond two.
_SCRATCH_BYTES_PER_THREAD = 8 * 2**20
_REGION_ALIGNMENT_BYTES = 64
#: Where a `bytes` object's data starts. Asking NumPy or ctypes takes longer than the copy.
_BYTES_DATA_OFFSET = bytes.__basicsize__ - 1
_INT64 = np.dtype(np.int64)
_DTYPE_NAMES = {4: "float32", 8: "float64"}


class Stage(NamedTuple):
    """Task `i` runs `invocations[task_starts[i] : task_starts[i + 1]]`."""

    invocations: Array
    task_starts: Array


class Schedule:
    """Stages of independent tasks. A stage starts when the previous one is complete.

    Args:
        dtype: The dtype of the arithmetic and of scratch: float32 or float64.
        seconds: A rough estimate of all the work on one thread, which limits the thread count.
        storage: The dtype in memory of each operand that has another, such as `{A: "bfloat16"}`.
    """

    def __init__(
        self, dtype: np.dtype[Any], seconds: float, storage: Mapping[Address, Any] | None = None
    ) -> None:
        self.dtype, self._seconds, self._dtype_name = dtype, seconds, _DTYPE_NAMES[dtype.itemsize]
        self._storages = [self._dtype_name] * layout.REGISTER_COUNT
        self._item_sizes = array("q", [dtype.itemsize] * layout.REGISTER_COUNT)
        self._item_sizes[layout.INDEX] = 1
        for address, stored in (storage or {}).items():
            self._storages[address.register] = str(stored)
            self._item_sizes[address.register] = get_item_size(str(stored))
        self._has_conversions = len(set(self._storages)) > 1

        self.stages: list[Stage] = []
        self._stage_records = array("q")
        self.scratch_bytes = self._reserved_bytes = 0
        self.reserve_scratch(CURSOR_WORDS * 8 // dtype.itemsize)
        #: The encoded programs and tables.
        self._buffers: list[bytes] = []
        #: The programs refer to these.
        self._functions: set[NativeFunction] = set()
        self._job_fields: tuple[int, int, int] | None = None
        self._reset_encoder()

    @property
    def nbytes(self) -> int:
        """The bytes of the programs, tables and stages that this schedule keeps alive."""
        stage_bytes = sum(table.nbytes for stage in self.stages for table in stage)
        return stage_bytes + sum(map(len, self._buffers))

    def reserve_scratch(self, element_count: int) -> Address:
        """Reserve a region of each thread's scratch, on a cache line, with undefined contents."""
        address = Address(layout.SCRATCH, self._reserved_bytes // self.dtype.itemsize)
        size_bytes = int(element_count) * self.dtype.itemsize
        self._reserved_bytes += _round_up(size_bytes, _REGION_ALIGNMENT_BYTES)
        total_bytes = _round_up(self._reserved_bytes, ALIGNMENT_BYTES)
        self.scratch_bytes = max(self.scratch_bytes, total_bytes)
        return address

    @contextmanager
    def reuse_scratch(self) -> Iterator[None]:
        """Free the scratch that is reserved inside this block at its end."""
        reserved_bytes = self._reserved_bytes
        yield
        self._reserved_bytes = reserved_bytes

    def reserve_table(self, capacity: int) -> Address:
        """Reserve scratch for a table that a kernel writes, and for its length."""
        elements_per_word = 8 // self.dtype.itemsize
        return self.reserve_scratch((capacity + 1) * elements_per_word) + elements_per_word

    def add_program(self, instructions: Iterable[Instruction]) -> int:
        """Encode instructions. Arguments are addresses, ints, and arrays of ints or floats."""
        program, prologue, prefetches = self._prefetch_planner.plan(instructions)
        self._job_fields = None
        return self._encode(program, self._encode(prologue) if prologue else 0, prefetches)

    def make_invocations(
        self,
        programs: ArrayLike,
        *,
        a: ArrayLike = 0,
        b: ArrayLike = 0,
        out: ArrayLike = 0,
        bias: ArrayLike = 0,
        shared: ArrayLike = 0,
        index: ArrayLike = 0,
    ) -> Array:
        """Invocations of `programs` with each array offset by that many elements. All broadcast.

        The result's last axis is the record of one invocation.
        """
        columns = programs, a, b, out, bias, shared, index
        invocations = np.zeros((*np.broadcast(*columns).shape, len(columns)), np.int64)
        for position, column in enumerate(columns):
            if type(column) is not int or column:
                invocations[..., position] = column
        return invocations

    def add_stage(self, invocations: Array, task_starts: ArrayLike | None = None) -> None:
        """Add a task for each index of the first axis, or for each of the flat `task_starts`."""
        flat = np.ascontiguousarray(invocations, np.int64).reshape(-1, layout.INVOCATION_WORDS)
        if task_starts is None:
            starts = np.arange(len(invocations) + 1, dtype=np.int64) * prod(invocations.shape[1:-1])
        else:
            starts = np.concatenate((task_starts, [len(flat)]), dtype=np.int64)
        self.stages.append(Stage(flat, starts))
        self._stage_records.extend((len(starts) - 1, starts.ctypes.data, flat.ctypes.data))
        self._job_fields = None

    def add_tasks(self, tasks: list[Array]) -> None:
        """Add a stage of tasks that differ in their number of invocations."""
        self.add_stage(np.concatenate(tasks), [0, *accumulate(map(len, tasks[:-1]))])

    def run(
        self,
        a: Array | None,
        b: Array | None,
        out: Array,
        bias: Array | None = None,
        shared: Array | None = None,
    ) -> bool:
        """Run all stages. Return False if a kernel set FALLBACK_FLAG."""
        fields = self._job_fields or self._link()
        thread_count = self._thread_limit
        if thread_count > 1:
            available = get_num_threads()
            affordable = 2 + max(available - 2, 0) * _SCRATCH_BYTES_PER_THREAD // self.scratch_bytes
            thread_count = min(thread_count, available, affordable)
        return not run_job(fields, self.scratch_bytes, thread_count, (a, b, out, bias, shared))

    def _link(self) -> tuple[int, int, int]:
        """Load the kernels, and drop what only encoding needs."""
        link(self._functions)
        self._reset_encoder()
        task_count = max((len(stage.task_starts) - 1 for stage in self.stages), default=1)
        useful_count = 1 + int(self._seconds / _SECONDS_PER_THREAD)
        self._thread_limit = min(max(task_count, 1), useful_count, layout.MAX_THREADS)
        stages, item_sizes = self._stage_records.buffer_info()[0], self._item_sizes.buffer_info()[0]
        self._job_fields = stages, len(self.stages), item_sizes
        return self._job_fields

    def _reset_encoder(self) -> None:
        self._prefetch_planner = PrefetchPlanner(self._item_sizes)
        #: By the id of each array argument: the array, so that its id is not reused, and its copy.
        self._tables: dict[int, tuple[Array, int]] = {}

    def _encode(
        self, instructions: list[Instruction], prologue: int = 0, prefetches: bool = False
    ) -> int:
        words, item_sizes, tables = [prologue, int(prefetches)], self._item_sizes, self._tables
        for kernel, arguments, _ in instructions:
            storages = tuple(map(self._get_storage, arguments)) if self._has_conversions else None
            function = kernel.specialize(self._dtype_name, storages)
            self._functions.add(function)
            words += function.pointer_address, len(arguments)
            for argument in arguments:
                if type(argument) is Address:
                    words += argument.register, argument.offset * item_sizes[argument.register]
                elif type(argument) is np.ndarray:
                    _, address = tables.get(id(argument)) or self._add_table(argument)
                    words += layout.CONSTANT, address
                else:
                    words += layout.CONSTANT, int(argument)
        words.append(0)
        return self._keep_alive(struct.pack(f"{len(words)}q", *words))

    def _get_storage(self, argument: Any) -> str:
        return self._storages[argument.register if type(argument) is Address else layout.CONSTANT]

    def _add_table(self, table: Array) -> tuple[Array, int]:
        """Copy `table` after its length: floats in the compute dtype, integers as int64."""
        dtype = self.dtype if table.dtype.kind == "f" else _INT64
        values = table if table.dtype is dtype else table.astype(dtype)
        address = self._keep_alive(struct.pack("q", table.size) + values.tobytes()) + 8
        self._tables[id(table)] = entry = table, address
        return entry

    def _keep_alive(self, buffer: bytes) -> int:
        self._buffers.append(buffer)
        return id(buffer) + _BYTES_DATA_OFFSET


def _round_up(size_bytes: int, alignment_bytes: int) -> int:
    return ceil_div(size_bytes, alignment_bytes) * alignment_bytes
