"""The path of CUDA tensors, without a GPU: CPU tensors report `is_cuda`, to a stand-in for CuPy."""

import ctypes
import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import convdispatch as cd
from convdispatch.backend import CONVOLUTIONS, POOLINGS, Algorithm, Backend
from convdispatch_numpy import backend as numpy_backend

DEVICE, STREAM, CUPY_STREAM = 1, 4242, 0


class HostAlgorithm(Algorithm):
    """Computes with NumPy, and records what a kernel launch would depend on."""

    name, operations = "host", CONVOLUTIONS | POOLINGS

    def __init__(self, cuda):
        self.cuda, self.addresses, self.allocations, self.pack_count = cuda, [], [], 0
        self.backend = Backend("device", (self,), device="cuda")

    def cost(self, problem):
        return 1.0

    def pack(self, problem, w):
        self.pack_count += 1
        return w

    def run(self, problem, a, b, out, bias):
        self.cuda.record("kernel", problem.operation)
        self.addresses.append((a.data.ptr, out.data.ptr))
        self.allocations.append(self.cuda.allocators[-1](100))
        host = next(h for h in numpy_backend.algorithms if problem.operation in h.operations)
        host.run(problem, a._host, None if b is None else b._host, out._host, None)


def add_interoperability(cupy):
    """Give the stand-in CuPy's interfaces to other libraries' memory and streams."""
    cuda, initialize = cupy.cuda, cupy.ndarray.__init__

    def initialize_view(self, *arguments):
        if len(arguments) < 4:
            return initialize(self, *arguments)
        shape, dtype, memory, strides = arguments
        buffer = (ctypes.c_char * memory.size).from_address(memory.ptr)
        buffer.owner = memory.owner
        return initialize(self, np.ndarray(shape, dtype, buffer, 0, strides), memory.device_id)

    def from_external(stream):
        wrapper = cuda.Stream()
        _, wrapper.ptr = stream.__cuda_stream__()
        return wrapper

    @contextmanager
    def using_allocator(allocate):
        cuda.allocators.append(allocate)
        yield
        cuda.allocators.pop()

    cupy.ndarray.__init__ = initialize_view
    cupy.ndarray.__dlpack__ = lambda self, **request: self._host.__dlpack__(**request)
    cupy.ndarray.__dlpack_device__ = lambda self: self._host.__dlpack_device__()
    cuda.UnownedMemory = lambda ptr, size, owner, device_id: SimpleNamespace(**locals())
    cuda.MemoryPointer = lambda memory, offset: memory
    cuda.allocators, cuda.using_allocator = [], using_allocator
    cuda.Stream.from_external = from_external
    cuda.Stream.record = lambda self: self.ptr
    cuda.Stream.wait_event = lambda self, event: cuda.record("order", (self.ptr, "after", event))


@pytest.fixture
def pytorch_state(monkeypatch):
    """PyTorch's current stream, and whether it is being captured."""
    state = SimpleNamespace(stream=STREAM, is_capturing=False, synchronized=[])
    stream = SimpleNamespace(
        __cuda_stream__=lambda: (0, state.stream),
        synchronize=lambda: state.synchronized.append(state.stream),
    )
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda self: DEVICE, raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.is_capturing)
    monkeypatch.setattr(
        torch._C, "_cuda_getCurrentRawStream", lambda device: state.stream, raising=False
    )
    cd.clear_caches()
    yield state
    cd.clear_caches()


@pytest.fixture
def cupy(monkeypatch, pytorch_state):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "cuda" / "stand_in")
    for name in [name for name in sys.modules if name.partition(".")[0] == "cupy"]:
        monkeypatch.delitem(sys.modules, name)
    cupy = import_module("cupy")
    add_interoperability(cupy)
    yield cupy
    for name in [name for name in sys.modules if name.partition(".")[0] == "cupy"]:
        del sys.modules[name]


@pytest.fixture
def algorithm(cupy):
    algorithm = HostAlgorithm(cupy.cuda)
    with cd.use_backend(algorithm.backend):
        yield algorithm


@pytest.fixture
def operands():
    torch.manual_seed(0)
    return [torch.randn(shape) for shape in [(2, 3, 6, 6), (4, 3, 3, 3), (4,)]]


