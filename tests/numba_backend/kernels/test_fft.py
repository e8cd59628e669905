"""The tile FFT against NumPy's, for every kind of factorisation."""

import numpy as np
import pytest

from convdispatch_numba.convolution.channel_blocked.transform.transforms import (
    FourierTransform,
    TileView,
)
from convdispatch_numba.hardware import get_lane_count
from convdispatch_numba.planning.transform_tiling import Tiling
from convdispatch_numba.runtime.addresses import OUT, A
from convdispatch_numba.runtime.program import Schedule


@pytest.mark.parametrize("size", [8, 12, 16, 24, 32, 48, 96, 128, 384, 2048])
def test_two_real_tiles_are_one_complex_transform(size, normal):
    dtype = np.dtype(np.float32)
    lane_count, schedule = get_lane_count(dtype), Schedule(dtype, 0)
    tiles, points = normal(2, size, lane_count, dtype=dtype), np.empty((size, 2, lane_count), dtype)
    transform = FourierTransform([Tiling(size, 2, (range(2),), 1)], lane_count)
    src, dst = TileView(A, [(size, lane_count)]), transform.view_points(OUT, 2 * lane_count)
    table = np.array([[0, size * lane_count, 0]])
    program = schedule.add_program(
        transform.emit_input_transform(schedule, src, dst, table, lane_count)
    )
    schedule.add_stage(schedule.make_invocations([program]))
    schedule.run(tiles, None, points)
    expected = np.fft.fft(tiles[0] + 1j * tiles[1].astype(np.float64), axis=0)
    np.testing.assert_allclose(points[:, 0] + 1j * points[:, 1], expected, atol=1e-6 * size)
