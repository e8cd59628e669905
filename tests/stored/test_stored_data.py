"""Stored data of every format version loads, gives the same results, and can be stored again."""

import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
import torch

import convdispatch as cd
from tests.stored.write_fixtures import make_layers

DIRECTORY = Path(__file__).with_name("version_1")
EXPECTED = dict(np.load(DIRECTORY / "expected.npz"))
X = EXPECTED["x"]

APPLY = {
    "labeler": lambda labeler: labeler.predict_proba(X),
    "kernel": lambda w: cd.conv(X, w),
    "tensor_kernel": lambda w: cd.conv(torch.from_numpy(X), w).numpy(),
    "operator": lambda operator: operator @ X.ravel(),
    "table_operator": lambda operator: operator @ X[0].ravel(),
    "normal_operator": lambda operator: operator @ X.ravel(),
}


def load_pickle(name):
    return pickle.loads((DIRECTORY / f"{name}.pickle").read_bytes())


def assert_same_result(result, name):
    # The fixtures come from another processor, so the last bits may differ.
    expected = EXPECTED[name]
    np.testing.assert_allclose(result, expected, 0, 4e-6 * abs(expected).max(), strict=True)


def assert_same_outputs(outputs, count):
    assert len(outputs) == count
    for i, output in enumerate(outputs):
        assert_same_result(output.detach().numpy(), f"output_{i}")


@pytest.mark.parametrize("name", APPLY)
def test_a_pickle_gives_the_same_result(name):
    loaded = load_pickle(name)
    for value in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert_same_result(APPLY[name](value), name)


def test_pickled_layers_give_the_same_results_and_train():
    loaded = load_pickle("layers")
    for layers in (loaded, pickle.loads(pickle.dumps(loaded))):
        outputs = [layer(torch.from_numpy(X)) for layer in layers.values()]
        assert_same_outputs(outputs, 5)
        sum(output.sum() for output in outputs).backward()
        assert all(parameter.grad.any() for parameter in layers.parameters())


def test_a_state_dict_loads_into_new_layers():
    layers = make_layers()
    layers.load_state_dict(torch.load(DIRECTORY / "state_dict.pt"))
    assert_same_outputs([layer(torch.from_numpy(X)) for layer in layers.values()], 5)


def test_an_exported_program_gives_the_same_results():
    program = torch.export.load(DIRECTORY / "program.pt2").module()
    assert_same_outputs(program(torch.from_numpy(X)), 13)


def test_a_pickle_loads_before_the_package_is_imported(python):
    program = f"""
        import pickle
        print(pickle.load(open({str(DIRECTORY / "table_operator.pickle")!r}, "rb")).output_shape)
    """
    assert python(program) == "(4, 6, 6)"


@pytest.mark.parametrize("name", ["kernel", "operator", "table_operator"])
def test_new_pickles_name_only_the_public_package(name):
    strings = [str(value) for _, value, _ in pickletools.genops(pickle.dumps(load_pickle(name)))]
    assert {text for text in strings if text.startswith("convdispatch")} == {"convdispatch"}
