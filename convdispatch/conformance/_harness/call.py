"""One call of a public function, described well enough to repeat it and to check its result."""

from __future__ import annotations

from dataclasses import MISSING, dataclass, field, fields
from functools import cached_property, lru_cache
from math import prod
from typing import Any

import numpy as np

import convdispatch as cd

from .. import oracle
from .._reference.layer import Array, Layer, Shape, make_transposed_layer
from .arrays import FILLS, LAYOUTS, copy_to_form, draw_normal, get_poison, require_guards_intact
from .case import Case, Error, Target, require
from .compare import Expected

OPERATIONS = ("conv", "conv_input_grad", "conv_kernel_grad")
TRANSPOSED = ("conv_transpose", "conv_transpose_input_grad", "conv_transpose_kernel_grad")


@dataclass(frozen=True, eq=False, repr=False)
class Call:
    """A call on seeded operands. Calling it with a `Target` checks it against the oracle.

    >>> call = Call("conv_input_grad", x=(1, 2, 9), w=(4, 2, 3), options={"stride": 2})
    >>> [operand.shape for operand in call.operands()[:2]]
    [(1, 4, 4), (4, 2, 3)]

    Attributes:
        function: The name of `conv`, `conv_transpose` or a gradient of either.
        x: The shape of that `conv`'s or `conv_transpose`'s input.
        w: The shape of its kernel.
        options: Keyword arguments.
        dtype: One for all operands, or one each for the first, the second and the bias.
        data: The values of the first two operands. "masking" is a gradient that is zero
            wherever a window holds a no-data value.
        forms: The memory layouts of the first two operands; a kernel can also be "prepared".
        bias: The shape of the bias, if any.
        out: The memory layout of `out=`, if it is passed. It is poisoned first.
        seed: For the values.
    """

    function: str
    x: Shape
    w: Shape
    options: dict[str, Any] = field(default_factory=dict)
    dtype: str | tuple[str, ...] = "float32"
    data: tuple[str, str] = ("normal", "normal")
    forms: tuple[str, str] = ("plain", "plain")
    bias: Shape | None = None
    out: str | None = "plain"
    seed: int = 0

    def __repr__(self) -> str:
        values = ((item, getattr(self, item.name)) for item in fields(self))
        arguments = [
            f"{item.name}={value!r}"
            for item, value in values
            if value != ({} if item.default is MISSING else item.default)
        ]
        return f"Call({', '.join(arguments)})"

    def __call__(self, target: Target) -> Error | None:
        a, b, bias = self.operands()
        before = [np.asarray(operand).tobytes() for operand in (a, b, bias)]
        out = self._allocate_poisoned_out()
        second = cd.prepare(b) if self.forms[1] == "prepared" else b
        third = bias if self._shape_argument is None else self._shape_argument
        with np.errstate(all="ignore"):
            function = getattr(cd, self.function)
            result = target(function, a, second, third, **self._get_keywords(), out=out)

        require(isinstance(result, np.ndarray), f"the result is a {type(result).__name__}")
        require(out is None or result is out, "the result is not the array passed as out=")
        after = [np.asarray(operand).tobytes() for operand in (a, b, bias)]
        require(before == after, "an input was changed")
        if self.out == "plain":
            require_guards_intact(result)
        standard_normal = (
            self.data == ("normal", "normal")
            and "broadcast" not in self.forms
            and all(np.asarray(operand).dtype.kind in "fc" for operand in (a, b))
        )
        return _compute_expected(self).check(np.asarray(result), standard_normal)

    def operands(self) -> tuple[Any, Any, Array | None]:
        """Fresh copies of the function's first two arguments, and of the bias."""
        a, b, bias = _draw_operands(self)
        kernel_form = "plain" if self.forms[1] == "prepared" else self.forms[1]
        bias = None if bias is None else bias.copy()
        return copy_to_form(a, self.forms[0]), copy_to_form(b, kernel_form), bias

    def to_case(self, feature: str, name: str) -> Case:
        layer = self.layer
        work = prod(layer.y_shape) * layer.group_inputs * prod(layer.kernel_size)
        return Case(feature, f"{name}/{self.function}", self, "large" if work > 1e6 else "small")

    @cached_property
    def layer(self) -> Layer:
        make = make_transposed_layer if self.function in TRANSPOSED else Layer
        return make(self.x, self.w, **self.options)

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        """The shapes of the first two arguments and of the result."""
        y = self.layer.x_shape if self.function in TRANSPOSED else self.layer.y_shape
        if self.function.endswith("kernel_grad"):
            return y, self.x, (self.layer.batch if self.layer.per_sample else ()) + self.w
        return (y, self.w, self.x) if self.function.endswith("input_grad") else (self.x, self.w, y)

    @property
    def _shape_argument(self) -> Shape | None:
        if self.function.endswith("kernel_grad"):
            return self.w
        return self.x if self.function.endswith("input_grad") else None

    def _get_keywords(self) -> dict[str, Any]:
        """The options, less those that a gradient reads from the shape of `grad`."""
        implied = ("output_size", "output_padding") if self._shape_argument else ()
        return {name: value for name, value in self.options.items() if name not in implied}

    def _get_result_dtype(self) -> np.dtype[Any]:
        operands = [np.asarray(operand) for operand in self.operands() if operand is not None]
        dtype = np.result_type(*operands)
        if any(operand.dtype.kind in "fc" for operand in operands):
            return dtype
        return np.dtype(np.float64 if self.layer.sharing == "interpolated" else np.int64)

    def _allocate_poisoned_out(self) -> Array | None:
        if self.out is None:
            return None
        out = LAYOUTS[self.out](self.shapes[2], self._get_result_dtype())
        out[...] = get_poison(out.dtype)
        return out


# The suite runs one case on every target before the next, so one cached call is enough.
@lru_cache(maxsize=1)
def _draw_operands(call: Call) -> tuple[Array, Array, Array | None]:
    rng = np.random.default_rng(call.seed)
    dtypes = (call.dtype,) * 3 if isinstance(call.dtype, str) else call.dtype
    a, b = (draw_normal(rng, call.shapes[i], dtypes[i]) for i in (0, 1))
    b = FILLS[call.data[1]](rng, b)
    if call.data[0] == "masking":
        options = {**call.options, "per_sample": False}
        a[oracle.conv(1.0 * (abs(b) > 1e20), np.ones(call.w), **options) > 0] = 0
    else:
        a = FILLS[call.data[0]](rng, a)
    # Broadcasting would carry the poison into connected weights.
    has_own_weights = not call.function.endswith("kernel_grad") and call.forms[1] != "broadcast"
    if call.layer.connections is not None and has_own_weights:
        b[_find_unconnected(call.layer)] = get_poison(b.dtype)
    return a, b, None if call.bias is None else draw_normal(rng, call.bias, dtypes[-1])


@lru_cache(maxsize=1)
def _compute_expected(call: Call) -> Expected:
    a, b, bias = call.operands()
    terms = oracle.make_sum(call.function, a, b, call._shape_argument or (), **call._get_keywords())
    return Expected(terms, bias, call._get_result_dtype())


def _find_unconnected(layer: Layer) -> Array:
    """A mask of the kernel entries that `connections` says to ignore."""
    mask = np.ones(layer.w_shape, bool)
    for o in range(layer.w_shape[0]):
        layer.flatten_kernel(mask)[:, o, [index for index, _ in layer.get_connections(o)]] = False
    return mask
