"""The locality guarantee where Winograd and FFT come closest to breaking it.

The hard inputs have signs that the transforms amplify, and all but one window just under the ratio
at which the guard intervenes. Each kernel has one tap, and a sum's terms are all equal.
"""

from dataclasses import replace
from math import prod

import numpy as np
import pytest

import convdispatch as cd
from convdispatch.backend import LOCALITY_TOLERANCES
from convdispatch_numba.convolution.channel_blocked.transform import guard, phase
from convdispatch_numba.convolution.executable import get_executable
from convdispatch_numba.planning.channel_blocked import iter_channel_blocked_configs
from convdispatch_numba.planning.search import find_config, find_fallback_config
from tests.numba_backend.problems import OPERATIONS, compute_expected, compute_result, make_problem

KERNELS = 32
#: The transform, the input's size, the kernel's size and other options.
CASES = [
    *(("winograd", (6,), (taps,), {}) for taps in (2, 5)),
    *(("winograd", (6, 6), (taps, taps), {}) for taps in (2, 3, 4, 5)),
    ("winograd", (10, 10), (7, 7), {}),
    ("winograd", (3, 6, 6), (3, 3, 3), {}),
    ("winograd", (11, 11), (3, 3), {"stride": 2}),
    ("winograd", (12, 12), (5, 5), {"period": 2}),
    ("fft", (128,), (17,), {}),
    ("fft", (16, 16), (3, 3), {}),
]


