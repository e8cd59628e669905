"""The options of a call, validated and converted to hashable values."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from math import inf
from typing import Any, NamedTuple, TypeGuard, cast

import numpy as np

from .._core.operands import check_no_metadata
from .._core.padding import PADDING_MODES
from .._core.problem import Connections, PaddingMode, Shape, Sharing

#: One int for all spatial axes, or one for each.
type Ints = int | Sequence[int]
#: One mode for all spatial axes, or one for each.
type PaddingModes = str | Sequence[str]
#: For each spatial axis, the output coordinates of an interpolated kernel's grid.
type Nodes = Sequence[Sequence[float]] | None
type Padding = int | str | Sequence[int | Sequence[int]]

SHARINGS: tuple[Sharing, ...] = ("shared", "tiled", "local", "interpolated")
NAMED_PADDINGS = ("valid", "same", "full", "causal")


class ConnectionTable(NamedTuple):
    """Either form of `connections`, validated. Stored data holds its fields by position."""

    rows: Connections
    in_channels: int

    def as_argument(self) -> list[list[int]] | list[list[bool]]:
        """The table as a value of `connections`."""
        is_positional = all(c in (-1, i) for row in self.rows for i, c in enumerate(row))
        if is_positional:
            return [[channel >= 0 for channel in row] for row in self.rows]
        return [[channel for channel in row if channel >= 0] for row in self.rows]


class Options(NamedTuple):
    """A convolution's options. Stored data holds them by position, so only append fields."""

    sharing: str = "shared"
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    padding_mode: Any = "zeros"
    groups: int = 1
    connections: Any = None
    channels_last: bool = False
    per_sample: bool = False
    output_size: Any = None
    output_padding: Any = 0
    nodes: Any = None
    dtype: np.dtype[Any] | None = None

    def freeze(self) -> Options:
        """The options with exact types, so that they can key a cache: 2.0 must not hit 2."""
        (
            sharing,
            stride,
            padding,
            dilation,
            mode,
            groups,
            table,
            is_last,
            per_sample,
            size,
            extra,
            nodes,
            dtype,
        ) = self
        if (
            type(groups) is type(extra) is int
            and type(sharing) is type(mode) is str
            and type(is_last) is type(per_sample) is bool
            and (type(stride) is int or _is_plain_shape(stride))
            and (type(dilation) is int or _is_plain_shape(dilation))
            and (type(padding) is int or type(padding) is str or _is_plain_shape(padding))
            and table is size is nodes is None
        ):
            return self
        return Options(
            as_choice("sharing", sharing, SHARINGS),
            freeze_ints("stride", stride),
            freeze_padding(padding),
            freeze_ints("dilation", dilation),
            _freeze_padding_mode(mode),
            as_int("groups", groups),
            table
            if table is None or isinstance(table, ConnectionTable)
            else _parse_connections(table),
            as_flag("channels_last", is_last),
            as_flag("per_sample", per_sample),
            None if size is None else freeze_ints("output_size", size),
            freeze_ints("output_padding", extra),
            None if nodes is None else _freeze_nodes(nodes),
            dtype,
        )


class PoolingOptions(NamedTuple):
    """A pooling's options. Stored data holds them by position, so only append fields."""

    window: Any
    stride: Any = None
    padding: Any = 0
    dilation: Any = 1
    ceil_mode: bool = False
    channels_last: bool = False
    count_include_pad: bool = True

    def freeze(self) -> PoolingOptions:
        """The options with exact types, so that they can key a cache."""
        window = freeze_ints("window", self.window)
        return PoolingOptions(
            window,
            window if self.stride is None else freeze_ints("stride", self.stride),
            freeze_padding(self.padding),
            freeze_ints("dilation", self.dilation),
            as_flag("ceil_mode", self.ceil_mode),
            as_flag("channels_last", self.channels_last),
            as_flag("count_include_pad", self.count_include_pad),
        )


class BiasOptions(NamedTuple):
    """The options of `bias_grad`."""

    channels_last: bool = False
    per_sample: bool = False

    def freeze(self) -> BiasOptions:
        return BiasOptions(
            as_flag("channels_last", self.channels_last), as_flag("per_sample", self.per_sample)
        )


def as_int(name: str, value: Any) -> int:
    try:
        if not isinstance(value, bool | np.bool_):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} takes integers, but got {value!r} ({type(value).__name__})")


def as_flag(name: str, value: Any) -> bool:
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, but got {value!r}")


def _is_plain_shape(value: Any) -> TypeGuard[Shape]:
    """The fast path for the usual case: a tuple of non-negative ints."""
    if type(value) is not tuple:
        return False
    for item in value:  # noqa: SIM110
        if type(item) is not int or item < 0:
            return False
    return True


def as_shape(name: str, value: Any) -> Shape:
    if _is_plain_shape(value):
        return value
    if getattr(value, "ndim", 0) > 1:
        raise TypeError(f"{name} is an array of shape {tuple(value.shape)}; pass its .shape")
    shape = freeze_ints(name, value)
    shape = (shape,) if isinstance(shape, int) else shape
    if min(shape, default=0) < 0:
        raise ValueError(f"{name} is {shape}, but a shape has no negative lengths")
    return shape


def as_choice[T: str](name: str, value: Any, allowed: Collection[T]) -> T:
    if isinstance(value, str) and value.lower() in allowed:
        return cast(T, value.lower())
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} is {value!r}, but must be one of {', '.join(map(repr, allowed))}")


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def freeze_ints(name: str, value: Any) -> int | Shape:
    if type(value) is int or _is_plain_shape(value):
        return value
    if _is_sequence(value):
        return tuple(as_int(name, item) for item in value)
    return as_int(name, value)


