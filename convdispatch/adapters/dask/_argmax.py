"""The indices of a max pooling: each input's position in its image, gathered at the maxima."""

from __future__ import annotations

from functools import partial
from math import prod

import dask.array as da
import numpy as np

from ..._core.arrays import get_namespace
from ..._frontend.call import resolve_cached
from ..._frontend.functions import CallArguments
from ._call import build_result
from ._operands import as_array, get_meta


def build_max_indices(call: CallArguments) -> da.Array:
    x, options = as_array("x", call.a), call.options.freeze()
    problem = resolve_cached("max_pool", (x.shape, None, None), (x.dtype,), None, options).problem
    xp, stop = get_namespace(get_meta(x)), x.ndim - problem.channels_last
    meta = xp.empty((0,) * x.ndim, np.float64)
    positions = da.map_blocks(partial(xp.zeros_like, dtype=np.float64), x, meta=meta)
    for dim in range(stop - problem.rank, stop):
        offsets = xp.arange(x.shape[dim]) * prod(x.shape[dim + 1 : stop])
        positions = positions + offsets.reshape(-1, *[1] * (x.ndim - 1 - dim))
    gathered = build_result(call._replace(function="max_pool_gather", a=positions, b=x))
    return gathered.astype(np.int64)
