"""Usable cores and memory, under cgroups and OpenMP's thread binding."""

import os

import numpy as np
import psutil
import pytest

import convdispatch as cd
from convdispatch._core import machine

V2_MOUNT = "30 23 0:26 {root} {directory} rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1_MOUNT = "31 23 0:27 {root} {directory} rw - cgroup cgroup rw,cpu,cpuacct,memory"
V1_GROUPS = "4:cpu,cpuacct:/docker/a\n3:memory:/docker/a"


@pytest.fixture
def set_cgroups(monkeypatch, tmp_path):
    """`set_cgroups(...)` puts this process in the given cgroups of a 64-core machine."""

    def write_files(mount, root, memberships, files):
        directory = tmp_path / "mount"
        files = {f"mount/{name}": text for name, text in files.items()}
        files |= {"cgroup": memberships, "mountinfo": mount.format(root=root, directory=directory)}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    def clear_readings():
        machine._read_cpu_quotas.cache_clear()
        machine.get_memory_limit.cache_clear()

    monkeypatch.setattr(machine, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    clear_readings()
    yield write_files
    clear_readings()


@pytest.mark.parametrize(
    "cgroups",
    [
        (V2_MOUNT, "/", "0::/", {"cpu.max": "150000 100000", "memory.max": "536870912"}),
        (
            V2_MOUNT,
            "/",
            "0::/slurm/job/step",
            {
                "slurm/cpu.max": "800000 100000",
                "slurm/job/cpu.max": "200000 100000",
                "slurm/job/memory.max": "536870912",
                "slurm/job/step/cpu.max": "max 100000",
                "slurm/job/step/memory.max": "max",
            },
        ),
        (
            V1_MOUNT,
            "/docker/a",
            V1_GROUPS,
            {
                "cpu.cfs_quota_us": "200000",
                "cpu.cfs_period_us": "100000",
                "memory.limit_in_bytes": "536870912",
            },
        ),
    ],
    ids=["container", "nested", "version 1"],
)
def test_cgroup_limits_bound_the_threads_and_the_result(set_cgroups, cgroups):
    set_cgroups(*cgroups)
    assert cd.get_num_threads() == 2
    with pytest.raises(MemoryError, match=r"needs 1\.0 GiB, but this process may use 0\.5 GiB"):
        cd.correlate(np.broadcast_to(1.0, 2**27), [1.0], backend="numpy")


@pytest.mark.parametrize("has_proc", [False, True])
def test_without_limits_the_whole_machine_is_usable(set_cgroups, has_proc):
    if has_proc:
        files = {
            "cpu.cfs_quota_us": "-1",
            "cpu.cfs_period_us": "100000",
            "memory.limit_in_bytes": str(2**63 - 4096),
        }
        set_cgroups(V1_MOUNT, "/docker/a", V1_GROUPS, files)
    assert cd.get_num_threads() == 64
    assert machine.get_memory_limit() == psutil.virtual_memory().total


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize("variable", [{"OMP_PLACES": "threads"}, {"OMP_PROC_BIND": "true"}])
def test_openmp_binding_does_not_hide_cores(python, variable):
    program = """
        import os
        allowed = os.sched_getaffinity(0)
        import torch
        from convdispatch.backend import get_usable_cpus
        print(len(os.sched_getaffinity(0)), get_usable_cpus() == allowed)
    """
    assert python(program, **variable) == "1 True"
