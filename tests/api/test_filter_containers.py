"""Filters on labelled, masked and stored arrays, and on arrays with units."""

import tracemalloc

import astropy.units as u
import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from astropy.nddata import CCDData
from astropy.utils.masked import Masked
from numpy.testing import assert_allclose, assert_array_equal

import convdispatch as cd
from convdispatch._api.filters import streaming


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_data_array_keeps_its_labels(normal, is_lazy):
    values, kernel = normal(4, 6, 8), normal(3, 2)
    coords = {
        "t": np.arange(4),
        "y": np.arange(6),
        "x": np.arange(8),
        "area": (("y", "x"), values[0]),
    }
    image = xr.DataArray(values, coords, ("t", "y", "x"), "rain", {"units": "mm"})
    options = {"padding": [(1, 1), (0, 0)]}
    result = cd.correlate(image.chunk(2) if is_lazy else image, kernel, axes=("x", "y"), **options)
    assert isinstance(result.data, da.Array) == is_lazy
    assert (result.dims, result.name, result.attrs) == (image.dims, "rain", {"units": "mm"})
    assert set(result.coords) == {"t", "x"}
    assert_allclose(result, cd.correlate(values, kernel, axes=(2, 1), **options))


def test_a_labelled_kernel_names_its_axes(normal):
    image, kernel = xr.DataArray(normal(5, 6), dims=("y", "x")), normal(3)
    result = cd.convolve(image, xr.DataArray(kernel, dims="y"))
    assert_allclose(result, cd.convolve(image.data, kernel, axes=0))
    with pytest.raises(ValueError, match="'z', but image has the dimensions"):
        cd.convolve(image, kernel, axes="z")


def test_a_quantity_comes_back_in_the_product_of_the_units():
    result = cd.correlate([1, 2] * u.m, [1, 1, 1] / u.s, padding_value=1 * u.km)
    assert result.unit == u.m / u.s
    assert_array_equal(result.value, [1003, 1003])
    assert cd.correlate([1.0], [2] * u.s).unit == u.s

    out = np.empty(2) * u.m
    assert cd.correlate([1, 2] * u.m, [2], out=out) is out
    assert_array_equal(out.value, [2, 4])
    for wrong_out in (np.empty(2), np.empty(2) * u.km):
        with pytest.raises(TypeError, match="must be a Quantity in 'm'"):
            cd.correlate([1, 2] * u.m, [2], out=wrong_out)
    with pytest.raises(TypeError, match="logarithmic"):
        cd.correlate([1, 2] * u.ABmag, [2])


@pytest.mark.parametrize(
    ("wrap", "unit"),
    [
        (np.ma.array, None),
        (Masked, None),
        (lambda values, mask: Masked(values * u.Jy, mask=mask), u.Jy),
        (lambda values, mask: CCDData(values, mask=mask, unit="adu"), u.adu),
    ],
)
def test_masks_are_honoured_or_refused(wrap, unit):
    values = np.array([1, 2, 3, -999, 5])
    image = wrap(values, mask=values < 0)
    result = cd.correlate(image, [1, 1, 1], nan_policy="omit")
    assert getattr(result, "unit", None) == unit
    assert_allclose(np.asarray(result), [3, 6, 7.5, 12, 7.5])
    with pytest.raises(TypeError, match="nan_policy='omit'"):
        cd.correlate(image, [1, 1, 1])


@pytest.fixture(params=["zarr", "hdf5"])
def store(request, tmp_path):
    """`store(name, array)` writes a chunked array, and `store(name)` opens it again."""
    with h5py.File(tmp_path / "arrays.h5", "w") as file:

        def open_array(name, array=None):
            if array is None:
                return (
                    file[name]
                    if request.param == "hdf5"
                    else zarr.open_array(tmp_path / name, mode="r+")
                )
            chunks = tuple(max(n // 3, 1) for n in array.shape)
            if request.param == "hdf5":
                return file.create_dataset(name, data=array, chunks=chunks)
            return zarr.create_array(tmp_path / name, data=array, chunks=chunks)

        yield open_array


STREAMED = [
    ((3, 4), {"padding_mode": ("wrap", "reflect"), "axes": (0, 2)}),
    ((3, 3), {"padding_value": 4, "nan_policy": "omit", "stride": (2, 3), "axes": (2, 0)}),
    ((3, 2, 2, 3), {"sharing": "tiled", "padding": "full", "channel_axis": 1}),
    ((3, 3, 3, 4), {"sharing": "interpolated", "padding_mode": "edge", "channel_axis": 1}),
    ((100, 3), {"sharing": "local", "axes": 2, "dilation": 70, "padding_mode": "wrap"}),
]


@pytest.mark.parametrize(("kernel_shape", "options"), STREAMED)
def test_stored_arrays_are_streamed(normal, store, monkeypatch, kernel_shape, options):
    image, kernel = normal(12, 2, 100), abs(normal(*kernel_shape))
    image[7, 1, 50] = np.nan
    expected = cd.convolve(image, kernel, **options)
    monkeypatch.setattr(streaming, "_MAX_BLOCK_ELEMENTS", 400)
    out = store("out", np.zeros_like(expected))
    assert cd.convolve(store("image", image), kernel, out=out, **options) is out
    assert_allclose(out[...], expected, atol=1e-12)
    assert_allclose(cd.convolve(image, kernel, **options), expected, atol=1e-12)


def test_a_stored_array_can_be_filtered_in_place(normal, store, monkeypatch):
    image, kernel = normal(30, 30), normal(3, 3)
    monkeypatch.setattr(streaming, "_MAX_BLOCK_ELEMENTS", 200)
    cd.correlate(store("image", image), kernel, out=store("image"))
    assert_allclose(store("image")[...], cd.correlate(image, kernel), atol=1e-12)
    with pytest.raises(TypeError, match="pass dtype= too"):
        cd.correlate(image, kernel, out=store("bytes", np.zeros((30, 30), np.uint8)))


@pytest.mark.parametrize("kind", ["hdf5", "memory map"])
def test_streaming_takes_bounded_memory(tmp_path, kind):
    shape = (3200, 3200)  # 78 MiB.
    with h5py.File(tmp_path / "arrays.h5", "w") as file:
        image, out = (
            file.create_dataset(name, shape, float)
            if kind == "hdf5"
            else np.memmap(tmp_path / name, float, "w+", shape=shape)
            for name in ("image", "out")
        )
        image[::100] = np.nan
        tracemalloc.start()
        try:
            cd.correlate(image, np.ones((3, 3)), nan_policy="omit", padding_value=1, out=out)
            assert tracemalloc.get_traced_memory()[1] < 64 * 2**20
        finally:
            tracemalloc.stop()
        assert out[50, 0] == 3
