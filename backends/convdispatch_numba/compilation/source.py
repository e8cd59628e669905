"""A kernel's source as data: what it refers to, its fingerprint, and its serialised form.

The fingerprint covers the bytecode of the kernel and of every function that it reaches, so editing
a file recompiles exactly the kernels that depend on the edit, and moving a file recompiles none.
"""

import hashlib
import io
import marshal
import pickle
import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, cast

import llvmlite
import numpy as np

from convdispatch.backend import get_vector_bits

from .target import get_target

_BACKEND_PACKAGE = __name__.partition(".")[0]
_COMPILER_MODULES = ("codegen", "numba_types", "conversions", "activations")


class Pointer(NamedTuple):
    """A parameter that points to `storage` elements, which the kernel sees as `dtype`."""

    dtype: str
    storage: str


class KernelSource(NamedTuple):
    """A function and the type of each parameter: a `Pointer`, or None for an int64."""

    function: Any
    parameters: tuple[Pointer | None, ...]

    def compute_fingerprint(self) -> str:
        """A name that changes with anything that could change the object code."""
        inputs = _hash_function(self.function), self.parameters, _hash_toolchain()
        return f"{self.function.__name__}_{_hash_text(repr(inputs))}"

    def serialize(self) -> bytes:
        """A pickle that another process with the same `sys.path` can load."""
        _FunctionPickler(stream := io.BytesIO()).dump(self)
        return stream.getvalue()


def iter_references(function: FunctionType) -> Iterator[Any]:
    """The globals and closure values of `function`, and the attributes it reads of our modules."""
    names = _get_names(function.__code__)
    values = [*_get_globals(function).values(), *_get_closure(function)]
    while values:
        yield (value := values.pop())
        if isinstance(value, tuple | list):
            values += value
        elif isinstance(value, ModuleType) and value.__name__.startswith(_BACKEND_PACKAGE):
            values += [vars(value)[name] for name in names if name in vars(value)]


def _get_names(code: CodeType) -> list[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for inner in nested for name in _get_names(inner))]


def _get_globals(function: FunctionType) -> dict[str, Any]:
    namespace = function.__globals__
    return {name: namespace[name] for name in _get_names(function.__code__) if name in namespace}


def _get_closure(function: FunctionType) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or ()]


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@cache
def _hash_function(function: FunctionType) -> str:
    references = [value for value in iter_references(function) if value is not function]
    return _hash_text(
        _describe((function.__code__, function.__defaults__, vars(function), references))
    )


@cache
def _hash_toolchain() -> str:
    specs: list[Any] = [find_spec(f"{__package__}.{name}") for name in _COMPILER_MODULES]
    compiler = [spec.loader.get_code(spec.name) for spec in specs]
    # Each Numba release pins one llvmlite release, whose version is much faster to read.
    versions = sys.implementation.cache_tag, llvmlite.__version__
    return _hash_text(_describe((compiler, versions, get_target(), get_vector_bits())))


def _describe(value: Any) -> str:
    """Text that identifies `value` in any process, without file names or line numbers."""
    if isinstance(value, FunctionType):
        return _hash_function(value)
    if isinstance(value, CodeType):
        return f"{value.co_code.hex()}{value.co_names}{_describe(value.co_consts)}"
    if isinstance(value, tuple | list):
        return f"({','.join(map(_describe, value))})"
    if isinstance(value, dict):
        return _describe(list(value.items()))
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_describe, value)))
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.tolist()}"
    return getattr(value, "__name__", None) or repr(value)


class _FunctionPickler(pickle.Pickler):
    """Pickles modules by name, and functions by value unless they are our modules' attributes."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return import_module, (value.__name__,)
        if not isinstance(value, FunctionType) or _is_importable(value):
            return NotImplemented
        code = marshal.dumps(value.__code__)
        arguments = code, _get_globals(value), value.__defaults__, _get_closure(value)
        return _make_function, arguments, vars(value)


def _is_importable(function: FunctionType) -> bool:
    package = function.__module__.partition(".")[0]
    is_library = package in (_BACKEND_PACKAGE, "convdispatch", *sys.stdlib_module_names)
    return is_library and function.__globals__.get(function.__qualname__) is function


def _make_function(
    code: bytes, namespace: dict[str, Any], defaults: tuple[Any, ...] | None, closure: list[Any]
) -> FunctionType:
    cells = tuple(map(CellType, closure))
    namespace = {**namespace, "__name__": __name__}
    return FunctionType(cast(CodeType, marshal.loads(code)), namespace, None, defaults, cells)
