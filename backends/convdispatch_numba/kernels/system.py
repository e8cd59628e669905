"""Primitives for threads: atomics, the spin-wait hint, and calls of CPython's portable C API.

CPython's locks, clock and thread identifiers work on threads that have no Python thread state.
"""

import ctypes
import os
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from ..compilation.target import get_target
from .simd import INT32, INT64, call_intrinsic, returns_bool, returns_int, returns_none

#: Enough int64s for any platform's `fenv_t`.
FLOAT_ENVIRONMENT_WORDS = 8

c_library = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)

_VOID = ir.VoidType()


def _register_symbols() -> None:
    """Give the linker the C functions that the primitives call, under a prefix."""
    python = ctypes.pythonapi
    # The clock is public from Python 3.13.
    clock = getattr(python, "PyTime_PerfCounterRaw", None) or python._PyTime_GetPerfCounterWithInfo
    functions = {
        "read_clock": clock,
        "get_thread_id": python.PyThread_get_thread_ident,
        "acquire_lock": python.PyThread_acquire_lock_timed,
        "release_lock": python.PyThread_release_lock,
        "acquire_gil": python.PyGILState_Ensure,
        "release_gil": python.PyGILState_Release,
        "check_signals": python.PyErr_CheckSignals,
        "take_exception": python.PyErr_GetRaisedException,
        "yield_cpu": ctypes.CDLL("kernel32").SwitchToThread
        if os.name == "nt"
        else c_library.sched_yield,
        "fegetenv": c_library.fegetenv,
        "fesetenv": c_library.fesetenv,
    }
    for name, function in functions.items():
        llvm.add_symbol(f"convdispatch_{name}", ctypes.cast(function, ctypes.c_void_p).value)


_register_symbols()


def _call_c(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    return call_intrinsic(builder, f"convdispatch_{name}", result, *arguments)


@returns_int
def atomic_load(builder: Any, word: Any) -> Any:
    return builder.load_atomic(word, "seq_cst", 8)


@returns_int
def atomic_add(builder: Any, word: Any, increment: Any) -> Any:
    """Add to `word[0]`, and return its previous value."""
    return builder.atomic_rmw("add", word, increment, "seq_cst")


@returns_int
def atomic_exchange(builder: Any, word: Any, value: Any) -> Any:
    return builder.atomic_rmw("xchg", word, value, "seq_cst")


@returns_bool
def compare_and_swap(builder: Any, word: Any, expected: Any, value: Any) -> Any:
    return builder.extract_value(builder.cmpxchg(word, expected, value, "seq_cst", "seq_cst"), 1)


@returns_none
def pause(builder: Any) -> None:
    """Tell the core that this is a spin loop, so that it yields to its SMT sibling."""
    if get_target().is_x86:
        call_intrinsic(builder, "llvm.x86.sse2.pause", _VOID)
    elif get_target().is_arm:  # `isb sy`, since most ARM cores treat `yield` as a no-op.
        call_intrinsic(builder, "llvm.aarch64.isb", _VOID, INT32(15))


@returns_none
def yield_cpu(builder: Any) -> None:
    """Let any other thread that is ready run on this core."""
    _call_c(builder, "yield_cpu", INT32)


@returns_int
def read_clock(builder: Any) -> Any:
    """Monotonic time in nanoseconds."""
    with builder.goto_entry_block():
        result = builder.alloca(INT64)
    _call_c(builder, "read_clock", INT32, result, INT64(0))
    return builder.load(result)


@returns_int
def get_thread_id(builder: Any) -> Any:
    """`threading.get_ident()`."""
    unsigned_long = ir.IntType(8 * ctypes.sizeof(ctypes.c_ulong))
    return builder.zext(_call_c(builder, "get_thread_id", unsigned_long), INT64)


@returns_none
def acquire_lock(builder: Any, lock: Any, timeout_microseconds: Any) -> None:
    """Sleep until any thread releases `lock`. A negative timeout is infinite."""
    _call_c(builder, "acquire_lock", INT32, lock, timeout_microseconds, INT32(0))


@returns_none
def release_lock(builder: Any, lock: Any) -> None:
    _call_c(builder, "release_lock", _VOID, lock)


@returns_int
def run_signal_handlers(builder: Any) -> Any:
    """Run Python's pending signal handlers. Return a reference to their exception, or 0."""
    gil_state = _call_c(builder, "acquire_gil", INT32)
    _call_c(builder, "check_signals", INT32)
    exception = _call_c(builder, "take_exception", INT64)
    _call_c(builder, "release_gil", _VOID, gil_state)
    return exception


@returns_none
def save_float_environment(builder: Any, environment: Any) -> None:
    """Store this thread's rounding and flush-to-zero modes."""
    _call_c(builder, "fegetenv", INT32, environment)


@returns_none
def load_float_environment(builder: Any, environment: Any) -> None:
    _call_c(builder, "fesetenv", INT32, environment)


@returns_none
def call_kernel(builder: Any, address: Any, arguments: Any) -> None:
    signature = ir.FunctionType(_VOID, [arguments.type])
    builder.call(builder.inttoptr(address, signature.as_pointer()), [arguments])
