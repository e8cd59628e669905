import astropy.convolution
import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import torch
from astropy.convolution import Gaussian2DKernel
from numpy.testing import assert_allclose, assert_array_equal

import convdispatch as cd
from convdispatch.conformance import oracle


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_size_stays_the_same_by_default(normal, rank):
    image, kernel = normal(*[7] * rank), normal(*[3] * rank)
    assert_allclose(cd.correlate(image, kernel), scipy.signal.correlate(image, kernel, "same"))


@pytest.mark.parametrize("gives_out", [False, True])
@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
@pytest.mark.parametrize(
    ("sharing", "w_shape"),
    [("shared", (1, 1, 3, 2)), ("tiled", (1, 1, 3, 2, 2, 3)), ("local", (1, 4, 5, 1, 3, 2))],
)
def test_each_channel_is_filtered_alone(normal, sharing, w_shape, axis, gives_out):
    planes, w = normal(3, 8, 9), normal(*w_shape)
    options = {"sharing": sharing, "stride": 2, "padding_mode": "symmetric"}
    filtered = oracle.conv(planes[:, None], w, padding="same", **options)[:, 0]
    image, expected = np.moveaxis(planes, 0, axis), np.moveaxis(filtered, 0, axis)
    out = np.empty(expected.shape) if gives_out else None
    result = cd.correlate(image, w.squeeze(), channel_axis=axis, out=out, **options)
    assert_allclose(result, expected, strict=True)
    assert (result is out) == gives_out


def test_a_photograph_can_be_filtered_in_place(normal):
    image, kernel = normal(9, 8, 3), normal(3, 3)
    expected = cd.correlate(image, kernel, channel_axis=-1)
    assert_allclose(cd.correlate(image, cd.prepare(kernel), channel_axis=-1, out=image), expected)


def test_a_uint8_image_neither_wraps_nor_widens_a_float32_kernel():
    image = np.full((3, 3), 255, np.uint8)
    assert cd.correlate(image, np.ones((3, 3), np.uint8))[1, 1] == 9 * 255
    assert cd.correlate(image, np.ones((3, 3), np.float32)).dtype == np.float32


def test_nothing_is_conjugated():
    assert cd.correlate([2j], [1j]) == [-2]


@pytest.mark.parametrize("padding", ["same", "valid", "full"])
@pytest.mark.parametrize(
    "shapes", [[(9,), (4,)], [(7, 8), (2, 5)], [(3, 4), (6, 7)], [(5, 6, 4), (2, 3, 4)]]
)
def test_convolve_equals_scipy(normal, shapes, padding):
    image, kernel = (normal(*shape) + 1j * normal(*shape) for shape in shapes)
    expected = scipy.signal.convolve(image, kernel, padding, "direct")
    for w in (kernel, cd.prepare(kernel)):
        assert_allclose(cd.convolve(image, w, padding=padding), expected, strict=True)


def test_causal_convolve_equals_lfilter(normal):
    signals, taps = normal(3, 20), normal(4)
    result = cd.convolve(signals, taps, axes=-1, padding="causal")
    assert_allclose(result, scipy.signal.lfilter(taps, 1, signals))


def test_convolve_is_the_transpose_of_correlate(normal):
    x, y, kernel = normal(8, 9), normal(8, 9), normal(4, 2)
    assert_allclose(np.vdot(cd.correlate(x, kernel), y), np.vdot(x, cd.convolve(y, kernel)))


@pytest.mark.parametrize("gives_out", [False, True])
@pytest.mark.parametrize("axes", [0, 2, -1, (0, 1), (1, 2), (2, 3), (0, 3), (3, 1), (2, 1, 0)])
def test_axes_are_filtered_in_order_and_the_others_are_batches(normal, axes, gives_out):
    image, listed = normal(5, 6, 7, 8), np.atleast_1d(axes) % 4
    kernel = normal(*(3, 5, 1)[: len(listed)])
    expanded = np.moveaxis(
        kernel.reshape(*kernel.shape, *[1] * (4 - kernel.ndim)), range(kernel.ndim), listed
    )
    out = np.empty((8, 7, 6, 5)).T if gives_out else None
    result = cd.correlate(image, kernel, axes=axes, padding_mode="symmetric", out=out)
    assert_allclose(result, scipy.ndimage.correlate(image, expanded), strict=True)
    assert (result is out) == gives_out


