"""Loading object code into this process with LLVM's runtime linker."""

import ctypes
from collections.abc import Iterable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from convdispatch.backend import fork_lock, import_atomically

from .disk_cache import read_object_code
from .source import KernelSource
from .target import get_target


class NativeFunction:
    """A kernel as the C function `void f(int64_t *arguments)`, which stays loaded.

    Attributes:
        pointer: Its address, or 0 before `link`.
        pointer_address: The address of `pointer`, through which programs call it. So a program
            can be encoded first, and all its kernels compiled in parallel afterwards.
    """

    def __init__(self, source: KernelSource) -> None:
        self.source = source
        self.pointer = ctypes.c_int64()
        self.pointer_address = ctypes.addressof(self.pointer)


def link(functions: Iterable[NativeFunction]) -> None:
    """Load `functions`, compiling those that the disk cache lacks. It may be interrupted."""
    misses = []
    for function in functions:
        if not function.pointer.value:
            with fork_lock:
                fingerprint = function.source.compute_fingerprint()
                if code := read_object_code(fingerprint):
                    function.pointer.value = _load_object_code(fingerprint, code)
                else:
                    pool = import_atomically(f"{__package__}.process_pool")
                    misses.append((function, pool.submit(fingerprint, function.source)))
    for function, compilation in misses:
        code = compilation.wait_for_code()
        function.pointer.value = _load_object_code(compilation.fingerprint, code)


def _load_object_code(symbol: str, code: bytes) -> int:
    with fork_lock:
        engine = _get_engine()
        if not engine.get_function_address(symbol):
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
        return int(engine.get_function_address(symbol))


@cache
def _get_engine() -> Any:
    llvm.check_jit_execution()
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), get_target().create_machine())
