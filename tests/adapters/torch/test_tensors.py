"""Tensors as users have them, and what comes back."""

import pickle
import subprocess
import sys
import tracemalloc
from functools import partial
from threading import Thread

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import convdispatch as cd


@pytest.fixture
def x():
    return torch.randn(2, 3, 7, 6, generator=torch.manual_seed(0))


@pytest.fixture
def w():
    return torch.randn(4, 3, 3, 3, generator=torch.manual_seed(1))


def test_numpy_calls_import_no_pytorch_and_the_layers_register_the_operators():
    code = (
        "import sys, convdispatch as cd; cd.correlate([1], cd.prepare([1])); "
        "cd.max_pool([[1]], (1,)); assert 'torch' not in sys.modules; "
        "import convdispatch.torch, torch; assert hasattr(torch.ops.convdispatch, 'conv')"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_nothing_is_copied_and_the_layout_is_kept(x, w, spy, layout):
    x, w = (t.contiguous(memory_format=layout).requires_grad_() for t in (x, w))
    y = cd.conv(x, w, backend=spy.backend)
    grad = torch.ones_like(y)
    y.backward(grad)
    expected = [(x, w, y), (grad, w, x.grad), (grad, x, w.grad)]
    assert [run.addresses for run in spy.runs] == [[t.data_ptr() for t in ts] for ts in expected]
    assert all(t.is_contiguous(memory_format=layout) for t in (y, x.grad, w.grad))
    assert_close(y, functional.conv2d(x, w))
    assert_close((x.grad, w.grad), torch.autograd.grad(functional.conv2d(x, w), (x, w), grad))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_strides_of_one_channel_give_the_layout(x, w, layout):
    image = torch.empty(2, 1, 7, 6, memory_format=layout).copy_(x[:, :1])
    y = cd.conv(image, w[:, :1])
    assert y.is_contiguous(memory_format=layout)
    assert_close(y, functional.conv2d(image, w[:, :1]))


def test_bfloat16_images_reach_the_backend_uncopied(x, w, spy):
    x, w = x.bfloat16(), w.bfloat16()
    y = cd.conv(x, w, backend=spy.backend)
    assert spy.runs[0].addresses[::2] == [x.data_ptr(), y.data_ptr()]
    assert_close(y, functional.conv2d(x.float(), w.float()).bfloat16())
    assert torch.equal(cd.conv(x, w.float().numpy().astype(ml_dtypes.bfloat16)), cd.conv(x, w))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_pooling_indices_are_pytorchs(x, layout, backend):
    x, options = x.contiguous(memory_format=layout).requires_grad_(), {"stride": 2, "padding": 1}
    y, indices = cd.max_pool(x, 3, return_indices=True, backend=backend, **options)
    expected = functional.max_pool2d(x, 3, return_indices=True, **options)
    assert_close((y, indices), expected, check_stride=True)
    (gradient,) = torch.autograd.grad(expected[0], x, y)
    assert_close(cd.max_pool_grad(y, x, 3, indices=indices, backend=backend, **options), gradient)
    assert_close(torch.autograd.grad(y.mul_(1), x, y)[0], gradient)


def test_autograd_saves_the_pooling_indices_instead_of_the_input(x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = cd.max_pool(x.requires_grad_(), 2, backend="numba")
    assert [(t.shape, t.dtype) for t in saved] == [(y.shape, torch.int64)]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_network_has_pytorchs_gradients(x, w, layout):
    def run(conv, transpose, max_pool, avg_pool):
        inputs = [t.double().contiguous(memory_format=layout).requires_grad_() for t in (x, w)]
        inputs.append(torch.arange(4.0, dtype=torch.float64, requires_grad=True))
        y = max_pool(conv(*inputs, padding=1).relu_(), 2)
        y = avg_pool(transpose(y, inputs[1], stride=2), 3)
        assert y.is_contiguous(memory_format=layout)
        return y, torch.autograd.grad(y.square().sum(), inputs)

    expected = run(
        torch.conv2d, torch.conv_transpose2d, functional.max_pool2d, functional.avg_pool2d
    )
    assert_close(run(cd.conv, cd.conv_transpose, cd.max_pool, cd.avg_pool), expected)


def test_operands_can_still_be_resized(x, w):
    y, sums = cd.conv(x, w), cd.bias_grad(x, (3,))
    assert [t.resize_(5000).numel() for t in (x, w, y, sums)] == [5000] * 4


def test_views_and_lazy_signs(x, w):
    z = torch.complex(x, x.flip(0))
    for view in (z.conj(), z.conj().imag, x[:1].expand(2, -1, -1, -1), x[..., ::2], x.mT):
        assert_close(cd.conv(view, w), functional.conv2d(view, w.to(view.dtype)))


def test_an_empty_batch(x, w):
    y = cd.max_pool(cd.conv(x[:0], w.requires_grad_()), 2)
    y.sum().backward()
    assert y.shape == (0, 4, 2, 2)
    assert torch.equal(w.grad, torch.zeros_like(w))


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        (torch.uint8, torch.float32, torch.float32),
        (torch.bool, torch.int32, torch.int64),
        (torch.float16, torch.float16, torch.float16),
        (torch.bfloat16, torch.bfloat16, torch.bfloat16),
        (torch.uint8, torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.float16, torch.float32),
        (torch.bfloat16, torch.float64, torch.float64),
    ],
    ids=str,
)
def test_dtypes_promote_and_round_once(x, w, first, second, result):
    x, w = (30 * x).abs().round().to(first), (30 * w).round().to(second)
    exact = functional.conv2d(x.double(), w.double())
    assert_close(cd.conv(x, w), exact.to(result), rtol=0, atol=0)
    assert_close(cd.conv(x, cd.prepare(w)), exact.to(result), rtol=0, atol=0)


