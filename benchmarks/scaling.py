"""Measure how the ratio to PyTorch changes with the thread count: `python -m benchmarks.scaling`.

Both libraries get the same threads, and PyTorch its faster layout. The last column is the ratio at
the most threads over the ratio at the fewest, so 1 means that both scale alike.
"""

import argparse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import geometric_mean

import numpy as np
import torch

import convdispatch as cd
from convdispatch.cli.timing import time_interleaved

from .reporting import format_milliseconds, format_provenance, format_table, get_versions
from .scoreboard.peers.torch_peers import iter_peers
from .workload import TRAINING_OPERATIONS, Convolution, get_relative_error

LAYERS = [
    Convolution("dense", 1, 64, 64, (56, 56), 3),
    Convolution("dense", 8, 64, 64, (56, 56), 3),
    Convolution("dense", 8, 512, 512, (7, 7), 3),
    Convolution("dense", 16, 256, 256, (14, 14), 3),
    Convolution("dense", 1, 32, 32, (32, 32, 32), 3),
    Convolution("stem", 8, 3, 64, (224, 224), 7, stride=2),
    Convolution("pointwise", 8, 256, 128, (28, 28), 1),
    Convolution("depthwise", 8, 144, 144, (56, 56), 3, groups=144),
]
ROUNDS = 2
MAX_RELATIVE_ERROR = 1e-4

type Calls = dict[str, Callable[[], object]]


def prepare_calls(layer: Convolution, operation: str) -> Calls:
    """Our call and PyTorch's, after checking that they agree."""
    arrays = layer.make_arrays()
    call, peers = layer.make_call(operation, arrays), list(iter_peers(layer, operation, arrays))
    error = get_relative_error(call(), np.asarray(peers[0].call()))
    if not error < MAX_RELATIVE_ERROR:
        raise SystemExit(f"{layer.name} {operation} differs from PyTorch by {error:.1e}")
    return {"convdispatch": call} | {peer.name: peer.call for peer in peers}


def time_calls(calls: Calls, thread_count: int) -> tuple[float, float]:
    """Our seconds and PyTorch's."""
    cd.set_num_threads(thread_count)
    torch.set_num_threads(thread_count)
    for call in calls.values():
        call()
    seconds = time_interleaved(calls, baselines=calls.keys() - {"convdispatch"}, rounds=ROUNDS)
    return seconds.pop("convdispatch"), min(seconds.values())


def main() -> None:
    core_count = cd.get_num_threads()
    powers = [2**exponent for exponent in range(1, (core_count - 1).bit_length())] or [1]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[*powers, core_count])
    thread_counts = parser.parse_args().threads

    cases = [(layer, operation) for layer in LAYERS for operation in TRAINING_OPERATIONS]
    with ThreadPoolExecutor(min(core_count, 8)) as executor:  # To compile in parallel.
        all_calls = list(executor.map(lambda case: prepare_calls(*case), cases))
    rows, all_ratios = [], []
    for (layer, operation), calls in zip(cases, all_calls, strict=True):
        times = [time_calls(calls, count) for count in thread_counts]
        all_ratios.append(ratios := [peer / own for own, peer in times])
        cells = [f"{format_milliseconds(own)} ms, {peer / own:.2f}x" for own, peer in times]
        rows.append([layer.name, operation, *cells, f"{ratios[-1] / ratios[0]:.2f}"])
    means = [geometric_mean(column) for column in zip(*all_ratios, strict=True)]
    cells = [f"{mean:.2f}x" for mean in means]
    rows.append(["geometric mean", "", *cells, f"{means[-1] / means[0]:.2f}"])

    header = ["layer", "operation", *(f"{count} threads" for count in thread_counts), "retained"]
    print(format_table(header, rows), end="\n\n")
    software = get_versions(["torch"])
    print(format_provenance("python -m benchmarks.scaling", f"{core_count} cores", software))


if __name__ == "__main__":
    main()
