"""The operators under `torch.compile`, `torch.export` and PyTorch's own checks of them."""

import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import convdispatch as cd
import convdispatch.torch as cdt
from convdispatch.adapters.torch import OPERATORS
from convdispatch_scipy import backend as scipy_backend


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


def compile_whole(function, **options):
    """Every stage but code generation, which needs a C++ compiler and only calls our operators."""
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def make_leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def network(x, w, bias):
    y = cd.conv(x, w, bias, padding="same", stride=(1, 2), padding_mode="reflect").tanh()
    y = cd.conv_transpose(cd.max_pool(y, 2), w, stride=2, backend=["numpy"])
    return cd.avg_pool(y, (2, 2), ceil_mode=True)


def run_with_gradients(function, *inputs):
    y = function(*inputs)
    return y, torch.autograd.grad(y.sin().sum(), inputs)


class Recorder(TorchDispatchMode):
    def __init__(self):
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "convdispatch":
            self.calls.setdefault(operator, args)
        return operator(*args, **kwargs or {})


def test_opcheck_of_every_operator():
    x, w, bias = make_leaves((2, 2, 6, 8), (3, 2, 3, 3), (3,))
    with Recorder() as recorder:
        y = network(x.contiguous(memory_format=torch.channels_last), w, bias)
        gradients = torch.autograd.grad(y.sin().sum(), (x, w, bias), create_graph=True)
        gradients[0].sum().backward()
        pooled, indices = cd.max_pool(x, 2, return_indices=True)
        cd.max_pool_grad(pooled, x, 2, indices=indices)
    assert recorder.calls.keys() == set(OPERATORS.values())
    for operator, arguments in recorder.calls.items():
        arguments = [
            a.detach().requires_grad_(a.is_floating_point()) if torch.is_tensor(a) else a
            for a in arguments
        ]
        torch.library.opcheck(operator, tuple(arguments))


def test_one_graph_serves_every_size():
    function, (w, bias) = compile_whole(network, dynamic=True), make_leaves((3, 2, 3, 3), (3,))
    for i, shape in enumerate([(4, 2, 9, 12), (5, 2, 13, 20)]):
        (x,) = make_leaves(shape)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            result = run_with_gradients(function, x, w, bias)
        assert_close(result, run_with_gradients(network, x, w, bias))


def test_the_other_functions_compile():
    prepared, smoothing = cd.prepare(torch.randn(3, 2, 2).double()), np.ones((1, 2))

    def function(x, w):
        y = cd.conv(x, prepared) + cd.conv(x, w, connections=[[0, 1], [1], [1, 0]])
        parts = (
            cd.conv_input_grad(y, w, x.shape),
            cd.conv_kernel_grad(y, x, (3, 2, 2), per_sample=True),
            cd.bias_grad(y, (3, 2)),
            cd.max_pool_grad(
                y[..., :2], y, (2,), indices=cd.max_pool(y, (2,), return_indices=True)[1]
            ),
            cd.convolve(x, w[0, 0], axes=1, padding_value=1.0),
            cd.correlate(x, smoothing, channel_axis=-1),
            cd.correlate(x[0, 0].float(), [0.1, 0.2]),
        )
        return torch.cat([part.flatten() for part in parts])

    inputs = make_leaves((2, 2, 5), (3, 2, 2))
    assert_close(
        run_with_gradients(compile_whole(function), *inputs), run_with_gradients(function, *inputs)
    )


def test_compiled_code_refuses_a_mask():
    kernel = np.ma.array(np.ones((1, 1, 2)))
    with pytest.raises(TypeError, match="mask"):
        torch.compile(lambda x: cd.conv(x, kernel), backend="eager")(torch.ones(1, 1, 3))


@pytest.mark.parametrize("backend", [None, scipy_backend], ids=["automatic", "a Backend"])
def test_compiled_code_differentiates_an_eager_call(backend):
    inputs = make_leaves((2, 2, 6, 8), (3, 2, 3, 3), (3,))
    _, expected = run_with_gradients(cd.conv, *inputs)
    with cd.use_backend(backend):
        loss = cd.conv(*inputs).sin().sum()
    assert_close(
        torch.compile(lambda: torch.autograd.grad(loss, inputs), backend="eager")(), expected
    )


def test_a_backend_object_works_in_compiled_code():
    inputs = make_leaves((2, 2, 9), (3, 2, 2))
    function = torch.compile(lambda x, w: cd.conv(x, w, backend=scipy_backend), backend="eager")
    assert_close(function(*inputs), cd.conv(*inputs))


def test_options_can_be_arguments():
    function, inputs = compile_whole(cd.conv, dynamic=True), make_leaves((2, 2, 9), (3, 2, 2))
    for stride in (2, 3):
        assert_close(function(*inputs, stride=stride), cd.conv(*inputs, stride=stride))


def test_function_transforms_compile():
    def function(x, w):
        tangent = torch.func.jvp(lambda x: cd.conv(x, w), (x,), (x.cos(),))[1]
        loss = torch.func.grad(lambda w, x: cd.conv(x, w).sin().sum())
        return tangent, torch.vmap(loss, (None, 0))(w, x)

    inputs = torch.randn(2, 2, 5), torch.randn(3, 2, 2)
    assert_close(compile_whole(function)(*inputs), function(*inputs))


def test_a_compiled_call_follows_use_backend_into_backward(monkeypatch):
    algorithm, operations = type(scipy_backend.algorithms[0]), []
    run = algorithm.run
    monkeypatch.setattr(
        algorithm, "run", lambda *args: operations.append(args[1].operation) or run(*args)
    )
    function, inputs = compile_whole(cd.conv), make_leaves((1, 2, 5), (3, 2, 2))
    function(*inputs).sum().backward()
    assert not operations
    with cd.use_backend("scipy"):
        y = function(*inputs)
    y.sum().backward()
    assert operations == ["forward", "input_grad", "kernel_grad"]


def make_layers():
    return torch.nn.Sequential(
        cdt.Conv(2, 3, (3, 3), connections=np.array([[1, 0], [1, 1], [0, 1]], bool)),
        cdt.TiledConv(3, 3, (2, 2), 2),
        cdt.LocallyConnected(3, 2, 2, (3, 3)),
    )


def test_a_training_step_with_a_graph_break():
    model, x = make_layers(), torch.randn(2, 2, 6, 6)

    def step():
        model.zero_grad()
        model(x).square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_close(torch.compile(step, backend="aot_eager")(), step())


def test_layers_compile_and_export():
    model, x = make_layers(), torch.randn(5, 2, 6, 6)
    assert_close(compile_whole(model)(x), model(x))
    file, batch = io.BytesIO(), torch.export.Dim("batch")
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=[{0: batch}]), file)
    assert_close(torch.export.load(file).module()(x[:3]), model(x[:3]))


def test_a_compiled_call_can_be_the_first():
    code = """
import torch, convdispatch as cd
conv = torch.compile(lambda x: cd.conv(x, x), fullgraph=True, backend="eager")
assert conv(torch.ones(1, 1, 3)).item() == 3
"""
    subprocess.run([sys.executable, "-c", code], check=True)
