"""One budget in bytes for all that is kept between calls."""

import gc
import tracemalloc

import numpy as np
import pytest

import convdispatch as cd
from convdispatch._core import cache
from convdispatch.backend import Algorithm, Backend, Cache, memoize


@pytest.fixture(autouse=True)
def empty_caches():
    cd.clear_caches()
    yield
    cd.set_cache_limit(None)


class CountingAlgorithm(Algorithm):
    name = "counting"
    cost_calls = pack_calls = 0

    def cost(self, problem):
        self.cost_calls += 1
        return 1.0

    def pack(self, problem, w):
        self.pack_calls += 1
        return (np.empty(2**20, np.uint8),)

    def run(self, problem, a, b, out, bias):
        out[...] = 0


def test_a_long_cycle_of_shapes_is_planned_once():
    algorithm = CountingAlgorithm()
    backend = Backend("counting", (algorithm,))
    for length in 2 * [*range(1, 1500)]:
        cd.conv(np.ones((1, length)), [[[1.0]]], backend=backend)
    assert algorithm.cost_calls == 1499


def test_a_cycle_just_over_the_budget_mostly_hits():
    misses = []
    compute = memoize()(misses.append)
    cd.set_cache_limit(100 * cache.ENTRY_BYTES)
    for key in 20 * [*range(105)]:
        compute(key)
    assert 105 < len(misses) < 0.2 * 20 * 105


def test_the_budget_holds_across_caches_and_can_be_released():
    caches = Cache(), Cache()
    cd.set_cache_limit(10 * 2**20)
    for key in range(40):
        caches[key % 2].put(key, "value", 2**20)
    assert sum(len(each.entries) for each in caches) == 9
    caches[0].put("too large", "value", 11 * 2**20)
    assert caches[0].pop("too large") is None
    cd.clear_caches()
    assert cache.get_used_bytes() == 0
    assert not any(each.entries for each in caches)
    with pytest.raises(ValueError, match="size_bytes is -1"):
        cd.set_cache_limit(-1)


def test_a_prepared_kernel_keeps_many_sizes_within_the_budget():
    algorithm = CountingAlgorithm()
    backend, w = Backend("counting", (algorithm,)), cd.prepare([[[1.0]]])
    for length in 2 * [*range(1, 31)]:
        cd.conv(np.ones((1, length)), w, backend=backend)
    assert algorithm.pack_calls == 30
    assert cache.get_used_bytes() > 29 * 2**20
    del w
    assert cache.get_used_bytes() < 2**20


def test_real_calls_retain_no_more_than_the_budget():
    kernel = np.random.default_rng(0).standard_normal((45, 45), np.float32)
    images = [np.ones((700 + i, 750 - i), np.float32) for i in range(12)]
    cd.correlate(images[0], kernel)
    cd.clear_caches()
    cd.set_cache_limit(16 * 2**20)
    tracemalloc.start()
    try:
        for image in images:
            cd.correlate(image, kernel)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 18 * 2**20
        cd.clear_caches()
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 2 * 2**20
    finally:
        tracemalloc.stop()
