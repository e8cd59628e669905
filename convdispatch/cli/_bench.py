"""Time every backend and algorithm on one shape, and mark the automatic choice."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict, dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np

from .. import (
    BackendError,
    BackendInfo,
    conv,
    conv_input_grad,
    conv_kernel_grad,
    explain,
    list_backends,
)
from .._dispatch.preference import get_entry
from ..backend import Shape, get_memory_limit
from .timing import time_interleaved

OPERATIONS = ("forward", "input_grad", "kernel_grad")
OPTIONS = ("sharing", "stride", "dilation", "padding", "padding_mode", "groups", "channels_last")


@dataclass
class Result:
    operation: str
    backend: str
    algorithm: str
    automatic: bool
    seconds: float | None = None
    reason: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", type=_parse_shape, required=True, metavar="N,C,...", help="the shape of x")
    add("--kernel", type=_parse_shape, required=True, metavar="O,C,...", help="the shape of w")
    add("--sharing", choices=["shared", "tiled", "local"], default="shared")
    add("--stride", type=_parse_per_axis, default=1, help="an integer, or one per axis")
    add("--dilation", type=_parse_per_axis, default=1, help="an integer, or one per axis")
    add(
        "--padding", type=_parse_padding, default=0, help="the same, or valid, same, full or causal"
    )
    add("--padding-mode", default="zeros", help="zeros, reflect, symmetric, replicate or circular")
    add("--groups", type=int, default=1)
    add("--channels-last", action="store_true")
    add("--dtype", choices=["float16", "float32", "float64"], default="float32")
    add("--operation", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    add("--backend", nargs="+", metavar="NAME", help="only these backends")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    backends = {backend.name: backend for backend in list_backends()}
    for name in args.backend or ():
        if name not in backends:
            raise BackendError(f"unknown backend {name!r}; choose from {', '.join(backends)}")
    selected = [backends[name] for name in dict.fromkeys(args.backend or backends)]
    options = {name: getattr(args, name) for name in OPTIONS}
    try:
        calls = _make_calls(args.input, args.kernel, args.dtype, options)
    except (ValueError, TypeError, MemoryError) as error:
        raise argparse.ArgumentError(None, str(error)) from error

    results: list[Result] = []
    for operation in args.operation:
        timed = _time_algorithms(operation, calls[operation], selected)
        results += timed
        if not args.json:
            print(_format_results(operation, timed), flush=True)
    if args.json:
        problem = {"input": args.input, "kernel": args.kernel, "dtype": args.dtype, **options}
        print(json.dumps({**problem, "results": list(map(asdict, results))}, indent=2))
    return 0 if any(result.seconds for result in results) else 1


def _make_calls(
    input_shape: Shape, kernel_shape: Shape, dtype: str, options: dict[str, Any]
) -> dict[str, partial[Any]]:
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape).astype(dtype) for shape in (input_shape, kernel_shape))
    grad = rng.standard_normal(conv(x, w, **options).shape).astype(dtype)
    return {
        "forward": partial(conv, x, w, **options),
        "input_grad": partial(conv_input_grad, grad, w, input_shape, **options),
        "kernel_grad": partial(conv_kernel_grad, grad, x, kernel_shape, **options),
    }


def _time_algorithms(
    operation: str, call: partial[Any], backends: list[BackendInfo]
) -> list[Result]:
    """One result per algorithm, fastest first."""
    automatic = explain(call.func, *call.args, **call.keywords)
    results, calls = {}, {}
    for backend in backends:
        if not backend.available:
            results[backend.name] = Result(operation, backend.name, "", False, None, backend.reason)
        for algorithm in _list_algorithms(operation, backend):
            name = f"{backend.name} {algorithm}"
            is_automatic = (backend.name, algorithm) == (automatic.backend, automatic.algorithm)
            results[name] = Result(operation, backend.name, algorithm, is_automatic)
            forced = partial(call, backend=backend.name, algorithm=algorithm)
            try:
                forced()
                calls[name] = forced
            except (BackendError, MemoryError) as error:
                results[name].reason = str(error)
    for name, seconds in time_interleaved(calls, baselines=calls, rounds=3).items():
        results[name].seconds = seconds
    return sorted(results.values(), key=lambda result: result.seconds or float("inf"))


def _list_algorithms(operation: str, backend: BackendInfo) -> list[str]:
    described = get_entry(backend.name).describe() if backend.available else None
    return [a.name for a in described.algorithms if operation in a.operations] if described else []


def _format_results(operation: str, results: list[Result]) -> str:
    lines = [operation]
    for result in results:
        if result.seconds and results[0].seconds:
            outcome = f"{result.seconds * 1e3:10.3f} ms {result.seconds / results[0].seconds:7.1f}x"
        else:
            outcome = f"not run: {result.reason}"
        mark = "  <- automatic" if result.automatic else ""
        lines.append(f"  {result.backend:8} {result.algorithm:10} {outcome}{mark}")
    return "\n".join(lines)


def _parse_integers(text: str) -> Shape:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        message = f"expected integers separated by commas, got {text!r}"
        raise argparse.ArgumentTypeError(message) from None


def _parse_shape(text: str) -> Shape:
    shape = _parse_integers(text)
    if min(shape) < 1:
        raise argparse.ArgumentTypeError(f"every size must be at least 1, got {text!r}")
    if prod(shape) * 8 > get_memory_limit():
        raise argparse.ArgumentTypeError(f"an array of shape {shape} would not fit in memory")
    return shape


def _parse_per_axis(text: str) -> int | Shape:
    values = _parse_integers(text)
    return values[0] if len(values) == 1 else values


def _parse_padding(text: str) -> str | int | Shape:
    return text if text.isalpha() else _parse_per_axis(text)
