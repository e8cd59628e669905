"""A benchmark's definition, and the measurement of one of its rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convdispatch.backend import ACCURACY_TOLERANCES
from convdispatch.cli.timing import ROUNDS, Call, Clock, time_interleaved, time_wall_clock

from ..table import WORKLOADS
from ..workload import Arrays, Workload, get_algorithm_label, get_relative_error

#: Peers guarantee less than we do. Past this they compute something else, and the run stops.
PEER_TOLERANCES = {"float32": 2e-4, "float64": 1e-11}
#: Where peers may be inexact, one of them must still come this close.
INEXACT_PEER_TOLERANCE = 0.05

OURS = "convdispatch"


@dataclass(frozen=True)
class Peer:
    """A call that ours is compared with.

    `restore` converts its result to our layout, untimed. It is None for a baseline that does equal
    work but has another result, such as our own call without an option.
    """

    name: str
    call: Call
    restore: Callable[[Any], Any] | None = np.asarray


@dataclass(frozen=True)
class Benchmark:
    """A table of workloads, with a device, its peers and its clock.

    Attributes:
        name: Names the files that the scoreboard writes.
        hardware: Describes the device.
        packages: The distributions whose versions are recorded.
        peers: Gives the peers for a workload, an operation and its operands.
        workloads: The table.
        adapt: Changes each workload of the table, for example to another batch size.
        targets: Each family's target, and under "all" the overall one, if any.
        arrays: Makes a workload's operands on the device.
        adopt: Turns a peer's result into an array like those.
        exact_backend: Computes the float64 result, which every peer must confirm.
        keeps_inexact_peers: A peer past its tolerance is still timed, with its error named.
    """

    name: str
    hardware: Callable[[], str]
    packages: tuple[str, ...]
    peers: Callable[[Workload, str, Arrays], Iterable[Peer]]
    targets: Mapping[str, float]
    workloads: Sequence[Workload] = tuple(WORKLOADS)
    adapt: Callable[[Workload], Workload] = lambda workload: workload
    arrays: Callable[[Workload], Arrays] = lambda workload: workload.make_arrays()
    adopt: Callable[[Any], Any] = np.asarray
    exact_backend: str = "numpy"
    keeps_inexact_peers: bool = False
    clock: Clock = time_wall_clock


@dataclass(frozen=True)
class Row:
    """One operation of one workload. Times are in seconds."""

    family: str
    workload: str
    operation: str
    algorithm: str
    seconds: float
    error: float
    tolerance: float
    peers: dict[str, float]
    peers_reused: bool = False

    @property
    def fastest_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def speedup(self) -> float:
        return self.peers[self.fastest_peer] / self.seconds

    @property
    def is_accurate(self) -> bool:
        return self.error <= self.tolerance


def get_tolerance(dtype: str) -> float:
    """The guaranteed bound on the relative error; for float16, the bound of the last rounding."""
    if np.dtype(dtype).kind in "iu":
        return 0.0
    return ACCURACY_TOLERANCES.get(np.finfo(dtype).dtype, float(np.finfo(dtype).eps) / 2)


def measure(
    benchmark: Benchmark,
    workload: Workload,
    operation: str,
    arrays: Arrays,
    *,
    saved_peers: dict[str, float] | None = None,
    rounds: int = ROUNDS,
    **options: Any,
) -> Row:
    """Check each call against float64, then time them; or only ours, given `saved_peers`."""
    exact = workload.compute_exact(operation, arrays, benchmark.exact_backend)
    ours = workload.make_call(operation, arrays, **options)
    ours()  # The second call is the one checked, as it meets the caches that timed calls meet.
    error = get_relative_error(ours(), exact)

    peers = {} if saved_peers else _check_peers(benchmark, workload, operation, arrays, exact)
    times = time_interleaved(
        {OURS: ours, **peers}, baselines=peers, rounds=rounds, clock=benchmark.clock
    )
    return Row(
        workload.family,
        workload.name,
        operation,
        algorithm=get_algorithm_label(ours),
        seconds=times.pop(OURS),
        error=error,
        tolerance=get_tolerance(workload.dtype),
        peers=saved_peers or times,
        peers_reused=bool(saved_peers),
    )


def _check_peers(
    benchmark: Benchmark, workload: Workload, operation: str, arrays: Arrays, exact: Any
) -> dict[str, Call]:
    peers = list(benchmark.peers(workload, operation, arrays))
    errors = []
    for peer in peers:
        result = peer.call()
        errors.append(
            get_relative_error(benchmark.adopt(peer.restore(result)), exact) if peer.restore else 0
        )
    may_be_inexact = benchmark.keeps_inexact_peers and any(
        error <= INEXACT_PEER_TOLERANCE for error in errors
    )
    calls = {}
    for peer, error in zip(peers, errors, strict=True):
        if error <= PEER_TOLERANCES.get(workload.dtype, PEER_TOLERANCES["float32"]):
            calls[peer.name] = peer.call
        elif may_be_inexact:
            calls[f"{peer.name} (error {error:.0e})"] = peer.call
        else:
            raise ArithmeticError(
                f"{peer.name} is {error:.1e} from the float64 result "
                f"for {operation} of {workload.name}"
            )
    return calls
