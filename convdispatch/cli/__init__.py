"""The `convdispatch` command.

Each subcommand is a module with `add_arguments(parser)` and `run(args) -> int`; its docstring is
its help. `run` reports a bad argument by raising `argparse.ArgumentError(None, message)`.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from .._core.protocol import BackendError
from . import _bench, _conform, _info, _warmup

COMMANDS: dict[str, ModuleType] = {
    "info": _info,
    "conform": _conform,
    "bench": _bench,
    "warmup": _warmup,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Exit with one line, without argparse's usage text."""
        self.exit(2, f"{self.prog}: error: {' '.join(message.split())}\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit code."""
    parser = _Parser(prog="convdispatch", description="Check and time convolution backends.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
    args = parser.parse_args(argv)
    try:
        return int(COMMANDS[args.command].run(args))
    except (argparse.ArgumentError, BackendError) as error:
        subparsers.choices[args.command].error(str(error))
    except KeyboardInterrupt:
        return 130
