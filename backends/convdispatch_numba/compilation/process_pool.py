"""The child processes that compile kernels in parallel, and exit when idle.

Each is driven by a daemon thread, so callers only wait on an event, which Ctrl-C interrupts.
`multiprocessing` would not do: it reimports the user's main module or forks, and daemonic
processes such as a `DataLoader`'s workers may not use it.
"""

import gc
import os
import pickle
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from queue import Empty, SimpleQueue

from convdispatch.backend import (
    BackendError,
    fork_lock,
    get_cache_directory,
    get_memory_limit,
    get_num_threads,
    get_usable_cpus,
    get_vector_bits,
)

from .disk_cache import write_object_code
from .source import KernelSource

_MAX_PROCESSES = 8
#: A compiler takes about a quarter of this.
_MEMORY_BYTES_PER_PROCESS = 2**30
_IDLE_TIMEOUT_SECONDS = 10
#: Precedes the hexadecimal object code in a child's output. The rest of it is diagnostics.
_REPLY_PREFIX = b"object code:"
_CHILD_SCRIPT = f"""
import pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = pickle.load(sys.stdin.buffer)
import {__name__} as process_pool
process_pool.serve_requests()
"""


class Compilation:
    """One request, and later its object code or the compiler's diagnostics."""

    def __init__(self, fingerprint: str, source: KernelSource) -> None:
        self.fingerprint, self.source = fingerprint, source
        self.code, self.diagnostics = b"", ""
        #: A compilation may be queued several times; the thread that acquires this runs it.
        self.claim = threading.Lock()
        self.finished = threading.Event()

    def wait_for_code(self) -> bytes:
        while not self.finished.wait(0.1):  # On Windows, Ctrl-C is seen only between waits.
            pass
        if not self.code:
            raise BackendError(f"compiling {self.fingerprint} failed:\n{self.diagnostics}")
        return self.code


class _ProcessPool:
    """Its state is guarded by `fork_lock`."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Compilation] = SimpleQueue()
        self._unfinished: dict[str, Compilation] = {}
        self._threads: set[threading.Thread] = set()

    def submit(self, fingerprint: str, source: KernelSource) -> Compilation:
        # The order of these steps leaves a valid state wherever Ctrl-C interrupts them.
        compilation = self._unfinished.get(fingerprint) or Compilation(fingerprint, source)
        self._queue.put(compilation)
        self._unfinished[fingerprint] = compilation
        self._threads = {thread for thread in self._threads if thread.is_alive()}
        memory_quota = max(get_memory_limit() // _MEMORY_BYTES_PER_PROCESS, 1)
        limit = min(len(self._unfinished), get_num_threads(), memory_quota, _MAX_PROCESSES)
        if len(self._threads) < limit:
            thread = threading.Thread(
                target=self._drive_child,
                args=(get_usable_cpus(),),
                name="convdispatch-compiler",
                daemon=True,
            )
            self._threads.add(thread)
            thread.start()
        return compilation

    def _drive_child(self, cpus: frozenset[int]) -> None:
        if hasattr(os, "sched_setaffinity"):
            with suppress(OSError):
                os.sched_setaffinity(0, cpus)
        child = None
        while compilation := self._take_compilation():
            if child and child.poll() is not None:  # After an error, or killed while idle.
                _stop_child(child)
                child = None
            try:
                child = child or _start_child()
                if not (child and _compile_in_child(child, compilation)):
                    with fork_lock:
                        compilation.code = _compile(compilation.fingerprint, compilation.source)
            except Exception:
                compilation.diagnostics += traceback.format_exc()
            with fork_lock:
                self._unfinished.pop(compilation.fingerprint, None)
            compilation.finished.set()
        if child:
            _stop_child(child)

    def _take_compilation(self) -> Compilation | None:
        """The next one that no thread has taken, or None after the idle timeout."""
        while True:
            try:
                compilation = self._queue.get(timeout=_IDLE_TIMEOUT_SECONDS)
            except Empty:
                with fork_lock:
                    if self._queue.empty():
                        self._threads.discard(threading.current_thread())
                        return None
            else:
                if compilation.claim.acquire(blocking=False):
                    return compilation


def _start_child() -> subprocess.Popen[bytes] | None:
    """A compiler process, or None in a frozen application or a sandbox that cannot start one."""
    # In an embedded interpreter, `sys.executable` may be the host program.
    name = "python.exe" if os.name == "nt" else "bin/python{}.{}".format(*sys.version_info)
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    executable = sys.executable if is_python else Path(sys.exec_prefix, name)
    environment = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    environment |= {
        "CONVDISPATCH_CACHE_DIR": str(get_cache_directory()),
        "CONVDISPATCH_VECTOR_BITS": str(get_vector_bits()),
        "NUMBA_DISABLE_JIT": "0",  # This overrides a `.numba_config.yaml`.
        "NUMBA_OPT": "0",  # `codegen` optimises each kernel once, with its helpers inlined.
        "OPENBLAS_NUM_THREADS": "1",
    }
    try:
        with fork_lock:  # A fork would inherit the pipe on whose closing `Popen` waits.
            child = subprocess.Popen(
                [executable, "-P", *["-O"] * sys.flags.optimize, "-c", _CHILD_SCRIPT],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                env=environment,
                process_group=0,  # So that the terminal's Ctrl-C does not reach it.
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
    except OSError:
        return None
    packages = (sys.modules[name] for name in ("convdispatch", __name__.partition(".")[0]))
    roots = [Path(package.__path__[0]).parent for package in packages]
    _send(child, pickle.dumps([str(entry) for entry in (*sys.path, *roots)]))
    return child


def _send(child: subprocess.Popen[bytes], message: bytes) -> None:
    assert child.stdin
    with suppress(OSError):  # The child has exited, and its output says why.
        while message:
            message = message[child.stdin.write(message) :]


def _compile_in_child(child: subprocess.Popen[bytes], compilation: Compilation) -> bool:
    """Set the code or the diagnostics. Return False if the child has imported other sources."""
    assert child.stdout
    _send(child, pickle.dumps((compilation.fingerprint, compilation.source.serialize())))
    output = b""
    while chunk := child.stdout.read(2**16):
        output += chunk
        reply, newline, _ = output.partition(_REPLY_PREFIX)[2].partition(b"\n")
        if newline:
            compilation.code = bytes.fromhex(reply.decode())
            return bool(compilation.code)
    compilation.diagnostics = f"{output.decode(errors='replace')}(exit status {child.wait()})"
    return True


def _stop_child(child: subprocess.Popen[bytes]) -> None:
    with child:
        child.kill()  # A forked process may hold its input open, so closing that is not enough.


def _compile(fingerprint: str, source: KernelSource) -> bytes:
    code: bytes = import_module(".codegen", __package__).compile_kernel(source, fingerprint)
    write_object_code(fingerprint, code)
    return code


def serve_requests() -> None:
    """The main loop of a child. It ends with a traceback: of an error, or of its input's end."""
    gc.set_threshold(100_000)  # Numba allocates many objects that live on.
    while True:
        fingerprint, serialized_source = pickle.load(sys.stdin.buffer)
        source = pickle.loads(serialized_source)
        # They differ if a source file has changed since the requesting process imported it.
        is_current = source.compute_fingerprint() == fingerprint
        code = _compile(fingerprint, source) if is_current else b""
        print(_REPLY_PREFIX.decode(), code.hex(), flush=True)


_pool = _ProcessPool()


def submit(fingerprint: str, source: KernelSource) -> Compilation:
    """Start compiling `source` into the disk cache. The caller holds `fork_lock`."""
    return _pool.submit(fingerprint, source)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]
