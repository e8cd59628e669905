"""`cuda.Module` and `cuda.Function`: compiles CUDA source with g++ and runs it on `scheduler.cpp`.

CuPy checks no argument and the driver few limits, so a mistake there is a wrong number. Here each
is a `LaunchError`.
"""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
import threading
from ctypes import POINTER, c_char, c_char_p, c_int, c_long, c_uint, c_void_p
from functools import cache
from math import prod
from pathlib import Path

import numpy as np

from . import cuda
from ._array import ndarray

HERE = Path(__file__).parent
BUILDS = HERE.parents[3] / "build" / "emulated-kernels"

INSTRUMENTATION = (
    "-fsanitize=thread,signed-integer-overflow,integer-divide-by-zero,bounds-strict",
    "-fno-sanitize-recover=all",
    "--param=tsan-instrument-func-entry-exit=0",
)
KERNEL = re.compile(r'extern "C" __global__ void\s+(?:__launch_bounds__\((\w+)[^)]*\)\s+)?(\w+)\(')

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_SHARED_BYTES = 48 << 10
MAX_ARGUMENT_BYTES = 4096

_lock = threading.RLock()


class LaunchError(RuntimeError):
    """A launch that a GPU would refuse, or would answer with garbage."""


class Parameter(ctypes.Structure):
    _fields_ = (("kind", c_char), ("type", c_char), ("size", c_int))


class Buffer(ctypes.Structure):
    _fields_ = (
        ("start", c_void_p),
        ("size", c_long),
        ("item_size", c_long),
        ("writable", c_long),
        ("allows_rewrites", c_long),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("call", c_void_p),
        ("values", POINTER(c_void_p)),
        ("buffers", POINTER(Buffer)),
        ("buffer_count", c_long),
        ("shared", c_void_p),
        ("shared_size", c_long),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("reverse_order", c_int),
    )


def build_library(source, flags, link=()):
    """The shared library for `source`. It is linked without `flags`, so without a sanitizer."""
    key = repr((source, flags, [path.name for path in link], (HERE / "device.h").read_text()))
    library = BUILDS / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.so"
    if not library.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILDS) as directory:
            common = [
                "-std=c++17",
                "-fPIC",
                "-U_FORTIFY_SOURCE",
                "-fno-exceptions",
                "-fno-plt",
                f"-I{HERE}",
            ]
            _run_gxx(directory, *common, *flags, "-c", "-xc++", "-", "-o", "code.o", source=source)
            soname = f"-Wl,-soname,{library.name},-z,defs,-Bsymbolic"
            _run_gxx(directory, "-shared", soname, "code.o", *link, "-o", "code.so")
            os.replace(Path(directory, "code.so"), library)
    return library


def _run_gxx(directory, *arguments, source=""):
    done = subprocess.run(
        ["g++", *arguments], input=source, cwd=directory, text=True, capture_output=True
    )
    if done.returncode:
        raise LaunchError(done.stderr)


@cache
def _load_scheduler():
    path = build_library((HERE / "scheduler.cpp").read_text(), ("-O2",))
    run = ctypes.CDLL(path).run
    run.restype = c_char_p
    return path, run


@cache
def compile_program(code, is_checked):
    exports = [f"EXPORT({name}, {bound or 1024})" for bound, name in KERNEL.findall(code)]
    source = "\n".join(['#include "device.h"', code, *exports])
    flags = ("-O2", *INSTRUMENTATION) if is_checked else ("-O3",)
    library = ctypes.CDLL(build_library(source, flags, link=[_load_scheduler()[0]]))
    library.shared_start.restype, library.shared_size.restype = c_void_p, c_long
    return library


class Module:
    """The stand-in's NVRTC returns the source in place of a binary."""

    def load(self, cubin):
        self.code, self.device = cubin.decode(), cuda.Device()

    def get_function(self, name):
        return Function(self, name)


