import json

import pytest

import convdispatch as cd
from convdispatch.cli import main, timing

SHAPES = "--input 1,2,8,8 --kernel 3,2,3,3"


@pytest.fixture(autouse=True)
def short_bursts(monkeypatch):
    monkeypatch.setattr(timing, "BURST_SECONDS", 0.001)
    monkeypatch.setattr(timing, "wait_for_idle_threads", lambda: None)


def run_bench(arguments):
    return main(["bench", *arguments.split()])


def test_every_algorithm_is_timed_or_has_a_reason(capsys):
    assert run_bench(f"{SHAPES} --operation forward --json") == 0
    results = json.loads(capsys.readouterr().out)["results"]
    expected = {
        (backend.name, name)
        for backend in cd.list_backends()
        for name in (backend.algorithms if backend.available else [""])
        if name != "pool"
    }
    assert {(result["backend"], result["algorithm"]) for result in results} == expected
    assert all((result["seconds"] is None) == bool(result["reason"]) for result in results)
    assert [result["backend"] for result in results if result["automatic"]] == ["numpy"]
    times = [result["seconds"] for result in results if result["seconds"]]
    assert times == sorted(times)


@pytest.mark.parametrize(
    "arguments",
    [
        f"{SHAPES} --stride 2,1 --padding same --padding-mode reflect --dilation 2",
        "--input 2,9,4 --kernel 4,2,3 --groups 2 --channels-last --padding 1 --dtype float64",
        "--input 1,2,5 --kernel 3,3,2,3 --sharing local",
    ],
)
def test_text_marks_the_automatic_choice_of_each_operation(capsys, arguments):
    assert run_bench(f"{arguments} --backend numpy scipy") == 0
    output = capsys.readouterr().out
    assert output.count("<- automatic") == 3
    assert output.count(" ms ") == 6


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--input 1,2,8,8", "--kernel"),
        ("--input 1x2x8x8 --kernel 3,2,3,3", "separated by commas"),
        ("--input 1,0,8,8 --kernel 3,2,3,3", "at least 1"),
        ("--input 9999,9999,9999,9999 --kernel 3,2,3,3", "memory"),
        ("--input 1,5,8,8 --kernel 3,2,3,3", "channels"),
        (f"{SHAPES} --stride 0", "stride"),
        (f"{SHAPES} --padding wide", "padding"),
        (f"{SHAPES} --backend fortran", "unknown backend 'fortran'"),
    ],
)
def test_bad_arguments_get_one_line_and_exit_code_2(capsys, arguments, cause):
    with pytest.raises(SystemExit) as stop:
        run_bench(arguments)
    assert stop.value.code == 2
    output = capsys.readouterr()
    (line,) = output.err.splitlines()
    assert cause in line
    assert not output.out
