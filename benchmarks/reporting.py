"""Markdown tables, and the record of the machine that goes with every figure."""

from __future__ import annotations

import platform
from collections.abc import Iterable, Sequence
from importlib.metadata import distributions
from itertools import islice

from tabulate import tabulate

import convdispatch as cd
from convdispatch.backend import get_vector_bits


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return tabulate(rows, header, "github", disable_numparse=True)


def format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"


def describe_cpu() -> str:
    from cpuinfo import get_cpu_info

    info = get_cpu_info()
    model = f" (family {info['family']}, model {info['model']})" if "model" in info else ""
    name = info.get("brand_raw", platform.machine())
    return f"{name}{model}, {get_vector_bits()}-bit vectors, {cd.get_num_threads()} threads"


def get_versions(packages: Iterable[str]) -> dict[str, str]:
    """The versions of Python, of this library with its dependencies, and of `packages`."""
    names = ("convdispatch", "numpy", "scipy", "numba", *packages)
    # A GPU machine may have neither SciPy nor Numba.
    installed = {name: d.version for name in names for d in islice(distributions(name=name), 1)}
    return {"Python": platform.python_version()} | installed


def format_provenance(command: str, hardware: str, software: dict[str, str]) -> str:
    listed = ", ".join(f"{name} {version}" for name, version in software.items())
    return f"Measured by `{command}` on {hardware}; {listed}."
