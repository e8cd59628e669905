"""A convolution as a linear map, for SciPy: its sparse matrix, or a matrix-free operator."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from .._api.prepare import prepare
from .._core.arrays import check_memory, get_device, get_result_dtype, is_half, move_to_device
from .._core.imports import import_atomically
from .._core.interpolation import as_local_problem, expand_kernels
from .._core.operands import as_array
from .._core.overflow import check_sum_fits
from .._core.problem import Array, ArrayLike, Problem, Shape
from .._core.sparse import build_sparse_structure
from .._dispatch.preference import BackendChoice
from .._dispatch.selection import dispatch
from .._frontend.call import resolve
from .._frontend.functions import ResolvedCall
from .._frontend.options import Ints, Nodes, Options, Padding, PaddingModes, as_shape
from .._frontend.prepared_kernel import PreparedKernel


def _resolve(w: Array | PreparedKernel, x_shape: Shape, options: Options) -> ResolvedCall:
    return resolve("conv", (x_shape, w.shape, None), (np.dtype(bool), w.dtype), None, options)


def _add_channel_axes(w: Array, x_shape: Shape, options: Options) -> tuple[Array, Shape] | None:
    """A bare kernel and image shape as those of one channel, or None if they are a layer's.

    They are bare if they have at most three spatial axes, and the channels do not fit as a layer's.
    """
    rank, sharing = len(x_shape), options.sharing.lower()
    has_channel_options = options.groups != 1 or options.connections or options.channels_last
    if has_channel_options or rank > 3 or w.ndim != (rank if sharing == "shared" else 2 * rank):
        return None
    layer_rank = rank - 2 if sharing == "shared" else rank - 1
    if layer_rank > 0 and w.shape[rank if sharing == "local" else 1] == x_shape[-layer_rank - 1]:
        return None
    return np.expand_dims(w, (0, rank + 1 if sharing == "local" else 1)), (1, *x_shape)


def _get_host_kernel(w: ArrayLike) -> Array:
    if hasattr(w, "detach"):  # A tensor, such as a layer's weight. SciPy carries no gradients.
        w = prepare(w.detach())
    return move_to_device(w.array if isinstance(w, PreparedKernel) else as_array("w", w), "cpu")


def conv_matrix(
    w: ArrayLike,
    input_shape: Sequence[int],
    *,
    sharing: str = "shared",
    nodes: Nodes = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    padding_mode: PaddingModes = "zeros",
    groups: int = 1,
    connections: Any = None,
    channels_last: bool = False,
) -> Any:
    """The `scipy.sparse.csr_array` `A` for which `A @ x.ravel()` is `conv(x, w).ravel()`.

    >>> conv_matrix([[[-1, 1]]], (1, 4)).toarray()
    array([[-1,  1,  0,  0],
           [ 0, -1,  1,  0],
           [ 0,  0, -1,  1]])

    `input_shape` is that of `x`, with or without the batch axis. Weights that are zero are stored
    too, so the structure depends on shapes and options alone. float16 is widened to float32.

    `w` and `input_shape` may also be a bare kernel and image shape, as for `correlate`, with up to
    three axes. Shapes that also fit as a layer's, channels included, are taken as a layer's.
    """
    csr_array = import_atomically("scipy.sparse").csr_array
    w = _get_host_kernel(w)
    options = Options(
        sharing,
        stride,
        padding,
        dilation,
        padding_mode,
        groups,
        connections,
        channels_last,
        nodes=nodes,
    ).freeze()
    x_shape = as_shape("input_shape", input_shape)
    w, x_shape = _add_channel_axes(w, x_shape, options) or (w, x_shape)
    problem = _resolve(w, x_shape, options).problem
    dtype = np.dtype(np.float32) if is_half(problem.dtype) else problem.dtype
    index_bytes = 4 if problem.multiply_adds < 2**31 else 8
    check_memory(
        f"a sparse matrix of up to {problem.multiply_adds:,} entries (conv_operator stores none)",
        problem.multiply_adds * (dtype.itemsize + index_bytes),
    )
    if dtype.kind == "i" and (w.dtype.kind == "u" or problem.padding_mode != "zeros"):
        check_sum_fits(w)
    if not problem.batch:
        return csr_array((0, 0), dtype=dtype)

    if problem.sharing == "interpolated":
        w, problem = expand_kernels(problem, w.astype(dtype)), as_local_problem(problem)
    structure = build_sparse_structure(problem)
    values, indices, indptr = (
        structure.get_values(w.astype(dtype)),
        structure.indices,
        structure.indptr,
    )
    if problem.connections:
        is_connected = indices >= 0
        indptr = np.concatenate(([0], is_connected.cumsum()))[indptr]
        values, indices = values[is_connected], indices[is_connected]
    if problem.channels_last:
        channel, position = np.divmod(indices, prod(problem.input_size))
        indices = position * problem.in_channels + channel
    matrix = csr_array((values, indices, indptr), shape=structure.shape)
    if problem.channels_last:
        matrix = matrix[np.arange(structure.shape[0]).reshape(problem.out_channels, -1).T.ravel()]
    matrix.sum_duplicates()
    return matrix if problem.batch == 1 else _repeat_per_sample(matrix, problem)


def _repeat_per_sample(matrix: Any, problem: Problem) -> Any:
    """The block-diagonal matrix, built from the CSR arrays: SciPy's builders go through COO."""
    shape = prod(problem.y_shape), prod(problem.x_shape)
    index = np.int32 if max(problem.batch * matrix.nnz, *shape) < 2**31 else np.int64
    samples = np.arange(problem.batch, dtype=index)[:, None]
    indices = (samples * matrix.shape[1] + matrix.indices).ravel()
    indptr = np.insert((samples * matrix.nnz + matrix.indptr[1:]).ravel(), 0, 0)
    return type(matrix)((np.tile(matrix.data, problem.batch), indices, indptr), shape=shape)


