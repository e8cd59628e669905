"""What a backend is: a named set of algorithms."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from .problem import CONVOLUTIONS, Array, Device, Problem


class BackendError(RuntimeError):
    """A named backend or algorithm is unknown, is unavailable, or cannot run the call."""


class UnsupportedProblemError(BackendError):
    """Every candidate declined the call, before any work.

    Attributes:
        reasons: Each candidate's reason, by its "backend" or "backend/algorithm" label.
    """

    def __init__(self, message: str, reasons: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.reasons = reasons or {}


class Algorithm(ABC):
    """One way to compute some operations. Subclasses give `name`, `cost` and `run`.

    By default an algorithm is given only basic problems: a batch of at least one, channels first,
    zero padding, groups in place of connections, no bias, and C-contiguous aligned arrays that
    are all float32, float64, complex64, complex128 or int64. The core reduces every call to those.
    """

    name: str

    #: The values of `Problem.operation` that `run` knows. All others are declined for it.
    operations: frozenset[str] = CONVOLUTIONS

    #: What `run` implements itself, instead of the core: any of "bias", "channels_last",
    #: "padding_mode", "connections", "float16" and "bfloat16". "zero_weights" says that a finite
    #: channel under zero weights has no effect at all, so connections may come as a dense kernel.
    #: "exact_sums" says that no sum is rounded if it and all its partial sums are representable.
    #: "kernel_channels_last" and "storage_dtypes" allow those fields of `Problem`, which must
    #: not change the result's bits.
    native: frozenset[str] = frozenset()

    def handles(self, feature: str, problem: Problem) -> bool:
        """Whether `run` does one of the `native` features itself, for this kind of problem."""
        return feature in self.native

    def refusal(self, problem: Problem) -> str | None:
        """Why this algorithm cannot run `problem`, or None if it can. Imports nothing heavy.

        To accept a problem is to accept its subproblems too: fewer samples, a smaller region.
        """
        return None

    @abstractmethod
    def cost(self, problem: Problem) -> float:
        """Estimated seconds, from the problem and the machine alone. Imports nothing heavy.

        With `math.inf` the algorithm runs only when it is named, or when no other can.
        """

    def scratch(self, problem: Problem) -> int:
        """The bytes that `run` allocates. The core slices a problem until they fit its limit."""
        return 3 * problem.patch_elements * problem.dtype.itemsize

    @abstractmethod
    def run(self, problem: Problem, a: Array, b: Any, out: Array, bias: Array | None) -> None:
        """Write every element of `out`, leaving `a` and `b` unchanged. See `Problem` for roles.

        `bias` has one value per channel of `out`, and is None unless "bias" is in `native`.
        """

    def pack(self, problem: Problem, w: Array) -> Any:
        """Pack a kernel that will be used again. `run` then gets the result as `b`."""
        return w

    def pack_key(self, problem: Problem) -> Hashable:
        """Problems with equal keys share one result of `pack`."""
        return problem


@dataclass(frozen=True, eq=False)
class Backend:
    """What an entry point in the group `convdispatch.backends` refers to.

    Attributes:
        name: What users pass as `backend=`; the same as the entry point's name.
        algorithms: Its algorithms.
        load: Imports what the algorithms need, and raises with the reason if they cannot run
            on this machine. It is called once, before the first `run`.
        device: Where its arrays live: "cpu" for NumPy arrays, "cuda" for CuPy arrays.
    """

    name: str
    algorithms: tuple[Algorithm, ...]
    load: Callable[[], object] = lambda: None
    device: Device = "cpu"
