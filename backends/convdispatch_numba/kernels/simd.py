"""Explicit SIMD for kernels: a vector type, bare pointers, and primitives that emit LLVM IR.

A pointer supports `p[i]` and `p + n`, with no bounds checks and no reference counts. A vector
supports `+`, `-` and `*`, with another vector or a number; the compiler fuses `a * b + c`. Loads
and stores convert between an operand's storage dtype and the compute dtype.

A primitive is a function `emit(builder, *llvm_values)` with a `returns_*` decorator. Kernels call
it without `builder`, and its integer arguments arrive as int64. Other primitives call it as it is.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir as ir

from convdispatch.backend import get_vector_bits

from ..compilation.conversions import INT32 as INT32
from ..compilation.conversions import call_intrinsic as call_intrinsic
from ..compilation.conversions import (
    decode,
    encode,
    get_bit_width,
    get_element_type,
    get_storage_type,
    load_scalar,
)
from ..compilation.conversions import splat as splat

#: A pointer to an operand's or scratch's values.
type Values = Any
#: A pointer to int64s. `len` reads the int64 before them.
type Table = Any
type Vector = Any

INT64 = ir.IntType(64)


def _declare_result(result_kind: str) -> Callable[[Callable[..., Any]], Any]:
    def decorate(emit: Callable[..., Any]) -> Any:
        vars(emit)["result_kind"] = result_kind
        return emit

    return decorate


returns_none = _declare_result("none")
returns_bool = _declare_result("bool")
returns_int = _declare_result("int")
returns_table = _declare_result("table")
#: A scalar, or a vector, of the first argument's compute dtype.
returns_number = _declare_result("number")
returns_vector = _declare_result("vector")
#: One value, or a tuple of two, of the first argument's type.
returns_same = _declare_result("same")
returns_pair = _declare_result("pair")


def _get_vector_type(pointer: Any) -> Any:
    element = get_element_type(pointer)
    return ir.VectorType(element, get_vector_bits() // get_bit_width(element))


def _cast_to_vector_pointer(builder: Any, pointer: Any) -> Any:
    """`pointer` as a pointer to one vector's values, in their storage type."""
    stored = ir.VectorType(get_storage_type(pointer), _get_vector_type(pointer).count)
    return builder.bitcast(pointer, stored.as_pointer())


def shuffle_lanes(builder: Any, lhs: Any, rhs: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(lhs, rhs, ir.VectorType(INT32, len(lanes))(lanes))


def _cast_to_ints(builder: Any, vector: Any) -> Any:
    integer = ir.IntType(get_bit_width(vector.type.element))
    return builder.bitcast(vector, ir.VectorType(integer, vector.type.count))


def build_masked_access(builder: Any, pointer: Any, count: Any) -> tuple[str, Any, Any]:
    """The name suffix, address and mask of a masked load or store of the first `count` lanes."""
    address = _cast_to_vector_pointer(builder, pointer)
    vector = address.type.pointee
    indices = ir.VectorType(INT32, vector.count)(list(range(vector.count)))
    limit = splat(builder, builder.trunc(count, INT32), vector.count)
    suffix = f"v{vector.count}{vector.element.intrinsic_name}.p0"
    return suffix, address, builder.icmp_signed("<", indices, limit)


@returns_int
def get_lane_count(builder: Any, pointer: Any) -> Any:
    """The number of the pointer's values in a vector: a constant."""
    return INT64(_get_vector_type(pointer).count)


@returns_int
def get_address(builder: Any, pointer: Any) -> Any:
    return builder.ptrtoint(pointer, INT64)


@returns_table
def cast_to_table(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, INT64.as_pointer())


@returns_vector
def load(builder: Any, pointer: Any) -> Any:
    return decode(
        builder, pointer, builder.load(_cast_to_vector_pointer(builder, pointer), align=1)
    )


@returns_none
def store(builder: Any, pointer: Any, vector: Any) -> None:
    address = _cast_to_vector_pointer(builder, pointer)
    builder.store(encode(builder, pointer, vector), address, align=1)


@returns_vector
def load_first(builder: Any, pointer: Any, count: Any) -> Any:
    """The first `count` lanes, and zeros. Memory past them is not accessed."""
    suffix, address, mask = build_masked_access(builder, pointer, count)
    vector = address.type.pointee
    # NEON and SSE have no masked loads, and AVX2 has none for 8-bit and 16-bit elements.
    if get_vector_bits() >= (256 if get_bit_width(vector.element) > 16 else 512):
        arguments = address, INT32(1), mask, vector(None)
        raw = call_intrinsic(builder, f"llvm.masked.load.{suffix}", vector, *arguments)
    else:
        raw = _select_lazily(
            builder,
            builder.icmp_signed(">=", count, INT64(vector.count)),
            lambda: builder.load(address, align=1),
            lambda: _load_by_halves(builder, pointer, vector, count),
        )
    return decode(builder, pointer, raw)


def _load_by_halves(builder: Any, pointer: Any, vector: Any, count: Any) -> Any:
    """Unmasked loads of 1, 2, 4 and so on lanes, for each bit of `count`, last lanes first."""
    count = builder.select(builder.icmp_signed(">", count, INT64(0)), count, INT64(0))

    def extend(tail: Any) -> Any:
        size, lanes = tail.type.count, list(range(2 * tail.type.count))
        start = builder.gep(pointer, [builder.and_(count, INT64(-2 * size))])
        address = builder.bitcast(start, tail.type.as_pointer())
        return _select_lazily(
            builder,
            builder.icmp_signed("!=", builder.and_(count, INT64(size)), INT64(0)),
            lambda: shuffle_lanes(builder, builder.load(address, align=1), tail, lanes),
            lambda: shuffle_lanes(builder, tail, tail.type(None), lanes),
        )

    result = ir.VectorType(vector.element, 1)(None)
    while result.type.count < vector.count:
        result = extend(result)
    return result


def _select_lazily(builder: Any, condition: Any, *emitters: Callable[[], Any]) -> Any:
    """The value of the first emitter if `condition` holds, else the second's; only one runs."""
    incoming = []
    with builder.if_else(condition) as branches:
        for branch, emit in zip(branches, emitters, strict=True):
            with branch:
                incoming.append((emit(), builder.block))
    result = builder.phi(incoming[0][0].type)
    for value, block in incoming:
        result.add_incoming(value, block)
    return result


@returns_none
def store_first(builder: Any, pointer: Any, vector: Any, count: Any) -> None:
    """Store the first `count` lanes. Memory past them is not accessed."""
    suffix, address, mask = build_masked_access(builder, pointer, count)
    vector = encode(builder, pointer, vector)
    if get_vector_bits() == 512:
        arguments = vector, address, INT32(1), mask
        call_intrinsic(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), *arguments)
        return
    # Without AVX-512, a masked store is missing or, on AMD's processors, very slow.
    is_whole = builder.icmp_signed(">=", count, count.type(vector.type.count))
    with builder.if_else(is_whole, likely=True) as (whole, part):
        with whole:
            builder.store(vector, address, align=1)
        with part:
            _store_by_halves(builder, pointer, vector, count)


