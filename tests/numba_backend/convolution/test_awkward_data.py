"""Every kind of executable, on medium-sized problems, with awkward data between guard pages."""

import ctypes
import mmap
import random
import sys
from dataclasses import replace

import numpy as np
import pytest

from convdispatch.backend import LOCALITY_TOLERANCES, get_vector_bits
from convdispatch_numba.convolution.executable import get_executable, run_config
from convdispatch_numba.planning.config import Config, get_fastest
from convdispatch_numba.planning.search import iter_configs
from tests.numba_backend.problems import OPERATIONS, compute_expected, compute_result, make_problem

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="guard pages need mprotect")

#: The shape of `x`, the output channels, the kernel size and other options. Sizes vary by seed.
LAYERS = {
    "dense": ((2, 48, 45, 38), 36, (3, 3), {"padding": 1}),
    "dense, channels last": ((3, 32, 30, 33), 40, (3, 3), {"padding": 1, "channels_last": True}),
    "many channels": ((1, 70, 9, 10), 67, (3, 6), {"padding": 2}),
    "strided": ((2, 17, 51, 40), 20, (5, 4), {"stride": 2, "padding": 2}),
    "3-d": ((1, 9, 12, 17, 21), 10, (3, 3, 3), {"padding": 1, "padding_mode": "replicate"}),
    "depthwise": ((2, 21, 40, 45), 21, (5, 5), {"groups": 21, "padding": 2}),
    "depthwise, channels last": (
        (2, 21, 30, 35),
        21,
        (3, 3),
        {"groups": 21, "channels_last": True},
    ),
    "pointwise": ((2, 21, 30, 35), 26, (1, 1), {}),
    "stem": ((2, 3, 50, 61), 16, (3, 3), {"stride": 2, "padding": 1}),
    "many terms, channels last": (
        (1, 70, 12, 13),
        19,
        (3, 3),
        {"stride": 2, "channels_last": True},
    ),
    "dilated groups": ((1, 18, 3000), 27, (9,), {"groups": 9, "dilation": 3}),
    "few channels": ((2, 2, 90, 110), 3, (7, 7), {"padding": 3, "padding_mode": "reflect"}),
    "single channel": ((1, 1, 150, 130), 1, (9, 9), {"padding": 4}),
    "long kernel": ((1, 8, 4300), 8, (4200,), {"padding": 9}),
    "tiled": ((2, 10, 36, 41), 12, (5, 5), {"period": 2, "padding": 2}),
    "local, many samples": (
        (19, 8, 14, 13),
        14,
        (3, 2),
        {"period": "local", "groups": 2, "stride": 2, "padding": 2, "channels_last": True},
    ),
    "local": ((3, 3, 26, 30), 5, (3, 3), {"period": "local", "padding": 1}),
}


def draw_problem(name, operation):
    (batch, channels, *size), out_channels, kernel, options = LAYERS[name]
    rng = random.Random(f"{name} {operation}")
    x_shape = batch, channels, *(n + rng.randrange(4) for n in size)
    problem = make_problem(operation, x_shape, out_channels, kernel, np.float32, **options)
    return replace(problem, padding_mode="zeros") if operation == "input_grad" else problem


def list_kinds(problem):
    """The fastest configuration of each class, transform and lane layout."""
    kinds = {}
    for transform in (None,) if problem.sharing == "local" else (None, "winograd", "fft"):
        for config in iter_configs(problem, transform):
            key = type(config), transform, getattr(config, "vectorize_groups", False)
            kinds.setdefault(key, []).append(config)
    return list(map(get_fastest, kinds.values()))


