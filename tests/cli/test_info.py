import json

import numpy as np

import convdispatch as cd
from convdispatch.cli import main


def test_text_names_each_backend_with_its_algorithms_or_reason(capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert np.__version__ in output
    assert "vector bits" in output
    for backend in cd.list_backends():
        expected = ", ".join(backend.algorithms) if backend.available else backend.reason
        assert any(backend.name in line and expected in line for line in output.splitlines())


def test_json(capsys):
    assert main(["info", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["versions"]["convdispatch"] == cd.__version__
    assert report["threads"] == cd.get_num_threads()
    assert report["vector_bits"] in (128, 256, 512)
    backends = {backend["name"]: backend for backend in report["backends"]}
    assert backends["numpy"]["available"]
    assert "im2col" in backends["numpy"]["algorithms"]
