"""The kit can fail: each of these backends has one defect, and the named cases must find it."""

import itertools
import os
import time
from dataclasses import replace

import numpy as np
import pytest
import scipy.signal

import convdispatch as cd
from convdispatch import conformance
from convdispatch.backend import Algorithm, Backend
from convdispatch.conformance import oracle


def compute_exact(problem, a, b):
    options = {
        "sharing": problem.sharing,
        "groups": problem.groups,
        "stride": [axis.stride for axis in problem.axes],
        "dilation": [axis.dilation for axis in problem.axes],
        "padding": [(axis.before, axis.after) for axis in problem.axes],
    }
    if problem.operation == "forward":
        return oracle.conv(a, b, **options)
    if problem.operation == "input_grad":
        return oracle.conv_input_grad(a, b.conj(), problem.x_shape, **options)
    options["per_sample"] = problem.per_sample
    return oracle.conv_kernel_grad(a, b.conj(), problem.w_shape, **options)


class Wrapped(Algorithm):
    name = "wrapped"

    def __init__(self, compute):
        self.compute = compute

    def cost(self, problem):
        return 1.0

    def scratch(self, problem):
        return 0

    def run(self, problem, a, b, out, bias):
        result = self.compute(problem, a, b, out)
        if result is not None:
            out[...] = result


DEFECTS = {}


def caught_by(match, message=""):
    def register(compute):
        DEFECTS[compute.__name__] = (compute, match, message)

    return register


def replace_axes(problem, change):
    return replace(problem, axes=tuple(replace(axis, **change(axis)) for axis in problem.axes))


@caught_by("geometry/2d/")
def flipped_kernel(problem, a, b, out):
    return compute_exact(
        problem, a, b if problem.operation == "kernel_grad" else b[..., ::-1, ::-1]
    )


@caught_by("padding/same/")
def padding_on_the_wrong_side(problem, a, b, out):
    return compute_exact(replace_axes(problem, lambda axis: {"before": axis.after}), a, b)


@caught_by("padding/negative/")
def no_cropping(problem, a, b, out):
    return compute_exact(replace_axes(problem, lambda axis: {"before": max(axis.before, 0)}), a, b)


@caught_by("geometry/stride/")
def ignored_stride(problem, a, b, out):
    return compute_exact(replace_axes(problem, lambda axis: {"stride": 1}), a, b)


@caught_by("geometry/dilation/")
def ignored_dilation(problem, a, b, out):
    return compute_exact(replace_axes(problem, lambda axis: {"dilation": 1}), a, b)


@caught_by("sharing/tiled/")
def shifted_tile_phase(problem, a, b, out):
    return compute_exact(problem, a, b if problem.operation == "kernel_grad" else np.roll(b, 1, -1))


@caught_by("sharing/local/")
def local_positions_transposed(problem, a, b, out):
    w = b if problem.operation == "kernel_grad" else b.swapaxes(1, 2).reshape(b.shape)
    return compute_exact(problem, a, w)


@caught_by("channels/groups/")
def every_group_reads_the_first(problem, a, b, out):
    return compute_exact(
        problem, np.tile(np.split(a, problem.groups, 1)[0], (problem.groups, 1, 1)), b
    )


@caught_by("dtypes/complex64/")
def missing_conjugate(problem, a, b, out):
    # The core has conjugated `b` for the gradients; this undoes it.
    return compute_exact(problem, a, b if problem.operation == "forward" else b.conj())


@caught_by("per-sample/geometry-2d")
def per_sample_gets_the_batch_mean(problem, a, b, out):
    return compute_exact(problem, a, b).mean(axis=0)


@caught_by("geometry/2d/", "not finite")
def unwritten_last_element(problem, a, b, out):
    out.flat[:-1] = compute_exact(problem, a, b).flat[:-1]


@caught_by("geometry/stride-past-kernel/", "not finite")
def unread_inputs_get_no_zero(problem, a, b, out):
    result = compute_exact(problem, a, b)
    out[result != 0] = result[result != 0]


@caught_by("geometry/2d/", "not finite")
def adds_to_its_output(problem, a, b, out):
    return out + compute_exact(problem, a, b)


@caught_by("geometry/2d/", "differ")
def writes_past_its_output(problem, a, b, out):
    np.lib.stride_tricks.as_strided(out, (out.size + 1,), (out.itemsize,))[-1] = 0
    return compute_exact(problem, a, b)


@caught_by("geometry/2d/", "not finite")
def reads_past_its_input(problem, a, b, out):
    beyond = np.lib.stride_tricks.as_strided(a, (a.size + 1,), (a.itemsize,))[-1]
    return compute_exact(problem, a, b) + 0 * beyond


@caught_by("geometry/2d/", "input was changed")
def changed_input(problem, a, b, out):
    result = compute_exact(problem, a, b)
    a *= 2
    return result


@caught_by("dense/3x3-many-channels/")
def channels_past_64_dropped(problem, a, b, out):
    return compute_exact(problem, a * (np.arange(a.shape[1]) < 64)[:, None, None], b)


@caught_by("index-width/70000-positions")
def sixteen_bit_positions(problem, a, b, out):
    return compute_exact(problem, a[..., np.arange(a.shape[-1]).astype(np.uint16)], b)


