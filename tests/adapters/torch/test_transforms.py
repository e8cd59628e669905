"""Every function under PyTorch's transforms and tracers, eagerly and from a recorded graph."""

import io
import pickle
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import convdispatch as cd
import convdispatch.torch as cdt


def network(x, w):
    """Calls each operator that a user can, and is nonlinear in both operands."""
    y = cd.conv(x, w, w.sum((1, 2, 3)), padding=1).sin()
    pooled, indices = cd.max_pool(y, 2, return_indices=True)
    y = (
        y
        + cd.max_pool_grad(pooled, y, 2)
        + cd.max_pool_grad(cd.max_pool(y, 2), y, 2, indices=indices)
    )
    y = y * cd.avg_pool_grad(cd.avg_pool(y, 2), y.shape, 2)
    dx = cd.conv_transpose(y, w, padding=1) * cd.conv_input_grad(y, w, x.shape, padding=1)
    dw = cd.conv_kernel_grad(y, dx, w.shape, padding=1)
    return cd.correlate(dw.sum((0, 1)), w[0, 0]) * cd.bias_grad(y, (2,))[0]


def reference(x, w):
    y = functional.conv2d(x, w, w.sum((1, 2, 3)), padding=1).sin()
    pooled = functional.max_pool2d(y, 2)
    y = y + 2 * y * (y == upsample(pooled))
    y = y * upsample(functional.avg_pool2d(y, 2)) / 4
    dx = functional.conv_transpose2d(y, w, padding=1) ** 2
    dw = functional.conv2d(dx.transpose(0, 1), y.transpose(0, 1), padding=1).transpose(0, 1)
    return functional.conv2d(dw.sum((0, 1))[None], w[:1, :1], padding=1)[0] * y[:, 0].sum()


def upsample(images):
    return images.repeat_interleave(2, -1).repeat_interleave(2, -2)


@pytest.fixture(scope="module")
def operands():
    torch.manual_seed(0)
    return torch.randn(2, 1, 4, 4).double(), torch.randn(2, 1, 3, 3).double()


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, w):
        return self.function(x, w)


def export_and_load(function, operands):
    file = io.BytesIO()
    torch.export.save(torch.export.export(Module(function), operands), file)
    return torch.export.load(file).module()


RECORDERS = {
    "eager": lambda function, operands: function,
    "export": export_and_load,
    "make_fx": lambda function, operands: make_fx(function)(*operands),
    "symbolic_trace": lambda function, operands: torch.fx.symbolic_trace(Module(function)),
}


@pytest.fixture(scope="module", params=RECORDERS)
def recorded(request, operands):
    return RECORDERS[request.param](network, operands)


def scale_both(function, x, w):
    return lambda scale: function(x * scale, w * scale).sum()


def compute_dual_tangent(function, x, w):
    with forward_ad.dual_level():
        result = function(forward_ad.make_dual(x, x.cos()), forward_ad.make_dual(w, w.cos()))
        return forward_ad.unpack_dual(result).tangent