def place_between_guard_pages(values, is_at_end):
    """A copy that touches the start or the end of its accessible pages."""
    page = mmap.PAGESIZE
    size = -(-values.nbytes // page) * page
    pages = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in 0, page + size:
        address = ctypes.c_void_p(pages.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + is_at_end * (size - values.nbytes)
    copy = pages[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def draw_awkward_image(rng, shape, channels_last, special_values):
    """A quiet region, a zero region, and a few `special_values`, in standard normal noise."""
    image = rng.standard_normal(shape, np.float32)
    planes = np.moveaxis(image, -1, 1) if channels_last else image
    for scale in 1e-9, 0:
        starts = [rng.integers(n) for n in planes.shape[2:]]
        planes[
            :, :, *(slice(i, i + n // 3) for i, n in zip(starts, planes.shape[2:], strict=True))
        ] *= scale
    image.flat[rng.integers(image.size, size=len(special_values))] = special_values
    return image


def compute_error_bound(problem, a, b):
    """The locality bound, with the maximum over a window replaced by an upper bound on it."""
    image, other = (b, a) if problem.operation == "kernel_grad" else (a, b)
    axis = -1 if problem.channels_last else 1
    magnitudes = np.nan_to_num(abs(image.astype(np.float64)), posinf=0)
    magnitudes = np.broadcast_to(magnitudes.max(axis, keepdims=True), image.shape)
    if problem.operation == "kernel_grad":
        sums = compute_expected(problem, abs(other), magnitudes)
        tap_axes = (
            range(-problem.rank, 0) if problem.sharing == "local" else range(2, 2 + problem.rank)
        )
        scale = sums.sum(tuple(tap_axes), keepdims=True)
    else:  # The window's 4-norm is at least its maximum.
        counts = compute_expected(problem, np.ones(a.shape), abs(b)).max()
        channel_count = a.shape[axis] // problem.groups
        powers = compute_expected(problem, magnitudes**4, np.ones(b.shape)) / channel_count
        scale = counts * powers**0.25
    return LOCALITY_TOLERANCES[problem.dtype] * scale


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("name", LAYERS)
def test_errors_stay_local_and_accesses_stay_in_bounds(name, operation):
    problem, rng = draw_problem(name, operation), np.random.default_rng(len(name))
    is_kernel_grad = operation == "kernel_grad"
    for is_at_end, special_values in enumerate(([1e5, -1e12], [np.nan, np.inf, 1e-42, 1e30])):
        operands = [rng.standard_normal(shape, np.float32) for shape in problem.shapes[:2]]
        image_shape = problem.shapes[is_kernel_grad]
        operands[is_kernel_grad] = draw_awkward_image(
            rng, image_shape, problem.channels_last, special_values
        )
        with np.errstate(invalid="ignore"):
            expected, bound = (
                compute_expected(problem, *operands),
                compute_error_bound(problem, *operands),
            )
        a, b = (place_between_guard_pages(operand, is_at_end) for operand in operands)
        is_finite = np.isfinite(expected)
        for config in list_kinds(problem):
            out = place_between_guard_pages(np.full(expected.shape, 7, np.float32), is_at_end)
            run_config(config, a, b, out, None)
            assert (np.isfinite(out) == is_finite).all(), config
            assert (
                abs(np.where(is_finite, out, 0) - np.where(is_finite, expected, 0)) <= bound
            ).all(), config


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("name", [name for name in LAYERS if name != "long kernel"])
def test_bits_depend_on_neither_threads_packing_nor_storage(name, operation):
    problem, rng = draw_problem(name, operation), np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in problem.shapes[:2])
    a.flat[::4001] = 1000  # So that the guard selects some outputs.
    wide = a.astype(np.float32), b.astype(np.float32)
    names = ["float16" if shape != problem.w_shape else "float32" for shape in problem.shapes]
    variant = replace(
        problem, kernel_channels_last=problem.sharing == "shared", storage_dtypes=tuple(names)
    )

    def convert(array, name):
        if name == "float16" or not variant.kernel_channels_last:
            return array.astype(name)
        return np.moveaxis(np.moveaxis(array, 1, -1).astype(name, order="C"), -1, 1)

    for config, narrow in zip(list_kinds(problem), list_kinds(variant), strict=True):
        expected = compute_result(config, *wide)
        if operation != "kernel_grad":
            out, packed = np.empty_like(expected), get_executable(config, True).pack(wide[1])
            run_config(config, wide[0], packed, out, None)
            np.testing.assert_array_equal(out, expected)
        for thread_count in 16, 64:
            np.testing.assert_array_equal(
                compute_result(config.partition(thread_count), *wide), expected
            )
        if narrow.supports("storage_dtypes") and narrow.supports("kernel_channels_last"):
            operands = list(map(convert, (a, b, 0 * expected), names))
            run_config(narrow, *operands, None)
            np.testing.assert_array_equal(operands[2], expected.astype(names[2]))


def test_the_layers_reach_every_kind():
    def list_classes(base):
        return {each for sub in base.__subclasses__() for each in (sub, *list_classes(sub))}

    problems = [draw_problem(name, operation) for name in LAYERS for operation in OPERATIONS]
    configs = [config for problem in problems for config in list_kinds(problem)]
    expected = {each for each in list_classes(Config) if hasattr(each, "executable")}
    if get_vector_bits() < 256:  # It needs masked loads.
        expected = {each for each in expected if "depthwise_planar" not in each.executable}
    assert {each.executable for each in expected} == {config.executable for config in configs}
    blocked = [config for config in configs if hasattr(config, "vectorize_groups")]
    kinds = {(c.descriptor.problem.operation, c.transform, c.vectorize_groups) for c in blocked}
    assert len(kinds) == 3 * 3 * 2
    assert any(config.uses_sliding_window for config in blocked)
    assert max(config.descriptor.count_blocks(config.block_shape) for config in blocked) >= 8


def test_a_last_block_shorter_than_the_dilation_is_correct(normal):
    problem = make_problem("forward", (1, 8, 189), 8, (11,), np.float32, groups=8, dilation=2)
    config = next(c for c in iter_configs(problem, None) if getattr(c, "vectorize_groups", False))
    config = replace(config, block_shape=(1, 56), uses_sliding_window=True)
    a, b = (normal(*shape, dtype=np.float32) for shape in problem.shapes[:2])
    np.testing.assert_allclose(
        compute_result(config, a, b), compute_expected(problem, a, b), atol=1e-5
    )
