"""The class behind `conv_operator`, in a module of its own because it imports SciPy."""

from __future__ import annotations

from functools import partial
from math import prod
from pkgutil import resolve_name
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from .._core.operands import as_array, check_no_metadata
from .._core.problem import Array, ArrayLike, Shape
from .._dispatch.preference import BackendChoice
from .._frontend.call import run_call
from .._frontend.functions import CallArguments, ResolvedCall
from .._frontend.options import Options
from .._frontend.prepared_kernel import PreparedKernel


def _check_operand(x: ArrayLike) -> None:
    check_no_metadata("x", x)
    if hasattr(x, "__array__"):  # Other operators, sparse matrices and scalars are not converted.
        as_array("x", x)


class _CheckedOperator(LinearOperator):  # type: ignore[misc]
    """An operator that refuses the masks and units which SciPy's conversions would drop."""

    def dot(self, x: ArrayLike) -> Any:
        _check_operand(x)
        return super().dot(x)

    def rdot(self, x: ArrayLike) -> Any:
        _check_operand(x)
        return super().rdot(x)

    def _shared_matvec(self, x: ArrayLike, adjoint: bool = False) -> Any:
        _check_operand(x)
        return super()._shared_matvec(x, adjoint)

    def _shared_matmat(self, x: ArrayLike, adjoint: bool = False) -> Any:
        _check_operand(x)
        return super()._shared_matmat(x, adjoint)

    def _rmatvec(self, vectors: Array) -> Any:
        return self._rmatmat(np.asarray(vectors)[..., None])[..., 0]

    def _adjoint(self) -> LinearOperator:
        return _DerivedOperator(super()._adjoint())

    def _transpose(self) -> LinearOperator:
        return _DerivedOperator(super()._transpose())


class _DerivedOperator(_CheckedOperator):
    """An adjoint or a transpose, with the same checks."""

    def __init__(self, inner: LinearOperator) -> None:
        super().__init__(inner.dtype, inner.shape)
        self._inner = inner

    def _matmat(self, columns: Array) -> Any:
        return self._inner.matmat(columns)

    def _rmatmat(self, columns: Array) -> Any:
        return self._inner.rmatmat(columns)


class ConvOperator(_CheckedOperator):
    """A convolution of flattened arrays. All columns of a stack of matrices run as one batch.

    Pickles of format version 1 hold its attributes by name.
    """

    def __init__(
        self,
        w: PreparedKernel,
        resolved: ResolvedCall,
        options: Options,
        backend: BackendChoice,
        algorithm: str | None,
        is_bare: bool,
    ) -> None:
        problem = resolved.problem
        super().__init__(w.dtype, (prod(problem.y_shape), prod(problem.x_shape)))
        self.input_shape = problem.x_shape[(not resolved.is_batched) + is_bare :]
        self.output_shape = resolved.result_shape[is_bare:]
        self._w, self._problem = w, problem
        self._arguments = options, None, backend, algorithm

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a call of the public function, which names no private module."""
        options, _, backend, algorithm = self._arguments
        keywords = options._asdict() | {"backend": backend, "algorithm": algorithm}
        for name in ("per_sample", "output_size", "output_padding", "dtype"):
            del keywords[name]
        keywords["connections"] = options.connections and options.connections.as_argument()
        rebuild = partial(resolve_name("convdispatch:conv_operator"), **keywords)
        is_bare = len(self.input_shape) == len(self._problem.axes)
        channel_axes = 0, 1 + len(self.input_shape) * (options.sharing.lower() == "local")
        return rebuild, (
            self._w.array.squeeze(channel_axes) if is_bare else self._w,
            self.input_shape,
        )

    def _matmat(self, columns: Array) -> Array:
        return self._apply("conv", columns, self._problem.x_shape, self._problem.y_shape)

    def _rmatmat(self, columns: Array) -> Array:
        return self._apply("conv_input_grad", columns, self._problem.y_shape, self._problem.x_shape)

    def _apply(self, function: str, columns: Array, source: Shape, target: Shape) -> Array:
        rows = as_array("x", columns).mT
        images = rows.reshape(prod(rows.shape[:-1]) * source[0], *source[1:])
        shape = None if function == "conv" else (len(images), *target[1:])
        result = run_call(CallArguments(function, images, self._w, None, shape, *self._arguments))
        return result.reshape(*rows.shape[:-1], prod(target)).mT
