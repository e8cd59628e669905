import pickle

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from numpy.testing import assert_allclose, assert_array_equal

import convdispatch as cd
from convdispatch.conformance import oracle
from convdispatch.conformance._cases.options import FEATURES

every_layer = pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        pytest.param(*layer, id=f"{feature}-{name}")
        for feature, layers in FEATURES.items()
        for name, layer in layers.items()
    ],
)


@every_layer
def test_matrix_and_operator_are_the_convolution(normal, x_shape, w_shape, options):
    x, w = normal(*x_shape), normal(*w_shape) + 1j * normal(*w_shape)
    y = oracle.conv(x, w, **options)
    dx = oracle.conv_input_grad(y, w, x_shape, **options)
    matrix, operator = (
        cd.conv_matrix(w, x_shape, **options),
        cd.conv_operator(w, x_shape, **options),
    )

    assert type(matrix) is scipy.sparse.csr_array
    matrix.check_format()
    assert_allclose(matrix @ x.ravel(), y.ravel(), atol=1e-12)
    assert (operator.input_shape, operator.output_shape) == (x_shape, y.shape)
    assert_allclose(operator @ x.ravel(), y.ravel(), atol=1e-12)
    assert_allclose(operator.rmatvec(y.ravel()), dx.ravel(), atol=1e-11)
    columns = normal(y.size, 3)
    assert_allclose(operator.T @ columns, matrix.T @ columns, atol=1e-12)


def test_matrix_keeps_explicit_zeros():
    assert cd.conv_matrix(np.zeros((3, 2, 3, 3)), (2, 4, 5)).nnz == 324


def test_matrix_stores_connected_weights_only():
    w = np.full((2, 2, 1), np.nan)
    w[0, 0], w[1, 1] = 2, 3
    matrix = cd.conv_matrix(w, (2, 2), connections=np.eye(2, dtype=bool))
    assert matrix.nnz == 4
    assert_array_equal(matrix.toarray(), np.diag([2, 2, 3, 3]))


@pytest.mark.parametrize(
    ("dtype", "of_matrix", "of_operator"),
    [("float16", "float32", "float32"), ("uint8", "int64", "float64"), (">f8", "f8", "f8")],
)
def test_dtypes(dtype, of_matrix, of_operator):
    w = np.ones((1, 1, 2), dtype)
    assert cd.conv_matrix(w, (1, 4)).dtype == of_matrix
    assert cd.conv_operator(w, (1, 4)).dtype == of_operator


def test_editing_a_matrix_changes_no_later_result(normal):
    x, w = normal(2, 9), normal(3, 2, 3)
    matrix = cd.conv_matrix(w, x.shape)
    matrix.indices[:], matrix.indptr[:], matrix.data[:] = 0, 0, 0
    assert_allclose(cd.conv_matrix(w, x.shape) @ x.ravel(), oracle.conv(x, w).ravel())
    assert_allclose(cd.conv(x, w, backend="scipy"), oracle.conv(x, w))


def test_operator_works_in_scipy_solvers(normal):
    x, w = normal(1, 30), normal(3, 1, 4)
    operator = cd.conv_operator(w, x.shape, padding="full")
    solution = scipy.sparse.linalg.lsqr(operator, operator @ x.ravel(), atol=1e-12, btol=1e-12)[0]
    assert_allclose(solution, x.ravel(), atol=1e-8)
    largest = np.linalg.norm(cd.conv_matrix(w, x.shape, padding="full").toarray(), 2)
    assert_allclose(scipy.sparse.linalg.svds(operator, 1, v0=np.ones(30) + x[0])[1], [largest])


def test_operator_refuses_a_bad_backend_when_it_is_made():
    with pytest.raises(cd.BackendError, match="unknown backend"):
        cd.conv_operator(np.ones((1, 1, 2)), (1, 4), backend="nope")


@pytest.mark.parametrize("stack", [(4,), (1,), (0,), (2, 3)])
def test_stacks_of_vectors_and_matrices_go_as_through_the_matrix(normal, stack):
    w, options = normal(2, 1, 3, 3) + 1j * normal(2, 1, 3, 3), {"padding": "same"}
    operator = cd.conv_operator(w, (1, 4, 4), **options)
    dense = cd.conv_matrix(w, (1, 4, 4), **options).toarray()
    for ours, matrix in [(operator, dense), (operator.T, dense.T), (operator.H, dense.conj().T)]:
        columns, rows = normal(*stack, matrix.shape[1], 4), normal(*stack, 4, matrix.shape[0])
        assert_allclose(ours @ columns, matrix @ columns, atol=1e-12, strict=True)
        assert_allclose(rows @ ours, rows @ matrix, atol=1e-12, strict=True)
        assert_allclose(ours.matvec(columns.mT), columns.mT @ matrix.T, atol=1e-12, strict=True)
        assert_allclose(ours.rmatvec(rows), rows @ matrix.conj(), atol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("image_shape", "kernel_shape", "sharing"),
    [
        ((9,), (3,), "shared"),
        ((6, 8), (5, 5), "shared"),
        ((6, 7, 8), (3, 3, 3), "shared"),
        ((6, 8), (3, 3, 2, 2), "tiled"),
        ((6, 8), (6, 8, 3, 3), "local"),
    ],
)
def test_a_bare_kernel_with_a_bare_shape_is_correlate(normal, image_shape, kernel_shape, sharing):
    image, kernel = normal(*image_shape), normal(*kernel_shape)
    options = {"sharing": sharing, "padding": "same", "padding_mode": "reflect"}
    operator = pickle.loads(pickle.dumps(cd.conv_operator(kernel, image_shape, **options)))
    assert operator.input_shape == operator.output_shape == image_shape
    for linear_map in (operator, cd.conv_matrix(kernel, image_shape, **options)):
        assert_allclose(linear_map @ image.ravel(), cd.correlate(image, kernel, **options).ravel())
