"""Neural-network convolutions on plain arrays: shared, tiled and locally connected."""

from ._api.convolution import bias_grad, conv, conv_input_grad, conv_kernel_grad, output_size
from ._api.explain import Explanation, explain
from ._api.filters import convolve, correlate
from ._api.linalg import conv_matrix, conv_operator
from ._api.pooling import avg_pool, avg_pool_grad, max_pool, max_pool_grad
from ._api.prepare import prepare
from ._api.settings import set_cache_limit, set_num_threads
from ._api.transpose import conv_transpose, conv_transpose_input_grad, conv_transpose_kernel_grad
from ._core.cache import clear_caches
from ._core.protocol import BackendError
from ._core.threads import get_num_threads
from ._dispatch.preference import set_backend, use_backend
from ._dispatch.registry import BackendInfo, list_backends
from ._frontend.prepared_kernel import PreparedKernel
from ._migration import register_moved_modules

register_moved_modules()

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "BackendInfo",
    "Explanation",
    "PreparedKernel",
    "avg_pool",
    "avg_pool_grad",
    "bias_grad",
    "clear_caches",
    "conv",
    "conv_input_grad",
    "conv_kernel_grad",
    "conv_matrix",
    "conv_operator",
    "conv_transpose",
    "conv_transpose_input_grad",
    "conv_transpose_kernel_grad",
    "convolve",
    "correlate",
    "explain",
    "get_num_threads",
    "list_backends",
    "max_pool",
    "max_pool_grad",
    "output_size",
    "prepare",
    "set_backend",
    "set_cache_limit",
    "set_num_threads",
    "use_backend",
]
