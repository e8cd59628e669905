"""Arrays and dtypes as users have them. The conformance suite covers layouts on each backend."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import convdispatch as cd
from convdispatch.conformance import oracle
from convdispatch.conformance._harness.arrays import FORMS, copy_to_form


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_bits_of_a_clean_array(normal, form):
    def run_all_operations(x, w, bias, grad):
        return (
            cd.conv(x, w, bias, padding=1),
            cd.conv_input_grad(grad, w, np.shape(x), padding=1),
            cd.conv_kernel_grad(grad, x, np.shape(w), padding=1),
            cd.conv_transpose(grad, w),
            cd.conv(x, cd.prepare(w)),
            cd.conv_matrix(w, np.shape(x)).toarray(),
        )

    shapes = (2, 3, 6, 7), (4, 3, 3, 3), (4,), (2, 4, 6, 7)
    arrays = [copy_to_form(normal(*shape), form) for shape in shapes]
    clean = [np.array(array, float, order="C") for array in arrays]
    for result, expected in zip(
        run_all_operations(*arrays), run_all_operations(*clean), strict=True
    ):
        assert type(result) is np.ndarray
        assert_array_equal(result, expected, strict=True)


def test_numpy_values_serve_as_options(normal):
    x, w = normal(2, 4, 9, 9), normal(6, 2, 3, 3)
    plain = {"stride": 2, "dilation": (1, 2), "padding": [(1, 0), (2, 1)], "groups": 2}
    typed = {
        "stride": np.uint8(2),
        "dilation": np.array([1, 2]),
        "padding": np.array([[1, 0], [2, 1]], np.int8),
        "groups": np.array(2),
        "sharing": np.str_("shared"),
        "channels_last": np.False_,
    }
    y = cd.conv(x, w, **plain)
    assert_array_equal(cd.conv(x, w, **typed), y)
    assert cd.conv_input_grad(y, w, np.array(x.shape, np.int16), **typed).shape == x.shape


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [
        ("uint8 float32", "float32"),
        ("int32 float32", "float64"),
        ("bool float16", "float16"),
        ("float32 float32 float64", "float64"),
        ("int8 int8 float32", "float32"),
        ("float64 complex64", "complex128"),
        ("bool bool", "int64"),
        ("uint64 int8", "int64"),
        (">f4 >i2", "float32"),
    ],
)
def test_result_dtype(dtypes, expected):
    shapes = (1, 5), (1, 1, 3), (1,)
    operands = [np.ones(shape, name) for shape, name in zip(shapes, dtypes.split(), strict=False)]
    assert_array_equal(
        cd.conv(*operands), np.full((1, 3), 1 + len(operands), expected), strict=True
    )


def test_integers_are_exact_up_to_the_documented_bound():
    x, w = [[2**61, -(2**61)]], [[[2, -1]]]
    assert cd.conv(x, w, [2**61 - 1]).item() == 2**63 - 1
    with pytest.raises(OverflowError, match="float64"):
        cd.conv(x, w, [2**61])


@pytest.mark.parametrize(
    "call",
    [
        lambda: cd.conv(np.array([[2**63]], np.uint64), [[[1]]]),
        lambda: cd.conv([[-(2**63)]], [[[-1]]]),
        lambda: cd.conv_input_grad([[2**62, 2**62]], [[[1, 1]]], (1, 3)),
        lambda: cd.conv_input_grad([[2**61] * 5], [[[1]]], (1, 1), padding=2, padding_mode="edge"),
        lambda: cd.conv_kernel_grad([[2**31] * 2], [[2**31] * 2], (1, 1, 1)),
        lambda: cd.conv_transpose([[2**62, 2**62]], [[[1, 1]]]),
        lambda: cd.bias_grad([[[2**62, 2**62]]], (1,)),
    ],
)
def test_integers_never_wrap(call):
    with pytest.raises(OverflowError):
        call()


def test_an_empty_batch(normal):
    x, w = normal(0, 3, 5), normal(4, 3, 2)
    y = cd.conv(x, w, normal(4))
    assert y.shape == (0, 4, 4)
    assert cd.conv_input_grad(y, w, x.shape).shape == x.shape
    assert cd.conv_kernel_grad(y, x, w.shape, per_sample=True).shape == (0, *w.shape)
    assert_array_equal(cd.conv_kernel_grad(y, x, w.shape, out=w), np.zeros((4, 3, 2)))
    assert_array_equal(cd.bias_grad(y, (4,)), np.zeros(4))


@pytest.mark.parametrize("shift", [0, 1, 17])
def test_out_may_overlap_the_input(normal, shift):
    buffer, w = normal(2 * 3 * 40 + shift), normal(3, 3, 5)
    x, out = buffer[:240].reshape(2, 3, 40), buffer[shift:].reshape(2, 3, 40)
    expected = oracle.conv(x, w, padding=2)
    assert cd.conv(x, w, padding=2, out=out) is out
    assert_allclose(out, expected)


def test_out_may_be_the_bias_or_the_kernel(normal):
    x, w, bias = normal(3, 6), normal(4, 3, 3), normal(4, 4)
    expected = oracle.conv(x, w, bias)
    assert_allclose(cd.conv(x, w, bias, out=bias), expected)
    x, w = normal(2, 2, 5), normal(2, 2, 3)
    expected = oracle.conv(x, w)
    assert_allclose(cd.conv(x, w, out=w), expected)


def test_out_may_be_a_second_map_of_the_input_file(normal, tmp_path):
    x, w = normal(1, 1, 1500, 1500), normal(1, 1, 3, 3)
    expected = cd.conv(x, w, padding=1, backend="numpy")
    np.save(tmp_path / "x.npy", x)
    source, out = (np.load(tmp_path / "x.npy", mmap_mode=mode) for mode in ("r", "r+"))
    assert cd.conv(source, w, padding=1, out=out, backend="numpy") is out
    assert_allclose(np.load(tmp_path / "x.npy"), expected, atol=1e-12)


@pytest.mark.parametrize("function", ["conv", "conv_input_grad", "conv_kernel_grad", "bias_grad"])
def test_a_memory_map_is_never_copied_whole(normal, tmp_path, function):
    shape, w = (1, 3000, 3000, 2), normal(2, 2, 1, 2)
    source = np.memmap(tmp_path / "in", ">f8", "w+", shape=shape)
    out = np.memmap(tmp_path / "out", "f8", "w+", shape=shape)
    options = {"channels_last": True, "padding": "same", "backend": "numpy"}
    call = {
        "conv": lambda: cd.conv(source, w, out=out, **options),
        "conv_input_grad": lambda: cd.conv_input_grad(source, w, shape, out=out, **options),
        "conv_kernel_grad": lambda: cd.conv_kernel_grad(source, source, w.shape, **options),
        "bias_grad": lambda: cd.bias_grad(source, (2, 7, 1), channels_last=True),
    }[function]
    tracemalloc.start()
    try:
        call()
        assert tracemalloc.get_traced_memory()[1] < 64 * 2**20 < source.nbytes
    finally:
        tracemalloc.stop()


def test_non_finite_values_raise_no_warning():
    x = np.array([[np.inf, 1e38, np.nan, 1]], np.float32)
    with np.errstate(all="raise"):
        y = cd.conv(x, np.array([[[0]], [[10]]], np.float32))
    assert_array_equal(y, [[np.nan, 0, np.nan, 0], [np.inf, np.inf, np.nan, 10]])


def test_large_transposed_arrays_are_copied_whole_by_tiles(normal):
    x, w = normal(3, 5, 130, 140), normal(5, 5, 1, 2)
    expected = cd.conv(x, w)
    out = np.empty(expected.shape, order="F")
    assert_array_equal(cd.conv(np.asfortranarray(x), w, out=out), expected)


def test_connections_tell_a_table_from_lists():
    x, w = [[1.0], [10.0]], np.ones((2, 2, 1))
    assert_array_equal(cd.conv(x, w, connections=[[True, False], [False, True]]), [[1], [10]])
    assert_array_equal(cd.conv(x, w, connections=[[1, 0], [0, 1]]), [[11], [11]])
