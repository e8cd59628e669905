"""What this process may use of the machine: cores, memory and the vector width.

No library reports these under nested cgroups, as Slurm and systemd create them, so this module
reads the kernel's files itself.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from math import ceil
from pathlib import Path, PurePosixPath

import numpy as np

from .imports import import_atomically

_PROCESS_DIRECTORY = Path("/proc/self")
_OPENMP_BINDING_VARIABLES = ("OMP_PLACES", "OMP_PROC_BIND", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


@cache
def get_vector_bits() -> int:
    """The vector width of our CPU kernels: `CONVDISPATCH_VECTOR_BITS`, else the host's."""
    requested = os.environ.get("CONVDISPATCH_VECTOR_BITS")
    if requested:
        if requested not in ("128", "256", "512"):
            raise ValueError(
                f"CONVDISPATCH_VECTOR_BITS is {requested!r}, but must be 128, 256 or 512"
            )
        return int(requested)
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    features = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    if features & {"AVX512_SKX", "X86_V4"}:
        return 512
    return 256 if features & {"AVX2", "X86_V3"} else 128


def get_usable_cpus() -> frozenset[int]:
    """The CPUs that this process's threads may run on.

    An OpenMP runtime that is told to bind its threads confines the thread that loads it to one
    core, and new threads inherit that. A thread pool should therefore give its workers this set.
    """
    if not hasattr(os, "sched_getaffinity"):
        return frozenset(range(os.cpu_count() or 1))
    affinity = frozenset(os.sched_getaffinity(0))
    return _add_openmp_places(affinity) if _is_openmp_binding_requested() else affinity


def count_usable_cores() -> int:
    """The number of threads that can run at once, under affinity and cgroup CPU quotas."""
    return min([len(get_usable_cpus()), *_read_cpu_quotas()])


@cache
def get_memory_limit() -> int:
    """The bytes that this process may use: physical memory, or a lower cgroup limit."""
    psutil = import_atomically("psutil")
    limits = _read_cgroup_numbers("memory", ("memory.max",), ("memory.limit_in_bytes",))
    return min([int(psutil.virtual_memory().total), *(limit for (limit,) in limits)])


@cache
def _is_openmp_binding_requested() -> bool:
    return any(name in os.environ for name in _OPENMP_BINDING_VARIABLES)


@cache
def _add_openmp_places(affinity: frozenset[int]) -> frozenset[int]:
    """`affinity` and the CPUs of every loaded OpenMP runtime's places."""
    libraries = import_atomically("threadpoolctl").ThreadpoolController()
    cpus = set(affinity)
    for controller in libraries.select(user_api="openmp").lib_controllers:
        runtime = controller.dynlib
        for index in range(runtime.omp_get_num_places()):
            ids = (ctypes.c_int * runtime.omp_get_place_num_procs(index))()
            runtime.omp_get_place_proc_ids(index, ids)
            cpus.update(ids)
    return frozenset(cpus)


@cache
def _read_cpu_quotas() -> list[int]:
    quotas = _read_cgroup_numbers("cpu", ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return [ceil(quota / period) for quota, period in quotas]


def _read_cgroup_numbers(
    controller: str, v2_names: tuple[str, ...], v1_names: tuple[str, ...]
) -> Iterator[list[int]]:
    """The numbers in the named files, for each enclosing cgroup that sets a limit in them."""
    for directory, is_v2 in _find_cgroup_directories(controller):
        with suppress(OSError):  # The controller is not enabled at this level.
            texts = [(directory / name).read_text() for name in (v2_names if is_v2 else v1_names)]
            words = " ".join(texts).split()
            if words and all(map(str.isdecimal, words)):  # "max" and "-1" mean no limit.
                yield list(map(int, words))


def _find_cgroup_directories(controller: str) -> Iterator[tuple[Path, bool]]:
    """This process's cgroups for `controller` and their ancestors, and whether each is v2."""
    try:
        memberships, mounts = (
            os.fsdecode((_PROCESS_DIRECTORY / name).read_bytes()).splitlines()
            for name in ("cgroup", "mountinfo")
        )
    except OSError:  # Not Linux, or /proc is not mounted.
        return
    paths = {
        name: PurePosixPath(path)
        for _, names, path in (line.split(":", 2) for line in memberships)
        for name in names.split(",")
    }
    for mount in mounts:
        _, _, _, root, mount_point, *_, file_system, _, options = mount.split(" ")
        is_v2 = file_system == "cgroup2"
        path = paths.get("" if is_v2 else controller)
        if path and (is_v2 or (file_system == "cgroup" and controller in options.split(","))):
            relative = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
            yield from (
                (Path(mount_point, level), is_v2) for level in (relative, *relative.parents)
            )
