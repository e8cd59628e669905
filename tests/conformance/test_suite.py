import pytest

from convdispatch import conformance
from convdispatch.backend import Algorithm, Backend, BackendError
from convdispatch.conformance import Call, testing

EVERY_CASE = conformance.cases(size="huge")


class Failing(Algorithm):
    """Declines if given a reason, and otherwise raises inside `run`."""

    name = "failing"

    def __init__(self, reason=None):
        self.reason = reason

    def refusal(self, problem):
        return self.reason

    def cost(self, problem):
        return 1.0

    def run(self, problem, a, b, out, bias):
        raise BackendError("run failed")


DECLINES, RAISES = Backend("a", (Failing("unsupported shape"),)), Backend("b", (Failing(),))


def test_a_reproducer_finds_its_own_case():
    assert len({case.id for case in EVERY_CASE}) == len(EVERY_CASE)
    for case in EVERY_CASE:
        if isinstance(case.check, Call):
            assert repr(eval(repr(case.check))) == repr(case.check)
        else:
            assert next(each for each in EVERY_CASE if case.id in each.id) is case


def test_random_problems_cover_every_function_and_option():
    calls = [case.check for case in EVERY_CASE if case.feature == "random"]
    assert len({call.function for call in calls}) == 6
    assert {call.layer.rank for call in calls} == {1, 2, 3, 4}
    assert {call.layer.sharing for call in calls} == {"shared", "tiled", "local", "interpolated"}
    options = {name for call in calls for name in call.options}
    assert options >= {"padding_mode", "groups", "connections", "channels_last", "per_sample"}
    assert "nodes" in options
    assert any(isinstance(call.options.get("padding_mode"), tuple) for call in calls)


def test_declining_everything_is_not_passing():
    report = conformance.run(DECLINES, match="known/")
    assert (report.counts["passed"], report.counts["failed"], report.ok) == (0, 0, False)
    assert "unsupported shape" in str(report)


def test_a_backend_error_inside_run_is_a_failure():
    assert conformance.run(RAISES, match="geometry/2d/").counts["failed"] == 3


def test_the_pytest_class_fails_and_skips():
    suite = testing.BackendSuite()
    suite.match, suite.backend = "geometry/2d/", RAISES
    case = suite.cases()[0]
    with pytest.raises(pytest.fail.Exception, match="run failed"):
        suite.test_case(case)
    suite.backend = DECLINES
    with pytest.raises(pytest.skip.Exception, match="unsupported shape"):
        suite.test_case(case)
    with pytest.raises(pytest.fail.Exception, match="declined every case"):
        suite.test_every_algorithm_accepts_some_case()
