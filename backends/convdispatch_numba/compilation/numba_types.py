"""The Numba extension behind `kernels.simd`: its vector and pointer types, and its primitives."""

import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_jitable, register_model

from convdispatch.backend import get_vector_bits

from .conversions import INT32, ConvertedType, load_scalar, splat, store_scalar
from .source import iter_references

JIT_OPTIONS = {"error_model": "numpy", "_nrt": False}


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: str, storage: str) -> None:
        self.dtype, self.storage = getattr(types, dtype), storage
        super().__init__(f"Pointer({dtype}, {storage})")


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.lane_count = dtype, get_vector_bits() // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {self.lane_count})")


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, pointer: PointerType) -> None:
        element = manager.lookup(pointer.dtype).get_value_type()
        if pointer.storage != pointer.dtype.name:
            element = ConvertedType(pointer.storage, element)
        super().__init__(manager, pointer, element.as_pointer())


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lane_count))


#: The result types of `kernels.simd`'s decorators, from the type of the first argument.
_RESULT_TYPES: dict[str, Callable[[Any], Any]] = {
    "none": lambda _: types.void,
    "bool": lambda _: types.boolean,
    "int": lambda _: types.int64,
    "table": lambda _: PointerType("int64", "int64"),
    "number": lambda first: first.dtype,
    "vector": lambda first: VectorType(first.dtype),
    "same": lambda first: first,
    "pair": lambda first: types.UniTuple(first, 2),
    "stack": lambda first: PointerType(first.dtype.name, first.dtype.name),
}

_registered: set[FunctionType] = set()


def register_references(function: FunctionType) -> None:
    """Make the primitives and inlined helpers that `function` calls known to Numba."""
    for value in iter_references(function):
        if isinstance(value, FunctionType) and value not in _registered:
            _registered.add(value)
            if result_kind := getattr(value, "result_kind", None):
                _register_primitive(value, result_kind)
            elif getattr(value, "is_inlined", False):
                register_jitable(forceinline=True, **JIT_OPTIONS)(value)
                register_references(value)


def _declare(function: Any, get_signature: Callable[..., Any]) -> None:
    """Type calls of `function` by `get_signature(*argument_types)`, which may return None."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            return None if keywords else get_signature(*arguments)

    infer_global(function, types.Function(Template))


def _register_primitive(emit: FunctionType, result_kind: str) -> None:
    def get_signature(*arguments: Any) -> Any:
        if result_kind != "stack":
            arguments = tuple(types.int64 if isinstance(t, types.Integer) else t for t in arguments)
        elif not isinstance(arguments[1], types.IntegerLiteral):
            return None
        return _RESULT_TYPES[result_kind](arguments[0] if arguments else None)(*arguments)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(signature.args, arguments, strict=True)
        value = emit(builder, *(getattr(t, "literal_value", argument) for t, argument in pairs))
        return context.get_dummy_value() if value is None else value

    _declare(emit, get_signature)
    lower_builtin(emit, types.VarArg(types.Any))(lower)


def _define_arithmetic(function: Any, opcode: str) -> None:
    def get_signature(lhs: Any, rhs: Any) -> Any:
        if isinstance(lhs, VectorType) and (rhs == lhs or isinstance(rhs, types.Number)):
            return lhs(lhs, lhs if rhs == lhs else lhs.dtype)
        return None

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lhs, rhs = arguments
        if rhs.type != lhs.type:
            rhs = splat(builder, rhs, lhs.type.count)
        return getattr(builder, opcode)(lhs, rhs, flags=("contract",))

    _declare(function, get_signature)
    lower_builtin(function, VectorType, types.Any)(lower)


def _define_pointer_operator(
    function: Any, get_types: Callable[[Any], tuple[Any, ...]], emit: Callable[..., Any]
) -> None:
    """`get_types(pointer)` gives the result's type, then those of the other operands."""

    def get_signature(pointer: Any, *operands: Any) -> Any:
        if not isinstance(pointer, PointerType):
            return None
        result, *parameters = get_types(pointer)
        has_index = not operands or isinstance(operands[0], types.Integer)
        return result(pointer, *parameters) if has_index else None

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, index, *values = arguments if len(arguments) > 1 else (*arguments, INT32(-1))
        return emit(builder, builder.gep(pointer, [index]), *values) or context.get_dummy_value()

    _declare(function, get_signature)
    lower_builtin(function, PointerType, types.VarArg(types.Any))(lower)


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_pointer_operator(operator.add, lambda p: (p, types.int64), lambda _, address: address)
_define_pointer_operator(operator.getitem, lambda p: (p.dtype, types.int64), load_scalar)
_define_pointer_operator(
    operator.setitem, lambda p: (types.void, types.int64, p.dtype), store_scalar
)
_define_pointer_operator(len, lambda _: (types.int64,), load_scalar)
