import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import convdispatch as cd
from convdispatch.conformance import oracle


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(4,), (4, 1, 1), (4, 2, 3), (4, 5, 7), (4, 1, 7), (4, 6, 2)])
def test_bias_grad(normal, shape, channels_last, per_sample):
    grad = normal(3, 5, 7, 4) if channels_last else normal(3, 4, 5, 7)
    options = {"channels_last": channels_last, "per_sample": per_sample}
    expected = oracle.bias_grad(grad, shape, **options)
    assert_allclose(cd.bias_grad(grad, shape, **options), expected, atol=1e-13, strict=True)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [("float16", "float16"), (">f4", "float32"), ("complex64", "complex64"), ("uint8", "int64")],
)
def test_bias_grad_sums_wider_than_its_dtype(dtype, expected):
    sums = cd.bias_grad(np.ones((4096, 2, 3), dtype), (2,))
    assert_array_equal(sums, np.full(2, 3 * 4096, expected), strict=True)
