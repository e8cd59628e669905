import numpy as np
import pytest

from convdispatch_numba.kernels.jit import Kernel
from convdispatch_numba.kernels.simd import Table


def test_keywords_and_defaults_bind_like_a_call():
    @Kernel
    def kernel(table: Table, count: int, accumulates: int = 0) -> None:
        pass

    table = np.zeros(1, int)
    assert kernel(count=3, table=table).arguments == (table, 3, 0)
    with pytest.raises(TypeError, match=r"kernel.*'count'"):
        kernel(table, accumulates=1)
