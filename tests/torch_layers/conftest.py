import pytest
import torch

import convdispatch as cd
from convdispatch.adapters.torch._resolved import ProblemCall
from convdispatch.backend import CONVOLUTIONS
from convdispatch.torch import _routing
from convdispatch.torch._freezing.binding import BoundCall


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.fixture
def route_operations(monkeypatch):
    """`route_operations(["forward"])` replaces the cost model: only those run on convdispatch."""

    def route(operations):
        monkeypatch.setattr(_routing, "expects_gain", lambda _, name, usage: name in operations)
        cd.clear_caches()

    yield route
    cd.clear_caches()


@pytest.fixture
def executed(monkeypatch):
    """The list of the convolutions' operations that have run on convdispatch."""
    operations = []

    def record_calls(owner, method_name):
        method = getattr(owner, method_name)

        def record_and_run(self, *arguments):
            if self.problem.operation in CONVOLUTIONS:
                operations.append(self.problem.operation)
            return method(self, *arguments)

        monkeypatch.setattr(owner, method_name, record_and_run)

    record_calls(ProblemCall, "run")
    record_calls(BoundCall, "__call__")
    return operations
