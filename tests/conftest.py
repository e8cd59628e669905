import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

# The Hub's client passes this to epoll, which raises OverflowError beyond 2**31 milliseconds.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "0")) > 10**6:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(10**6)

#: A shell starts background jobs with SIGINT ignored, and their children inherit that.
ENABLE_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"


@pytest.fixture
def normal():
    """`normal(2, 3)` draws a seeded standard normal array."""
    rng = np.random.default_rng(0)
    return lambda *shape, dtype=np.float64: rng.standard_normal(shape).astype(dtype)


@pytest.fixture
def python():
    """`python(program, NAME=value)` runs it in a new process, and returns what it printed."""

    def run(program, **environment):
        child = subprocess.run(
            [sys.executable, "-c", ENABLE_CTRL_C + textwrap.dedent(program)],
            env={**os.environ, **{name: str(value) for name, value in environment.items()}},
            capture_output=True,
            text=True,
        )
        assert child.returncode == 0, child.stdout + child.stderr
        return child.stdout.strip()

    return run
