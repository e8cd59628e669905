"""The conformance suite, with every algorithm forced: on NumPy arrays, and on CuPy arrays."""

import cupy
import pytest

from convdispatch import conformance
from convdispatch.conformance.testing import BackendSuite
from convdispatch_cupy import backend
from tests.cuda.on_device import OnDevice

#: The small cases that are one call of one function. Locality is up to the kernels alone.
CALLS = [
    case
    for case in conformance.cases(seed=1, size="small")
    if hasattr(case.check, "function") and case.feature != "locality"
]


class TestNumPyArrays(BackendSuite):
    backend = "cupy"

    @pytest.fixture(autouse=True)
    def _skip_access_checks_in_large_cases(self, request, monkeypatch):
        case = getattr(request.node, "callspec", None) and request.getfixturevalue("case")
        if (
            hasattr(cupy, "IS_STAND_IN")
            and case
            and case.feature in ("memory", "repeatability", "host")
        ):
            monkeypatch.setattr(cupy.cuda.Function, "checks_accesses", False)


@pytest.mark.parametrize("case", CALLS, ids=lambda case: case.id)
def test_cupy_arrays_in_the_other_thread_order(case, reverse_order):
    # `test_transforms.py` and `test_kernels.py` run the other two in this way.
    names = [each.name for each in backend.algorithms if each.name not in ("winograd", "fft")]
    targets = [OnDevice("cupy", name) for name in names]
    outcomes = list(conformance.run_cases([case], targets))
    assert [f"{each.target}: {each.message}" for each in outcomes if each.status == "failed"] == []
    assert any(each.status == "passed" for each in outcomes)