def draw_worst_case_images(rng, count, size):
    """Images whose magnitudes are just under 1, with periodic or random signs along each axis."""
    images = rng.uniform(0.97, 1, (count, *size))
    for axis, length in enumerate(size):
        index = np.arange(length)
        periodic = (-1.0) ** np.array([0 * index, index, index // 2, (index + 1) // 2])
        signs = rng.permutation([*periodic, *periodic, *rng.choice([-1, 1], (4, length))])
        np.moveaxis(images.T, -2 - axis, -2)[...] *= signs[rng.integers(12, size=count)].T
    return images


def draw_window_masks(rng, count, size, kernel, stride):
    """For each image, a mask of one window."""
    masks = np.zeros((count, *size), bool)
    for mask in masks:
        starts = [
            rng.integers((n - k) // stride + 1) * stride for n, k in zip(size, kernel, strict=True)
        ]
        mask[tuple(slice(index, index + k) for index, k in zip(starts, kernel, strict=True))] = True
    return masks


def draw_single_entries(rng, size):
    """`KERNELS` arrays that are zero but for one entry, whose index cycles through all."""
    arrays = np.zeros((KERNELS, prod(size)))
    indices = np.resize(rng.permutation(prod(size)), KERNELS)
    arrays[np.arange(KERNELS), indices] = rng.uniform(1, 2, KERNELS)
    return arrays.reshape(KERNELS, *size)


def find_guarded_config(problem, transform):
    """The config with the longest sums, and ratios that its guard only just accepts."""
    config = min(
        iter_channel_blocked_configs(problem, transform),
        key=lambda d: (
            -prod(d.block_shape) * d.descriptor.is_kernel_grad,
            not d.shares_transformed_weights,
            d.estimated_cycles,
        ),
    )
    ratios = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            phase,
            "compute_safe_ratios",
            lambda *args: ratios.append(guard.compute_safe_ratios(*args)) or ratios[-1],
        )
        cd.clear_caches()
        get_executable(config, is_packed=False)
    return config, 0.96 * np.concatenate(ratios)


def measure_image_error(rng, operation, case, dtype, terms, count):
    """The worst error of a forward pass or input gradient, relative to the guaranteed bound."""
    transform, size, kernel, options = case
    is_forward, stride = operation == "forward", options.get("stride", 1)
    channels = (terms, KERNELS) if is_forward else (KERNELS, terms)
    padding = 0 if is_forward else [k - 1 for k in kernel]
    if not is_forward:
        size = [n - k + 1 for n, k in zip(size, kernel, strict=True)]
    shape = count, channels[0], *size
    problem = make_problem(operation, shape, channels[1], kernel, dtype, padding=padding, **options)
    config, ratios = find_guarded_config(problem, transform)
    single = replace(problem, **{"in_channels" if is_forward else "out_channels": 1})

    size = single.shapes[0][2:]
    window = (kernel, stride) if is_forward else ([-(-k // stride) for k in kernel], 1)
    is_large = ~draw_window_masks(rng, count, size, *window)[:, None]
    scale = rng.uniform(1, 2, (count, *[1] * (1 + len(size))))
    ratio = rng.choice(ratios, scale.shape)
    image = (
        draw_worst_case_images(rng, count, size)[:, None] * np.where(is_large, 1, 1 / ratio) * scale
    ).astype(dtype)
    taps = draw_single_entries(rng, kernel).reshape(
        *single.w_shape[:2], *kernel, *[1] * (len(single.w_shape) - 2 - len(kernel))
    )
    w = np.broadcast_to(taps, single.w_shape).astype(dtype)

    result = compute_result(config, *map(np.broadcast_to, (image, w), problem.shapes))
    error = abs(result - terms * compute_expected(single, image, w))
    largest = scale * np.where(
        compute_expected(single, is_large, np.ones_like(w)) > 0, 1, 1 / ratio
    )
    total = terms * taps.reshape(KERNELS, -1).sum(axis=1).reshape(-1, *[1] * len(size))
    return (error / total / largest).max() / LOCALITY_TOLERANCES[problem.dtype]


def measure_kernel_error(rng, case, dtype, terms, count, trials):
    """The same for a kernel gradient, whose samples are all equal and whose channels differ."""
    transform, size, kernel, options = case
    problem = make_problem("kernel_grad", (terms, count, *size), KERNELS, kernel, dtype, **options)
    config, ratios = find_guarded_config(problem, transform)
    single, worst = replace(problem, batch=1), 0
    for is_small in draw_window_masks(rng, trials, size, kernel, options.get("stride", 1)):
        scale, ratio = rng.uniform(1, 2), rng.choice(ratios)
        x = (
            draw_worst_case_images(rng, count, size) * np.where(is_small, 1 / ratio, 1) * scale
        ).astype(dtype)[None]
        grad = draw_single_entries(rng, problem.output_size).astype(dtype)[None]
        result = compute_result(config, *map(np.broadcast_to, (grad, x), problem.shapes))
        error = (
            abs(result - terms * compute_expected(single, grad, x)).reshape(KERNELS, -1).max(axis=1)
        )
        largest = cd.max_pool(
            abs(x).max(axis=1, keepdims=True),
            kernel,
            stride=options.get("stride", 1),
            backend="numpy",
        )
        worst = max(
            worst, (error / terms / (grad * largest).reshape(KERNELS, -1).sum(axis=1)).max()
        )
    return worst / LOCALITY_TOLERANCES[problem.dtype]


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize(
    ("operation", "dtype", "terms"),
    [
        ("forward", np.float32, 1),
        ("forward", np.float32, 64),
        ("input_grad", np.float64, 16),
        ("kernel_grad", np.float32, 64),
    ],
)
def test_errors_stay_local_just_under_the_ratio(operation, case, dtype, terms):
    rng = np.random.default_rng(0)
    if operation == "kernel_grad":
        assert measure_kernel_error(rng, case, dtype, terms, 32, 16) <= 1
    else:
        assert measure_image_error(rng, operation, case, dtype, terms, 400) <= 1


def assert_errors_are_local(operation, algorithm, image, other):
    """`image` is the operand that the windows are in, and `other` has 3x3 or 18x18 planes."""
    problem = make_problem(operation, (1, 32, 20, 20), 32, (3, 3), image.dtype)
    config = find_config(problem, algorithm)
    operands = (other, image) if operation == "kernel_grad" else (image, other)
    error = abs(compute_result(config, *operands) - compute_expected(problem, *operands))
    image, other = abs(image.astype(np.float64)), abs(other.astype(np.float64))
    padded = np.pad(image.max(axis=1)[0], 2 * (operation == "input_grad"))
    maxima = np.lib.stride_tricks.sliding_window_view(padded, (3, 3)).max(axis=(2, 3))
    if operation == "kernel_grad":
        scale = (other * maxima).sum(axis=(0, 2, 3))[:, None, None, None]
    else:
        scale = (
            other.sum(axis=(operation == "forward") * (1, 2, 3) or (0, 2, 3))[:, None, None]
            * maxima
        )
    # Products that underflow defeat the direct sum too, so its error is always acceptable.
    direct = compute_result(find_fallback_config(problem), *operands)
    direct_error = abs(direct - compute_expected(problem, *operands))
    assert (error <= np.maximum(scale * LOCALITY_TOLERANCES[problem.dtype], direct_error)).all()


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("algorithm", ["winograd", "fft"])
@pytest.mark.parametrize(
    ("dtype", "image_scale", "other_scale"),
    [
        (np.float32, 1e-43, 1e8),
        (np.float32, 1e10, 1e-44),
        (np.float32, 1e-22, 1e-22),
        (np.float32, 1e-32, 1e-12),
        (np.float32, 1e-19, 2e-18),
        (np.float32, 1e-25, 1e-8),
        (np.float32, 5e37, 1e-4),
        (np.float32, 1e-4, 5e37),
        (np.float32, 1e17, 1e7),
        (np.float64, 1e-320, 1e30),
        (np.float64, 1e30, 1e-320),
        (np.float64, 1e-160, 1e-160),
        (np.float64, 3e307, 1e-4),
    ],
)
def test_errors_stay_local_at_the_ends_of_the_range(
    operation, algorithm, dtype, image_scale, other_scale, normal
):
    size = 18 if operation == "input_grad" else 20
    other_shape = (1, 32, 18, 18) if operation == "kernel_grad" else (32, 32, 3, 3)
    image, other = normal(1, 32, size, size) * image_scale, normal(*other_shape) * other_scale
    assert_errors_are_local(operation, algorithm, image.astype(dtype), other.astype(dtype))


@pytest.mark.parametrize("algorithm", ["winograd", "fft"])
def test_one_subnormal_output_channel_stays_local(algorithm, normal):
    x, w = normal(1, 32, 20, 20) * 1e10, normal(32, 32, 3, 3)
    w[21] *= 1e-44
    assert_errors_are_local("forward", algorithm, x.astype(np.float32), w.astype(np.float32))


def test_a_dead_channel_of_a_trained_network_needs_no_fallback(normal):
    x, w = normal(1, 32, 20, 20, dtype=np.float32), normal(32, 32, 3, 3, dtype=np.float32)
    w[3], w[21] = 0, w[21] * 1e-17
    config = find_config(make_problem("forward", x.shape, 32, (3, 3), np.float32), "winograd")
    assert get_executable(config, False).run(x, w, np.empty((1, 32, 18, 18), np.float32), None)