def _store_by_halves(builder: Any, pointer: Any, vector: Any, count: Any) -> None:
    """An unmasked store of half a vector, a quarter and so on, for each bit of `count`."""
    while half := vector.type.count // 2:
        low, high = (
            shuffle_lanes(builder, vector, vector, [*range(i, i + half)]) for i in (0, half)
        )
        is_taken = builder.icmp_signed(">=", count, count.type(half))
        with builder.if_then(is_taken):
            builder.store(low, builder.bitcast(pointer, low.type.as_pointer()), align=1)
        stored = builder.select(is_taken, count.type(half), count.type(0))
        pointer, count = builder.gep(pointer, [stored]), builder.sub(count, stored)
        vector = builder.select(is_taken, high, low)


@returns_vector
def broadcast(builder: Any, pointer: Any) -> Any:
    """`pointer[0]` in every lane."""
    return splat(builder, load_scalar(builder, pointer), _get_vector_type(pointer).count)


@returns_vector
def zeros(builder: Any, pointer: Any) -> Any:
    """A zero vector of the pointer's compute dtype."""
    return _get_vector_type(pointer)(None)


@returns_none
def prefetch(builder: Any, pointer: Any) -> None:
    """Prefetch an address, valid or not, into the second-level cache."""
    address = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    call_intrinsic(
        builder, "llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(2), INT32(1)
    )


@returns_none
def transpose(builder: Any, block: Any) -> None:
    """Transpose, in place, a square block of as many vectors as one has lanes."""
    first = _cast_to_vector_pointer(builder, block)
    count = first.type.pointee.count
    addresses = [builder.gep(first, [INT32(i)]) for i in range(count)]
    rows = [builder.load(address) for address in addresses]
    for bit in (1 << power for power in range(count.bit_length() - 1)):
        # Swap this bit between each value's row index and its lane index.
        low = [count + lane - bit if lane & bit else lane for lane in range(count)]
        for i in (i for i in range(count) if not i & bit):
            pair = rows[i], rows[i + bit]
            rows[i] = shuffle_lanes(builder, *pair, low)
            rows[i + bit] = shuffle_lanes(builder, *pair, [lane + bit for lane in low])
    for row, address in zip(rows, addresses, strict=True):
        builder.store(row, address)


@returns_same
def magnitude(builder: Any, vector: Any) -> Any:
    """Absolute values. As integers their bits are ordered alike, with NaN above infinity."""
    bits = _cast_to_ints(builder, vector)
    mask = bits.type([2 ** (bits.type.element.width - 1) - 1] * bits.type.count)
    return builder.bitcast(builder.and_(bits, mask), vector.type)


@returns_same
def max_abs(builder: Any, lhs: Any, rhs: Any) -> Any:
    """The larger of two magnitudes in each lane; NaN if either is."""
    a, b = _cast_to_ints(builder, lhs), _cast_to_ints(builder, rhs)
    return builder.bitcast(builder.select(builder.icmp_signed(">", a, b), a, b), lhs.type)


@returns_bool
def any_greater(builder: Any, lhs: Any, rhs: Any) -> Any:
    """Whether the magnitude `lhs` exceeds `rhs` in any lane."""
    is_above = builder.icmp_signed(">", _cast_to_ints(builder, lhs), _cast_to_ints(builder, rhs))
    mask = builder.bitcast(is_above, ir.IntType(lhs.type.count))
    return builder.icmp_unsigned("!=", mask, mask.type(0))


@_declare_result("stack")
def stack_alloc(builder: Any, like: Any, count: int) -> Any:
    """Stack space for a constant `count` of vectors of a pointer's compute dtype (or of int64s).

    It becomes registers if every loop over it has constant bounds.
    """
    element = get_element_type(like)
    with builder.goto_entry_block():
        item = element if element == INT64 else _get_vector_type(like)
        space = builder.alloca(ir.ArrayType(item, count))
    return builder.bitcast(space, element.as_pointer())
