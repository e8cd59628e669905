"""The `native` features "connections" and "float16" work for a plug-in that declares them."""

import numpy as np
import pytest

from convdispatch import conformance
from convdispatch.backend import Algorithm, Backend
from convdispatch.conformance import oracle


class Native(Algorithm):
    name = "native"
    native = frozenset({"connections", "float16"})

    def __init__(self):
        self.problems = []

    def cost(self, problem):
        return 1.0

    def run(self, problem, a, b, out, bias):
        self.problems.append(problem)
        assert a.dtype == b.dtype == out.dtype == problem.dtype
        options = {
            "sharing": problem.sharing,
            "groups": problem.groups,
            "stride": [axis.stride for axis in problem.axes],
            "dilation": [axis.dilation for axis in problem.axes],
            "padding": [(axis.before, axis.after) for axis in problem.axes],
            "connections": problem.connections,
        }
        function = {"forward": "conv"}.get(problem.operation, f"conv_{problem.operation}")
        shape = None if function == "conv" else out.shape
        out[...] = getattr(oracle, function)(a, b, shape, **options)


@pytest.mark.parametrize(
    ("match", "is_native"),
    [
        ("table/", lambda problem: problem.connections),
        ("lists/", lambda problem: problem.connections),
        ("dtypes/float16/", lambda problem: problem.dtype == np.float16),
        ("long-sums/float16/", lambda problem: problem.dtype == np.float16),
    ],
)
def test_the_algorithm_receives_the_feature_and_conforms(match, is_native):
    algorithm = Native()
    report = conformance.run(Backend("native", (algorithm,)), match=match, random=0)
    assert report.ok, report
    assert {problem.operation for problem in filter(is_native, algorithm.problems)} == set(
        algorithm.operations
    )


@pytest.mark.parametrize("function", ["conv", "conv_input_grad", "conv_kernel_grad"])
def test_float16_with_a_padding_mode_and_a_bias_keeps_the_guarantees(function):
    options = {"padding": 3, "padding_mode": "reflect"}
    bias = (4,) if function == "conv" else None
    check = conformance.Call(function, (2, 3, 9), (4, 3, 5), options, "float16", bias=bias)
    check(conformance.Target(Backend("native", (Native(),)), "native"))
