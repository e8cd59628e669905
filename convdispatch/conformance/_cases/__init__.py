"""The suite's cases. Each module yields those of some features from `iter_cases`."""

from __future__ import annotations

from itertools import chain

from .._harness.case import SIZES, Case, Size
from . import (
    filters,
    host,
    identities,
    known,
    layers,
    locality,
    memory,
    options,
    pooling,
    random_calls,
)

_MODULES = (known, options, identities, layers, locality, memory, host, pooling, filters)
RANDOM_CASES = 300


def cases(
    seed: int = 0, *, match: str = "", size: Size = "large", random: int = RANDOM_CASES
) -> list[Case]:
    """The suite, feature by feature.

    >>> [case.id for case in cases(match="geometry/1d")]
    ['geometry/1d/conv', 'geometry/1d/conv_input_grad', 'geometry/1d/conv_kernel_grad']

    Args:
        seed: For the operands' values and the random problems.
        match: Words that a case's id must all contain.
        size: The largest cases to include: "small", "large" or "huge".
        random: How many random problems to draw.
    """
    if size not in SIZES:
        raise ValueError(f"size must be one of {SIZES}, not {size!r}")
    fixed = (module.iter_cases(seed) for module in _MODULES)
    features: dict[str, list[Case]] = {}
    for case in chain(*fixed, random_calls.iter_cases(seed, random)):
        is_small_enough = SIZES.index(case.size) <= SIZES.index(size)
        if is_small_enough and all(word in case.id for word in match.split()):
            features.setdefault(case.feature, []).append(case)
    return list(chain(*features.values()))