def test_bfloat16_keeps_its_range_and_has_gradients(x, w):
    x, w, bias = (t.bfloat16().requires_grad_() for t in (1e20 * x, w, torch.ones(4)))
    y = cd.max_pool(cd.conv(x, w, bias), 2)
    y.sum().backward()
    assert all(t.dtype == torch.bfloat16 and t.isfinite().all() for t in (y, x.grad, w.grad))
    assert bias.grad.tolist() == [8] * 4


def test_integer_overflow_is_refused():
    with pytest.raises(OverflowError):
        cd.correlate(torch.tensor([2**62]), torch.tensor([4]))


def test_autocast_rounds_the_result(x, w):
    with torch.autocast("cpu"):
        y, double = cd.conv(x, w.requires_grad_()), cd.conv(x.double(), w)
    assert_close(y, cd.conv(x, w).bfloat16())
    assert double.dtype == torch.float64
    y.sum().backward()
    assert w.grad.dtype == torch.float32


@pytest.mark.parametrize(
    "form",
    [
        lambda a: a,
        lambda a: a[::-1].copy()[::-1],
        lambda a: a.astype(">f4"),
        lambda a: np.broadcast_to(a, a.shape),
        cd.prepare,
    ],
    ids=["plain", "reversed", "big-endian", "read-only", "prepared"],
)
def test_numpy_operands_join_tensors(x, w, form):
    y, expected = cd.conv(x.requires_grad_(), form(w.numpy())), functional.conv2d(x, w)
    assert_close(y, expected)
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(expected.sum(), x))


def test_a_variable_that_wraps_a_tensor_trains(x, w):
    class Variable:
        """The interface of `keras.Variable` on PyTorch."""

        value, trainable = w.requires_grad_(), True
        __torch_function__ = classmethod(lambda *args, **kwargs: NotImplemented)

    (gradient,) = torch.autograd.grad(cd.conv(x, Variable()).sum(), w)
    assert_close(gradient, torch.autograd.grad(functional.conv2d(x, w).sum(), w)[0])


class Tagged(torch.Tensor):
    """A subclass without metadata that a convolution could invalidate."""


def make_with_attribute(name, tensor):
    tensor = tensor.as_subclass(Tagged)
    setattr(tensor, name, "m")
    return tensor


def test_a_subclass_comes_back_as_it_does_from_pytorch(x, w):
    assert type(cd.conv(x.as_subclass(Tagged), w)) is Tagged


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
@pytest.mark.parametrize(
    ("attach", "message"),
    [
        (lambda t: torch.masked.masked_tensor(t, t > 0), "mask"),
        (partial(make_with_attribute, "mask"), "mask"),
        (partial(make_with_attribute, "unit"), "unit"),
        (lambda t: np.ma.array(t.numpy()), "mask"),
        (lambda t: t.numpy() * pytest.importorskip("astropy.units").m, "unit"),
        (lambda t: list(t.requires_grad_()), "gradient"),
    ],
    ids=["MaskedTensor", "mask", "unit", "numpy.ma", "Quantity", "list of tensors"],
)
def test_metadata_beside_a_tensor_is_refused(x, w, attach, message):
    y = functional.conv2d(x, w)
    for call in (
        lambda: cd.conv(attach(x.clone()), w),
        lambda: cd.conv(x, attach(w.clone())),
        lambda: cd.conv(x, w, attach(torch.ones(4))),
        lambda: cd.conv_kernel_grad(y, attach(x.clone()), w.shape),
        lambda: cd.max_pool_grad(x, attach(x.clone()), 1),
        lambda: cd.correlate(attach(x.clone()), w),
        lambda: cd.convolve(x, attach(w.clone())),
    ):
        with pytest.raises(TypeError, match=message):
            call()


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
def test_a_masked_tensor_is_refused_by_every_function(x, w):
    masked = torch.masked.masked_tensor(x, x > 0)
    for call in (
        lambda: cd.max_pool(masked, 2),
        lambda: cd.avg_pool(masked, 2),
        lambda: cd.bias_grad(masked, (3,)),
        lambda: cd.correlate(masked, w),
        lambda: cd.prepare(masked),
        lambda: cd.max_pool(x, 1, out=masked),
    ):
        with pytest.raises(TypeError, match="to_tensor"):
            call()


