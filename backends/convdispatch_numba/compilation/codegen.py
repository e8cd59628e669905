"""Compiling one kernel with Numba and LLVM to a self-contained object file."""

from types import FunctionType
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir

from .numba_types import JIT_OPTIONS, PointerType, register_references
from .source import KernelSource
from .target import get_target

_INT64 = ir.IntType(64)


def compile_kernel(source: KernelSource, symbol: str) -> bytes:
    """Object code that defines `void symbol(int64_t *arguments)`."""
    machine = get_target().create_machine()
    return bytes(machine.emit_object(optimize_kernel(source, symbol, machine)))


def optimize_kernel(source: KernelSource, symbol: str, machine: Any) -> Any:
    """The optimised LLVM module of `compile_kernel`."""
    parameters = [
        PointerType(*pointer) if pointer else numba.int64 for pointer in source.parameters
    ]
    result = _run_numba(source.function, tuple(parameters))
    module = llvm.parse_assembly(result.library.get_llvm_str())
    module.link_in(llvm.parse_assembly(str(_build_entry_point(result, symbol))))
    for value in (*module.functions, *module.global_variables):
        if value.name != symbol and not value.is_declaration and not value.name.startswith("llvm."):
            value.linkage = "internal"
    module.get_function(result.fndesc.llvm_func_name).add_function_attribute("alwaysinline")

    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)

    # The linker aborts the process on an undefined symbol.
    undefined = [f.name for f in module.functions if f.name.startswith(("numba_", "NRT_"))]
    if undefined:
        raise TypeError(f"{source.function.__name__} needs Numba's runtime for {undefined}")
    return module


def _run_numba(function: FunctionType, parameters: tuple[Any, ...]) -> Any:
    register_references(function)
    dispatcher = numba.njit(
        parameters, no_cpython_wrapper=True, no_cfunc_wrapper=True, **JIT_OPTIONS
    )(function)
    return dispatcher.overloads[parameters]


def _build_entry_point(result: Any, symbol: str) -> Any:
    """A module whose function `symbol` unpacks the arguments and calls Numba's `result`."""
    context, signature = result.target_context, result.signature
    module = context.create_module(symbol)
    entry_point = ir.Function(module, ir.FunctionType(ir.VoidType(), [_INT64.as_pointer()]), symbol)
    builder = ir.IRBuilder(entry_point.append_basic_block())
    arguments = []
    for index, parameter in enumerate(signature.args):
        word = builder.load(builder.gep(entry_point.args[0], [_INT64(index)]))
        is_pointer = isinstance(parameter, PointerType)
        arguments.append(
            builder.inttoptr(word, context.get_value_type(parameter)) if is_pointer else word
        )
    kernel = context.declare_function(module, result.fndesc)
    context.call_conv.call_function(
        builder, kernel, signature.return_type, signature.args, arguments
    )
    builder.ret_void()
    return module
