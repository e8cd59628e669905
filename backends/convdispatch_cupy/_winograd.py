"""Guarded Winograd convolution: the transforms of `kernels/winograd.cu` around cuBLAS."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from math import hypot, prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convdispatch.backend import LOCALITY_TOLERANCES, Array, Problem, ceil_div

from ._gemm import MAX_SUM_TERMS, launch_listed_columns
from ._geometry import Divisor, Geometry, as_structure
from ._kernel import Program
from ._launch import (
    BYTES_PER_SECOND,
    INT32,
    LAUNCH_SECONDS,
    MULTIPROCESSORS,
    WARP,
    Buffers,
    Launch,
    LaunchConfig,
    Scratch,
    Step,
    make_clear_step,
)
from ._tiles import Tiling
from ._transforms import (
    CHUNK_BYTES,
    COST_MARGIN,
    TransformAlgorithm,
    balance_chunks,
    configure_fallback,
    launch_weight_maxima,
)

#: The finite interpolation points, which have half the error of the usual 0, ±1 and ±2.
POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])
MAX_TAPS = len(POINTS)

#: The terms in one cuBLAS call. Its sums are sequential, so their error grows with this.
BLOCK_TERMS = 64
#: The most calls that accumulate into one kernel gradient. The core slices longer sums.
MAX_ACCUMULATIONS = 64
#: The most pairs of an input and an output channel, for 32-bit indices of their points.
MAX_PAIRS = 1 << 24
THREAD_CHANNELS = 4
MULTIPLY_ADDS_PER_SECOND = 2e13


class Transform(NamedTuple):
    """The matrices of one axis, each with a row for every interpolation point."""

    input: NDArray[np.float64]
    tap: NDArray[np.float64]
    output: NDArray[np.float64]

    @property
    def growth(self) -> NDArray[np.float64]:
        """For each output, its rounding error over that of one product, with the worst tap."""
        gains = self.output.T[:, :, None] * abs(self.input).sum(1)[:, None] * self.tap
        return np.asarray(1.1 * np.linalg.norm(gains, axis=1).max(1))


@cache
def make_transform(tap_count: int) -> Transform:
    if tap_count == 1:
        return Transform(*np.ones((3, 1, 1)))

    def make_vandermonde(column_count: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(POINTS, column_count, True), np.eye(column_count)[-1]])

    size = len(POINTS) + 1
    interpolation = np.linalg.inv(make_vandermonde(size)).T
    interpolation[abs(interpolation) < 1e-12] = 0
    return Transform(interpolation, *map(make_vandermonde, (tap_count, size - tap_count + 1)))


@dataclass(frozen=True)
class BatchedProduct:
    """A `Step`: `out = lhs @ rhs` for `count` row-major matrices, in blocks of `BLOCK_TERMS`.

    It calls cuBLAS itself because `cupy.matmul` uses TF32 under `CUPY_TF32=1`.

    Attributes:
        arrays: The names of the three buffers.
        is_transposed: Whether `rhs` is stored as `(columns, terms)`.
        accumulates: Whether the product is added to `out`.
    """

    arrays: tuple[str, str, str]
    count: int
    rows: int
    columns: int
    terms: int
    is_transposed: bool = False
    accumulates: bool = False

    def __call__(self, buffers: Buffers, device_id: int) -> None:
        import cupy
        from cupy.cuda import cublas

        lhs, rhs, out = (buffers[name] for name in self.arrays)
        size, handle = out.itemsize, cupy.cuda.get_cublas_handle()
        gemm = cublas.sgemmStridedBatched if size == 4 else cublas.dgemmStridedBatched
        factors = np.array([0, 1], out.dtype)
        zero, one = factors.ctypes.data, factors.ctypes.data + size
        operation, pitch, term_stride = cublas.CUBLAS_OP_N, self.columns, self.columns
        if self.is_transposed:
            operation, pitch, term_stride = cublas.CUBLAS_OP_T, self.terms, 1
        # cuBLAS is column-major, so it computes the transposed product.
        for start in range(0, self.terms, BLOCK_TERMS):
            gemm(
                *(handle, operation, cublas.CUBLAS_OP_N),
                *(self.columns, self.rows, min(BLOCK_TERMS, self.terms - start), one),
                *(rhs.data.ptr + start * term_stride * size, pitch, self.terms * self.columns),
                *(lhs.data.ptr + start * size, self.terms, self.rows * self.terms),
                one if start or self.accumulates else zero,
                *(out.data.ptr, self.columns, self.rows * self.columns, self.count),
            )


class Layout:
    """The tiles and chunks of a problem, and the arguments that its kernels share."""

    def __init__(self, problem: Problem) -> None:
        self.geometry = geometry = Geometry.as_forward(problem)
        self.transforms = [make_transform(axis.kernel_size) for axis in geometry.axes]
        self.tiling = tiling = Tiling(geometry, tuple(len(t.input) for t in self.transforms))
        self.inputs, self.outputs = geometry.problem.in_channels, geometry.problem.out_channels
        self.pair_count, self.dtype = self.inputs * self.outputs, geometry.value_dtype

        point_bytes = tiling.point_count * self.dtype.itemsize
        max_tiles = CHUNK_BYTES // (point_bytes * (self.inputs + self.outputs))
        self.split_count, self.split_tiles = 1, balance_chunks(tiling.tile_count, max_tiles)
        self.terms = self.inputs
        if problem.operation == "kernel_grad":
            # Few channels make small products, so the tiles are split to occupy the device.
            block_count = balance_chunks(
                ceil_div(tiling.tile_count, BLOCK_TERMS), 3 * max_tiles // (4 * BLOCK_TERMS)
            )
            result_tiles = tiling.point_count * ceil_div(self.pair_count, 64 * 64)
            self.split_count = balance_chunks(block_count, 3 * MULTIPROCESSORS // result_tiles)
            self.split_tiles = ceil_div(block_count, self.split_count) * BLOCK_TERMS
            self.terms = ceil_div(tiling.tile_count, self.split_count)
        self.chunk_tiles = self.split_count * self.split_tiles
        self.first_tiles = range(0, tiling.tile_count, self.chunk_tiles)
        self.maxima_shape = (prod(tiling.output_size) + 1, tiling.tile_count)

    def make_launch(
        self, function: str, thread_count: int, arrays: tuple[str, ...], *constants: object
    ) -> Launch:
        return Launch(
            self.program, function, thread_count, arrays, self.geometry.argument, *constants
        )

    @cached_property
    def program(self) -> Program:
        macros: dict[str, int | str] = {"CHANNELS": THREAD_CHANNELS}
        for d, transform in enumerate(self.transforms):
            macros[f"POINTS_{d}"], macros[f"TAPS_{d}"] = transform.tap.shape
            for name, matrix in transform._asdict().items():
                macros[f"{name.upper()}_{d}"] = ", ".join(map(repr, matrix.ravel().tolist()))
        return self.geometry.make_program("winograd.cu", **macros)

    @cached_property
    def chunk_argument(self) -> Array:
        divisors = map(Divisor, (self.chunk_tiles, self.split_tiles))
        return self.geometry.pack_structure(*divisors, self.split_count, self.tiling.tile_count)

    @cached_property
    def growth_argument(self) -> Array:
        """The structure `Growth`. Sums of equal terms drift by 0.22 roundings for each term."""
        sum_length = hypot(min(self.terms, BLOCK_TERMS), self.terms / BLOCK_TERMS)
        error = (3.5 + 0.22 * sum_length) * np.finfo(self.dtype).eps / 2
        growth = np.outer(*(transform.growth for transform in self.transforms)).ravel()
        return as_structure((growth * error / LOCALITY_TOLERANCES[self.dtype]).astype(self.dtype))

    def launch_input_transform(self, x: str, first_tile: int) -> Launch:
        return self.make_launch(
            "transform_inputs",
            self.chunk_tiles * ceil_div(self.inputs, THREAD_CHANNELS),
            (x, "input_points", "maxima"),
            self.tiling.pack_argument(first_tile),
            self.chunk_argument,
        )

    def configure(self, steps: list[Step], scratch: Scratch) -> LaunchConfig:
        """`steps` on cleared guard buffers, with the scratch that both directions need."""
        point_count = self.tiling.point_count
        scratch = {
            "input_points": ((point_count, self.inputs, self.chunk_tiles), self.dtype),
            "output_points": ((point_count, self.outputs, self.chunk_tiles), self.dtype),
            "kernel_points": ((point_count, self.split_count, self.pair_count), self.dtype),
            "maxima": (self.maxima_shape, INT32),
            **scratch,
        }
        clears = (
            make_clear_step("maxima", 4 * prod(self.maxima_shape)),
            make_clear_step("condition", 4),
        )
        points = point_count * self.chunk_tiles * len(self.first_tiles)
        padded_pairs = prod(ceil_div(n, 32) * 32 for n in (self.inputs, self.outputs))
        elements = 2 * points * (self.inputs + self.outputs) + 2 * point_count * self.pair_count
        work_seconds = points * padded_pairs / MULTIPLY_ADDS_PER_SECOND
        work_seconds += elements * self.dtype.itemsize / BYTES_PER_SECOND
        seconds = COST_MARGIN * work_seconds + LAUNCH_SECONDS * (len(steps) + len(clears))
        return LaunchConfig((*clears, *steps), seconds, scratch)


def _configure_forward(layout: Layout) -> LaunchConfig:
    geometry, tiling, chunk = layout.geometry, layout.tiling, layout.chunk_argument
    steps: list[Step] = [
        launch_weight_maxima(geometry, layout.program),
        layout.make_launch("transform_weights", layout.pair_count, ("b", "kernel_points")),
    ]
    shape = tiling.point_count, layout.outputs, layout.chunk_tiles, layout.inputs
    for first_tile in layout.first_tiles:
        steps += [
            layout.launch_input_transform("a", first_tile),
            BatchedProduct(("kernel_points", "input_points", "output_points"), *shape),
            layout.make_launch(
                "transform_outputs",
                layout.chunk_tiles * layout.outputs,
                ("output_points", "bias", "out"),
                tiling.pack_argument(first_tile),
                chunk,
            ),
        ]
    constants = tiling.pack_argument(), chunk, layout.growth_argument
    arrays = ("maxima", "weight_keys", "condition")
    steps.append(layout.make_launch("classify_outputs", tiling.tile_count, arrays, *constants))
    steps.append(launch_listed_columns(geometry))
    list_length = 1 + geometry.out_size // layout.outputs
    return layout.configure(
        steps, {"weight_keys": ((layout.outputs,), INT32), "condition": ((list_length,), INT32)}
    )


def _configure_kernel_grad(layout: Layout) -> LaunchConfig:
    tiling, chunk = layout.tiling, layout.chunk_argument
    arrays = ("output_points", "input_points", "kernel_points")
    shape = (
        tiling.point_count * layout.split_count,
        layout.outputs,
        layout.inputs,
        layout.split_tiles,
    )
    steps: list[Step] = []
    for first_tile in layout.first_tiles:
        steps += [
            layout.launch_input_transform("b", first_tile),
            layout.make_launch(
                "transform_gradients",
                layout.chunk_tiles * layout.outputs,
                ("a", "maxima", "output_points", "excess"),
                tiling.pack_argument(first_tile),
                chunk,
                layout.growth_argument,
            ),
            BatchedProduct(arrays, *shape, is_transposed=True, accumulates=first_tile > 0),
        ]
    fallback = configure_fallback(layout.geometry.problem)
    steps += [
        layout.make_launch("check_excess", layout.outputs * WARP, ("excess", "condition"), chunk),
        layout.make_launch(
            "transform_kernel_gradient", layout.pair_count, ("kernel_points", "out"), chunk
        ),
        *fallback.steps,
    ]
    excess = (layout.outputs, layout.chunk_tiles), layout.dtype
    return layout.configure(
        steps, {"excess": excess, "condition": ((1,), INT32), **fallback.scratch}
    )


class Winograd(TransformAlgorithm):
    """For dense layers with many channels and up to five taps on each of two axes."""

    name = "winograd"

    def refusal(self, problem: Problem) -> str | None:
        if problem.groups > 1:
            return f"it is for one group, not {problem.groups}"
        if len(Geometry(problem).axes) > 2 or max(problem.kernel_size, default=1) > MAX_TAPS:
            return f"it takes up to {MAX_TAPS} taps on two axes, not {problem.kernel_size}"
        terms = max(problem.in_channels, problem.out_channels) * prod(problem.kernel_size)
        if terms > MAX_SUM_TERMS or problem.in_channels * problem.out_channels > MAX_PAIRS:
            return f"{problem.in_channels} by {problem.out_channels} channels are too many"
        return super().refusal(problem)

    def configure(self, problem: Problem) -> LaunchConfig:
        is_kernel_grad = problem.operation == "kernel_grad"
        return (_configure_kernel_grad if is_kernel_grad else _configure_forward)(Layout(problem))

    def scratch(self, problem: Problem) -> int:
        """Leaves out the arrays in proportion to the kernel, which slicing cannot reduce."""
        layout = Layout(problem)
        if problem.operation == "kernel_grad" and layout.terms > MAX_ACCUMULATIONS * BLOCK_TERMS:
            return 4 * CHUNK_BYTES * layout.terms // (MAX_ACCUMULATIONS * BLOCK_TERMS)
        guard_bytes = 8 * prod(layout.maxima_shape)
        return min(super().scratch(problem), CHUNK_BYTES + guard_bytes)
