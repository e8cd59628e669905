"""CuPy's bindings of cuBLAS and cuFFT, on NumPy."""

import ctypes
from functools import partial
from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from . import cuda


def _view_matrices(dtype, address, pitch, stride, count, rows, columns):
    """`count` column-major matrices."""
    assert pitch >= rows
    length = (count - 1) * stride + (columns - 1) * pitch + rows
    memory = (ctypes.c_char * (length * dtype.itemsize)).from_address(address)
    strides = [step * dtype.itemsize for step in (stride, 1, pitch)]
    return as_strided(np.frombuffer(memory, dtype), (count, rows, columns), strides)


def _multiply_batched(dtype, handle, transposes_a, transposes_b, m, n, k, alpha, *arguments):
    """Sums sequentially in `dtype`, which is the least accurate order that cuBLAS uses."""
    if cuda.get_current_stream().is_capturing():
        raise NotImplementedError("calling cuBLAS API during stream capture is unsupported")
    assert handle == cuda.get_cublas_handle() and not transposes_b
    view, (beta, count) = partial(_view_matrices, dtype), arguments[6::4]
    a = view(*arguments[:3], count, k, m).mT if transposes_a else view(*arguments[:3], count, m, k)
    b, c = view(*arguments[3:6], count, k, n), view(*arguments[7:10], count, m, n)
    alpha, beta = (view(address, 1, 1, 1, 1, 1).item() for address in (alpha, beta))
    cuda.record("library", "cuBLAS")
    with np.errstate(all="ignore"):
        sums = sum(a[:, :, term, None] * b[:, None, term] for term in range(k))
        c[...] = alpha * sums + (beta * c if beta else 0)


cublas = SimpleNamespace(
    CUBLAS_OP_N=0,
    CUBLAS_OP_T=1,
    sgemmStridedBatched=partial(_multiply_batched, np.dtype("f4")),
    dgemmStridedBatched=partial(_multiply_batched, np.dtype("f8")),
)


class PlanNd:
    """Contiguous complex128 transforms only."""

    work_area = SimpleNamespace(mem=SimpleNamespace(size=0))

    def __init__(
        self, shape, inembed, istride, idist, onembed, ostride, odist, fft_type, batch, *layout
    ):
        assert 1 <= len(shape) <= 3 and inembed is onembed is None and fft_type == cufft.CUFFT_Z2Z
        self.shape, self.device = (batch, *shape), cuda.Device()

    def fft(self, a, out, direction):
        assert a.dtype == out.dtype == "c16" and a.device == self.device == cuda.Device()
        cuda.record("library", "cuFFT")
        inverse = partial(np.fft.ifftn, norm="forward")
        transform = {cufft.CUFFT_FORWARD: np.fft.fftn, cufft.CUFFT_INVERSE: inverse}[direction]
        with np.errstate(all="ignore"):
            result = transform(a._host.reshape(self.shape), axes=range(1, len(self.shape)))
        out._host[...] = result.reshape(out.shape)


cufft = SimpleNamespace(CUFFT_Z2Z=0x69, CUFFT_FORWARD=-1, CUFFT_INVERSE=1, PlanNd=PlanNd)