class Function:
    #: Whether blocks and threads run from the last to the first.
    reverse_order = False
    #: Whether loads, stores and arithmetic are checked. That takes several times as long.
    checks_accesses = True

    def __init__(self, module, name):
        self.module, self.name = module, name

    def __call__(self, grid, block, args):
        with _lock:  # The scheduler takes any instrumented code that runs for part of its launch.
            self._launch(grid, block, args)

    def _launch(self, grid, block, args):
        if self.module.device != cuda.Device():
            raise LaunchError(f"a module of {self.module.device} is used on {cuda.Device()}")
        library = compile_program(self.module.code, self.checks_accesses)
        grid, block = _check_dimensions(grid, MAX_GRID), _check_dimensions(block, MAX_BLOCK)
        if prod(block) > library[f"{self.name}_max_threads"]():
            raise LaunchError(f"a block of {block} is more than {self.name} allows")
        if library.shared_size() > MAX_SHARED_BYTES:
            raise LaunchError(f"{library.shared_size()} bytes is too much shared memory")

        signature = (Parameter * 64)()
        parameters = signature[: library[f"{self.name}_signature"](signature)]
        if len(args) != len(parameters):
            raise LaunchError(f"{self.name} takes {len(parameters)} arguments, not {len(args)}")
        values = [_encode_argument(*pair) for pair in zip(args, parameters, strict=True)]
        if sum(value.nbytes for value in values) > MAX_ARGUMENT_BYTES:
            raise LaunchError("the arguments are too large")
        arrays = [
            (argument._host, parameter.kind)
            for argument, parameter in zip(args, parameters, strict=True)
            if isinstance(argument, ndarray)
        ]
        for array, kind in arrays:
            if kind != b"r" and sum(np.may_share_memory(array, other) for other, _ in arrays) > 1:
                raise LaunchError("a result overlaps another argument")

        buffers = [
            Buffer(a.ctypes.data, a.nbytes, a.itemsize, kind != b"r", kind == b"m")
            for a, kind in arrays
        ]
        launch = Launch(
            ctypes.cast(library[f"{self.name}_call"], c_void_p),
            (c_void_p * len(values))(*(value.ctypes.data for value in values)),
            (Buffer * len(buffers))(*buffers),
            len(buffers),
            library.shared_start(),
            library.shared_size(),
            grid,
            block,
            self.reverse_order,
        )
        cuda.record("kernel", self.name)
        if error := _load_scheduler()[1](ctypes.byref(launch)):
            raise LaunchError(f"{self.name}: {error.decode()}")


def _check_dimensions(requested, limits):
    if not isinstance(requested, tuple):
        raise TypeError("a grid and a block are tuples")
    sizes = (*requested, 1, 1)[:3]
    # CuPy would turn a size of zero into one.
    if not all(0 < size <= limit for size, limit in zip(sizes, limits, strict=True)):
        raise LaunchError(f"the dimensions {requested} are not within {limits}")
    return sizes


def _encode_argument(argument, parameter):
    """The bytes that CuPy would pass, if they are what the kernel expects."""
    expected = f"{parameter.type.decode()}{parameter.size}"
    if parameter.kind == b"v":
        if isinstance(argument, ndarray) or np.size(argument) != 1:
            raise LaunchError(f"an array where a value of type {expected} is expected")
        value = np.array(argument)  # as in CuPy, an int has 64 bits and a float is a double
        if value.dtype.str[1:] != expected:
            raise LaunchError(f"a value of type {value.dtype} where {expected} is expected")
        return value
    if argument is None:
        return np.array(0, np.uintp)
    if not isinstance(argument, ndarray):
        raise LaunchError(f"a {type(argument).__name__} where a device array is expected")
    argument.check_device()
    host = argument._host
    is_structure = host.dtype.kind == "c" or host.dtype.name.endswith("float16")
    if (f"V{host.itemsize}" if is_structure else host.dtype.str[1:]) != expected:
        raise LaunchError(f"an array of {host.dtype} where one of {expected} is expected")
    if not host.flags.c_contiguous or host.ctypes.data % host.itemsize:
        raise LaunchError("a kernel would misread this strided or misaligned array")
    return np.array(host.ctypes.data, np.uintp)
