"""A memory map beside a Dask operand is read chunk by chunk, and stays out of pickles."""

import mmap
import pickle
import tracemalloc

import dask.array as da
import numpy as np
import pytest

import convdispatch as cd

LENGTH = 2**20


def map_buffer(path, access):
    with path.open("r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=access), offset=64)


def map_and_delete(path):
    array = np.memmap(path, np.float64, offset=64)
    path.unlink()
    return array


SHARED_MAPS = {
    "memmap": lambda path: np.memmap(path, np.float64, offset=64),
    "frombuffer": lambda path: map_buffer(path, mmap.ACCESS_WRITE),
}
PRIVATE_MAPS = {
    "copy-on-write memmap": lambda path: np.memmap(path, np.float64, "c", offset=64),
    "copy-on-write frombuffer": lambda path: map_buffer(path, mmap.ACCESS_COPY),
    "deleted": map_and_delete,
}


def build_gradient(kind, tmp_path):
    """The lazy kernel gradient of a reversed view of a map that sums to 7."""
    path = tmp_path / "a file.bin"
    path.write_bytes(bytes(64 + 8 * (LENGTH + 3)))
    x = (SHARED_MAPS | PRIVATE_MAPS)[kind](path)
    x[:6] = 100, 100, 100, 3, 0, 4
    grad = da.ones((1, 1, LENGTH), chunks=2**15)
    return cd.conv_kernel_grad(grad, x[None, None, :2:-1], (1, 1, 1), backend="numpy")


@pytest.mark.parametrize("kind", SHARED_MAPS | PRIVATE_MAPS)
def test_a_map_is_not_copied_whole(kind, tmp_path):
    cd.conv_kernel_grad(da.ones((1, 1, 8)), np.ones((1, 1, 8)), (1, 1, 1)).compute()  # Imports.
    lazy = build_gradient(kind, tmp_path)
    tracemalloc.start()
    result = lazy.compute(scheduler="sync")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result == 7 and peak_bytes < 8 * LENGTH / 2


@pytest.mark.parametrize("kind", SHARED_MAPS)
def test_a_shared_map_is_pickled_as_its_path(kind, tmp_path):
    pickled = pickle.dumps(build_gradient(kind, tmp_path))
    assert len(pickled) < LENGTH / 8
    assert pickle.loads(pickled).compute() == 7


@pytest.mark.parametrize("kind", PRIVATE_MAPS)
def test_a_private_map_is_pickled_chunk_by_chunk(kind, tmp_path):
    lazy = build_gradient(kind, tmp_path)
    assert max(len(pickle.dumps(task)) for task in dict(lazy.dask).values()) < LENGTH
    assert pickle.loads(pickle.dumps(lazy)).compute() == 7
