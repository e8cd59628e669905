"""What a call costs apart from its arithmetic: import, compilation, planning and dispatch."""

from __future__ import annotations

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from timeit import timeit

import numpy as np

import convdispatch as cd
from benchmarks.table import get_one_per_family
from benchmarks.workload import Convolution

_FIRST_CALL = """
import numpy as np
import convdispatch as cd
cd.conv(np.ones((8, 64, 56, 56), np.float32), np.ones((64, 64, 3, 3), np.float32), padding=1)
"""
CYCLE_LENGTH = 200


def _time_process(code: str, repeat: int = 3, **environment: str) -> float:
    """The minimum seconds that a new interpreter takes to run `code`, with bytecode cached."""
    environment = os.environ | environment | {"PYTHONDONTWRITEBYTECODE": ""}
    run = partial(subprocess.run, [sys.executable, "-P", "-c", code], env=environment, check=True)
    return min(timeit(run, number=1) for _ in range(repeat))


def _make_call(layer: Convolution) -> partial[object]:
    arrays = {name: np.ones(shape, layer.dtype) for name, shape in layer.shapes.items()}
    return layer.make_call("forward", arrays)


class Startup:
    """The time of a whole process."""

    unit = "seconds"
    timeout = 300

    def track_import_numpy(self) -> float:
        return _time_process("import numpy")

    def track_import(self) -> float:
        return _time_process("import convdispatch")

    def track_warm_cache(self) -> float:
        return _time_process(_FIRST_CALL, repeat=4)  # The first run may have to compile.

    def track_empty_cache(self) -> float:
        with TemporaryDirectory() as cache_directory:
            names = "CONVDISPATCH_CACHE_DIR", "NUMBA_CACHE_DIR"  # Earlier commits read the second.
            return _time_process(_FIRST_CALL, repeat=1, **dict.fromkeys(names, cache_directory))


class Planning:
    unit = "seconds"
    timeout = 300

    def track_new_shape(self) -> float:
        """The median by which the first call on an image size exceeds the second."""
        differences = []
        for layer in get_one_per_family("odd"):
            for growth in range(6) if isinstance(layer, Convolution) else ():
                call = _make_call(replace(layer, size=tuple(n + growth for n in layer.size)))
                differences.append(timeit(call, number=1) - timeit(call, number=1))
        return median(differences)

    def track_shape_cycle(self) -> float:
        """The mean time of a call in a cycle of `CYCLE_LENGTH` shapes, after the first cycle."""
        sizes = [(14 + index // 20, 14 + index % 20) for index in range(CYCLE_LENGTH)]
        calls = [_make_call(Convolution("", 1, 32, 32, size, 3)) for size in sizes]
        cycles = [timeit(lambda: [call() for call in calls], number=1) for _ in range(3)]
        return min(cycles[1:]) / CYCLE_LENGTH


class Dispatch:
    # With a `setup`, asv would time single calls, and these are too short for that.
    x, w = np.ones((1, 1, 8, 8), np.float32), np.ones((1, 1, 3, 3), np.float32)

    def time_tiny_call(self) -> None:
        cd.conv(self.x, self.w)