@pytest.mark.parametrize("value", [0, 2.5])
@pytest.mark.parametrize(
    "modes", [("wrap", "constant"), ("constant", "edge"), ("reflect", "symmetric")]
)
def test_each_axis_has_its_own_padding(normal, modes, value):
    image, kernel = normal(6, 7), normal(3, 5)
    padded = image
    for widths, mode in zip(([(1, 1), (0, 0)], [(0, 0), (2, 2)]), modes, strict=True):
        padded = np.pad(
            padded, widths, mode, **{"constant_values": value} if mode == "constant" else {}
        )
    result = cd.correlate(image, kernel, padding_mode=modes, padding_value=value)
    assert_allclose(result, scipy.signal.correlate(padded, kernel, "valid"))


@pytest.mark.parametrize(
    ("value", "dtype"), [(7, np.int64), (0.5, np.float64), (-1, np.float64), (1j, complex)]
)
def test_a_padding_value_widens_an_image_that_cannot_hold_it(value, dtype):
    result = cd.correlate(np.uint8([1, 2]), np.uint8([1, 1, 1]), padding_value=value)
    assert_array_equal(result, np.array([3 + value] * 2, dtype), strict=True)


def make_image_with_holes(normal, dtype=np.float64):
    image = normal(40, 50, dtype=dtype) + 10
    image[3, 4] = image[0, 0] = image[15:32, 20:41] = np.nan
    return image


@pytest.mark.filterwarnings("ignore:nan_treatment")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("boundary", "options"),
    [("fill", {}), ("wrap", {"padding_mode": "wrap"}), ("extend", {"padding_mode": "edge"})],
)
@pytest.mark.parametrize("algorithm", ["direct", "fft"])
def test_omitting_nan_equals_astropy(normal, dtype, boundary, options, algorithm):
    image, kernel = make_image_with_holes(normal, dtype), 3 * Gaussian2DKernel(1.5).array
    expected = astropy.convolution.convolve(
        image.astype(float), kernel, boundary, normalize_kernel=False
    )
    assert np.isnan(expected).any()
    result = cd.convolve(
        image,
        kernel.astype(dtype),
        nan_policy="omit",
        backend="numba",
        algorithm=algorithm,
        **options,
    )
    assert result.dtype == dtype
    assert_allclose(result, expected, rtol=1e-5)


def test_nan_as_the_padding_value_omits_the_padding():
    result = cd.correlate([2, 4, 6], [1, 1, 1], nan_policy="omit", padding_value=np.nan)
    assert_allclose(result, [9.0, 12, 15], strict=True)


@pytest.mark.parametrize("sharing", ["tiled", "interpolated"])
def test_varying_kernels_are_rescaled_by_their_own_sums(normal, sharing):
    image, kernel = np.ones((9, 9)), abs(normal(3, 3, 2, 2))
    options = {"sharing": sharing, "padding_mode": "edge"}
    expected = cd.correlate(image, kernel, **options)
    image[4, 5] = np.nan
    assert_allclose(cd.correlate(image, kernel, nan_policy="omit", **options), expected)


@pytest.mark.parametrize(
    "dtype", [np.uint8, np.int8, np.int16, np.uint32, np.int32, np.int64, np.uint64]
)
@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_integer_results_round_half_to_even_and_saturate(dtype, source):
    values, limits = source([0.5, 1.5, 2.5, 2.51, -1e30, 1e30, np.inf]), np.iinfo(dtype)
    expected = np.array([0, 2, 2, 3, limits.min, limits.max, limits.max], dtype)
    assert_array_equal(cd.correlate(values, source([1]), dtype=dtype), expected, strict=True)


