"""Compiling and loading under damaged caches, hostile settings, Ctrl-C and `fork`."""

import os
import shutil

import pytest

import convdispatch as cd
from convdispatch.backend import get_cache_directory
from convdispatch_numba.compilation.disk_cache import read_object_code, write_object_code
from convdispatch_numba.compilation.loader import link
from convdispatch_numba.kernels.jit import Kernel
from convdispatch_numba.kernels.simd import Table

#: It needs no interpreter, so compiling it into an empty cache is quick.
TINY_KERNEL = """
import ctypes, os, signal, sys, threading, time
from convdispatch_numba.compilation.loader import link
from convdispatch_numba.kernels.jit import Kernel, inlined
from convdispatch_numba.kernels.simd import Table

@inlined
def double(value):
    return 2 * value

@Kernel
def kernel(table: Table) -> None:
    table[0] = double(21)

def run_kernel():
    function, result = kernel.specialize("float32"), ctypes.c_int64()
    link([function])
    arguments = ctypes.c_int64(ctypes.addressof(result))
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function.pointer.value)(ctypes.byref(arguments))
    return result.value
"""
RUN_KERNEL = "print(run_kernel(), 'numba' in sys.modules)"

CONVOLUTION = """
import os, signal, sys, threading, time
import numpy as np
import convdispatch as cd

def convolve():
    y = cd.conv(np.ones((2, 16, 32, 32), "f"), np.ones((16, 16, 3, 3), "f"), backend="numba")
    return abs(y - 144).max() < 1e-3
"""
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVDISPATCH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def warm_cache():
    exec(CONVOLUTION, namespace := {})
    assert namespace["convolve"]()


def test_the_environment_selects_the_directory(monkeypatch, tmp_path):
    monkeypatch.delenv("CONVDISPATCH_CACHE_DIR", raising=False)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert get_cache_directory() == tmp_path / "convdispatch"
    monkeypatch.setenv("CONVDISPATCH_CACHE_DIR", str(tmp_path))
    assert get_cache_directory() == tmp_path


def test_a_damaged_or_misnamed_file_is_a_miss(cache_directory):
    write_object_code("name", b"object code")
    assert read_object_code("name") == b"object code"
    shutil.copy(file := cache_directory / "name", cache_directory / "other")
    assert read_object_code("other") is None
    content = file.read_bytes()
    for index in range(len(content)):
        flipped = bytes([content[index] ^ 1])
        for damaged in (content[:index], content[:index] + flipped + content[index + 1 :]):
            file.write_bytes(damaged)
            assert read_object_code("name") is None


def test_a_truncated_file_is_replaced_whatever_numba_is_told(python, cache_directory):
    assert python(TINY_KERNEL + RUN_KERNEL) == "42 False"
    (file,) = cache_directory.iterdir()
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2])
    settings = {"DISABLE_JIT": 1, "CPU_NAME": "generic", "BOUNDSCHECK": 1, "DEBUGINFO": 1}
    environment = {f"NUMBA_{name}": value for name, value in settings.items()}
    assert python(TINY_KERNEL + RUN_KERNEL, **environment) == "42 False"
    assert file.read_bytes() == content


def test_it_works_with_no_writable_directory_and_no_interpreter_to_start(python, cache_directory):
    cache_directory.touch()  # A file blocks the path, since permissions do not stop the superuser.
    frozen = "sys.executable, sys.exec_prefix = 'application', os.devnull\n"
    assert python(TINY_KERNEL + frozen + RUN_KERNEL) == "42 True"


def test_sources_that_changed_after_the_import_are_not_used(python, cache_directory):
    program = f"""{TINY_KERNEL}
from convdispatch_numba.kernels import prefetch

@Kernel
def kernel(table: Table) -> None:
    table[0] = prefetch.CURSOR_WORDS

prefetch.CURSOR_WORDS = 7  # A child process reads another value from the file.
print(run_kernel())"""
    assert python(program) == "7"


def test_a_warm_process_compiles_nothing(python, warm_cache):
    modules = "{'numba', 'convdispatch_numba.compilation.process_pool'} & set(sys.modules)"
    assert python(f"{CONVOLUTION}print(convolve(), {modules})", NUMBA_DISABLE_JIT=1) == "True set()"


def test_a_compile_error_has_the_compilers_message(cache_directory):
    @Kernel
    def invalid(table: Table) -> None:
        table[0] = table.no_such_attribute

    with pytest.raises(cd.BackendError, match=r"(?s)compiling invalid.*no_such_attribute"):
        link([invalid.specialize("float32")])


def test_an_unusable_compiler_makes_the_backend_unavailable(python, cache_directory, tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('needs an older NumPy')")
    program = f"""{CONVOLUTION}
sys.path.insert(0, {str(tmp_path)!r})
(backend,) = (backend for backend in cd.list_backends() if backend.name == "numba")
y = cd.conv(np.ones((2, 16, 32, 32), "f"), np.ones((16, 16, 3, 3), "f"))
print(backend.available, "needs an older NumPy" in backend.reason, y.max())"""
    assert python(program) == "False True 144.0"


@needs_fork
def test_ctrl_c_and_fork_during_compilation(python, cache_directory):
    program = f"""{TINY_KERNEL}
def interrupt_once_compiling():
    while not any(thread.name == "convdispatch-compiler" for thread in threading.enumerate()):
        time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGINT)

threading.Thread(target=interrupt_once_compiling).start()
try:
    run_kernel()
except KeyboardInterrupt:
    print("interrupted before the end:", not os.path.exists({str(cache_directory)!r}))
if not (child := os.fork()):
    signal.alarm(100)
    os._exit(run_kernel())
print(run_kernel(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))"""
    assert python(program).splitlines() == ["interrupted before the end: True", "42 42"]


def test_ctrl_c_at_any_import_leaves_the_backend_usable(python, warm_cache):
    program = f"""{CONVOLUTION}
interrupted = set()

def interrupt_each_import_once(event, arguments):
    if event == "import" and arguments[0].startswith(("convdispatch", "llvmlite")):
        if arguments[0] not in interrupted:
            interrupted.add(arguments[0])
            raise KeyboardInterrupt

sys.addaudithook(interrupt_each_import_once)
while True:
    try:
        print(convolve(), len(interrupted) > 30)
        break
    except KeyboardInterrupt:
        pass"""
    assert python(program) == "True True"


@needs_fork
def test_fork_at_any_stage_of_another_threads_first_call(python, warm_cache):
    program = f"""{CONVOLUTION}
stages = ["convdispatch_numba.algorithms", "llvmlite.binding", "convdispatch_numba.runtime.program"]
reached = threading.Semaphore(0)

def pause_in_import(event, arguments):
    if event == "import" and arguments[0] in stages and threading.current_thread() is thread:
        reached.release()
        time.sleep(0.1)

thread = threading.Thread(target=convolve)
sys.addaudithook(pause_in_import)
thread.start()
children = []
for stage in stages:
    assert reached.acquire(timeout=60)
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(0 if convolve() else 1)
    children.append(child)
print([os.waitpid(child, 0)[1] for child in children])"""
    assert python(program) == "[0, 0, 0]"
