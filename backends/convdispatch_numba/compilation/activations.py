"""LLVM IR for each `Problem.activation`, on float32 vectors. NaN gives NaN.

To the compiler an activation is a storage dtype of the result: float32, converted as it is stored.
"""

from collections.abc import Callable, Sequence
from math import factorial, log, sqrt
from typing import Any

from llvmlite import ir

#: Adding it rounds a float32 to an integer, which the low bits then hold with the exponent's bias.
_ROUNDING_OFFSET = 1.5 * 2**23 + 127
#: log(2) with few enough bits that its product with any exponent is exact.
_LOG_2_HIGH = 355 / 512
#: Abramowitz and Stegun 7.1.26, to 1.5e-7: erfc(z) = exp(-z**2) * P(1 / (1 + scale * z)).
_ERFC_SCALE = 0.3275911
_ERFC_COEFFICIENTS = 0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429


class _Vector:
    """An LLVM vector whose arithmetic operators emit instructions."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def fill(self, operand: "_Vector | float") -> "_Vector":
        if isinstance(operand, _Vector):
            return operand
        vector_type = self.value.type
        return _Vector(self.builder, vector_type([float(operand)] * vector_type.count))

    def _emit(self, opcode: str, other: "_Vector | float") -> "_Vector":
        emit = getattr(self.builder, opcode)
        return _Vector(self.builder, emit(self.value, self.fill(other).value, flags=("contract",)))

    def __add__(self, other: "_Vector | float") -> "_Vector":
        return self._emit("fadd", other)

    def __mul__(self, other: "_Vector | float") -> "_Vector":
        return self._emit("fmul", other)

    def __truediv__(self, other: "_Vector | float") -> "_Vector":
        return self._emit("fdiv", other)

    def select(
        self, comparison: str, bound: float, then: "_Vector | float", otherwise: "_Vector"
    ) -> "_Vector":
        """`then` in the lanes that compare so with `bound`; NaN takes `otherwise`."""
        condition = self.builder.fcmp_ordered(comparison, self.value, self.fill(bound).value)
        chosen = self.builder.select(condition, self.fill(then).value, otherwise.value)
        return _Vector(self.builder, chosen)

    def clamp(self, lower: float, upper: float) -> "_Vector":
        raised = self.select("<", lower, lower, self)
        return raised.select(">", upper, upper, raised)


def _emit_polynomial(x: _Vector, coefficients: Sequence[float]) -> _Vector:
    result = x.fill(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _emit_exp(x: _Vector) -> _Vector:
    """2**n * exp(remainder). It is infinite from 88.4 on, and at least exp(-87)."""
    x, builder = x.clamp(-87, 89), x.builder
    shifted = x * (1 / log(2)) + _ROUNDING_OFFSET
    exponent = shifted + -_ROUNDING_OFFSET
    remainder = exponent * (_LOG_2_HIGH - log(2)) + (exponent * -_LOG_2_HIGH + x)
    integers = ir.VectorType(ir.IntType(32), x.value.type.count)
    bits = builder.shl(builder.bitcast(shifted.value, integers), integers([23] * integers.count))
    power = _Vector(builder, builder.bitcast(bits, x.value.type))
    return _emit_polynomial(remainder, [1 / factorial(n) for n in range(7)]) * power


def _emit_hardsigmoid(x: _Vector) -> _Vector:
    return (x + 3).clamp(0, 6) * (1 / 6)


def _emit_gelu(x: _Vector) -> _Vector:
    magnitude = x.select("<", 0, x * -1, x)
    argument = x.fill(1) / (magnitude * (_ERFC_SCALE / sqrt(2)) + 1)
    tail = _emit_polynomial(argument, [c / 2 for c in _ERFC_COEFFICIENTS]) * _emit_exp(x * x * -0.5)
    return x * x.select("<", 0, tail, tail * -1 + 1)


ACTIVATIONS: dict[str, Callable[[_Vector], _Vector]] = {
    "relu": lambda x: x.select("<", 0, 0, x),
    "relu6": lambda x: x.clamp(0, 6),
    "hardsigmoid": _emit_hardsigmoid,
    "hardswish": lambda x: x * _emit_hardsigmoid(x),
    "sigmoid": lambda x: x.fill(1) / (_emit_exp(x * -1) + 1),
    "silu": lambda x: x / (_emit_exp(x * -1) + 1),
    "gelu": _emit_gelu,
}


def emit_activation(builder: Any, name: str, vector: Any) -> Any:
    return ACTIVATIONS[name](_Vector(builder, vector)).value
