"""The conformance suite on every algorithm of our CPU backends."""

import pytest

from convdispatch import conformance

BACKENDS = ("numpy", "scipy", "numba")
FEATURES = {}
for case in conformance.cases():
    FEATURES.setdefault(case.feature, []).append(case)


def must_be_accepted(outcome):
    """Whether some algorithm of the outcome's backend has to run its case."""
    call = outcome.case.check
    if outcome.target.name == "numba":
        return getattr(call, "dtype", None) in ("float32", "float64")
    return outcome.target.name == "numpy" or isinstance(call, conformance.Call)


@pytest.mark.parametrize("feature", FEATURES)
def test_feature(feature):
    installed = {target.name for target in conformance.list_targets()}
    targets = [
        each for name in BACKENDS if name in installed for each in conformance.list_targets(name)
    ]
    report = conformance.Report(tuple(conformance.run_cases(FEATURES[feature], targets)), seed=0)
    assert report.ok, report

    ran = {(each.target.name, each.case.id) for each in report.outcomes if each.status == "passed"}
    required = {
        (each.target.name, each.case.id) for each in filter(must_be_accepted, report.outcomes)
    }
    assert required <= ran


def test_our_backends_blur_a_flat_image_ten_times_better_than_guaranteed():
    reports = [conformance.run(name, match="known/box-blur") for name in BACKENDS]
    errors = [each.error.value for report in reports for each in report.outcomes if each.error]
    assert len(errors) >= len(BACKENDS)
    assert max(errors) <= 1e-5


def test_numba_runs_without_a_writable_cache_directory(python, tmp_path):
    # A file in the directory's path blocks even the root user.
    (tmp_path / "file").touch()
    program = """
        import numpy as np, convdispatch as cd
        y = cd.conv(np.ones((8, 9, 9)), np.ones((8, 8, 3, 3)), backend="numba", algorithm="direct")
        print(y.mean())
    """
    assert python(program, CONVDISPATCH_CACHE_DIR=tmp_path / "file" / "cache") == "72.0"
