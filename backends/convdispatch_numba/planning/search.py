"""The configurations that apply to a problem, and the one with the lowest estimate."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from convdispatch.backend import Problem, memoize

from .channel_blocked import iter_channel_blocked_configs
from .config import Config, get_fastest
from .decomposed import (
    SplitKernelConfig,
    split_kernel,
)
from .depthwise import iter_depthwise_configs
from .indirect import iter_indirect_configs
from .local import iter_local_configs
from .overlap_save import iter_overlap_save_configs
from .planar import iter_planar_configs
from .pointwise import iter_pointwise_configs
from .polyphase import has_many_phases
from .shifted_rows import iter_shifted_rows_configs
from .stencil import iter_stencil_configs
from .transform_tiling import TransformName


def _iter_direct_configs(problem: Problem) -> Iterator[Config]:
    if not (problem.sharing == "local" and has_many_phases(problem)):
        yield from iter_channel_blocked_configs(problem)


def _iter_per_channel_configs(problem: Problem) -> Iterator[Config]:
    """On one plane a stencil is as fast as the depthwise kernels, and also reads narrow dtypes."""
    yield from (stencils := list(iter_stencil_configs(problem)))
    if not stencils or problem.groups > 1:
        yield from iter_depthwise_configs(problem)


#: For each transform, the functions that yield configurations. A new kernel's search belongs here.
SEARCHES: dict[TransformName | None, list[Callable[[Problem], Iterator[Config]]]] = {
    None: [
        iter_local_configs,
        iter_planar_configs,
        _iter_direct_configs,
        _iter_per_channel_configs,
        iter_indirect_configs,
        iter_pointwise_configs,
        iter_shifted_rows_configs,
    ],
    "winograd": [partial(iter_channel_blocked_configs, transform="winograd")],
    "fft": [
        partial(iter_channel_blocked_configs, transform="fft"),
        iter_overlap_save_configs,
    ],
}


def iter_configs(problem: Problem, transform: TransformName | None) -> Iterator[Config]:
    """Without a `transform` there is always one."""
    if not transform and (partitions := split_kernel(problem)):
        configs = {taps: find_direct_config(each) for taps, each in partitions.items()}
        yield SplitKernelConfig.from_partitions(problem, configs)
        return
    for search in SEARCHES[transform]:
        yield from search(problem)


@memoize()
def find_config(problem: Problem, transform: TransformName | None) -> Config | None:
    return get_fastest(iter_configs(problem, transform))


def find_direct_config(problem: Problem) -> Config:
    config = find_config(problem, None)
    assert config
    return config


@memoize()
def find_fallback_config(problem: Problem) -> Config:
    """A configuration that never sets the fallback flag, whatever the operands' values."""
    if partitions := split_kernel(problem):
        configs = {taps: find_fallback_config(each) for taps, each in partitions.items()}
        return SplitKernelConfig.from_partitions(problem, configs)
    config = get_fastest(iter_channel_blocked_configs(problem))
    assert config
    return config
