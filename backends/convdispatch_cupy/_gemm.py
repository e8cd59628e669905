"""Implicit matrix products: the tile shapes of `kernels/gemm.cu`, and the choice among them."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from convdispatch.backend import Problem, ceil_div

from ._geometry import Divisor, Geometry, get_tap_step
from ._launch import (
    RESIDENT_THREADS,
    Launch,
    LaunchConfig,
    Splits,
    Step,
    TunedAlgorithm,
    estimate_seconds,
)

VIEWS = {"forward": "Forward", "input_grad": "InputGrad", "kernel_grad": "KernelGrad"}

#: The most terms in a split, which is summed 256 terms at a time.
MAX_SUM_TERMS = 256 * 256

#: How much longer a product takes if its columns lie a whole sample apart in memory.
SCATTER_COST = 4


class Tile(NamedTuple):
    """A block's results, each thread's part of them, and the terms loaded at a time."""

    rows: int
    columns: int
    thread_rows: int
    thread_columns: int
    depth: int

    @property
    def thread_count(self) -> int:
        return self.rows * self.columns // (self.thread_rows * self.thread_columns)

    def count_instructions(self, terms: int) -> float:
        """A thread's work: multiply-adds, reads of the stages, filling them, and the results."""
        results = self.thread_rows * self.thread_columns
        staging = (6 * self.rows + 12 * self.columns) / self.thread_count
        per_term = results + self.thread_rows + self.thread_columns + staging
        return 200 + 4 * results + per_term * ceil_div(terms, self.depth) * self.depth


#: By the size of a value in bytes. Each sum takes two registers, or four in float64.
TILES = {
    4: (Tile(64, 128, 8, 8, 8), Tile(32, 64, 8, 4, 8), Tile(16, 64, 4, 4, 8)),
    8: (Tile(64, 64, 8, 4, 8), Tile(16, 64, 4, 4, 8)),
}


def get_product_shape(geometry: Geometry) -> tuple[int, int, int]:
    """The rows, columns and terms of the largest of the problem's products."""
    problem = geometry.problem
    positions = problem.batch * prod(map(geometry.count_repeats, geometry.axes))
    if problem.operation == "input_grad":
        taps = prod(ceil_div(axis.kernel_size, get_tap_step(axis)) for axis in geometry.axes)
        return problem.group_inputs, positions, problem.group_outputs * taps
    window = problem.group_inputs * prod(problem.kernel_size)
    if problem.operation == "forward":
        return problem.group_outputs, positions, window
    return problem.group_outputs, window, positions


def configure_tile(geometry: Geometry, tile: Tile, has_column_list: bool = False) -> LaunchConfig:
    problem = geometry.problem
    rows, columns, terms = get_product_shape(geometry)
    tile_counts = ceil_div(rows, tile.rows), ceil_div(columns, tile.columns)
    product_count = problem.groups * prod(map(geometry.count_phases, geometry.axes))
    split_threads = product_count * prod(tile_counts) * tile.thread_count
    splits = Splits.choose(
        geometry,
        terms,
        target_count=1 if has_column_list else 2 * RESIDENT_THREADS // split_threads,
        min_length=128,
        max_length=MAX_SUM_TERMS,
    )
    program = geometry.make_program(
        "gemm.cu",
        OPERATION=VIEWS[problem.operation],
        HAS_COLUMN_LIST=int(has_column_list),
        CHANNELS_FASTEST=int(problem.channels_last and not geometry.batch_last),
        **{name.upper(): size for name, size in tile._asdict().items()},
        **splits.macros,
    )
    launch = Launch(
        program,
        "multiply_tiles",
        split_threads * splits.count,
        ("a", "b", "bias", splits.target, "condition"),
        geometry.argument,
        splits.argument,
        geometry.pack_structure(*map(Divisor, tile_counts)),
        block_size=tile.thread_count,
    )
    instructions = tile.count_instructions(min(splits.length, terms))
    if problem.sharing == "local" and not geometry.batch_last:
        instructions *= SCATTER_COST
    return splits.configure(launch, estimate_seconds(split_threads * splits.count, instructions))


def configure_gemm(geometry: Geometry) -> LaunchConfig:
    configs = (configure_tile(geometry, tile) for tile in TILES[geometry.value_dtype.itemsize])
    return min(configs, key=lambda config: config.seconds)


def launch_listed_columns(geometry: Geometry) -> Step:
    """Recompute the positions listed in the buffer "condition", of up to `MAX_SUM_TERMS` terms."""
    smallest_tile = TILES[geometry.value_dtype.itemsize][-1]
    (launch,) = configure_tile(geometry, smallest_tile, has_column_list=True).steps
    return launch


class Gemm(TunedAlgorithm):
    """For dense, grouped and tiled layers."""

    name = "gemm"

    def configure(self, problem: Problem) -> LaunchConfig:
        return configure_gemm(Geometry(problem))
