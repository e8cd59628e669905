"""Record the configuration and result bits of a few hundred problems, or compare two records.

A refactoring must change neither:

    python benchmarks/snapshot.py record before.json     # In a checkout of the base commit.
    python benchmarks/snapshot.py record after.json
    python benchmarks/snapshot.py compare before.json after.json

It uses public names only, so it runs on any commit. An algorithm's exact cost and scratch size
identify the configuration that it chose.
"""

import argparse
import hashlib
import json
import sys
from importlib import import_module
from pathlib import Path

import numpy as np

import convdispatch as cd

#: Input channels, output channels and groups.
CHANNELS = [(1, 1, 1), (3, 8, 1), (16, 1, 1), (24, 40, 1), (64, 64, 1), (32, 32, 32), (32, 64, 4)]
CHOICES = [
    {},
    {"backend": "numba", "algorithm": "direct"},
    {"backend": "numba", "algorithm": "winograd"},
    {"backend": "numba", "algorithm": "fft"},
    {"backend": "numpy"},
]


def draw_convolution_calls(rng):
    """The three operations of one random layer, as `(function, arguments, options)`."""
    rank = int(rng.choice([1, 2, 2, 2, 3]))
    sharing = str(rng.choice(["shared"] * 4 + ["tiled", "local"]))
    inputs, outputs, groups = CHANNELS[rng.integers(3 if sharing == "local" else len(CHANNELS))]
    size = tuple(map(int, rng.integers(*{1: (200, 900), 2: (12, 40), 3: (7, 12)}[rank], rank)))
    kernel_size = (int(rng.choice({1: [3, 9, 65], 2: [1, 3, 3, 5, 9], 3: [3]}[rank])),) * rank
    geometry = {"stride": int(rng.choice([1, 1, 2])), "padding": str(rng.choice(["same", "valid"]))}
    channels_last = bool(rng.random() < 0.3)
    options = geometry | CHOICES[rng.integers(len(CHOICES))]
    options |= {"sharing": sharing, "groups": groups, "channels_last": channels_last}
    options["padding_mode"] = str(rng.choice(["zeros"] * 3 + ["reflect", "circular"]))

    output_size = cd.output_size(size, kernel_size, **geometry)
    kernel_shape = {
        "shared": (outputs, inputs // groups, *kernel_size),
        "tiled": (outputs, inputs // groups, *kernel_size, *(2,) * rank),
        "local": (outputs, *output_size, inputs // groups, *kernel_size),
    }[sharing]
    batch, dtype = int(rng.integers(1, 5)), rng.choice(["float32"] * 5 + ["float16", "complex64"])
    x, grad = (
        rng.standard_normal((batch, *s, c) if channels_last else (batch, c, *s)).astype(dtype)
        for s, c in ((size, inputs), (output_size, outputs))
    )
    w, bias = (rng.standard_normal(shape).astype(dtype) for shape in (kernel_shape, outputs))
    if rng.random() < 0.2:
        x.flat[rng.integers(x.size)] = rng.choice([np.nan, 6e4])
    yield cd.conv, (x, w, bias), options
    yield cd.conv_input_grad, (grad, w, x.shape), options
    yield cd.conv_kernel_grad, (grad, x, w.shape), options


def draw_pooling_calls(rng):
    """The four poolings of one random layer, as `(function, arguments, options)`."""
    x = rng.standard_normal((2, *map(int, rng.integers(20, 60, 3))), np.float32)
    window = (int(rng.integers(2, 4)),) * 2
    options = {"stride": 2, "padding": 1, "channels_last": bool(rng.random() < 0.5)}
    options["backend"] = str(rng.choice(["numba", "numpy"]))
    grad = rng.standard_normal(cd.max_pool(x, window, **options).shape, np.float32)
    yield cd.max_pool, (x, window), options
    yield cd.avg_pool, (x, window), options
    yield cd.max_pool_grad, (grad, x, window), options
    yield cd.avg_pool_grad, (grad, x.shape, window), options


def describe_call(function, arguments, options):
    try:
        choice = cd.explain(function, *arguments, **options)
    except cd.BackendError:
        return "declined"
    algorithms = import_module(f"convdispatch_{choice.backend}").backend.algorithms
    (algorithm,) = (each for each in algorithms if each.name == choice.algorithm)
    problem, configuration = choice.problem, f"{choice.backend}/{choice.algorithm}"
    if problem.dtype == np.float32:
        configuration += f" {algorithm.cost(problem):.12g} s {algorithm.scratch(problem)} B"
    digest = hashlib.sha256(function(*arguments, **options).tobytes()).hexdigest()[:16]
    return f"{configuration} {digest}"


def record_snapshot(layer_count):
    snapshot = {}
    for seed in range(layer_count):
        draw_calls = draw_pooling_calls if seed % 10 == 9 else draw_convolution_calls
        for function, arguments, options in draw_calls(np.random.default_rng(seed)):
            snapshot[f"{seed}/{function.__name__}"] = describe_call(function, arguments, options)
    return snapshot


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    record = commands.add_parser("record")
    record.add_argument("output", type=Path)
    record.add_argument("--layers", type=int, default=130)
    commands.add_parser("compare").add_argument("snapshots", type=Path, nargs=2)
    arguments = parser.parse_args(argv)
    if arguments.command == "record":
        arguments.output.write_text(json.dumps(record_snapshot(arguments.layers), indent=0))
        return 0
    before, after = (json.loads(path.read_text()) for path in arguments.snapshots)
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    for name in changed:
        print(f"{name}: {before.get(name)} -> {after.get(name)}")
    print(f"{len(changed)} of {len(before | after)} calls changed")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main())
