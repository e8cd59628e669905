"""Declaring kernels: Python functions, compiled on demand once per combination of dtypes."""

import inspect
from collections.abc import Callable
from functools import cached_property
from types import FunctionType
from typing import Any, NamedTuple, cast

from ..compilation.loader import NativeFunction
from ..compilation.source import KernelSource, Pointer
from .simd import Table, Values

MAX_ARGUMENTS = 32


def inlined[F: Callable[..., Any]](function: F) -> F:
    """Mark a helper that kernels call."""
    vars(function)["is_inlined"] = True
    return function


class Kernel:
    """A function whose parameters are annotated `Values`, `Table` or `int`.

    Calling it, with positional or keyword arguments, returns an instruction for a `Schedule`.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = cast(FunctionType, function)
        if function.__code__.co_argcount > MAX_ARGUMENTS:
            raise TypeError(f"{function.__name__} has more than {MAX_ARGUMENTS} parameters")
        self._specializations: dict[tuple[str, tuple[str, ...] | None], NativeFunction] = {}

    def __call__(self, *arguments: Any, **keywords: Any) -> "Instruction":
        if keywords or len(arguments) != self.function.__code__.co_argcount:
            arguments = self._bind_arguments(*arguments, **keywords)
        return Instruction(self, arguments)

    def specialize(self, dtype: str, storages: tuple[str, ...] | None = None) -> NativeFunction:
        """The function that computes in `dtype`, not yet linked.

        `storages` has each parameter's dtype in memory, and applies to those annotated `Values`.
        """
        if (dtype, storages) not in self._specializations:
            annotations = inspect.get_annotations(self.function, eval_str=True)
            parameters = []
            for index, name in enumerate(self._get_parameter_names()):
                values = Pointer(dtype, storages[index] if storages else dtype)
                types = {Values: values, Table: Pointer("int64", "int64"), int: None}
                parameters.append(types[annotations[name]])
            function = NativeFunction(KernelSource(self.function, tuple(parameters)))
            # If two threads race, both use the first function, which therefore stays alive.
            self._specializations.setdefault((dtype, storages), function)
        return self._specializations[dtype, storages]

    def _get_parameter_names(self) -> tuple[str, ...]:
        return self.function.__code__.co_varnames[: self.function.__code__.co_argcount]

    @cached_property
    def _bind_arguments(self) -> Callable[..., tuple[Any, ...]]:
        """A function with the kernel's parameters that returns its arguments in order.

        `inspect.Signature.bind` does the same, but would double the time of encoding a program.
        """
        names = ", ".join(self._get_parameter_names())
        bind: FunctionType = eval(f"lambda {names}: ({names},)")
        bind.__qualname__, bind.__defaults__ = self.function.__name__, self.function.__defaults__
        return bind


class Instruction(NamedTuple):
    """A call of a kernel. `memory_access` describes the memory to prefetch for it."""

    kernel: Kernel
    arguments: tuple[Any, ...]
    memory_access: tuple[Any, Any, int, int] | None = None

    def with_memory_access(
        self, address: Any, offsets: Any, channel_count: int, channel_stride: int
    ) -> "Instruction":
        """It accesses `address + channel * channel_stride + offset`, for each of both."""
        access = address, offsets, channel_count, channel_stride
        return Instruction(self.kernel, self.arguments, access)
