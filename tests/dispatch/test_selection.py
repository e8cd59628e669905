"""Choosing a backend: the order of preferences, strictness, `explain`, and lazy loading."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import convdispatch as cd
from convdispatch.backend import Algorithm, Backend

X, W = np.ones((1, 1, 8, 8)), np.ones((1, 1, 3, 3))
LARGE = np.empty((8, 64, 56, 56), np.float32), np.empty((64, 64, 3, 3), np.float32)


class Constant(Algorithm):
    """Fills the result with its own cost, which shows who ran."""

    def __init__(self, value, refusal=None):
        self.name, self.value, self.reason = f"constant-{value}", value, refusal

    def refusal(self, problem):
        return self.reason

    def cost(self, problem):
        return self.value

    def run(self, problem, a, b, out, bias):
        out[...] = self.value


def fail_to_load():
    raise ImportError("libfoo is missing")


ONE, TWO = Backend("one", (Constant(1),)), Backend("two", (Constant(2),))
DECLINING = Backend("declining", (Constant(3, "it declines everything"),))
BROKEN = Backend("broken", (Constant(4),), load=fail_to_load)


def run_and_get_marker(**options):
    return cd.conv(X, W, **options).flat[0]


def get_selected_backend(**options):
    return cd.explain(cd.conv, X, W, **options).backend


@pytest.fixture(autouse=True)
def reset_default_backend(monkeypatch):
    monkeypatch.delenv("CONVDISPATCH_BACKEND", raising=False)
    yield
    cd.set_backend(None)
    cd.set_num_threads(None)


def test_order_is_call_block_process_environment_automatic(monkeypatch):
    assert get_selected_backend() == "numpy"
    monkeypatch.setenv("CONVDISPATCH_BACKEND", "scipy")
    assert get_selected_backend() == "scipy"
    cd.set_backend(ONE)
    assert run_and_get_marker() == 1
    with cd.use_backend(TWO):
        assert run_and_get_marker() == 2
        assert run_and_get_marker(backend="numpy") == 9
    assert run_and_get_marker() == 1
    cd.set_backend(None)
    assert get_selected_backend() == "scipy"


def test_blocks_nest_and_unwind_on_errors():
    with cd.use_backend(ONE):
        with pytest.raises(KeyError), cd.use_backend(TWO):
            raise KeyError
        assert run_and_get_marker() == 1
        with cd.use_backend(None):
            assert get_selected_backend() == "numpy"


def test_a_block_holds_in_its_own_thread_only():
    cd.set_backend(TWO)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with cd.use_backend(ONE):
            assert (run_and_get_marker(), pool.submit(run_and_get_marker).result()) == (1, 2)


def test_a_block_holds_in_its_own_task_only():
    async def task(backend):
        with cd.use_backend(backend):
            await asyncio.sleep(0)
            return run_and_get_marker()

    async def for_product_and_oracle():
        return await asyncio.gather(task(ONE), task(TWO))

    assert asyncio.run(for_product_and_oracle()) == [1, 2]


def test_a_list_gives_the_first_that_can_run_not_the_cheapest():
    assert run_and_get_marker(backend=["no-such-backend", BROKEN, DECLINING, TWO, ONE]) == 2


def test_a_backend_runs_its_cheapest_algorithm_unless_one_is_named():
    backend = Backend("several", (Constant(7), Constant(5), Constant(4, "no")))
    assert run_and_get_marker(backend=backend) == 5
    assert run_and_get_marker(backend=backend, algorithm="constant-7") == 7
    with cd.use_backend(backend):
        assert run_and_get_marker(algorithm="constant-7") == 7


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": "nmupy"}, "unknown backend.*numpy"),
        ({"backend": DECLINING}, "declines everything.*numpy/im2col"),
        ({"backend": BROKEN}, "libfoo is missing.*numpy/im2col"),
        ({"backend": [DECLINING, BROKEN]}, "declines everything.*libfoo"),
        ({"backend": []}, "empty"),
        ({"backend": "numpy", "algorithm": "winograd"}, "unknown algorithm.*im2col"),
        ({"algorithm": "im2col"}, "one named backend"),
        ({"backend": ["numpy", "scipy"], "algorithm": "im2col"}, "one named backend"),
    ],
)
def test_a_named_backend_is_never_replaced(options, words):
    with pytest.raises(cd.BackendError, match=words):
        run_and_get_marker(**options)


def test_default_backends_are_strict_too(monkeypatch):
    with cd.use_backend(DECLINING), pytest.raises(cd.BackendError, match="declines everything"):
        run_and_get_marker()
    for choose in (cd.set_backend, lambda backend: cd.use_backend(backend).__enter__()):
        with pytest.raises(cd.BackendError, match="libfoo"):
            choose(BROKEN)
    monkeypatch.setenv("CONVDISPATCH_BACKEND", "nmupy")
    with pytest.raises(cd.BackendError, match="nmupy"):
        run_and_get_marker()


def test_only_the_call_moves_data_to_another_device():
    elsewhere = Backend("elsewhere", (Constant(1),), device="cuda")
    assert get_selected_backend(backend=elsewhere) == "elsewhere"
    with cd.use_backend(elsewhere), pytest.raises(cd.BackendError, match="only backend="):
        run_and_get_marker()


def test_an_unknown_operation_is_declined_for_the_algorithm():
    algorithm = Constant(1)
    algorithm.operations = frozenset({"forward"})
    with pytest.raises(cd.BackendError, match="does not implement the operation 'input_grad'"):
        cd.conv_transpose(X, W, backend=Backend("forward-only", (algorithm,)))


def test_large_float_problems_go_to_numba_at_any_thread_count():
    choices = set()
    for count in (1, 64):
        cd.set_num_threads(count)
        choice = cd.explain(cd.conv, *LARGE)
        choices.add((choice.backend, choice.algorithm))
    assert [backend for backend, _ in choices] == ["numba"]


def test_explain_runs_nothing_and_lists_every_candidate():
    out = np.zeros((1, 1, 6, 6))
    choice = cd.explain(cd.conv, X, W, out=out, backend=[DECLINING, "scipy"])
    assert (choice.backend, choice.algorithm) == ("scipy", "sparse")
    assert not out.any()
    for words in (
        "declining/constant-3",
        "declines everything",
        "numpy/im2col",
        "not the one asked for",
    ):
        assert words in str(choice)
    assert run_and_get_marker() == 9


def test_explain_raises_what_the_call_would():
    with pytest.raises(ValueError, match="stride"):
        get_selected_backend(stride=0)
    with pytest.raises(TypeError, match="dispatched nothing"):
        cd.explain(cd.output_size, 8, 3)


def test_thread_count_is_as_set_else_omp_else_the_usable_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert 1 <= cd.get_num_threads() <= os.cpu_count()
    monkeypatch.setenv("OMP_NUM_THREADS", "37")
    assert cd.get_num_threads() == 37
    cd.set_num_threads(np.int64(3))
    assert cd.get_num_threads() == 3


def test_importing_and_a_small_call_load_no_heavy_library(python):
    program = """
        import sys
        import convdispatch as cd
        import numpy as np
        for dtype in (np.float32, np.float64, int):
            x, w = np.ones((1, 1, 8, 8), dtype), cd.prepare(np.ones((1, 1, 3, 3), dtype))
            y = cd.conv(x, w)
            cd.conv_input_grad(y, w, x.shape), cd.conv_kernel_grad(y, x, w.shape)
        print(*{"numba", "llvmlite", "scipy", "cupy", "torch", "dask"} & set(sys.modules))
    """
    assert python(program) == ""
