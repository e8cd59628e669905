"""The stand-in must detect what is undefined on a GPU. Each test makes one such error."""

import cupy
import numpy as np
import pytest

SOURCE = r"""
extern "C" __global__ void __launch_bounds__(64) reverse(const float* in, float* out, int error) {
  __shared__ float staged[64], unused[64];
  const int i = threadIdx.x;
  if (error == 1 && i == 5) return;
  staged[i + (error == 2)] = in[i + (error == 3)];
  if (error != 4) __syncthreads();
  if (error == 5) staged[i] = staged[63 - i];
  if (error == 6) const_cast<float*>(in)[i] = 0;
  if (error == 7 && i < 8) __shfl_xor_sync(0xffffffff, i, 1);
  if (error == 8) out[i] = 2147483640 + error;
  if (error == 9) unused[0] = i;
  out[error == 10 ? 0 : i - (error == 11)] = error == 12 ? unused[i] : staged[63 - i];
}

extern "C" __global__ void swap_lanes(const float* in, float* out) {
  out[threadIdx.x] = __shfl_xor_sync(0xffffffff, in[threadIdx.x] * 0.5f, 3);
}
"""


def load_kernel(source, name):
    module = cupy.cuda.Module()
    module.load(source.encode())
    return module.get_function(name)


reverse = load_kernel(SOURCE, "reverse")
NONE = np.int32(0)


@pytest.fixture
def arrays():
    return cupy.asarray(np.arange(64, dtype="f4")), cupy.empty(64, "f4")


def test_barriers_order_threads(arrays):
    reverse((1,), (64,), (*arrays, NONE))
    assert arrays[1].get().tolist() == list(range(63, -1, -1))


def test_shuffles_exchange_within_a_warp(arrays):
    load_kernel(SOURCE, "swap_lanes")((1,), (64,), arrays)
    assert arrays[1].get().tolist() == [(i ^ 3) / 2 for i in range(64)]


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    ("error", "message"),
    [
        (1, "same barrier"),
        (2, "index out of bounds"),
        (3, "read of 4 bytes out of bounds"),
        (4, "read unset"),
        (5, "a barrier is missing"),
        (6, "write to an input"),
        (7, "only 8 lanes"),
        (8, "signed overflow"),
        (9, "a barrier is missing"),
        (10, "written twice"),
        (11, "write of 4 bytes out of bounds"),
        (12, "read unset"),
    ],
)
def test_errors_in_a_kernel(arrays, error, message, is_reversed, monkeypatch):
    monkeypatch.setattr(cupy.cuda.Function, "reverse_order", is_reversed)
    with pytest.raises(cupy.LaunchError, match=message):
        reverse((1,), (64,), (*arrays, np.int32(error)))


def test_the_other_order_starts_from_the_last_thread(arrays, reverse_order):
    with pytest.raises(cupy.LaunchError, match="thread 63"):
        reverse((1,), (64,), (*arrays, np.int32(6)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x, y: (x, y), "takes 3 arguments"),
        (lambda x, y: (x, y, 0), "int64 where i4"),
        (lambda x, y: (x, y, np.float32(0)), "float32 where i4"),
        (lambda x, y: (x, y, x), "an array where a value"),
        (lambda x, y: (x.get(), y, NONE), "where a device array"),
        (lambda x, y: (x.astype("i4"), y, NONE), "int32 where one of f4"),
        (lambda x, y: (x[::-1], y, NONE), "strided"),
        (lambda x, y: (x, x, NONE), "overlaps"),
    ],
)
def test_errors_in_the_arguments(arrays, arguments, message):
    with pytest.raises(cupy.LaunchError, match=message):
        reverse((1,), (64,), arguments(*arrays))


@pytest.mark.parametrize(
    ("grid", "block"),
    [((0,), (64,)), ((2**31,), (64,)), ((1, 65536), (64,)), ((1,), (1025,)), ((1,), (32, 4))],
)
def test_launch_limits(arrays, grid, block):
    with pytest.raises(cupy.LaunchError, match=r"not within|more than reverse allows"):
        reverse(grid, block, (*arrays, NONE))


def test_shared_memory_limit(arrays):
    oversized = load_kernel(SOURCE.replace("unused[64]", "unused[12288]"), "reverse")
    with pytest.raises(cupy.LaunchError, match="too much shared memory"):
        oversized((1,), (64,), (*arrays, NONE))


def test_fresh_memory_is_poisoned():
    assert np.isnan(cupy.empty(3, "c8").get()).all()
    assert (cupy.empty(3, "i8").get() > 2**62).all()


def test_arrays_stay_on_their_device(arrays):
    with cupy.cuda.Device(1):
        with pytest.raises(ValueError, match="is current"):
            load_kernel(SOURCE, "reverse")((1,), (64,), (*arrays, NONE))
        with pytest.raises(ValueError, match="is current"):
            arrays[0].astype("f8")


def test_host_arrays_do_not_mix_in(arrays):
    with pytest.raises(TypeError):
        np.asarray(arrays[0])
    with pytest.raises(TypeError):
        arrays[0] + np.ones(64)
    with pytest.raises(TypeError):
        arrays[0][...] = np.ones(64)


def test_reading_a_value_waits(arrays):
    with cupy.cuda.journal() as journal:
        float(arrays[0].max())
    assert [entry.kind for entry in journal] == ["array", "wait"]
