"""Overlap of `out` with an operand, through any number of maps of one file."""

import mmap
import tempfile
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_allclose

import convdispatch as cd
from convdispatch._core import overlap

VIEWS = {
    "memmap": lambda file: np.memmap(file, float, "r+"),
    "frombuffer": lambda file: np.frombuffer(mmap.mmap(file.fileno(), 0)),
    "as_strided": lambda file: as_strided(np.memmap(file, float, "r+")),
}


@pytest.fixture(params=["Linux", "no /proc"])
def platform(request, monkeypatch):
    if request.param != "Linux":
        monkeypatch.setattr(overlap, "_MAPS_FILE", Path("/no/such/file"))
    return request.param


@pytest.mark.usefixtures("platform")
@pytest.mark.parametrize("view", VIEWS)
def test_out_may_be_a_second_map_of_an_unnamed_file(normal, view):
    image, kernel = normal(300, 300), normal(3, 3)
    with tempfile.TemporaryFile() as file:
        image.tofile(file)
        source, out = (VIEWS[view](file).reshape(image.shape) for _ in range(2))
        assert overlap.find_memory_map(source) is not None
        cd.correlate(source, kernel, out=out, backend="numba")
        assert_allclose(out, cd.correlate(image, kernel), atol=1e-12)


@pytest.mark.usefixtures("platform")
def test_two_attachments_of_shared_memory_overlap():
    first = SharedMemory(create=True, size=80)
    second = SharedMemory(first.name)
    try:
        assert overlap.may_overlap(np.frombuffer(first.buf), np.frombuffer(second.buf))
    finally:
        first.unlink()


def test_other_files_and_other_parts_of_a_file_do_not_overlap(platform, tmp_path):
    with tempfile.TemporaryFile() as file, tempfile.TemporaryFile() as other_file:
        mapped, other = (np.memmap(f, float, "w+", shape=4096) for f in (file, other_file))
        tail = np.memmap(file, float, "r+", offset=8 * 2048)
        assert overlap.may_overlap(mapped[2048:2049], tail)
        assert overlap.may_overlap(mapped[:2048], tail) == (platform != "Linux")
        assert overlap.may_overlap(mapped, other) == (platform != "Linux")
    named = (np.memmap(tmp_path / name, float, "w+", shape=8) for name in "ab")
    assert not overlap.may_overlap(*named)