ONE = torch.tensor(1.0, dtype=torch.float64)
TRANSFORMS = {
    "jvp": lambda f, x, w: func.jvp(f, (x, w), (x.cos(), w.cos())),
    "dual tensors": compute_dual_tangent,
    "grad": lambda f, x, w: func.grad(lambda x, w: f(x, w).sum(), (0, 1))(x, w),
    "vmap": lambda f, x, w: func.vmap(f, (None, 0))(x, torch.stack([w, w.cos()])),
    "forward over forward": lambda f, x, w: func.jacfwd(func.jacfwd(scale_both(f, x, w)))(ONE),
    "functionalize": lambda f, x, w: func.functionalize(f)(x, w),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_give_pytorchs_results(recorded, operands, transform):
    assert_close(transform(recorded, *operands), transform(reference, *operands))


@pytest.mark.parametrize("strategy", ["forward-mode", "reverse-mode"])
def test_vectorised_jacobians(operands, strategy):
    jacobian = torch.autograd.functional.jacobian
    actual = jacobian(network, operands, vectorize=True, strategy=strategy)
    assert_close(actual, jacobian(reference, operands))


def test_third_derivatives_in_forward_mode(operands):
    def differentiate(function):
        return func.jacfwd(func.jacrev(func.jacfwd(scale_both(function, *operands))))(ONE)

    assert_close(differentiate(network), differentiate(reference))


@pytest.mark.parametrize("record", RECORDERS.values(), ids=RECORDERS)
def test_autocast_rounds_the_result_of_a_graph(operands, record):
    def function(x, w):
        return cd.conv(x, w), cd.conv_transpose(x, w.transpose(0, 1)), cd.max_pool(x, 2)

    x, w = (tensor.float() for tensor in operands)
    graph, (y, transposed, pooled) = record(function, (x, w)), function(x, w)
    with torch.autocast("cpu"):
        assert_close(tuple(graph(x, w)), (y.bfloat16(), transposed.bfloat16(), pooled))


def test_out_is_not_rounded_by_autocast(operands):
    x, w = (tensor.float() for tensor in operands)
    with torch.autocast("cpu"):
        out = cd.conv(x, w, out=torch.empty(2, 2, 2, 2))
    assert torch.equal(out, cd.conv(x, w))


def test_a_symbolic_trace_keeps_constants_and_pickles(operands):
    layer, x = cdt.TiledConv(1, 2, (3, 3), 2).double(), operands[0]

    def function(x, w):
        smoothed = cd.convolve(x, np.arange(3.0), axes=-1, dtype=np.float64)
        return cd.conv(smoothed, w, np.ones(2)), cd.conv_input_grad(x, w[:1], (x.shape[0], 1, 6, 6))

    for module, inputs in [(layer, (x,)), (Module(function), operands)]:
        graph = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(module)))
        assert_close(graph(*inputs), module(*inputs))


def count_flops(function, *inputs):
    with FlopCounterMode(display=False) as counter:
        function(*(tensor.clone().requires_grad_() for tensor in inputs)).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_flop_counts_are_pytorchs(device):
    x, w = torch.ones(2, 4, 8, 8, device=device), torch.ones(4, 4, 3, 3, device=device)
    for actual, expected in [(cd.conv, torch.conv2d), (cd.conv_transpose, torch.conv_transpose2d)]:
        counts = (count_flops(partial(f, stride=2, padding=1), x, w) for f in (actual, expected))
        assert next(counts) == next(counts) > 0
    assert count_flops(cd.correlate, x[0, 0], w[0, 0]) == 3 * 2 * 64 * 9
    assert count_flops(partial(cd.max_pool, window=2), x) == 0


def test_a_flop_counter_may_predate_the_operators(monkeypatch):
    counter = FlopCounterMode(display=False)
    del counter.flop_registry[torch.ops.convdispatch.conv]
    with counter:
        cdt.Conv(3, 4, (3, 3), padding=1)(torch.ones(1, 3, 8, 8))
    assert counter.get_total_flops() == 13_824


class PassThroughMode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("mode", [nullcontext, PassThroughMode], ids=["eager", "dispatched"])
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_checkpoint_recomputes_with_the_same_backends(operands, spy, mode, is_reentrant, depth):
    def block(x, w):
        with cd.use_backend("scipy"):
            x = cd.conv(x, w[:1], padding=1)
        return cd.conv(x.sin(), w).sin()  # The backward pass of `sin` starts the recomputation.

    function = block
    for _ in range(depth):
        function = partial(checkpoint, function, use_reentrant=is_reentrant)
    x, w = (tensor.clone().requires_grad_() for tensor in operands)
    with mode():
        with cd.use_backend(spy.backend):
            loss = function(x, w).sum()
        loss.backward()
    *forward, first, second = (run.operation for run in spy.runs)
    assert forward == ["forward"] * (1 + depth if is_reentrant else 2)
    assert {first, second} == {"input_grad", "kernel_grad"}
    assert_close((x.grad, w.grad), torch.autograd.grad(block(x, w).sum(), (x, w)))


def test_the_profiler_names_the_operator(operands):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        cd.conv(*operands)
    assert "convdispatch::conv" in {event.name for event in profile.events()}
