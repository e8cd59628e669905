"""The `scipy` backend: the convolution as a sparse matrix."""

from convdispatch.backend import Backend, import_atomically

from ._sparse import Sparse

backend = Backend("scipy", (Sparse(),), load=lambda: import_atomically("scipy.sparse"))
