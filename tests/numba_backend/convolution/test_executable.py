"""The cost model picks one config per problem, and another machine's may pick any other."""

import itertools
import random
import tracemalloc
from functools import partial

import numpy as np
import pytest

import convdispatch as cd
from convdispatch.backend import ACCURACY_TOLERANCES
from convdispatch_numba.convolution import executable
from convdispatch_numba.convolution.channel_blocked.executable import DataExecutable
from convdispatch_numba.planning import channel_blocked
from convdispatch_numba.planning.local import iter_local_configs
from convdispatch_numba.planning.search import find_direct_config, iter_configs
from convdispatch_numba.runtime import memory, program
from tests.numba_backend.problems import OPERATIONS, compute_expected, compute_result, make_problem

MARGIN = 256
SENTINEL = -12345.0
SEEDS = range(12)
#: Input channels, output channels and groups.
CHANNELS = [(1, 1, 1), (3, 7, 1), (19, 70, 1), (53, 5, 1), (19, 19, 19), (10, 15, 5), (18, 34, 2)]


def draw_problem(operation, seed):
    rng = random.Random(f"{operation} {seed}")
    rank = rng.choice([1, 2, 2, 2, 3])
    in_channels, out_channels, groups = rng.choice(CHANNELS)
    period = [1, 1, 1, 2, 1, "local"][seed % 6]
    kernel = [rng.randint(1, (12, 6, 3)[rank - 1]) for _ in range(rank)]
    dilation = [rng.choice([1, 1, 1, 2, 3]) for _ in kernel]
    max_outputs = (90, 20, 6)[rank - 1] // (2 if period == "local" else 1)
    size = [
        (k - 1) * d + rng.randint(1, max_outputs) for k, d in zip(kernel, dilation, strict=True)
    ]
    modes = ["zeros"] if operation == "input_grad" else ["zeros", "zeros", "reflect", "circular"]
    return make_problem(
        operation,
        (rng.choice([1, 2, 5]), in_channels, *size),
        out_channels,
        kernel,
        rng.choice([np.float32, np.float32, np.float64]),
        period,
        groups,
        stride=[rng.choice([1, 1, 1, 2, 3]) for _ in kernel],
        dilation=dilation,
        padding=[(rng.randint(0, 3), rng.randint(0, 3)) for _ in kernel],
        padding_mode=rng.choice(modes),
        channels_last=rng.random() < 0.3,
    )


def get_traits(config):
    flags = [value for value in vars(config).values() if isinstance(value, bool | str)]
    return (
        type(config),
        *flags,
        *(getattr(config, name, 0) > 1 for name in ("channel_partitions", "split_k_count")),
    )


def sample_configs(problem, rng, count=5):
    """Configurations that differ in kind, not only in their block shape."""
    by_traits = {}
    for transform in (None, "winograd", "fft"):
        for config in iter_configs(problem, transform):
            by_traits.setdefault(get_traits(config), []).append(config)
    variants = rng.sample(list(by_traits.values()), min(count, len(by_traits)))
    return [rng.choice(configs) for configs in variants]


def add_guard_regions(values, fill):
    """A copy of `values` in the middle of a buffer, and that buffer."""
    buffer = np.full(values.size + 2 * MARGIN, fill, values.dtype)
    inner = buffer[MARGIN:-MARGIN].reshape(values.shape)
    inner[...] = values
    return inner, buffer


@pytest.fixture
def guard_regions(monkeypatch):
    """Scratch and shared memory start as NaN. This lists the bytes just past their ends."""
    regions = []

    def allocate_poisoned(role, size):
        buffer = memory.allocate_aligned(size + MARGIN, np.uint8)
        buffer[:] = 255
        regions.append(buffer[size:])
        return memory.Buffer(buffer[:size], buffer.ctypes.data)

    monkeypatch.setattr(memory, "get_buffer", allocate_poisoned)
    monkeypatch.setattr(program, "_SECONDS_PER_THREAD", 1e-12)
    monkeypatch.setattr(executable, "find_fallback_config", lambda _: pytest.fail("fell back"))
    monkeypatch.setattr(channel_blocked, "_CANDIDATE_SHAPES", 12)
    monkeypatch.setattr(channel_blocked, "_PRUNE_RATIO", np.inf)
    threads = cd.get_num_threads()
    yield regions
    cd.set_num_threads(threads)


def check_config(config, a, b, bias, is_prepared, expected):
    problem = config.descriptor.problem
    if bias is not None:
        expected = expected + bias.reshape(
            -1, *[1] * (0 if problem.channels_last else problem.rank)
        )
    kernel = executable.get_executable(config, True).pack(b) if is_prepared else b
    results = []
    for threads in (1, 2, 5):
        cd.set_num_threads(threads)
        out, buffer = add_guard_regions(np.full(expected.shape, np.nan, problem.dtype), SENTINEL)
        executable.run_config(config, a, kernel, out, bias)
        assert (buffer[:MARGIN] == SENTINEL).all() and (buffer[-MARGIN:] == SENTINEL).all()
        results.append(out)
    tolerance = ACCURACY_TOLERANCES[problem.dtype]
    assert np.linalg.norm(results[0] - expected) <= tolerance * np.linalg.norm(expected)
    assert len({result.tobytes() for result in results}) == 1


