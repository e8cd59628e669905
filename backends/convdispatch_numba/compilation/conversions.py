"""LLVM IR that converts vectors between an operand's storage dtype and the compute dtype.

Narrowing rounds half to even. To an integer it saturates, and NaN gives the smallest value.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from convdispatch.backend import get_vector_bits

from .activations import ACTIVATIONS, emit_activation
from .target import get_target

INT32, _FLOAT32 = ir.IntType(32), ir.FloatType()

#: The LLVM type that holds each storage dtype's bits.
_STORAGE_TYPES = {
    "uint8": ir.IntType(8),
    "int8": ir.IntType(8),
    "uint16": ir.IntType(16),
    "int16": ir.IntType(16),
    "int32": INT32,
    "int64": ir.IntType(64),
    "float16": ir.IntType(16),
    "bfloat16": ir.IntType(16),
    "float32": _FLOAT32,
    "float64": ir.DoubleType(),
    **dict.fromkeys(ACTIVATIONS, _FLOAT32),
}

_MAGNITUDE_MASK, _INFINITY_BITS = 0x7FFF_FFFF, 0x7F80_0000
#: float32's exponent bias less float16's, in float32's exponent field.
_BIAS_DIFFERENCE = (127 - 15) << 23


class ConvertedType(ir.Type):  # type: ignore[misc]
    """The pointee of a pointer to `storage` elements that are loaded and stored as `element`."""

    def __init__(self, storage: str, element: Any) -> None:
        self.storage, self.raw, self.element = storage, _STORAGE_TYPES[storage], element

    def _to_string(self) -> str:
        return str(self.raw)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConvertedType) and self.storage == other.storage

    def __hash__(self) -> int:
        return hash(self.storage)


def get_element_type(pointer: Any) -> Any:
    """The type that the kernel computes in."""
    pointee = pointer.type.pointee
    return pointee.element if isinstance(pointee, ConvertedType) else pointee


def get_storage_type(pointer: Any) -> Any:
    """The type in memory."""
    pointee = pointer.type.pointee
    return pointee.raw if isinstance(pointee, ConvertedType) else pointee


def get_bit_width(scalar: Any) -> int:
    return int(getattr(scalar, "width", 32 if scalar == _FLOAT32 else 64))


def get_item_size(storage: str) -> int:
    return get_bit_width(_STORAGE_TYPES[storage]) // 8


def call_intrinsic(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call the LLVM intrinsic or C function `name`, whose result has the type `result`."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def splat(builder: Any, value: Any, count: int) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, count)(None), value, INT32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(INT32, count)(None))


def load_scalar(builder: Any, pointer: Any) -> Any:
    if not isinstance(pointer.type.pointee, ConvertedType):
        return builder.load(pointer)
    raw = builder.load(builder.bitcast(pointer, get_storage_type(pointer).as_pointer()))
    return builder.extract_element(decode(builder, pointer, splat(builder, raw, 1)), INT32(0))


def store_scalar(builder: Any, pointer: Any, value: Any) -> None:
    if isinstance(pointer.type.pointee, ConvertedType):
        raw = encode(builder, pointer, splat(builder, value, 1))
        value = builder.extract_element(raw, INT32(0))
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()))


def decode(builder: Any, pointer: Any, raw: Any) -> Any:
    """Convert a vector from the storage type of `pointer` to its compute type."""
    pointee = pointer.type.pointee
    if not isinstance(pointee, ConvertedType):
        return raw
    if "int" in pointee.storage:
        extend = builder.zext if pointee.storage.startswith("u") else builder.sext
        integers = extend(raw, _like(raw, INT32)) if pointee.raw.width < 32 else raw
        return builder.sitofp(integers, _like(raw, pointee.element))
    if pointee.storage == "bfloat16":
        bits = builder.zext(raw, _like(raw, INT32))
        raw = builder.bitcast(builder.shl(bits, _fill(bits, 16)), _like(raw, _FLOAT32))
    elif pointee.storage == "float16" and _has_float16_conversion():
        raw = builder.fpext(builder.bitcast(raw, _like(raw, ir.HalfType())), _like(raw, _FLOAT32))
    elif pointee.storage == "float16":
        raw = decode_float16(builder, raw)
    return _cast_float(builder, raw, pointee.element)


def encode(builder: Any, pointer: Any, vector: Any) -> Any:
    """Convert a vector from the compute type of `pointer` to its storage type."""
    pointee = pointer.type.pointee
    if not isinstance(pointee, ConvertedType):
        return vector
    if pointee.storage in ACTIVATIONS:
        return emit_activation(builder, pointee.storage, vector)
    raw_type = _like(vector, pointee.raw)
    if pointee.storage in ("int32", "int64"):
        return _round_to_wide_integers(builder, vector, pointee.raw)
    if "int" in pointee.storage:
        return builder.trunc(_round_to_narrow_integers(builder, vector, pointee.storage), raw_type)
    if pointee.storage in ("float32", "float64"):
        return _cast_float(builder, vector, pointee.raw)
    vector = _cast_float(builder, vector, _FLOAT32)
    if pointee.storage == "bfloat16":
        rounded = _shift_rounding(builder, builder.bitcast(vector, _like(vector, INT32)), 16)
        is_nan = builder.fcmp_unordered("uno", vector, vector)
        return builder.trunc(builder.select(is_nan, _fill(rounded, 0x7FC0), rounded), raw_type)
    if _has_float16_conversion():
        return builder.bitcast(builder.fptrunc(vector, _like(vector, ir.HalfType())), raw_type)
    return encode_float16(builder, vector)


def decode_float16(builder: Any, raw: Any) -> Any:
    """float16 bits to float32, in integer arithmetic."""
    bits, floats = builder.zext(raw, _like(raw, INT32)), _like(raw, _FLOAT32)
    magnitude = builder.and_(bits, _fill(bits, 0x7FFF))
    is_finite = builder.icmp_signed("<", magnitude, _fill(bits, 0x7C00))
    bias = builder.select(is_finite, *(_fill(bits, n * _BIAS_DIFFERENCE) for n in (1, 2)))
    normal = builder.add(builder.shl(magnitude, _fill(bits, 13)), bias)
    scaled = builder.sitofp(magnitude, floats)
    subnormal = builder.bitcast(builder.fmul(scaled, _fill(scaled, 2.0**-24)), bits.type)
    is_subnormal = builder.icmp_signed("<", magnitude, _fill(bits, 0x400))
    sign = builder.shl(builder.xor(bits, magnitude), _fill(bits, 16))
    return builder.bitcast(
        builder.or_(builder.select(is_subnormal, subnormal, normal), sign), floats
    )


def encode_float16(builder: Any, vector: Any) -> Any:
    """float32 to float16 bits, in integer arithmetic."""
    bits = builder.bitcast(vector, _like(vector, INT32))
    magnitude = builder.and_(bits, _fill(bits, _MAGNITUDE_MASK))
    result = _shift_rounding(builder, builder.sub(magnitude, _fill(bits, _BIAS_DIFFERENCE)), 13)
    # The last bit of 0.5 has the value of float16's smallest subnormal.
    shifted = builder.fadd(builder.bitcast(magnitude, vector.type), _fill(vector, 0.5))
    subnormal = builder.sub(builder.bitcast(shifted, bits.type), _fill(bits, 126 << 23))
    for comparison, limit, value in (
        ("<", (127 - 14) << 23, subnormal),
        (">=", (127 + 16) << 23, _fill(bits, 0x7C00)),
        (">", _INFINITY_BITS, _fill(bits, 0x7E00)),
    ):
        applies = builder.icmp_signed(comparison, magnitude, _fill(bits, limit))
        result = builder.select(applies, value, result)
    sign = builder.lshr(builder.xor(bits, magnitude), _fill(bits, 16))
    return builder.trunc(builder.or_(result, sign), _like(vector, ir.IntType(16)))


def _has_float16_conversion() -> bool:
    """Without the instructions LLVM calls a compiler runtime, which the process may not have."""
    target = get_target()
    return target.is_arm or (get_vector_bits() > 128 and "+f16c" in target.features)


def _like(vector: Any, element: Any) -> Any:
    return ir.VectorType(element, vector.type.count)


def _fill(vector: Any, value: float) -> Any:
    return vector.type([value] * vector.type.count)


def _cast_float(builder: Any, vector: Any, element: Any) -> Any:
    if vector.type.element == element:
        return vector
    cast = builder.fptrunc if element == _FLOAT32 else builder.fpext
    return cast(vector, _like(vector, element))


def _shift_rounding(builder: Any, bits: Any, shift: int) -> Any:
    """`bits / 2**shift`, rounded half to even."""
    is_odd = builder.and_(builder.lshr(bits, _fill(bits, shift)), _fill(bits, 1))
    increment = builder.add(is_odd, _fill(bits, 2 ** (shift - 1) - 1))
    return builder.lshr(builder.add(bits, increment), _fill(bits, shift))


def _round_to_wide_integers(builder: Any, vector: Any, integer: Any) -> Any:
    name = f"llvm.rint.v{vector.type.count}{vector.type.element.intrinsic_name}"
    rounded = call_intrinsic(builder, name, vector.type, vector)
    result, limit = builder.fptosi(rounded, _like(vector, integer)), 2 ** (integer.width - 1)
    is_too_large = builder.fcmp_ordered(">=", rounded, _fill(vector, float(limit)))
    is_too_small = builder.fcmp_unordered("<", rounded, _fill(vector, float(-limit)))
    result = builder.select(is_too_large, _fill(result, limit - 1), result)
    return builder.select(is_too_small, _fill(result, -limit), result)


def _round_to_narrow_integers(builder: Any, vector: Any, storage: str) -> Any:
    """Integers of the vector's width whose low bits are the nearest `storage` values."""
    limits = np.iinfo(storage)
    for comparison, limit in ((">", limits.min), ("<", limits.max)):
        bound = _fill(vector, float(limit))
        vector = builder.select(builder.fcmp_ordered(comparison, vector, bound), vector, bound)
    # After adding 1.5 * 2**mantissa_bits, the mantissa's last bit has the value 1.
    width = get_bit_width(vector.type.element)
    shifted = builder.fadd(vector, _fill(vector, 1.5 * 2.0 ** (23 if width == 32 else 52)))
    return builder.bitcast(shifted, _like(vector, ir.IntType(width)))
