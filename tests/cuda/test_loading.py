"""Each cause of an unavailable backend is reported with its reason and the install command."""

import pytest

REPORT = """
import convdispatch as cd
(backend,) = (each for each in cd.list_backends() if each.name == "cupy")
assert cd.conv([[1.0, 2.0]], [[[3.0]]]).tolist() == [[3.0, 6.0]]
print(backend.available, backend.reason)
"""
FAIL = "import cupy\ndef fail(*_): raise RuntimeError('{}')\n"


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ("import sys; sys.modules['cupy'] = None", "CuPy cannot be imported"),
        ("import cupy; cupy.cuda.runtime.getDeviceCount = lambda: 0", "no NVIDIA device"),
        (FAIL.format("old driver") + "cupy.cuda.runtime.getDeviceCount = fail", "old driver"),
        (FAIL.format("no NVRTC") + "cupy.cuda.Module = fail", "no NVRTC"),
    ],
    ids=["library", "device", "driver", "compiler"],
)
def test_unavailable(python, setup, reason):
    printed = python(setup + REPORT)
    assert printed.startswith("False")
    assert reason in printed and 'pip install "convdispatch[cuda12]"' in printed


def test_numpy_calls_do_not_import_cupy(python):
    program = """
    import sys, convdispatch as cd
    cd.conv([[1.0, 2.0]], [[[3.0]]])
    print("cupy" in sys.modules)
    """
    assert python(program) == "False"
