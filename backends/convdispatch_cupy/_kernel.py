"""Compiling the files in `kernels/` with NVRTC, and loading them through CuPy.

`cupy.RawKernel` always compiles with `-ftz=true`, which flushes subnormal numbers to zero. So this
module calls CuPy's NVRTC bindings itself, and caches the binaries in CuPy's cache directory.
"""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from convdispatch.backend import BackendError, import_atomically

INSTALL = 'pip install "convdispatch[cuda12]" or "convdispatch[cuda13]", to match the driver'

NVRTC_OPTIONS = ("--std=c++17", "-ftz=false")

_INTEGER_TYPES = {1: "char", 2: "short", 4: "int", 8: "long long"}
_FLOAT_TYPES = {
    "bfloat16": "BFloat16",
    "float16": "Float16",
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}


def get_c_type(dtype: np.dtype[Any]) -> str:
    if dtype.kind in "iu":
        return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {_INTEGER_TYPES[dtype.itemsize]}"
    return "bool" if dtype.kind == "b" else _FLOAT_TYPES[dtype.name]


def get_value_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which kernels compute on elements of `dtype`."""
    return np.dtype(np.float32) if dtype.name in ("float16", "bfloat16") else dtype


@cache
def read_source(name: str) -> str:
    """The text of a file in `kernels/`, with its includes expanded."""
    text = (files(__package__) / "kernels" / name).read_text(encoding="utf-8")

    def expand_include(match: re.Match[str]) -> str:
        line = text.count("\n", 0, match.start()) + 1
        return f'{read_source(match[1])}#line {line + 1} "{name}"'

    return f'#line 1 "{name}"\n' + re.sub(r'#include "(.+)"', expand_include, text)


@dataclass(frozen=True)
class Program:
    """One `.cu` file with its compile-time parameters. None of them is the size of an image."""

    file: str
    dtype: np.dtype[Any]
    index: np.dtype[Any]
    macros: tuple[tuple[str, int | str], ...] = ()

    @property
    def source(self) -> str:
        """The complete source, which needs no header."""
        types = {
            "ELEMENT": get_c_type(self.dtype),
            "VALUE": get_c_type(get_value_dtype(self.dtype)),
            "INDEX": _INTEGER_TYPES[self.index.itemsize],
        }
        lines = [f"#define {name} {value}" for name, value in (*types.items(), *self.macros)]
        return "\n".join([*lines, read_source(self.file)])


def compile_source(source: str, compute_capability: int) -> bytes:
    """A cubin, or PTX for a device that is newer than NVRTC."""
    from cupy.cuda import nvrtc

    architectures = nvrtc.getSupportedArchs()
    is_known = compute_capability in architectures
    target = f"sm_{compute_capability}" if is_known else f"compute_{max(architectures)}"
    handle = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(handle, [*NVRTC_OPTIONS, f"-arch={target}"])
        return bytes(nvrtc.getCUBIN(handle) if is_known else nvrtc.getPTX(handle))
    except nvrtc.NVRTCError as error:
        raise BackendError(f"NVRTC failed for {target}: {nvrtc.getProgramLog(handle)}") from error
    finally:
        nvrtc.destroyProgram(handle)


def get_binary(source: str, compute_capability: int) -> bytes:
    """`compile_source`, cached on disk. A cache file starts with the SHA-256 of its remainder."""
    from cupy.cuda import nvrtc

    if os.environ.get("CUPY_CACHE_IN_MEMORY") == "1":
        return compile_source(source, compute_capability)
    key = repr((source, compute_capability, NVRTC_OPTIONS, nvrtc.getVersion()))
    directory = os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache")
    path = Path(directory, f"convdispatch-{hashlib.sha256(key.encode()).hexdigest()}.cubin")
    with suppress(OSError):
        content = path.read_bytes()
        if content[:32] == hashlib.sha256(content[32:]).digest():
            return content[32:]
    binary = compile_source(source, compute_capability)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=directory, delete=False) as file:
            file.write(hashlib.sha256(binary).digest() + binary)
        os.replace(file.name, path)
    return binary


@cache
def load_module(program: Program, device_id: int) -> Any:
    """The `cupy.cuda.Module` of `program`. The device must be current."""
    import cupy

    module = cupy.cuda.Module()
    module.load(get_binary(program.source, int(cupy.cuda.Device(device_id).compute_capability)))
    return module


def load_backend() -> None:
    """Raise with the reason and the remedy, unless kernels can be compiled and run here."""
    try:
        cupy = import_atomically("cupy")
    except ImportError as error:
        raise BackendError(f"CuPy cannot be imported ({error}); {INSTALL}") from error
    try:
        device_count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise BackendError(
            f"CuPy finds no NVIDIA driver or device ({error}); with both in place, {INSTALL}"
        ) from error
    if device_count == 0:
        raise BackendError(f"CuPy finds no NVIDIA device; with one in place, {INSTALL}")
    try:
        program = Program("splits.cu", np.dtype(np.float32), np.dtype(np.int32))
        load_module(program, cupy.cuda.runtime.getDevice())
    except Exception as error:  # a missing compiler, or too old a driver
        raise BackendError(f"CuPy cannot compile for this device ({error}); {INSTALL}") from error
