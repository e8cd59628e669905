"""Carrying the default backend choice from a forward call to its derivatives and recomputations.

Those may run after the `use_backend` block has ended, or in another thread.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from ..._dispatch.preference import Preference, get_default_preference, use_backend

#: A preference, or its index as a tensor, which a compiled forward pass can save for its backward.
type Choice = Preference | Tensor

#: The preferences that have an index. A process uses only a few.
_preferences: list[Preference] = [()]

#: While a checkpointed function is recomputed, the choices of its remaining calls.
_replayed_choices: ContextVar[Iterator[Preference] | None] = ContextVar(
    "convdispatch_replayed_choices", default=None
)


def get_preference_index(preference: Preference) -> int:
    if torch.compiler.is_dynamo_compiling():  # It cannot trace a list of `Backend` objects.
        return torch.compiler.disable(get_preference_index)(preference)  # type: ignore[no-any-return, no-untyped-call]
    if preference not in _preferences:
        _preferences.append(preference)
    return _preferences.index(preference)


def get_preference(index: int) -> Preference:
    return _preferences[index]


def as_choice_tensor(choice: Choice | None) -> Tensor | None:
    if not isinstance(choice, tuple):
        return choice
    index = get_preference_index(choice) if choice else 0
    return torch.scalar_tensor(index, dtype=torch.int64, device="cpu")


def use_choice(preference: Preference) -> AbstractContextManager[None]:
    """A context in which `preference` is the default."""
    is_default = preference == get_default_preference()
    return nullcontext() if is_default else use_backend(preference or None)


def get_choice(choice: Choice | None = None) -> Preference:
    """`choice` as a preference. For None, the default preference of a forward call made now."""
    if choice is not None:
        return choice if isinstance(choice, tuple) else _preferences[int(choice)]
    preference = get_default_preference()
    if (replayed := _replayed_choices.get()) is not None:
        preference = next(replayed, preference)
    # A checkpoint either installs these hooks, or runs inside an `autograd.Function`.
    if torch._C._autograd._top_saved_tensors_default_hooks(False) or not (
        torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    ):
        for recomputation in _find_recomputations():
            recomputation.choices.append(preference)
    return preference


class _Recomputation:
    """A checkpointed function whose calls repeat the choices of its first run, in order."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.choices: list[Preference] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        token = _replayed_choices.set(iter(self.choices))
        try:
            return self.function(*args, **kwargs)
        finally:
            _replayed_choices.reset(token)


def _find_recomputations() -> Iterator[_Recomputation]:
    """Those of the enclosing checkpoints.

    `checkpoint` restores only PyTorch's own state, and has no hook for other libraries' state, so
    the function that it will call again is found on the stack and wrapped.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _Recomputation.__call__.__code__:
        if frame.f_globals is vars(checkpoint):
            generator_frame = getattr(frame.f_locals.get("gen"), "gi_frame", None)
            if generator_frame is not None:
                yield _wrap_function(generator_frame.f_locals["new_frame"], "recompute_fn")
            elif frame.f_code is checkpoint.CheckpointFunction.forward.__code__:
                yield _wrap_function(frame.f_locals["ctx"], "run_function")
        frame = frame.f_back


def _wrap_function(owner: object, attribute: str) -> _Recomputation:
    function = getattr(owner, attribute)
    if not isinstance(function, _Recomputation):
        setattr(owner, attribute, function := _Recomputation(function))
    return function
