"""A device array that is a NumPy array inside, and offers no more than CuPy's does."""

import ctypes
import operator
from types import SimpleNamespace

import numpy as np

from . import cuda


class MemoryPointer:
    def __init__(self, host, device_id):
        self._host, self.device_id = host, device_id

    ptr = property(lambda self: self._host.ctypes.data)

    def memset_async(self, value, size):
        assert size <= self._host.nbytes and self._host.flags.c_contiguous
        cuda.record("array", "memset")
        ctypes.memset(self.ptr, value, size)


class ndarray:
    __module__ = "cupy"
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, host, device=None):
        is_supported = host.dtype.char in "?bBhHiIlLqQefdFD" or host.dtype.name == "bfloat16"
        if not (is_supported and host.dtype.isnative):
            raise ValueError(f"Unsupported dtype {host.dtype}")
        self._host = host
        self._device = cuda.Device(device).id

    shape = property(lambda self: self._host.shape)
    strides = property(lambda self: self._host.strides)
    dtype = property(lambda self: self._host.dtype)
    ndim = property(lambda self: self._host.ndim)
    real = property(lambda self: view(self, np.real))
    size = property(lambda self: self._host.size)
    itemsize = property(lambda self: self._host.itemsize)
    nbytes = property(lambda self: self._host.nbytes)
    device = property(lambda self: cuda.Device(self._device))
    data = property(lambda self: MemoryPointer(self._host, self._device))

    @property
    def flags(self):
        flags = self._host.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    def check_device(self):
        if self._device != cuda.runtime.getDevice():
            raise ValueError(f"an array on {self.device} is used while {cuda.Device()} is current")

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __reduce__(self):
        return asarray, (self.get(),)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def get(self, out=None):
        cuda.record("wait", "get")
        if out is None:
            return self._host.copy()
        if (out.shape, out.dtype) != (self.shape, self.dtype) or not out.flags.c_contiguous:
            raise ValueError("out must be contiguous, and of the array's shape and dtype")
        out[...] = self._host
        return out

    def __getitem__(self, index):
        return view(self, lambda host: host[_host_index(index)])

    def __setitem__(self, index, value):
        operate("setitem", operator.setitem, self, Literal(_host_index(index)), value)

    def reshape(self, *shape):
        return view(self, lambda host: host.reshape(*shape))

    def ravel(self):
        return view(self, np.ravel)

    def transpose(self, *axes):
        return view(self, lambda host: host.transpose(*axes))

    def astype(self, dtype, order="K", copy=True):
        return operate("astype", np.ndarray.astype, self, dtype=dtype, order=order, copy=copy)

    def copy(self, order="C"):
        return operate("copy", np.copy, self, order=order)

    def take(self, indices, axis=None):
        # CuPy wraps indices around, where NumPy raises. Raising is the stricter.
        return operate("take", np.take, self, indices, axis=axis)

    def sum(self, axis=None, dtype=None, keepdims=False):
        return operate("sum", np.sum, self, axis=axis, dtype=dtype, keepdims=keepdims)

    def max(self):
        return operate("max", np.max, self)

    def any(self):
        return operate("any", np.any, self)

    def all(self):
        return operate("all", np.all, self)

    def min(self):
        return operate("min", np.min, self)


class Literal:
    """An argument of `operate` that is no operand."""

    def __init__(self, value):
        self.value = value


def operate(name, function, *operands, **options):
    """Run `function` as CuPy would a kernel of its own: on arrays of the current device only."""

    def unwrap(operand):
        if isinstance(operand, ndarray):
            operand.check_device()
            return operand._host
        if isinstance(operand, np.ndarray | list):
            raise TypeError(f"Unsupported type {type(operand)} in {name}")
        return operand.value if isinstance(operand, Literal) else operand

    cuda.record("array", name)
    with np.errstate(all="ignore"):
        result = function(*map(unwrap, operands), **{k: unwrap(v) for k, v in options.items()})
    return None if result is None else ndarray(np.asarray(result))


def view(array, function):
    """What `function` makes of an array. That is an operation only if it has to copy."""
    result = np.asarray(function(array._host))
    if result.size and not np.may_share_memory(result, array._host):
        array.check_device()
        cuda.record("array", "copy")
    return ndarray(result, array._device)


def asarray(a, dtype=None):
    if isinstance(a, ndarray):
        return a if dtype is None else a.astype(dtype, copy=False)
    cuda.record("upload", "asarray")
    host = np.array(a, dtype)
    return ndarray(host.astype(host.dtype.newbyteorder("="), copy=False))


def _host_index(index):
    parts = []
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, np.ndarray | list):
            part = asarray(part)
        if isinstance(part, ndarray):
            part.check_device()
            if part.dtype == bool:
                cuda.record("wait", "boolean index")
        parts.append(part._host if isinstance(part, ndarray) else part)
    # With an ellipsis, NumPy returns a view even of one element, as CuPy always does.
    return tuple(parts) if any(part is ... for part in parts) else (*parts, ...)


def _add_operator(name):
    def method(self, *others):
        result = operate(name, getattr(np.ndarray, name), self, *others)
        return self if name.startswith("__i") and others else result

    setattr(ndarray, name, method)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    for _form in ("", "r", "i"):
        _add_operator(f"__{_form}{_name}__")
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert", "and", "or"):
    _add_operator(f"__{_name}__")
for _kind in (bool, int, float):
    setattr(ndarray, f"__{_kind.__name__}__", lambda self, kind=_kind: kind(self.get()))
