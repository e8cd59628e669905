"""Nothing is stripped: a mask, a unit or a gradient on any operand is refused, never dropped."""

import astropy.units as u
import ml_dtypes
import numpy as np
import pytest
import torch
import xarray as xr
import zarr
from astropy.nddata import CCDData
from astropy.table import Column, MaskedColumn
from astropy.utils.masked import Masked
from numpy.testing import assert_allclose, assert_array_equal

import convdispatch as cd


class MaskedOnConversion:
    """Like a netCDF variable."""

    def __init__(self, values):
        self._values = values

    def __array__(self, dtype=None, copy=None):
        return np.ma.array(self._values, mask=True)


class WithUnits:
    """Like a quantity of pint or unyt."""

    def __init__(self, values):
        self._values, self.units = values, "meter"

    def __array__(self, dtype=None, copy=None):
        return self._values


class Variable(WithUnits):
    """Like a variable of Keras or TensorFlow."""

    def __init__(self, values):
        self._values, self.trainable = values, True


CARRIERS = {
    "numpy.ma": (lambda v: np.ma.array(v, mask=True), "mask"),
    "Masked": (lambda v: Masked(v, mask=True), "mask"),
    "CCDData": (lambda v: CCDData(v, mask=np.ones(v.shape, bool), unit="adu"), "mask"),
    "MaskedColumn": (lambda v: MaskedColumn(v, mask=True), "mask"),
    "masked on conversion": (MaskedOnConversion, "mask"),
    "list of masked": (lambda v: [Masked(row, mask=True) for row in v], "mask"),
    "Quantity": (lambda v: v * u.km, "unit"),
    "Column": (lambda v: Column(v, unit="km"), "unit"),
    "units attribute": (WithUnits, "unit"),
    "list of quantities": (lambda v: list(v * u.km), "unit"),
    "DataArray of Quantity": (lambda v: xr.DataArray(v * u.km), "unit"),
    "variable": (Variable, "gradient"),
    "list of tensors": (lambda v: list(torch.tensor(v, requires_grad=True)), "gradient"),
}
X, W, Y = np.ones((1, 1, 5)), np.ones((1, 1, 3)), np.ones((1, 1, 3))
OPERATOR = cd.conv_operator(W, X.shape)
CALLS = {
    "x": lambda wrap: cd.conv(wrap(X), W),
    "w": lambda wrap: cd.conv(X, wrap(W)),
    "bias": lambda wrap: cd.conv_transpose(Y, W, wrap(np.ones(1))),
    "input grad": lambda wrap: cd.conv_input_grad(wrap(Y), W, X.shape),
    "kernel grad": lambda wrap: cd.conv_kernel_grad(Y, wrap(X), W.shape),
    "bias grad": lambda wrap: cd.bias_grad(wrap(Y), (1,)),
    "pool": lambda wrap: cd.avg_pool(wrap(X), (2,)),
    "pool grad": lambda wrap: cd.max_pool_grad(Y, wrap(X), (3,), stride=1),
    "prepare": lambda wrap: cd.prepare(wrap(W)),
    "matrix": lambda wrap: cd.conv_matrix(wrap(W), X.shape),
    "product": lambda wrap: OPERATOR.dot(wrap(np.ones(5))),
    "matvec": lambda wrap: OPERATOR.matvec(wrap(np.ones(5))),
    "rmatmat": lambda wrap: OPERATOR.rmatmat(wrap(np.ones((3, 1)))),
    "right product": lambda wrap: OPERATOR.rdot(wrap(np.ones(3))),
    "transpose": lambda wrap: OPERATOR.T.dot(wrap(np.ones(3))),
    "adjoint": lambda wrap: OPERATOR.H.dot(wrap(np.ones(3))),
}


@pytest.mark.parametrize("carrier", CARRIERS)
def test_every_operand_refuses_what_it_cannot_honour(carrier):
    wrap, message = CARRIERS[carrier]
    for call in CALLS.values():
        call(np.asarray)
        with pytest.raises(TypeError, match=message):
            call(wrap)


@pytest.mark.parametrize("carrier", ["numpy.ma", "Masked", "Quantity"])
def test_out_refuses_a_mask_or_a_unit(carrier):
    wrap, message = CARRIERS[carrier]
    with pytest.raises(TypeError, match=message):
        cd.conv(X, W, out=wrap(Y.copy()))


def test_labels_are_not_mistaken_for_masks_or_units():
    x = xr.DataArray(X, dims=("mask", "unit", "x"), attrs={"units": "K"})
    assert_array_equal(cd.conv(x, W), 3 * Y, strict=True)


@pytest.mark.parametrize("name", ["int1", "uint4", "float8_e5m2", "float8_e4m3fn", "float4_e2m1fn"])
def test_dtypes_that_reuse_a_character_code_are_refused(name):
    for call in (CALLS[operand] for operand in ("x", "w", "pool", "bias grad", "prepare")):
        with pytest.raises(TypeError, match=f"has dtype {name}"):
            call(lambda values: np.zeros(values.shape, getattr(ml_dtypes, name)))


@pytest.mark.parametrize(
    ("other", "expected"),
    [("bfloat16", "bfloat16"), ("uint8", "bfloat16"), ("f2", "f4"), ("f8", "f8")],
)
def test_bfloat16_promotes_like_float16_and_is_rounded_once(other, expected):
    x, w = np.ones((1, 1, 600), ml_dtypes.bfloat16), np.ones((1, 1, 512), other)
    assert_array_equal(cd.conv(x, w), np.full((1, 1, 89), 512, expected), strict=True)
    assert_allclose(cd.avg_pool(x, (600,)).astype(float), 1)
    assert_array_equal(cd.bias_grad(x, (1,)), np.full(1, 600, x.dtype), strict=True)


def test_a_stored_out_names_its_library_and_the_alternative():
    with pytest.raises(TypeError, match=r"is a zarr\.Array; .* out\[\.\.\.\] = result"):
        cd.conv(X, W, out=zarr.zeros(Y.shape))
