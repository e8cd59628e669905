"""The derivative rule that the automatic differentiation adapters share.

A convolution `f` and its two gradients are the partial derivatives, for `grad`, `x` and `w`, of one
scalar: the real part of `vdot(grad, f(x, w))`. Weighting any of the three by a cotangent gives that
scalar again, with the cotangent in the place of the result. So the gradients of each are the other
two, to any order. For complex numbers these are adjoints, as in PyTorch.

A pooling is linear in its first array once the argmax indices are fixed, and they are locally
constant in `x`. So its gradient is its adjoint, which is another pooling operation.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

type Source = Literal["a", "b", "cotangent"]


class Gradient(NamedTuple):
    """The call that gives one operand's gradient, with the options of the differentiated call.

    Attributes:
        function: A key of `FUNCTIONS`. If it has a shape argument, that is the operand's shape.
        a: Its first array: the cotangent, or an array of the differentiated call.
        b: Its second array, if it has one.
    """

    function: str
    a: Source
    b: Source | None


#: For each function, the gradients for its two arrays; None where that is zero or there is none.
GRADIENTS: dict[str, tuple[Gradient, Gradient | None]] = {
    "max_pool": (Gradient("max_pool_grad", "cotangent", "a"), None),
    "max_pool_grad": (Gradient("max_pool_gather", "cotangent", "b"), None),
    "max_pool_gather": (Gradient("max_pool_grad", "cotangent", "b"), None),
    "avg_pool": (Gradient("avg_pool_grad", "cotangent", None), None),
    "avg_pool_grad": (Gradient("avg_pool", "cotangent", None), None),
}
for _forward in ("conv", "conv_transpose"):
    _input, _kernel = f"{_forward}_input_grad", f"{_forward}_kernel_grad"
    GRADIENTS[_forward] = Gradient(_input, "cotangent", "b"), Gradient(_kernel, "cotangent", "a")
    GRADIENTS[_input] = Gradient(_forward, "cotangent", "b"), Gradient(_kernel, "a", "cotangent")
    GRADIENTS[_kernel] = Gradient(_forward, "b", "cotangent"), Gradient(_input, "a", "cotangent")