@pytest.mark.parametrize("function", ["conv", "correlate"])
def test_a_memory_map_beside_a_tensor_is_streamed(tmp_path, function):
    """A big-endian file has no tensor view, and would otherwise be copied whole."""
    shape, kernel = (1, 1, 3000, 3000), torch.full((1, 1, 1, 1), 2.0, dtype=torch.float64)
    image = np.memmap(tmp_path / "image", ">f8", "w+", shape=shape)
    out = np.memmap(tmp_path / "out", np.float64, "w+", shape=shape)
    image[0, 0, -1] = 1
    tracemalloc.start()
    try:
        assert getattr(cd, function)(image, kernel, out=out, backend="numpy") is out
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 64 * 2**20 < image.nbytes
    assert out.sum() == 6000 == out[0, 0, -1].sum()


def test_a_memory_map_joins_tensors_with_and_without_gradients(tmp_path, x, w):
    image = np.memmap(tmp_path / "image", np.float32, "w+", shape=x.shape)
    image[...] = x
    assert_close(cd.conv(image, cd.prepare(w)), functional.conv2d(x, w))
    actual, expected = cd.conv(image, w.requires_grad_()), functional.conv2d(x, w)
    assert_close(torch.autograd.grad(actual.sum(), w), torch.autograd.grad(expected.sum(), w))


def test_any_one_tensor_makes_a_tensor(x, w):
    expected = functional.conv2d(x, w)
    assert_close(cd.conv(x.numpy(), w), expected)
    assert_close(cd.conv(x.numpy(), cd.prepare(w)), expected)
    assert_close(cd.conv(x.numpy(), w.numpy(), torch.zeros(4)), expected)
    assert_close(cd.correlate([1, 2], torch.tensor([3])), torch.tensor([3, 6]))


def test_out(x, w):
    expected = cd.conv(x, w)
    for out in (torch.empty(2, 4, 4, 5).mT, np.empty((2, 4, 5, 4), np.float32)):
        assert cd.conv(x, w, out=out) is out
        assert_close(torch.as_tensor(out), expected)
    image = x[0, 0]
    expected = cd.correlate(image, w[0, 0])
    assert cd.correlate(image, w[0, 0], out=image) is image
    assert_close(image, expected)
    assert_close(cd.max_pool(x.numpy(), 2, out=torch.empty(2, 3, 3, 3)), torch.max_pool2d(x, 2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, w: cd.conv(x[:, :2], w), ValueError, "x has 2 channels"),
        (lambda x, w: cd.conv(x, w, w[0, 0, 0]), ValueError, "bias has shape"),
        (lambda x, w: cd.conv(x, w, stride=1.5), TypeError, "stride takes integers"),
        (lambda x, w: cd.conv(x, w, backend="nope"), cd.BackendError, "unknown backend"),
        (lambda x, w: cd.conv(x.to_sparse(), w), TypeError, "dense tensor"),
        (lambda x, w: cd.conv(x, w.to(torch.float8_e5m2)), TypeError, "w has dtype"),
        (lambda x, w: cd.conv(x, w.to("meta")), TypeError, "x on cpu, w on meta"),
        (lambda x, w: cd.conv(x, np.ma.array(w.numpy())), TypeError, "masked"),
        (lambda x, w: cd.conv(x, w, padding=10**6), MemoryError, "GiB"),
        (lambda x, w: cd.conv(x, w, out=x), ValueError, "out has shape"),
        (lambda x, w: cd.max_pool(x, 1, out=x.double()), TypeError, "out has dtype"),
        (lambda x, w: cd.max_pool(x, 1, out=x[:1].expand_as(x)), ValueError, "broadcast"),
        (lambda x, w: cd.max_pool(x.clone().requires_grad_(), 1, out=x), ValueError, "no_grad"),
        (lambda x, w: cd.prepare(w.requires_grad_()), TypeError, "w.detach"),
        (lambda x, w: cd.correlate(x, 0 * w, nan_policy="omit"), ValueError, "sums to zero"),
        (lambda x, w: cd.correlate(x, (0 * w).bfloat16(), nan_policy="omit"), ValueError, "zero"),
        (lambda x, w: cd.bias_grad(x, (4,)), ValueError, "bias_shape is"),
        (lambda x, w: cd.bias_grad(x.to("meta"), (4,)), ValueError, "bias_shape is"),
        (lambda x, w: cd.conv_input_grad(x, w, x.shape), ValueError, "grad has shape"),
    ],
)
def test_errors(x, w, call, error, message):
    with pytest.raises(error, match=message):
        call(x, w)


