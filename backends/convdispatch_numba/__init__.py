"""The `numba` backend: explicit-vector, multi-threaded kernels."""

from convdispatch.backend import Backend, import_atomically

from .algorithms import Direct, Fft, Winograd
from .pooling.algorithm import Pool


def _load_runtime() -> None:
    """Load the interpreter, which shows that kernels can be compiled and run on this machine."""
    import_atomically(f"{__name__}.runtime.thread_pool").load_interpreter()


backend = Backend("numba", (Direct(), Winograd(), Fft(), Pool()), load=_load_runtime)
