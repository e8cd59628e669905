"""Backends that are installed: ours, the example plug-in, and ones that misbehave."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import convdispatch as cd

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"

REPORT_PROGRAM = """
    import json, numpy as np, convdispatch as cd
    x, w = np.ones((4, 16, 40, 40), np.float32), np.ones((16, 16, 3, 3), np.float32)
    print(json.dumps({
        "reasons": {backend.name: backend.reason for backend in cd.list_backends()},
        "automatic": cd.explain(cd.conv, x, w).backend,
        "numpy": cd.conv(x, w, backend="numpy").mean().item(),
    }))
"""

ZERO_COST_PLUGIN = """
from convdispatch.backend import Algorithm, Backend

class Free(Algorithm):
    name = "free"
    def cost(self, problem):
        return 0.0
    def run(self, problem, a, b, out, bias):
        out[...] = -1

backend = Backend({name!r}, (Free(),))
"""


@pytest.mark.parametrize(
    ("name", "algorithms"),
    [("numpy", {"im2col"}), ("scipy", {"sparse"}), ("numba", {"direct", "winograd", "fft"})],
)
def test_expected_backend_is_available(name, algorithms):
    (backend,) = (backend for backend in cd.list_backends() if backend.name == name)
    assert backend.available, backend.reason
    assert algorithms <= set(backend.algorithms)


def write_plugin(directory, package, name, source):
    (directory / f"{package}.py").write_text(source)
    info = directory / f"{package}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[convdispatch.backends]\n{name} = {package}:backend\n")


def test_bad_plugins_are_reported_and_break_nothing_else(python, tmp_path):
    write_plugin(tmp_path, "crashes", "crash", "raise OSError('no licence server')")
    write_plugin(tmp_path, "exits", "exit", "raise SystemExit('goodbye')")
    write_plugin(tmp_path, "is_none", "none", "backend = None")
    write_plugin(tmp_path, "a_duplicate", "numpy", ZERO_COST_PLUGIN.format(name="numpy"))
    write_plugin(tmp_path, "misnamed", "alias", ZERO_COST_PLUGIN.format(name="scipy"))
    write_plugin(tmp_path, "zero_cost", "eager", ZERO_COST_PLUGIN.format(name="eager"))
    report = json.loads(python(REPORT_PROGRAM, PYTHONPATH=tmp_path))
    reasons = report["reasons"]
    assert "no licence server" in reasons["crash"]
    assert "goodbye" in reasons["exit"]
    assert "not a Backend" in reasons["none"]
    assert "taken by convdispatch" in reasons["numpy (a_duplicate)"]
    assert "named 'scipy'" in reasons["alias"]
    assert [reasons[name] for name in ("numpy", "scipy", "eager")] == [None] * 3
    assert report["automatic"] in ("numpy", "numba")
    assert report["numpy"] == 144


def test_a_plugin_is_not_even_imported_unless_it_is_needed(python, tmp_path):
    write_plugin(tmp_path, "noisy", "noisy", "print('imported')")
    program = "import convdispatch as cd; print(cd.correlate([1.0], [2.0]))"
    assert python(program, PYTHONPATH=tmp_path) == "[2.]"


def test_libraries_that_fail_on_import_leave_the_other_backends_working(python, tmp_path):
    for library in ("numba", "cupy"):
        (tmp_path / f"{library}.py").write_text(f"raise OSError('lib{library}.so is corrupt')")
    report = json.loads(
        python(REPORT_PROGRAM, PYTHONPATH=tmp_path, CONVDISPATCH_CACHE_DIR=tmp_path)
    )
    assert "libnumba.so is corrupt" in report["reasons"]["numba"]
    assert "libcupy.so is corrupt" in report["reasons"]["cupy"]
    assert (report["automatic"], report["numpy"]) == ("numpy", 144)


def test_the_example_plugin_installs_and_passes_the_kit(tmp_path):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"

    def run(*arguments):
        command, environment = [sys.executable, "-m", *arguments], {"PYTHONPATH": str(site)}
        child = subprocess.run(
            command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
        )
        assert child.returncode == 0, child.stdout + child.stderr
        return child.stdout

    offline = "--no-deps", "--no-build-isolation", "--no-index"
    run("pip", "install", *offline, "--target", site, source)
    options = "--backend", "shift", "--size", "small", "--json"
    report = json.loads(run("convdispatch", "conform", *options))
    assert report["passed"] > 1000
    assert {reason for row in report["rows"] for reason in row["reasons"]} == {
        "it needs shared kernels"
    }
    tests = shutil.copy(source / "test_shift.py", tmp_path)
    assert "4 passed, 3 skipped" in run(
        "pytest", tests, "-k", "geometry/2d or sharing/local/ or every_algorithm"
    )


def test_the_example_plugin_is_short():
    assert len((EXAMPLE / "convdispatch_shift.py").read_text().splitlines()) < 100


SLOW_PLUGIN = """
import os, signal, threading, time
import __main__
__main__.is_importing.set()
if threading.current_thread() is threading.main_thread():
    os.kill(os.getpid(), signal.SIGINT)
time.sleep(0.3)
import logging
logging.getLogger("slow")
__main__.import_count += 1
""" + ZERO_COST_PLUGIN.format(name="slow")


def test_ctrl_c_waits_for_an_import_and_is_not_lost(python, tmp_path):
    write_plugin(tmp_path, "slow_plugin", "slow", SLOW_PLUGIN)
    program = """
        import threading, convdispatch as cd
        is_importing, import_count = threading.Event(), 0
        try:
            cd.correlate([1.0], [1.0], backend="slow")
        except KeyboardInterrupt:
            print(import_count, cd.correlate([1.0], [1.0], backend="slow"), import_count)
    """
    assert python(program, PYTHONPATH=tmp_path) == "1 [-1.] 1"


def test_a_fork_during_an_import_leaves_both_processes_working(python, tmp_path):
    write_plugin(tmp_path, "slow_plugin", "slow", SLOW_PLUGIN)
    program = """
        import os, signal, threading, convdispatch as cd, logging
        is_importing, import_count = threading.Event(), 0
        call = lambda: cd.correlate([1.0], [1.0], backend="slow")
        signal.alarm(60)
        threading.Thread(target=call).start()
        is_importing.wait()
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(int(call()[0] != -1))
        print(os.waitpid(child, 0)[1])
    """
    assert python(program, PYTHONPATH=tmp_path) == "0"


def test_the_built_in_backends_need_no_metadata(python):
    program = """
        import sys, convdispatch as cd
        sys.modules["importlib.metadata"] = None
        print(cd.correlate([1.0], [2.0]), cd.correlate([1.0], [3.0], backend="numpy"))
    """
    assert python(program) == "[2.] [3.]"
