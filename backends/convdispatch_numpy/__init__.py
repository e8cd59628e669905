"""The `numpy` backend: im2col and col2im around BLAS, and pooling by slices."""

from convdispatch.backend import Backend

from ._im2col import Im2col
from ._pooling import Pool

backend = Backend("numpy", (Im2col(), Pool()))