@pytest.mark.parametrize(("operation", "seed"), [*itertools.product(OPERATIONS, SEEDS)])
def test_any_config_is_correct_and_stays_in_bounds(operation, seed, guard_regions, normal):
    problem, rng = draw_problem(operation, seed), random.Random(seed)
    a, b = (
        add_guard_regions(normal(*shape, dtype=problem.dtype), np.nan)[0]
        for shape in problem.shapes[:2]
    )
    expected = compute_expected(problem, a, b)
    channels = problem.out_channels if operation == "forward" else problem.in_channels
    bias = add_guard_regions(normal(channels, dtype=problem.dtype), np.nan)[0]
    takes_bias = operation == "forward" or (
        operation == "input_grad" and problem.sharing != "local"
    )

    for config in sample_configs(problem, rng):
        has_bias = takes_bias and rng.random() < 0.5
        is_prepared = operation != "kernel_grad" and rng.random() < 0.4
        check_config(config, a, b, bias if has_bias else None, is_prepared, expected)
        assert all((region == 255).all() for region in guard_regions)
        guard_regions.clear()


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_prepared_weights_are_packed_once_for_all_sizes(algorithm, normal, monkeypatch):
    packed, pack = [], DataExecutable.pack
    monkeypatch.setattr(DataExecutable, "pack", lambda *args: packed.append(1) or pack(*args))
    w, bias = normal(32, 24, 3, 3, dtype=np.float32), normal(32, dtype=np.float32)
    prepared, options = cd.prepare(w), {"padding": 1, "backend": "numba", "algorithm": algorithm}
    for batch, size, each in (4, 40, None), (2, 61, bias), (9, 33, None):
        x = normal(batch, 24, size, size + 3, dtype=np.float32)
        expected = cd.conv(x, w, each, **options)
        np.testing.assert_array_equal(cd.conv(x, prepared, each, **options), expected)
    assert len(packed) == 1


def test_a_cycle_of_many_shapes_is_built_once(normal, monkeypatch):
    w, images = normal(8, 8, 3), [normal(1, 8, 20 + n) for n in range(200)]
    cd.clear_caches()
    for _ in range(2):
        for x in images:
            cd.conv(x, w, backend="numba", algorithm="direct")
        monkeypatch.setattr(program.Schedule, "add_program", lambda *_: pytest.fail("rebuilt"))


@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
def test_tables_do_not_grow_with_the_stride_or_the_dilation(mode, normal):
    huge = {"padding": 10**8, "dilation": 10**8, "padding_mode": mode}
    problems = [
        make_problem("forward", (1, 8, 8), 8, (3,), np.float64, **huge),
        make_problem("input_grad", (1, 8, 8), 8, (3,), np.float64, stride=10**7, padding=1),
    ]
    for problem in problems:
        a, b = (normal(*shape) for shape in problem.shapes[:2])
        config, expected = find_direct_config(problem), compute_expected(problem, a, b)
        compute_result(config, a, b)  # So that no import or compilation is traced.
        cd.clear_caches()
        result, peak_bytes = measure_peak_bytes(compute_result, find_direct_config(problem), a, b)
        np.testing.assert_allclose(result, expected, atol=1e-12)
        assert peak_bytes < 2**20


def test_a_million_groups_stay_within_the_scratch_bound():
    x, grad = np.ones((1, 10**6, 6), np.float32), np.ones((1, 10**6, 4), np.float32)
    call = partial(cd.conv_kernel_grad, grad, x, (10**6, 1, 3), groups=10**6, backend="numba")
    result, peak_bytes = measure_peak_bytes(call)
    assert (result == 4).all()
    assert peak_bytes < 64 * 2**20 + result.nbytes


def test_an_input_gradient_of_nearly_all_padding_is_declined(normal):
    grad, w = normal(1, 1, 102, 102), normal(1, 1, 108, 108)
    options = {"dilation": 245, "padding": "same", "padding_mode": "reflect", "backend": "numba"}
    with pytest.raises(cd.BackendError, match="times as much zero padding"):
        cd.conv_input_grad(grad, w, grad.shape, **options)


def measure_peak_bytes(function, *arguments):
    tracemalloc.start()
    try:
        return function(*arguments), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("x_shape", [(1, 4, 13), (2, 2, 5, 4), (5, 4, 3), (5, 6, 4, 19)], ids=str)
def test_a_local_input_gradient_adds_overlapping_vectors(x_shape, normal):
    problem = make_problem("input_grad", x_shape, 3, (3,) * len(x_shape[2:]), np.float32, "local")
    a, b = (normal(*shape, dtype=np.float32) for shape in problem.shapes[:2])
    for config in iter_local_configs(problem):
        result = compute_result(config, a, b)
        np.testing.assert_allclose(result, compute_expected(problem, a, b), atol=1e-5)
