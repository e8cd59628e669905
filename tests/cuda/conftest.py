"""These tests run on whichever `cupy` is importable.

`make test-cuda` puts the stand-in on the path, and `make gpu-check` leaves the real one there.
"""

import cupy
import pytest

import convdispatch as cd
from convdispatch_cupy._launch import Launch, LaunchConfig

IS_STAND_IN = hasattr(cupy, "IS_STAND_IN")

collect_ignore = ["stand_in"]
if not IS_STAND_IN:
    collect_ignore += ["nvrtc.py", "test_stand_in.py", "test_compilation.py", "test_scoreboard.py"]


@pytest.fixture(scope="session", autouse=True)
def _backend_is_available():
    (backend,) = (each for each in cd.list_backends() if each.name == "cupy")
    if not backend.available:
        pytest.exit(backend.reason, returncode=1)


@pytest.fixture
def launches(monkeypatch):
    """The launches that the backend makes during a test."""
    recorded, call = [], Launch.__call__

    def record_launch(launch, *arguments):
        recorded.append(launch)
        call(launch, *arguments)

    monkeypatch.setattr(Launch, "__call__", record_launch)
    return recorded


@pytest.fixture
def scratch(monkeypatch):
    """The buffers of the last call."""
    last, run = {}, LaunchConfig.run

    def record_buffers(config, buffers):
        run(config, buffers)
        last.update(buffers)

    monkeypatch.setattr(LaunchConfig, "run", record_buffers)
    return last


@pytest.fixture
def uncached_patch(monkeypatch):
    """`monkeypatch`, for constants that cached configurations depend on."""
    cd.clear_caches()
    yield monkeypatch
    cd.clear_caches()


@pytest.fixture
def reverse_order(monkeypatch):
    """Have the stand-in run blocks and threads from the last to the first."""
    if IS_STAND_IN:
        monkeypatch.setattr(cupy.cuda.Function, "reverse_order", True)