def test_exact_integers_saturate_too():
    result = cd.correlate(np.uint8([200, 200, 1]), [-1, 2], padding="valid", dtype=np.uint8)
    assert_array_equal(result, np.uint8([200, 0]), strict=True)


def test_a_floating_dtype_is_that_of_the_arithmetic(normal):
    image, kernel = normal(30, 30), normal(3, 3)
    expected = cd.correlate(image.astype(np.float32), kernel.astype(np.float32))
    assert_array_equal(cd.correlate(image, kernel, dtype=np.float32), expected, strict=True)
    assert cd.explain(cd.correlate, image, kernel, dtype="f4").problem.dtype == np.float32


@pytest.mark.parametrize(
    ("kernel", "options", "error", "message"),
    [
        ([1, 1], {}, ValueError, "to filter along some axes only, pass axes=$"),
        ([1, 1], {"axes": 0, "channel_axis": 1}, ValueError, "one or the other"),
        ([1, 1], {"channel_axis": (0, 1)}, TypeError, "channel_axis is .* takes one integer"),
        ([[1]], {"axes": (0, -2)}, ValueError, "must not repeat"),
        ([1], {"axes": 2}, ValueError, "axes holds 2"),
        ([[1]], {"padding_mode": ("wrap",)}, ValueError, "one for each of 2 axes"),
        ([[1]], {"padding_value": [1, 2]}, TypeError, "one number"),
        ([[1]], {"nan_policy": "raise"}, ValueError, "'propagate', 'omit'"),
        ([[0.1, 0.2, -0.3]], {"nan_policy": "omit"}, ValueError, "sums to zero"),
        ([[np.nan]], {"dtype": np.uint8}, ValueError, "holds NaN"),
        ([[1j]], {"dtype": np.float32}, TypeError, "is complex"),
        ([[1]], {"dtype": bool}, TypeError, "dtype is bool, but"),
    ],
)
def test_bad_options_name_their_cause(kernel, options, error, message):
    with pytest.raises(error, match=message):
        cd.correlate(np.ones((4, 4), np.uint8), kernel, **options)


@pytest.mark.parametrize("wrap", [torch.from_numpy, lambda array: da.from_array(array, 16)])
@pytest.mark.parametrize(
    "options",
    [
        {"nan_policy": "omit", "padding_mode": ("wrap", "zeros"), "padding_value": 3.0},
        {"dtype": np.float32, "stride": 2},
        {"dtype": np.uint8, "nan_policy": "omit", "axes": (1, 0)},
    ],
)
def test_adapters_take_every_option(normal, wrap, options):
    image, kernel = 20 * normal(30, 40), abs(normal(4, 3))
    image[5, 6] = np.nan
    result = np.asarray(cd.convolve(wrap(image), kernel, **options))
    assert_allclose(result, cd.convolve(image, kernel, **options), atol=1e-4, strict=True)


def test_gradients_pass_through_omitted_samples(normal):
    image, kernel = (torch.tensor(abs(normal(*s)), requires_grad=True) for s in [(6, 6), (3, 3)])
    holes = torch.zeros(6, 6).index_fill_(0, torch.tensor([2]), torch.nan)
    assert torch.autograd.gradcheck(
        lambda x, w: cd.convolve(x + holes, w, nan_policy="omit", padding_value=1), (image, kernel)
    )


def test_the_options_stay_lazy_under_dask_query_planning(python):
    program = """
        import dask.array as da, numpy as np, convdispatch as cd
        image, kernel = np.arange(400.0).reshape(20, 20), np.arange(12.0).reshape(3, 4)
        image[3, 3] = np.nan
        options = {"nan_policy": "omit", "padding_value": 2, "dtype": np.int32}
        lazy = cd.convolve(da.from_array(image, 10), kernel, **options)
        expected = cd.convolve(image, kernel, **options)
        print(da.array_expr_enabled(), (lazy.compute() == expected).all())
    """
    assert python(program, DASK_ARRAY__QUERY_PLANNING=True) == "True True"
