"""Loading stored data of format version 1, whose pickles name modules that have since moved."""

from __future__ import annotations

import sys
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

#: For each module that a version 1 pickle may name, where its objects are now.
_VERSION_1_NAMES = {
    "_operator": {"ConvOperator": "_api.linear_operator:ConvOperator"},
    "_options": {
        "Options": "_frontend.options:Options",
        "Wiring": "_frontend.options:ConnectionTable",
    },
    "_prepared": {"prepare": "_api.prepare:prepare"},
    "_problem": {"Axis": "backend:Axis", "Problem": "backend:Problem"},
    "_protocol": {"Backend": "backend:Backend"},
}


class _MovedModule(ModuleType):
    """Imports an object's new module only when `pickle` asks for the object."""

    def __getattr__(self, name: str) -> Any:
        targets = _VERSION_1_NAMES[self.__name__.removeprefix("convdispatch.")]
        if name not in targets:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return resolve_name(f"convdispatch.{targets[name]}")


def register_moved_modules() -> None:
    for name in _VERSION_1_NAMES:
        sys.modules[f"convdispatch.{name}"] = _MovedModule(f"convdispatch.{name}")