def test_meta_tensors_give_the_shape(x, w):
    y = cd.avg_pool(cd.conv(x.to("meta"), w.to("meta")), 2)
    assert y.is_meta
    assert y.shape == (2, 4, 2, 2)


@pytest.mark.parametrize("kind", [lambda w: w, torch.Tensor.numpy], ids=["tensor", "array"])
def test_a_prepared_kernel_is_a_copy_that_is_packed_once_per_operation(x, w, spy, kind):
    prepared, expected = cd.prepare(kind(w)), functional.conv2d(x, w)
    w.zero_()
    for _ in range(3):
        y = cd.conv(x.requires_grad_(), prepared, backend=spy.backend)
        y.sum().backward()
    assert spy.pack_count == 2
    assert_close(y, expected)
    assert_close(cd.conv(x, pickle.loads(pickle.dumps(prepared))), expected)


def test_pickles_name_only_public_modules(w):
    assert b"._" not in pickle.dumps(cd.prepare(w), 0).replace(b"torch._utils", b"")


def test_scipy_forms_take_a_trainable_kernel(x, w):
    expected = cd.conv(x, w).numpy().ravel()
    for kernel in (cd.prepare(w), w.requires_grad_()):
        for make in (cd.conv_matrix, cd.conv_operator):
            assert_close(make(kernel, x.shape) @ x.numpy().ravel(), expected)


def test_explain(x, w):
    assert cd.explain(cd.conv, x, w.requires_grad_(), backend="scipy").backend == "scipy"


def test_backward_runs_on_the_backend_of_the_forward_call(x, w, spy):
    with cd.use_backend(spy.backend):
        loss = cd.conv(x.requires_grad_(), w.requires_grad_()).sum()
    thread = Thread(target=loss.backward)
    thread.start()
    thread.join()
    assert [run.operation for run in spy.runs] == ["forward", "input_grad", "kernel_grad"]

    loss = cd.conv(x, w).sum()
    with cd.use_backend(spy.backend):
        loss.backward()
    assert len(spy.runs) == 3


def test_changing_a_saved_operand_is_caught(x, w):
    y = cd.conv(x, w.requires_grad_())
    cd.max_pool(x, 1, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_frozen_layer_does_not_keep_its_input(x, w):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        cd.conv(x.requires_grad_(), w)
    assert [t.shape for t in saved if t.ndim] == [w.shape]


def test_pytorchs_thread_count_is_a_limit(x, w, spy):
    original = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        cd.conv(x, w, backend=spy.backend)
    finally:
        torch.set_num_threads(original)
    assert spy.runs[0].thread_count == 1


def test_a_cycle_of_many_shapes_is_resolved_once(w, monkeypatch):
    images = [torch.zeros(1, 3, 3, width) for width in range(3, 40)]
    for x in images:
        cd.conv(x, w, padding=(0, 1))
    monkeypatch.setattr("convdispatch.adapters.torch._resolved.describe_call", None)
    assert [cd.conv(x, w, padding=(0, 1)).shape[-1] for x in images] == list(range(3, 40))
    cd.clear_caches()
    with pytest.raises(TypeError, match="not callable"):
        cd.conv(images[0], w, padding=(0, 1))


def test_inference_mode_and_a_default_device(x, w):
    with torch.inference_mode():
        prepared = cd.prepare(w)
        assert_close(cd.conv(x, prepared), functional.conv2d(x, w))
    with torch.device("meta"):
        y = cd.conv(x.requires_grad_(), prepared)
    assert_close(*(torch.autograd.grad(t.sum(), x) for t in (y, functional.conv2d(x, w))))
