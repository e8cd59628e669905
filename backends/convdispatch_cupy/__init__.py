"""The `cupy` backend: CUDA kernels of our own, compiled at run time and launched through CuPy."""

from convdispatch.backend import Backend

from ._depthwise import Depthwise
from ._direct import Direct
from ._fft import Fft
from ._gemm import Gemm
from ._kernel import load_backend
from ._local import Local
from ._pooling import Pool
from ._winograd import Winograd

backend = Backend(
    "cupy",
    (Direct(), Gemm(), Depthwise(), Local(), Winograd(), Fft(), Pool()),
    load_backend,
    device="cuda",
)
