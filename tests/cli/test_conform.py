import json
import re

import pytest

import convdispatch_numpy
from convdispatch.cli import main

ARGUMENTS = ["conform", "--backend", "numpy", "-k", "geometry/stride/"]


@pytest.fixture
def broken_numpy(monkeypatch):
    algorithm = convdispatch_numpy.backend.algorithms[0]
    monkeypatch.setattr(type(algorithm), "run", lambda self, problem, a, b, out, bias: out.fill(0))


def test_progress_then_a_table(capsys):
    assert main(ARGUMENTS) == 0
    output = capsys.readouterr()
    assert "geometry" in output.err
    assert re.search(r"numpy/im2col +geometry +3 +- +- +\d\.\de-0\d of 4e-06", output.out)
    assert output.out.endswith("3 passed, 0 failed, 0 declined with seed 0\n")


def test_a_seed_repeats_a_run(capsys):
    def report(seed):
        assert (
            main([*ARGUMENTS[:3], "-k", "random/", "--random", "9", "--seed", seed, "--json"]) == 0
        )
        return json.loads(capsys.readouterr().out)["rows"]

    assert report("5") == report("5") != report("6")


def test_a_failure_prints_a_reproducer(broken_numpy, capsys):
    assert main([*ARGUMENTS, "--json"]) == 1
    failure = json.loads(capsys.readouterr().out)["failures"][0]
    assert main(ARGUMENTS) == 1
    assert failure["reproducer"] in capsys.readouterr().out
    with pytest.raises(AssertionError, match=re.escape(failure["message"])):
        exec(failure["reproducer"], {})


@pytest.mark.parametrize("text", ["no-such-case", "halving/normal/max_pool"])
def test_running_nothing_is_a_failure(capsys, text):
    assert main(["conform", "--backend", "scipy", "-k", text]) == 1
    assert "nothing ran" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([], "required"),
        (["confrom"], "invalid choice"),
        (["conform", "--backend", "nmupy"], "unknown backend"),
        (["conform", "--backend", ""], "unknown backend"),
        (["conform", "--backend", "numpy", "--algorithm", "fft"], "numpy/im2col"),
        (["conform", "--seed", "-1"], "non-negative integer"),
        (["conform", "--size", "vast"], "invalid choice"),
    ],
)
def test_bad_arguments_get_one_line_and_exit_code_2(capsys, arguments, text):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert text in line


def test_it_needs_no_test_dependency(python):
    program = f"""
        import runpy, sys
        sys.modules.update(pytest=None, hypothesis=None, torch=None)
        sys.argv[1:] = {ARGUMENTS}
        runpy.run_module("convdispatch", run_name="__main__")
    """
    assert "3 passed" in python(program)
