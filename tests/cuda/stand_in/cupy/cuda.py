"""Two devices, their streams, and a journal of what is asked of them."""

import threading
from contextlib import contextmanager
from itertools import count
from time import perf_counter
from types import SimpleNamespace
from typing import NamedTuple

runtime = SimpleNamespace(
    getDeviceCount=lambda: 2,
    getDevice=lambda: _state.device,
    getDeviceProperties=lambda device: {"name": b"no GPU, but a stand-in on the CPU"},
)


nvrtc = SimpleNamespace(
    NVRTCError=RuntimeError,
    getVersion=lambda: (0, 0),
    getSupportedArchs=lambda: (80,),
    createProgram=lambda source, name, headers, include_names: source,
    compileProgram=lambda program, options: None,
    getCUBIN=str.encode,
    destroyProgram=lambda program: None,
)


class _State(threading.local):
    def __init__(self):
        self.device = 0
        self.streams = {}
        self.journal = None


_state = _State()


class Entry(NamedTuple):
    kind: str  # "kernel", "array" for CuPy's own operations, "library", "upload" or "wait"
    name: str
    device: int
    stream: int


def record(kind, name):
    if _state.journal is not None:
        _state.journal.append(Entry(kind, name, _state.device, get_current_stream().ptr))


@contextmanager
def journal():
    """Collect what this thread asks of the devices. CuPy has no such function."""
    _state.journal = entries = []
    try:
        yield entries
    finally:
        _state.journal = None


class Device:
    compute_capability = "80"

    def __init__(self, device=None):
        self.id = _state.device if device is None else int(device)
        self._outer = []

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def __enter__(self):
        self._outer.append(_state.device)
        _state.device = self.id
        return self

    def __exit__(self, *_):
        _state.device = self._outer.pop()

    def synchronize(self):
        record("wait", "Device.synchronize")


class Stream:
    _pointers = count(1000)

    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else next(self._pointers)

    def __enter__(self):
        _state.streams.setdefault(_state.device, []).append(self)
        return self

    def __exit__(self, *_):
        _state.streams[_state.device].pop()

    def synchronize(self):
        record("wait", "Stream.synchronize")

    def is_capturing(self):
        return False


Stream.null = Stream(null=True)


def get_current_stream():
    return (_state.streams.get(_state.device) or [Stream.null])[-1]


def get_cublas_handle():
    return 100 + _state.device


class Event:
    def record(self):
        self.time = perf_counter()

    def synchronize(self):
        record("wait", "Event.synchronize")


def get_elapsed_time(start_event, end_event):
    return (end_event.time - start_event.time) * 1000
