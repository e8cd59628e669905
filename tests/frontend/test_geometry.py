import numpy as np
import pytest
from numpy.testing import assert_array_equal

import convdispatch as cd

SIGNAL = [[1, 2, 3, 4, 5]]


def get_padded_signal(padding, taps=1, **options):
    """What the first tap reads, which shows the padding."""
    first_tap = np.eye(taps, dtype=int)[:1, None]
    return cd.conv(SIGNAL, first_tap, padding=padding, **options)[0].tolist()


@pytest.mark.parametrize(
    ("names", "numpy_name"),
    [
        ("zeros constant", "constant"),
        ("reflect mirror", "reflect"),
        ("symmetric", "symmetric"),
        ("replicate edge nearest", "edge"),
        ("circular wrap", "wrap"),
    ],
)
def test_padding_modes_are_those_of_numpy_pad(names, numpy_name):
    for name in names.split():
        expected = np.pad(SIGNAL[0], (13, 12), numpy_name).tolist()
        assert get_padded_signal([(13, 12)], padding_mode=name) == expected


def test_padding_indexes_the_uncropped_input():
    assert get_padded_signal([(-2, 3)], padding_mode="circular") == [3, 4, 5, 1, 2, 3]
    assert get_padded_signal([(-7, 4)], padding_mode="circular") == [3, 4]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("Valid", {}, [1, 2]),
        ("SAME", {}, [0, 1, 2, 3, 4]),
        ("same", {"stride": 2}, [0, 2, 4]),
        ("same", {"stride": 9}, [1]),
        ("full", {}, [0, 0, 0, 1, 2, 3, 4, 5]),
        ("causal", {}, [0, 0, 0, 1, 2]),
        ("causal", {"dilation": 2}, [0, 0, 0, 0, 0]),
    ],
)
def test_named_paddings(name, options, expected):
    assert get_padded_signal(name, taps=4, **options) == expected
    assert cd.output_size(5, 4, padding=name, **options) == (len(expected),)


def test_output_size_spreads_an_int_over_the_axes():
    assert cd.output_size((10, 20), 3, stride=(1, 4), padding=[(0, 1), 2]) == (9, 6)
    assert cd.output_size(10, (3, 5)) == (8, 6)


@pytest.mark.parametrize("padding", [0, 2, [(-1, 2)], "same", "full", "causal"])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (3, 1), (2, 3), (5, 1)])
def test_transpose_takes_just_the_sizes_that_conv_maps_back(padding, stride, dilation):
    y, w = np.ones((1, 8)), np.ones((1, 1, 3))
    options = {"stride": stride, "dilation": dilation, "padding": padding}
    for size in range(1, 50):
        try:
            maps_back = cd.output_size(size, 3, **options) == (8,)
        except ValueError:
            maps_back = False
        if maps_back:
            expected = cd.conv_input_grad(y, w, (1, size), **options)
            assert_array_equal(cd.conv_transpose(y, w, output_size=size, **options), expected)
        else:
            with pytest.raises(ValueError, match="output_size"):
                cd.conv_transpose(y, w, output_size=size, **options)


def test_tiles_start_at_the_first_kernel():
    assert cd.conv(SIGNAL, [[[[1, 10, 100]]]], sharing="tiled").tolist() == [[1, 20, 300, 4, 50]]


def test_more_tiles_than_outputs():
    w = np.arange(1, 8).reshape(1, 1, 1, 7)
    assert cd.conv(SIGNAL, w, w[0, 0], sharing="tiled").tolist() == [[2, 6, 12, 20, 30]]
    dw = cd.conv_kernel_grad([[1] * 5], SIGNAL, w.shape, sharing="tiled")
    assert dw.ravel().tolist() == [1, 2, 3, 4, 5, 0, 0]