def convolve_by_fft(problem, a, b):
    if problem.operation != "forward":
        return compute_exact(problem, a, b)
    x = np.pad(a, [(0, 0), (0, 0)] + [(axis.before, axis.after) for axis in problem.axes])
    with np.errstate(all="ignore"):
        planes = [scipy.signal.fftconvolve(x, np.flip(w)[None], "valid") for w in b]
    return np.concatenate(planes, axis=1)


@caught_by("locality/long-1d-hot")
def unguarded_fft(problem, a, b, out):
    return convolve_by_fft(problem, a, b)


@caught_by("locality/long-1d-exponential")
def fft_guarded_against_nan_only(problem, a, b, out):
    return (convolve_by_fft if np.isfinite(a).all() else compute_exact)(problem, a, b)


@caught_by("locality/long-1d-no-data-single-tap-float64")
def fft_guarded_in_float32_only(problem, a, b, out):
    return (convolve_by_fft if problem.dtype == np.float64 else compute_exact)(problem, a, b)


@caught_by("locality/3x3-masking")
def kernel_gradient_of_a_centred_input(problem, a, b, out):
    mean = b.mean()
    return compute_exact(problem, a, b - mean) + compute_exact(problem, a, np.full_like(b, mean))


@caught_by("locality/3x3-non-finite", "missed a NaN")
def nan_read_as_zero(problem, a, b, out):
    return compute_exact(problem, np.nan_to_num(a, posinf=0, neginf=0), b)


@caught_by("locality/3x3-zero-regions")
def zero_is_not_exact(problem, a, b, out):
    return compute_exact(problem, a, b) + 1e-20


def sum_sequentially(problem, a, b, dtype):
    if problem.operation != "kernel_grad":
        return compute_exact(problem, a, b)
    windows = np.lib.stride_tricks.sliding_window_view(b, problem.kernel_size, (2, 3))
    terms = np.einsum("noij,ncijuv->ocuvnij", a, windows).reshape(*problem.w_shape, -1)
    return terms.astype(dtype).cumsum(axis=-1)[..., -1]


@caught_by("geometry/2d/")
def float16_accumulation(problem, a, b, out):
    return sum_sequentially(problem, a, b, np.float16)


@caught_by("long-sums/float32/conv_kernel_grad", "relative error")
def one_running_sum(problem, a, b, out):
    return sum_sequentially(problem, a, b, np.float32)


@caught_by("geometry/2d/")
def tf32_operands(problem, a, b, out):
    return compute_exact(
        problem, *((each.view(np.int32) >> 13 << 13).view(np.float32) for each in (a, b))
    )


@caught_by("dtypes/float64/")
def float64_through_float32(problem, a, b, out):
    return compute_exact(problem, a, b).astype(np.float32)


@caught_by("known/int64")
def integers_through_float64(problem, a, b, out):
    return compute_exact(problem, a.astype(float), b)


CALLS = itertools.count()


@caught_by("repeatability/long/conv_input", "same call")
def bits_vary_between_calls(problem, a, b, out):
    return compute_exact(problem, a, b) * (1 + next(CALLS) % 7 * 1e-7)


@caught_by("repeatability/long/conv_input", "threads")
def bits_vary_with_the_thread_count(problem, a, b, out):
    return compute_exact(problem, a, b) * (1 + cd.get_num_threads() * 1e-7)


SCRATCH = {}


@caught_by("host/concurrent/conv_kernel", "concurrent")
def scratch_shared_between_callers(problem, a, b, out):
    SCRATCH["result"] = compute_exact(problem, a, b)
    time.sleep(0.05)
    return SCRATCH["result"]


PARENT = os.getpid()


@caught_by("host/fork", "forked child")
def dies_after_fork(problem, a, b, out):
    if os.getpid() != PARENT:
        os._exit(3)
    return compute_exact(problem, a, b)


@caught_by("memory/13x13/conv_kernel", "scratch")
def whole_im2col_buffer(problem, a, b, out):
    return np.zeros(problem.patch_elements, problem.dtype)[0]


@caught_by("geometry/2d/", "ZeroDivisionError")
def crashes(problem, a, b, out):
    return 1 // 0


def run(compute, match):
    return conformance.run(Backend("wrong", (Wrapped(compute),)), match=match, random=0)


@pytest.mark.parametrize("defect", DEFECTS)
def test_defect_is_caught(defect):
    compute, match, message = DEFECTS[defect]
    report = run(compute, match)
    assert not report.ok
    # A crash in the defective code itself would be a failure for the wrong reason.
    messages = [
        each.message
        for each in report.failures
        if defect == "crashes" or "Error" not in each.message
    ]
    assert any(message in each for each in messages), report


@pytest.mark.parametrize(
    "match", sorted({match for _, match, _ in DEFECTS.values() if not match.startswith("memory")})
)
def test_the_same_cases_pass_without_the_defect(match):
    report = run(lambda problem, a, b, out: compute_exact(problem, a, b), match)
    assert report.ok, report


def test_fft_is_caught_for_its_leaks_alone():
    assert run(DEFECTS["unguarded_fft"][0], "long-kernels/1d/").ok


@pytest.mark.parametrize("match", ["geometry/2d/conv_input_grad", "identities/full"])
def test_reproducer_fails_in_the_same_way(match):
    backend = Backend(
        "wrong", (Wrapped(lambda problem, a, b, out: 2 * compute_exact(problem, a, b)),)
    )
    (failure,) = conformance.run(backend, match=match, seed=7).failures
    with pytest.raises(AssertionError) as again:
        exec(failure.reproducer(7), {"backend": backend})
    assert str(again.value) == failure.message
