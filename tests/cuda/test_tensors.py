"""PyTorch's CUDA tensors, streams and graphs. These need a real device."""

import cupy
import pytest
import torch
from torch.testing import assert_close

import convdispatch as cd

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def make_operands(dtype=torch.float64):
    torch.manual_seed(0)
    shapes = [(8, 16, 18, 18), (24, 16, 3, 3), (24,)]
    return [torch.randn(shape).to("cuda", dtype) for shape in shapes]


def run_step(conv, pool, operands):
    x, w, bias = operands
    y = pool(conv(x * 2, w, bias), 2)
    return y.detach(), *torch.autograd.grad(y.square().sum(), operands)


def delay_current_stream():
    torch.cuda._sleep(200_000_000)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_training_step_on_a_side_stream(memory_format):
    x, w, bias = make_operands()
    operands = [x.to(memory_format=memory_format), w.to(memory_format=memory_format), bias]
    operands = [tensor.requires_grad_() for tensor in operands]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay_current_stream()
        actual = run_step(cd.conv, cd.max_pool, operands)
    torch.cuda.synchronize()
    assert actual[0].is_contiguous(memory_format=memory_format)
    assert_close(actual, run_step(torch.conv2d, torch.max_pool2d, operands))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_rounded_once(dtype):
    operands = make_operands(dtype)
    expected = torch.conv2d(*(tensor.double() for tensor in operands))
    assert_close(cd.conv(*operands), expected.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-4)
    assert_close(cd.bias_grad(operands[0], (16,)), operands[0].double().sum((0, 2, 3)).to(dtype))


def test_indices_and_vmap():
    x, w, _ = make_operands()
    expected = torch.nn.functional.max_pool2d(x, 2, return_indices=True)
    assert_close(cd.max_pool(x, 2, return_indices=True), expected)
    assert_close(
        cd.max_pool_grad(expected[0], x, 2, indices=expected[1]),
        cd.max_pool_grad(expected[0], x, 2),
    )
    kernels = torch.stack([w, -w])
    assert_close(*(torch.vmap(conv, (None, 0))(x, kernels) for conv in (cd.conv, torch.conv2d)))


def test_a_graph_replays_a_training_step_on_its_own_scratch():
    operands = [tensor.requires_grad_() for tensor in make_operands()]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        prepared = cd.prepare(operands[1].detach())

    def run():
        return *run_step(cd.conv, cd.max_pool, operands), cd.conv(operands[0].detach(), prepared)

    cupy.get_default_memory_pool().free_all_blocks()
    pool_bytes = cupy.get_default_memory_pool().total_bytes()
    with torch.cuda.stream(stream):
        run()  # Compiles the kernels.
    with torch.cuda.graph(graph, stream=stream):
        actual = run()
    assert cupy.get_default_memory_pool().total_bytes() == pool_bytes

    cd.clear_caches()
    operands[0].detach().normal_()
    graph.replay()
    expected = run_step(torch.conv2d, torch.max_pool2d, operands)
    assert_close(actual, (*expected, torch.conv2d(*operands[:2]).detach()))


def test_cupy_arrays_are_ordered_with_a_side_stream():
    x, w, _ = make_operands()
    expected = torch.conv2d(x, w)
    source, kernel, out = cupy.from_dlpack(w), cupy.zeros(w.shape), cupy.zeros(expected.shape)
    cd.conv(x, kernel, out=out)  # Compiles the kernels, which would outlast the delays.
    kernel[...], _ = 0, out.copy()
    torch.cuda.synchronize()

    delay_current_stream()  # CuPy's current stream is PyTorch's default one.
    kernel[...] = source
    with torch.cuda.stream(torch.cuda.Stream()):
        delay_current_stream()
        delay_current_stream()
        cd.conv(x, kernel, out=out)
    kernel[...] = 0
    assert_close(torch.from_dlpack(out.copy()), expected)


def test_a_prepared_kernel_works_on_any_stream():
    x, w, _ = make_operands()
    expected = torch.conv2d(x, w)
    delay_current_stream()
    prepared = cd.prepare(w)
    with torch.cuda.stream(torch.cuda.Stream()):
        actual = cd.conv(x, prepared)
    torch.cuda.synchronize()
    assert_close((actual, cd.conv(x, prepared)), (expected, expected))