def test_forward_and_backward_stay_on_the_device_and_pytorchs_stream(cupy, algorithm, operands):
    x, w, bias = (tensor.requires_grad_() for tensor in operands)
    with cupy.cuda.journal() as journal:
        y = cd.conv(x, w, bias)
        pooled = cd.max_pool(y, 2)
        gradients = torch.autograd.grad(pooled.sum(), operands)

    expected = functional.max_pool2d(functional.conv2d(x, w, bias), 2)
    assert_close((pooled, gradients), (expected, torch.autograd.grad(expected.sum(), operands)))
    assert algorithm.addresses[0] == (x.data_ptr(), y.data_ptr())
    assert len(algorithm.addresses) == 5
    assert {entry[2:] for entry in journal} == {(DEVICE, STREAM)}
    assert {entry.kind for entry in journal} == {"array", "kernel"}  # No upload, and no wait.


def test_scratch_comes_from_pytorchs_allocator(cupy, algorithm, operands):
    cd.conv(*operands)
    (memory,) = algorithm.allocations
    assert (memory.ptr, memory.size) == (memory.owner.data_ptr(), memory.owner.nbytes)
    assert (memory.size, memory.device_id) == (100, DEVICE)
    assert not cupy.cuda.allocators


def list_stream_events(journal):
    return [entry.name for entry in journal if entry.kind in ("order", "kernel")]


ORDERING = [(STREAM, "after", CUPY_STREAM), (CUPY_STREAM, "after", STREAM)]


@pytest.mark.parametrize("prepare", [lambda w: w, cd.prepare], ids=["plain", "prepared"])
def test_a_cupy_operand_is_copied_in_order_with_its_stream(cupy, algorithm, operands, prepare):
    x, w, _ = operands
    with cupy.cuda.Device(DEVICE):
        array = cupy.asarray(w.numpy())
        kernel = prepare(array)
    with cupy.cuda.journal() as journal:
        y = cd.conv(x.requires_grad_(), kernel)
    assert list_stream_events(journal) == [*ORDERING, "forward"]
    array._host[...] = 0  # CuPy's stream does not wait for the backward pass.
    expected = functional.conv2d(x, w)
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(expected.sum(), x))


def test_a_cupy_out_is_written_in_order_with_its_stream(cupy, algorithm, operands):
    with cupy.cuda.Device(DEVICE):
        out = cupy.empty((2, 4, 4, 4), np.float32)
    with cupy.cuda.journal() as journal:
        assert cd.conv(*operands, out=out) is out
    assert [entry.name for entry in journal[-3:]] == [ORDERING[0], "setitem", ORDERING[1]]
    assert journal[-2][2:] == (DEVICE, STREAM)
    assert_close(torch.from_numpy(out.get()), functional.conv2d(*operands))


@pytest.mark.parametrize(("stream", "is_capturing"), [(CUPY_STREAM, False), (STREAM, True)])
def test_no_event_is_needed_on_one_stream_or_allowed_in_a_capture(
    cupy, algorithm, operands, pytorch_state, stream, is_capturing
):
    with cupy.cuda.Device(DEVICE):
        x = cupy.asarray(operands[0].numpy())
    pytorch_state.stream, pytorch_state.is_capturing = stream, is_capturing
    with cupy.cuda.journal() as journal:
        cd.conv(x, operands[1])
    assert list_stream_events(journal) == ["forward"]
    assert algorithm.addresses[0][0] == x.data.ptr


def test_packed_weights_are_used_only_on_their_stream(algorithm, operands, pytorch_state):
    x, w, _ = operands
    prepared, expected = cd.prepare(w), functional.conv2d(x, w)
    assert pytorch_state.synchronized == [STREAM]
    for stream, is_capturing, pack_count in [
        (STREAM, True, 0),
        (STREAM + 1, False, 0),
        (STREAM, False, 1),
        (STREAM, False, 1),
    ]:
        pytorch_state.stream, pytorch_state.is_capturing = stream, is_capturing
        assert_close(cd.conv(x, prepared), expected)
        assert algorithm.pack_count == pack_count


def test_without_cupy_the_error_says_what_to_install(monkeypatch, pytorch_state):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(cd.BackendError, match=r"convdispatch\[cuda12\]"):
        cd.correlate(torch.ones(3), torch.ones(2))
