"""A test-only stand-in for the part of CuPy 14 that convdispatch uses. It runs on the CPU.

Whatever it lacks is something that convdispatch must not call before it is added here, with the
behaviour that CuPy's source gives it.
"""

import os
from functools import partial

import numpy as np

from . import cuda
from ._array import asarray, ndarray, operate, view
from ._libraries import cublas, cufft
from ._raw import Function, LaunchError, Module

__all__ = ["LaunchError", "asarray", "cuda", "ndarray"]
__version__ = "14 (stand-in)"

IS_STAND_IN = True

cuda.Function, cuda.Module, cuda.cublas, cuda.cufft = Function, Module, cublas, cufft
os.environ.setdefault("CUPY_CACHE_IN_MEMORY", "1")  # Its binaries do not belong in a real cache.


def empty(shape, dtype=float):
    """Fresh memory is poisoned: NaN in every float, and a wild value in every integer."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(0xFF if array.dtype.kind in "fcV" else 0x7B)
    return ndarray(array)


def zeros(shape, dtype=float):
    return operate("zeros", lambda: np.zeros(shape, dtype))


def ones(shape, dtype=float):
    return operate("ones", lambda: np.ones(shape, dtype))


def arange(start, stop=None, dtype=None):
    return operate("arange", np.arange, start, stop, dtype=dtype)


def ascontiguousarray(a):
    return operate("ascontiguousarray", np.ascontiguousarray, a)


def conjugate(a, out=None):
    result = operate("conjugate", np.conjugate, a, out=out)
    return result if out is None else out


def moveaxis(a, source, destination):
    return view(a, lambda host: np.moveaxis(host, source, destination))


def broadcast_to(array, shape):
    return view(array, lambda host: np.broadcast_to(host, shape))


def unique(ar, return_inverse):
    cuda.record("wait", "unique")
    return tuple(map(ndarray, np.unique(ar._host, return_inverse=return_inverse)))


def flip(a, axis=None):
    return view(a, lambda host: np.flip(host, axis))


def concatenate(tup, axis=0):
    return operate("concatenate", lambda *arrays: np.concatenate(arrays, axis), *tup)


def result_type(*arrays_and_dtypes):
    return np.result_type(*(getattr(each, "_host", each) for each in arrays_and_dtypes))


promote_types, issubdtype, inexact, integer = (
    np.promote_types,
    np.issubdtype,
    np.inexact,
    np.integer,
)
clip, full_like, isfinite, isnan, ones_like, round, where = (
    partial(operate, name, getattr(np, name))
    for name in ("clip", "full_like", "isfinite", "isnan", "ones_like", "round", "where")
)
