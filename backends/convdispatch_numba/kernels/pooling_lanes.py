"""SIMD primitives for pooling: NaN-aware comparisons, selects and horizontal reductions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from .simd import (
    INT32,
    returns_int,
    returns_same,
    shuffle_lanes,
    splat,
)


@returns_same
def divide_lanes(builder: Any, lhs: Any, rhs: Any) -> Any:
    return builder.fdiv(lhs, rhs)


def _build_max(builder: Any, best: Any, value: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", value, best), value, best)


@returns_same
def max_ignoring_nan(builder: Any, best: Any, value: Any) -> Any:
    """The maximum in each lane, or `best` where `value` is NaN. It is one instruction."""
    return _build_max(builder, best, value)


def _reduce_lanes(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    count = vector.type.count
    for bit in (1 << power for power in range(count.bit_length() - 1)):
        partners = [lane ^ bit for lane in range(count)]
        vector = combine(vector, shuffle_lanes(builder, vector, vector, partners))
    return vector


@returns_same
def reduce_sum(builder: Any, vector: Any) -> Any:
    """The sum of all lanes, in every lane."""
    return _reduce_lanes(builder, vector, builder.fadd)


@returns_same
def reduce_max(builder: Any, vector: Any) -> Any:
    """The maximum of all lanes, in every lane, if none is NaN."""
    return _reduce_lanes(builder, vector, partial(_build_max, builder))


@returns_int
def find_argmax_lane(builder: Any, value: Any, best: Any) -> Any:
    """The first lane where `value` is NaN or at least `best`; the number of lanes if none is."""
    is_nan = builder.fcmp_unordered("uno", value, value)
    is_argmax = builder.or_(builder.fcmp_ordered(">=", value, best), is_nan)
    bits = builder.bitcast(is_argmax, ir.IntType(value.type.count))
    bits = builder.or_(builder.zext(bits, ir.IntType(64)), ir.IntType(64)(1 << value.type.count))
    return builder.cttz(bits, ir.IntType(1)(1))


@returns_same
def select_first(builder: Any, then: Any, otherwise: Any, count: Any) -> Any:
    """`then` in the first `count` lanes."""
    indices = ir.VectorType(INT32, then.type.count)(list(range(then.type.count)))
    limit = splat(builder, builder.trunc(count, INT32), then.type.count)
    return builder.select(builder.icmp_signed("<", indices, limit), then, otherwise)


@returns_same
def select_if_nan(builder: Any, value: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_unordered("uno", value, value), then, otherwise)


@returns_same
def select_if_equal(builder: Any, lhs: Any, rhs: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("==", lhs, rhs), then, otherwise)


@returns_int
def load_bits(builder: Any, pointer: Any) -> Any:
    """The bits of `pointer[0]` as an integer. Selects move them unchanged, like any value."""
    value = builder.load(pointer)
    width = 32 if value.type == ir.FloatType() else 64
    return builder.zext(builder.bitcast(value, ir.IntType(width)), ir.IntType(64))
