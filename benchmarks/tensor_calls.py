"""The overhead of a call on tensors, and `vmap` over kernels, against PyTorch's own operators.

On a CUDA device the times are the host's: nothing waits for the device within a measurement.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from timeit import timeit
from typing import Any

import torch

import convdispatch as cd

from .reporting import describe_cpu, format_provenance, format_table, get_versions

ROUND_COUNT = 40
KERNEL_COUNT = 256


def make_calls(conv: Any, pool: Any, device: str) -> dict[str, tuple[Callable[[], Any], int]]:
    """Each row's call, and how often one measurement repeats it."""
    torch.manual_seed(0)
    shapes = (1, 1, 8, 8), (1, 1, 3, 3), (1, 3, 8, 8), (4, 3, 3, 3), (4,), (1, 4, 8, 8)
    image, kernel, *layer, grad = (torch.randn(shape, device=device) for shape in shapes)
    leaves = [tensor.clone().requires_grad_() for tensor in layer]
    calls: dict[str, tuple[Callable[[], Any], int]] = {
        "8x8 image, 3x3 kernel": (partial(conv, image, kernel), 50),
        "8x8, 3 to 4 channels, bias, padding": (partial(conv, *layer, padding=1), 50),
        "the same, forward and backward": (
            lambda: torch.autograd.grad(conv(*leaves, padding=1), leaves, grad),
            10,
        ),
        "8x8, 2x2 max pooling": (partial(pool, layer[0], 2), 50),
    }
    for batch, channels, size in (1, 3, 8), (4, 8, 16):
        kernels = torch.randn(KERNEL_COUNT, 8, channels, 3, 3, device=device)
        images = torch.randn(KERNEL_COUNT, batch, channels, size, size, device=device)
        name = f"`vmap` over {KERNEL_COUNT} kernels, {batch}x{channels}x{size}x{size}"
        calls[name] = partial(torch.vmap(conv, (None, 0)), images[0], kernels), 1
        calls[f"{name}, and over images"] = partial(torch.vmap(conv), images, kernels), 1
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    device = parser.parse_args().device
    torch.backends.cudnn.allow_tf32 = False
    implementations = (
        make_calls(cd.conv, cd.max_pool, device),
        make_calls(torch.conv2d, torch.max_pool2d, device),
    )
    rows = []
    for name in implementations[0]:
        calls = [implementation[name] for implementation in implementations]
        torch.testing.assert_close(*(call() for call, _ in calls), rtol=1e-4, atol=1e-4)
        seconds = [float("inf")] * len(calls)
        for _ in range(ROUND_COUNT):
            for i, (call, count) in enumerate(calls):
                torch.get_device_module(device).synchronize()
                seconds[i] = min(seconds[i], timeit(call, number=count) / count)
        rows.append([name, *(f"{s * 1e6:,.1f}" for s in seconds), f"{seconds[0] / seconds[1]:.2f}"])
    print(format_table(["call", "µs", "PyTorch's µs", "time over PyTorch's"], rows))
    hardware = torch.cuda.get_device_name() if device == "cuda" else describe_cpu()
    command = "python -m benchmarks.tensor_calls" + " --device cuda" * (device == "cuda")
    print("\n" + format_provenance(command, hardware, get_versions(["torch"])))


if __name__ == "__main__":
    main()
