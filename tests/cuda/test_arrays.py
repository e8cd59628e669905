"""CuPy arrays as users have them, through every public function."""

import pickle

import cupy
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import convdispatch as cd
from convdispatch._core.overlap import may_overlap
from convdispatch._execution import convolution, convolution_lowering
from convdispatch.conformance import Call
from tests.cuda.on_device import LAST_DEVICE, OnDevice, watch_device

AUTOMATIC = OnDevice(None, None)
FUNCTIONS = ["conv", "conv_input_grad", "conv_kernel_grad"]

VIEWS = {
    "reversed": lambda xp, array: array[::-1, :, ::-1],
    "sliced": lambda xp, array: array[..., ::2],
    "offset": lambda xp, array: array[1:],
    "transposed": lambda xp, array: array.transpose(0, 1, 3, 2),
    "broadcast": lambda xp, array: xp.broadcast_to(array[:1], array.shape),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_give_the_bits_of_contiguous_arrays(view, normal):
    x, w = normal(3, 2, 9, 11), normal(4, 2, 3, 3)
    with LAST_DEVICE:
        views = [view(cupy, cupy.asarray(array)) for array in (x, w)]
        LAST_DEVICE.synchronize()
    with watch_device(LAST_DEVICE, may_wait=False):
        y, pooled = cd.conv(*views), cd.max_pool(views[0], 2)
    assert_array_equal(y.get(), AUTOMATIC(cd.conv, view(np, x).copy(), view(np, w).copy()))
    assert_array_equal(pooled.get(), cd.max_pool(view(np, x), 2))


def test_empty_batches_launch_nothing(launches):
    x, w = np.ones((0, 1, 6, 6)), np.ones((2, 1, 3, 3))
    y = AUTOMATIC(cd.conv, x, w)
    assert y.shape == (0, 2, 4, 4)
    assert AUTOMATIC(cd.conv_input_grad, y, w, x.shape).shape == x.shape
    assert_array_equal(AUTOMATIC(cd.conv_kernel_grad, y, x, w.shape), 0 * w)
    assert AUTOMATIC(cd.avg_pool, x, 2).shape == (0, 1, 3, 3)
    assert not launches


def test_a_basic_call_is_one_launch(normal, launches):
    AUTOMATIC(cd.conv, normal(2, 3, 8, 8), normal(4, 3, 3, 3), normal(4), padding="same")
    assert len(launches) == 1


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    ("w", "options"),
    [
        ((4, 3, 3, 3), {"padding_mode": "reflect"}),
        ((4, 3, 3, 3, 3, 2), {"padding_mode": "replicate", "sharing": "tiled"}),
        ((4, 19, 21, 3, 3, 3), {"padding_mode": "circular", "sharing": "local"}),
    ],
)
def test_subproblems_stay_on_the_device(function, w, options, uncached_patch, launches):
    uncached_patch.setattr(convolution, "_MAX_SMALL_COPY_BYTES", 0)
    uncached_patch.setattr(convolution_lowering, "SUBPROBLEM_BYTES", 2000)
    # Operands that need a wider copy are sliced.
    dtypes = ("float16", "float32")
    Call(function, (2, 3, 19, 21), w, {"padding": 1, **options}, dtypes)(AUTOMATIC)
    assert len(launches) > 4


def test_out_may_overlap_an_input(normal):
    x, w = normal(2, 3, 8, 8), normal(3, 3, 3, 3)
    image = cupy.asarray(x)
    assert cd.conv(image, cupy.asarray(w), padding=1, out=image) is image
    assert_allclose(image.get(), cd.conv(x, w, padding=1), atol=1e-12)


def test_overlap_is_detected_by_addresses():
    array = cupy.zeros(10)
    assert may_overlap(array[:5], array[4:]) and may_overlap(array[:3:-1], array[4:5])
    assert not may_overlap(array[:5], array[5:]) and not may_overlap(array[3:3], array)


@pytest.mark.parametrize(
    ("function", "shapes", "arguments", "options"),
    [
        (cd.bias_grad, [(3, 2, 5, 7)], [(2,)], {}),
        (cd.bias_grad, [(3, 5, 7, 2)], [(2, 2, 3)], {"channels_last": True, "per_sample": True}),
        (cd.correlate, [(9, 11), (3, 3)], [], {"padding_mode": "symmetric"}),
        (cd.correlate, [(9, 11, 3), (3, 3)], [], {"channel_axis": -1}),
        (cd.correlate, [(3, 9, 11), (3, 3)], [], {"channel_axis": 0}),
    ],
)
def test_functions_built_on_top(function, shapes, arguments, options, normal):
    arrays = [normal(*shape) for shape in shapes]
    with LAST_DEVICE:
        uploaded = [cupy.asarray(array) for array in arrays]
        LAST_DEVICE.synchronize()
    with watch_device(LAST_DEVICE, may_wait=False):
        result = function(*uploaded, *arguments, **options)
    assert result.device == LAST_DEVICE
    assert_allclose(result.get(), function(*arrays, *arguments, **options), atol=1e-12)


def test_a_prepared_kernel_is_a_copy_and_pickles(normal):
    x, w = normal(1, 2, 7), normal(3, 2, 3)
    original = cupy.asarray(w)
    prepared = cd.prepare(original)
    original[...] = 0
    for kernel in (prepared, pickle.loads(pickle.dumps(prepared))):
        assert_allclose(cd.conv(cupy.asarray(x), kernel).get(), cd.conv(x, w), atol=1e-12)


def test_a_prepared_numpy_kernel_follows_the_current_device(normal):
    x, w = normal(1, 2, 7), cd.prepare(normal(3, 2, 3))
    first = cd.conv(x, w, backend="cupy")
    with LAST_DEVICE:
        assert_array_equal(cd.conv(x, w, backend="cupy"), first)


def test_integer_overflow_is_refused():
    with pytest.raises(OverflowError):
        AUTOMATIC(cd.conv, np.full((1, 1, 3), 2**40), np.full((1, 1, 2), 2**23))


def test_only_the_call_moves_arrays(normal):
    x, w = normal(1, 2, 7), normal(3, 2, 3)
    on_device = cupy.asarray(x), cupy.asarray(w)
    assert_array_equal(cd.conv(*on_device, backend="numpy").get(), cd.conv(x, w, backend="numpy"))
    assert cd.explain(cd.conv, x, w).backend != "cupy"
    with cd.use_backend("numpy"), pytest.raises(cd.BackendError, match="only backend="):
        cd.conv(*on_device)
    with cd.use_backend("cupy"), pytest.raises(cd.BackendError, match="only backend="):
        cd.conv(x, w)
    with pytest.raises(TypeError, match="different devices"):
        cd.conv(on_device[0], w)


@pytest.mark.skipif(LAST_DEVICE.id == 0, reason="needs two devices")
def test_two_devices_are_refused():
    with LAST_DEVICE:
        x = cupy.ones((1, 1, 3))
    with pytest.raises(TypeError, match="different devices"):
        cd.conv(x, cupy.ones((1, 1, 3)))
