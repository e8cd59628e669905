"""Our kernels on PyTorch's OpenMP threads."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import convdispatch as cd
from convdispatch.adapters.torch import _threads

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the team is used on Linux only")

_FORKING_PROGRAM = """
import os, signal
import torch

torch.set_num_threads(2)
x, w = torch.randn(4, 32, 48, 48).relu(), torch.randn(32, 32, 3, 3)  # OpenMP's threads start.

def call_uses_own_threads():
    import convdispatch as cd
    from convdispatch.adapters.torch._threads import _find_openmp_team
    cd.conv(x, w, backend="numba")  # In a child, this would hang on the parent's team.
    return _find_openmp_team() is None

def run_in_child():
    if not (pid := os.fork()):
        signal.alarm(120)
        os._exit(call_uses_own_threads())
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

print(run_in_child(), call_uses_own_threads(), run_in_child())
"""


@linux_only
def test_they_are_used_except_in_a_child_forked_before_or_after_our_import(python):
    assert python(_FORKING_PROGRAM, OMP_NUM_THREADS=2).split() == ["1", "False", "1"]


@pytest.fixture
def proc_directory(tmp_path, monkeypatch):
    """An empty stand-in for /proc."""
    monkeypatch.setattr(_threads, "_PROC_DIRECTORY", tmp_path)
    _threads._find_openmp_team.cache_clear()
    yield tmp_path
    _threads._find_openmp_team.cache_clear()


def test_a_call_works_without_proc(proc_directory):
    assert cd.correlate(torch.ones(3), torch.ones(2)).tolist() == [2, 2, 1]
    assert _threads._find_openmp_team() is None


@linux_only
@pytest.mark.parametrize("fork", [None, "before the import", "after the import"])
def test_a_fork_is_detected_where_the_kernel_reports_no_flags(proc_directory, monkeypatch, fork):
    """As under gVisor."""
    monkeypatch.setattr(os, "getppid", lambda: 7)
    if fork == "after the import":
        monkeypatch.setattr(_threads, "IMPORTING_PROCESS_ID", 7)
    for process, command in [
        ("self", "python"),
        ("7", "python" if fork == "before the import" else "sh"),
    ]:
        (proc_directory / process).mkdir()
        (proc_directory / process / "cmdline").write_text(command)
    (proc_directory / "self" / "stat").write_text("8 (python) R 7 8 8 0 0 0 0 0")
    assert (_threads._find_openmp_team() is None) == bool(fork)


#: Replaces PyTorch's entry into OpenMP, as a preloaded libiomp5 does, and counts the calls.
_PRELOADED_RUNTIME = """
#include <dlfcn.h>
typedef void Parallel(void *, void *, unsigned, unsigned);
int call_count;
void GOMP_parallel(void *function, void *data, unsigned threads, unsigned flags) {
    Parallel *parallel = dlsym(dlopen("libgomp.so.1", RTLD_NOW), "GOMP_parallel");
    call_count++;
    parallel(function, data, threads, flags);
}
"""


@linux_only
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_preloaded_runtime_is_used_and_thread_binding_keeps_all_cores(python, tmp_path):
    library = tmp_path / "runtime.so"
    command = ["cc", "-shared", "-fPIC", "-o", library, "-x", "c", "-", "-ldl"]
    subprocess.run(command, input=_PRELOADED_RUNTIME, text=True, check=True)
    program = """
        import ctypes, os
        cpu_count = len(os.sched_getaffinity(0))
        os.environ.pop("OMP_NUM_THREADS", None)
        import torch, convdispatch as cd
        from convdispatch.adapters.torch._threads import run_on_threads

        x, w = torch.randn(4, 32, 48, 48), torch.randn(32, 32, 3, 3)
        torch.set_num_threads(2)
        assert run_on_threads(cd.get_num_threads) == min(2, cpu_count)
        cd.set_num_threads(2)
        call_count = ctypes.c_int.in_dll(ctypes.CDLL(None), "call_count")
        call_count.value = 0
        cd.conv(x, w, backend="numba")
        assert call_count.value > 0
    """
    python(program, LD_PRELOAD=library, OMP_PLACES="threads")


@pytest.fixture
def set_thread_counts():
    original = torch.get_num_threads()
    yield lambda count, torch_count: (cd.set_num_threads(count), torch.set_num_threads(torch_count))
    cd.set_num_threads(None)
    torch.set_num_threads(original)


@pytest.mark.parametrize("counts", [(2, 2), (2, 3), (3, 1)], ids=str)
def test_concurrent_callers_get_the_bits_that_arrays_get(set_thread_counts, counts):
    x = torch.randn(4, 32, 48, 48, generator=torch.manual_seed(0))

    def compute_gradient(x):
        return cd.conv_kernel_grad(x, x, (32, 32, 3, 3), padding=1, backend="numba")

    expected = torch.from_numpy(compute_gradient(x.numpy()))
    set_thread_counts(*counts)
    with ThreadPoolExecutor(2) as callers:
        results = list(callers.map(compute_gradient, [x] * 4))
    assert all(torch.equal(result, expected) for result in results)