def freeze_padding(padding: Any) -> Any:
    if isinstance(padding, str):
        return str(padding)
    if _is_sequence(padding):
        return tuple(freeze_ints("padding", item) for item in padding)
    return as_int("padding", padding)


def _freeze_padding_mode(mode: Any) -> str | tuple[str, ...]:
    if _is_sequence(mode):
        return tuple(as_choice("padding_mode", item, PADDING_MODES) for item in mode)
    return as_choice("padding_mode", mode, PADDING_MODES)


def _freeze_nodes(nodes: Any) -> tuple[tuple[float, ...], ...]:
    if not _is_sequence(nodes) or not all(map(_is_sequence, nodes)):
        raise TypeError(
            f"nodes must hold one sequence of coordinates per spatial axis, but got {nodes!r}"
        )
    frozen = tuple(tuple(map(_as_coordinate, coordinates)) for coordinates in nodes)
    for i, coordinates in enumerate(frozen):
        bounded = (-inf, *coordinates, inf)
        if not all(bounded[j] < bounded[j + 1] for j in range(len(bounded) - 1)):
            raise ValueError(f"nodes[{i}] is {coordinates}, but must be finite and increasing")
    return frozen


def _as_coordinate(value: Any) -> float:
    check_no_metadata("nodes", value)
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, int | float) or abs(number) > 2**1000:
        raise TypeError(f"nodes takes finite real numbers, but got {value!r}")
    return float(number)


def expand_padding_modes(mode: str | tuple[str, ...], rank: int) -> tuple[PaddingMode, ...]:
    modes = (mode,) * rank if isinstance(mode, str) else mode
    if len(modes) != rank:
        raise ValueError(
            f"padding_mode is {mode}, but must be one mode, or one for each of {rank} axes"
        )
    return tuple(PADDING_MODES[as_choice("padding_mode", name, PADDING_MODES)] for name in modes)


def expand_per_axis(name: str, value: int | Shape, rank: int, minimum: int = 1) -> Shape:
    values = (value,) * rank if isinstance(value, int) else value
    if len(values) != rank:
        raise ValueError(
            f"{name} is {value}, but must be an int or one per spatial axis, and there are {rank}"
        )
    if min(values) < minimum:
        raise ValueError(f"{name} is {value}, but must be at least {minimum}")
    return values


def expand_padding(padding: Any, rank: int) -> tuple[str | tuple[int, int], ...]:
    """For each axis, a padding's name or its `(before, after)`."""
    if isinstance(padding, str):
        if padding.lower() in PADDING_MODES:
            raise ValueError(
                f"padding is {padding!r}, which says what to pad with, not how much; "
                f"pass padding='same', padding_mode={padding!r}"
            )
        return (as_choice("padding", padding, NAMED_PADDINGS),) * rank
    entries = (padding,) * rank if isinstance(padding, int) else padding
    pairs = tuple((entry, entry) if isinstance(entry, int) else entry for entry in entries)
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        is_bare_pair = rank == 1 and [type(entry) for entry in entries] == [int, int]
        raise ValueError(
            f"padding is {padding}, but needs one int or (before, after) pair per spatial axis, "
            f"and there are {rank}" + (f"; for one pair, pass [{padding}]" if is_bare_pair else "")
        )
    return pairs


def _parse_connections(connections: Any) -> ConnectionTable:
    is_array = hasattr(connections, "tolist")
    rows = connections.tolist() if is_array else connections
    if not isinstance(rows, list | tuple) or not all(
        _is_sequence(row) or type(row) is set for row in rows
    ):
        raise TypeError(
            "connections must be a boolean (out_channels, in_channels) table, or a list of input "
            f"channels for each output channel, but got {connections!r}"
        )
    rows = [sorted(row) if type(row) is set else list(row) for row in rows]
    entries = [entry for row in rows for entry in row]
    if not entries:
        raise ValueError("connections is empty: it connects no input channel to any output")
    width = max(map(len, rows))
    is_rectangular = len(entries) == width * len(rows)

    entry_types = set(map(type, entries))
    if entry_types <= {bool, np.bool_}:
        if not is_rectangular:
            raise ValueError("connections is a boolean table, but its rows differ in length")
        table = tuple(tuple(c if is_set else -1 for c, is_set in enumerate(row)) for row in rows)
        return ConnectionTable(table, width)

    are_ints = entry_types == {int}  # The usual case, which needs no check of each entry.
    if not are_ints and any(map(_is_sequence, entries)):
        raise TypeError(f"connections must have two levels of nesting, but got {connections!r}")
    # As Python lists, [[0, 1], [1, 0]] are valid channel lists; as an array it is probably a table.
    repeats = any(len(set(row)) < len(row) for row in rows)
    if is_rectangular and set(entries) <= {0, 1} and (repeats or (is_array and width > 1)):
        raise ValueError(
            "connections holds only 0s and 1s, as numbers. For a table, pass booleans: "
            "np.asarray(connections, dtype=bool). For lists, use Python lists with no repeats"
        )
    lists = [tuple(row if are_ints else (as_int("connections", c) for c in row)) for row in rows]
    for output, row in enumerate(lists):
        if min(row, default=0) < 0 or len(set(row)) < len(row):
            raise ValueError(
                f"connections[{output}] is {list(row)}, but channels must not be negative or "
                "repeated"
            )
    table = tuple(row + (-1,) * (width - len(row)) for row in lists)
    return ConnectionTable(table, max(map(max, table)) + 1)
