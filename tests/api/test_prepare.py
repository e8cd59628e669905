import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import convdispatch as cd
from convdispatch.backend import Algorithm, Backend
from convdispatch.conformance import oracle


class PackCountingAlgorithm(Algorithm):
    name = "counts"
    packs = 0

    def cost(self, problem):
        return 1.0

    def pack(self, problem, w):
        self.packs += 1
        return w

    def run(self, problem, a, b, out, bias):
        out[...] = 0


def test_a_kernel_is_packed_once(normal):
    algorithm = PackCountingAlgorithm()
    backend, w = Backend("counting", (algorithm,)), cd.prepare(normal(2, 1, 3))
    for _ in range(3):
        cd.conv(normal(1, 9), w, backend=backend)
    assert algorithm.packs == 1


def test_edits_reach_a_plain_kernel_but_not_a_prepared_one(normal):
    x, w = normal(2, 9), normal(3, 2, 3)
    prepared, before = cd.prepare(w), cd.conv(x, w)
    w *= 2
    assert_array_equal(cd.conv(x, prepared), before)
    assert_array_equal(cd.conv(x, w), 2 * before)
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(prepared)[...] = 0


@pytest.mark.parametrize("backend", ["numpy", "scipy", "numba"])
def test_one_prepared_kernel_serves_different_calls(normal, backend):
    w = normal(4, 4, 3, 3, dtype=np.float32)
    prepared = cd.prepare(w)
    for size, dtype, options in [
        ((4, 9, 9), np.float32, {}),
        ((4, 9, 9), np.float32, {"stride": 2}),
        ((8, 9, 9), np.float32, {"groups": 2}),
        ((4, 9, 9), np.float32, {"connections": np.tri(4, dtype=bool)}),
        ((4, 9, 9), np.float64, {}),
        ((3, 4, 7, 12), np.float32, {"dilation": 2}),
    ]:
        x = normal(*size, dtype=dtype)
        y = cd.conv(x, prepared, backend=backend, **options)
        assert_allclose(y, oracle.conv(x, w, **options), atol=1e-4)
        dx = cd.conv_input_grad(y, prepared, size, backend=backend, **options)
        assert_allclose(dx, oracle.conv_input_grad(y, w, size, **options), atol=1e-3)


def test_a_complex_kernel_is_conjugated_for_the_gradient_only():
    w = cd.prepare([[[1j]]])
    for _ in range(2):
        assert cd.conv_transpose([[1]], w) == 1j
        assert cd.conv_input_grad([[1]], w, (1, 1)) == -1j


def test_it_pickles_as_the_kernel_alone(normal):
    x, w = normal(2, 9), cd.prepare(normal(3, 2, 3))
    unused, y = pickle.dumps(w), cd.conv(x, w)
    assert pickle.dumps(w) == unused
    for clone in (pickle.loads(unused), copy.deepcopy(w)):
        assert_array_equal(cd.conv(x, clone), y)


@pytest.mark.parametrize("w", [np.ma.ones((1, 1, 2)), [[["a"]]], None])
def test_what_conv_refuses_is_refused(w):
    with pytest.raises(TypeError):
        cd.prepare(w)
