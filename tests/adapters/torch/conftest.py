from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

import convdispatch as cd
import convdispatch_numpy
from convdispatch.backend import Algorithm


class Run(NamedTuple):
    operation: str
    addresses: list
    thread_count: int


class Spy(Algorithm):
    """Computes with the NumPy backend, in any layout and storage, and records what reaches it."""

    name = "spy"
    native = frozenset({"channels_last", "kernel_channels_last", "storage_dtypes"})

    def __init__(self):
        self.runs, self.pack_count = [], 0
        self.backend = replace(convdispatch_numpy.backend, name="spy", algorithms=(self,))

    def cost(self, problem):
        return 1.0

    def pack(self, problem, w):
        self.pack_count += 1
        return w

    def run(self, problem, a, b, out, bias):
        addresses = [array.ctypes.data for array in (a, b, out)]
        self.runs.append(Run(problem.operation, addresses, cd.get_num_threads()))
        kernel = out if problem.operation == "kernel_grad" else b
        a, b, out = (
            np.moveaxis(array, -1, 1) if problem.channels_last and array is not kernel else array
            for array in (a, b, out)
        )
        plain = replace(problem, channels_last=False, kernel_channels_last=False, storage_dtypes=())
        a, b = (array.astype(problem.dtype, order="C") for array in (a, b))
        result = np.empty(out.shape, problem.dtype)
        convdispatch_numpy.backend.algorithms[0].run(plain, a, b, result, None)
        out[...] = result


@pytest.fixture
def spy():
    return Spy()
