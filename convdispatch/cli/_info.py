"""Show the backends, why any is unavailable, versions, and the machine's limits."""

from __future__ import annotations

import argparse
import json
import platform
from importlib.metadata import version

from .. import __version__, get_num_threads, list_backends
from ..backend import count_usable_cores, get_memory_limit, get_vector_bits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    versions = {"convdispatch": __version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in ("numpy", "scipy", "numba")}
    machine = {
        "platform": platform.platform(),
        "usable_cores": count_usable_cores(),
        "memory_mib": get_memory_limit() // 2**20,
        "threads": get_num_threads(),
        "vector_bits": get_vector_bits(),
    }
    backends = list_backends()
    if args.json:
        fields = ("name", "available", "reason", "algorithms")
        records = [{field: getattr(backend, field) for field in fields} for backend in backends]
        print(json.dumps({"versions": versions, **machine, "backends": records}, indent=2))
        return 0

    for name, value in (versions | machine).items():
        print(f"{name.replace('_', ' '):14}{value}")
    print("\nbackends")
    for backend in backends:
        state = (
            ", ".join(backend.algorithms) if backend.available else f"unavailable: {backend.reason}"
        )
        print(f"  {backend.name:11} {state}")
    return 0