def conv_operator(
    w: ArrayLike,
    input_shape: Sequence[int],
    *,
    sharing: str = "shared",
    nodes: Nodes = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    padding_mode: PaddingModes = "zeros",
    groups: int = 1,
    connections: Any = None,
    channels_last: bool = False,
    backend: BackendChoice = None,
    algorithm: str | None = None,
) -> Any:
    """`conv_matrix` without the matrix: a `scipy.sparse.linalg.LinearOperator`.

    >>> op = conv_operator([[[-1, 1]]], (1, 4))
    >>> op @ [1, 2, 4, 8], op.output_shape
    (array([1., 2., 4.]), (1, 3))

    It works on flat NumPy vectors, which reshape to its `input_shape` and `output_shape`.
    `rmatvec` is `conv_input_grad`. It keeps its own copy of `w`, as float64 if that is integer.
    """
    kernel = _get_host_kernel(w)
    get_result_dtype({"w": kernel.dtype})
    options = Options(
        sharing,
        stride,
        padding,
        dilation,
        padding_mode,
        groups,
        connections,
        channels_last,
        nodes=nodes,
    ).freeze()
    x_shape = as_shape("input_shape", input_shape)
    if bare := _add_channel_axes(kernel, x_shape, options):
        kernel, x_shape = bare
        w = kernel
    if kernel.dtype.kind in "biu" or is_half(kernel.dtype):
        w = kernel.astype(np.float32 if is_half(kernel.dtype) else np.float64)
    elif type(w) is not PreparedKernel or get_device(w.array) != "cpu":
        w = kernel
    w = prepare(w)
    resolved = _resolve(w, x_shape, options)
    if backend is not None or algorithm is not None:
        dispatch(resolved.problem, "cpu", backend, algorithm)  # Fail here, not inside a solver.
    operator_type = import_atomically(f"{__package__}.linear_operator").ConvOperator
    return operator_type(w, resolved, options, backend, algorithm, is_bare=bool(bare))


conv_operator.__module__ = "convdispatch"  # Pickled operators name it.
