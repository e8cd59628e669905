import pytest

from benchmarks import dask_arrays

TINY = {"tiny": ((2, 2, 8, 8), (1, 2, 4, 4), (2, 2, 3, 3))}


def test_each_operation_is_timed_each_way(monkeypatch):
    monkeypatch.setattr(dask_arrays, "IN_MEMORY", TINY)
    rows = dask_arrays.measure_in_memory(rounds=1).splitlines()[2:]
    assert [row.count("x ") for row in rows] == [3, 3, 3]


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(dask_arrays, "IN_MEMORY", TINY)
    monkeypatch.setitem(dask_arrays.SINKS, "store", lambda lazy: 1.001 * lazy.compute())
    with pytest.raises(ArithmeticError):
        dask_arrays.measure_in_memory(rounds=1)
