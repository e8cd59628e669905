"""Guarded overlap-save FFT convolution: the passes of `kernels/fft.cu` around cuFFT."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import inf, prod
from typing import Any

import numpy as np

from convdispatch.backend import LOCALITY_TOLERANCES, Array, Axis, Problem, Shape, ceil_div, memoize

from ._geometry import Divisor, Geometry, fits_index32
from ._kernel import Program
from ._launch import (
    BLOCK_SIZE,
    BYTES_PER_SECOND,
    INT32,
    LAUNCH_SECONDS,
    Buffers,
    Launch,
    LaunchConfig,
    Scratch,
    Step,
    estimate_seconds,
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

#: Kernels with fewer taps are never faster by FFT, so their tile sizes are not searched.
MIN_TAPS = 32

SPECTRUM = np.dtype(np.complex128)
SIZES = sorted(factor << shift for factor in (2, 3) for shift in range(29))

#: An output's error over `sum(abs(kernel))` times its pair's maximum, in float64 roundings: that
#: of the transforms, and that of each term in a sum of spectra.
ERROR_GROWTH, TERM_GROWTH = 32, 0.25

#: With more of its outputs than this to compute one by one, a call is repeated without the FFT.
MAX_DIRECT_SHARE = 1 / 64

#: The most bytes of spectra at the smallest tile size, which are in proportion to the kernel.
MAX_KERNEL_BYTES = 4 << 30

#: The rows and columns of a thread's block of a product that has several of them.
PRODUCT_BLOCK = 4


@memoize(lambda plan: plan.work_area.mem.size)
def _get_plan(size: Shape, count: int, *owner: int) -> Any:
    """A cuFFT plan. It has a work area, so each device, stream and thread has its own."""
    from cupy.cuda import cufft

    return cufft.PlanNd(size, None, 1, 0, None, 1, 0, cufft.CUFFT_Z2Z, count, "C", -1, None)


@dataclass(frozen=True)
class Transform:
    """A `Step`: `count` unnormalized transforms of `size`, in place in the buffer `name`."""

    name: str
    size: Shape
    count: int
    is_inverse: bool = False

    def __call__(self, buffers: Buffers, device_id: int) -> None:
        import cupy
        from cupy.cuda import cufft

        size = tuple(length for length in self.size if length > 1)
        if size:
            owner = device_id, cupy.cuda.get_current_stream().ptr, threading.get_ident()
            direction = cufft.CUFFT_INVERSE if self.is_inverse else cufft.CUFFT_FORWARD
            spectra = buffers[self.name]
            _get_plan(size, self.count, *owner).fft(spectra, spectra, direction)


def _list_sizes(axis: Axis) -> list[int]:
    """The candidate tile sizes: from 1.5 kernels, up to 64 kernels or the whole axis."""
    if axis.kernel_size == 1:
        return [1]
    largest = next(size for size in SIZES if size >= min(axis.padded_size, 64 * axis.kernel_size))
    return [size for size in SIZES if min(1.5 * axis.kernel_size, largest) <= size <= largest]


class Layout:
    """The chunks of a problem at one tile size, and the arguments that its kernels share."""

    def __init__(self, geometry: Geometry, size: Shape) -> None:
        self.geometry, self.problem, self.size = geometry, geometry.problem, size
        self.tiling = Tiling(geometry, size)
        self.points = points = self.tiling.point_count
        self.kernel_count = self.problem.out_channels * self.problem.group_inputs
        self.channel_count = self.problem.in_channels + self.problem.out_channels
        kernel_bytes = SPECTRUM.itemsize * self.kernel_count * points
        pair_bytes = points * (SPECTRUM.itemsize * self.channel_count + self.problem.groups)
        self.min_bytes = kernel_bytes + pair_bytes
        max_pairs = max(CHUNK_BYTES - kernel_bytes, CHUNK_BYTES // 2) // pair_bytes
        self.pairs = balance_chunks(ceil_div(self.tiling.tile_count, 2), max_pairs)
        self.first_tiles = range(0, self.tiling.tile_count, 2 * self.pairs)
        self.point_blocks = ceil_div(points, BLOCK_SIZE)
        self.guard_size = (
            self.pairs * self.problem.groups * (2 + self.point_blocks * BLOCK_SIZE // 8)
        )

    @cached_property
    def product_shape(self) -> Shape:
        """The rows, columns and terms of the product of spectra."""
        outputs, inputs = self.problem.group_outputs, self.problem.group_inputs
        is_kernel_grad = self.problem.operation == "kernel_grad"
        return (outputs, inputs, self.pairs) if is_kernel_grad else (outputs, self.pairs, inputs)

    @cached_property
    def product_block(self) -> Shape:
        return tuple(PRODUCT_BLOCK if n >= PRODUCT_BLOCK else 1 for n in self.product_shape[:2])

    @cached_property
    def block_counts(self) -> Shape:
        return tuple(map(ceil_div, self.product_shape, self.product_block))

    @cached_property
    def seconds(self) -> float:
        # A gather or scatter, a product, and a read and a write for each axis of a transform.
        point_bytes = SPECTRUM.itemsize * (3 + 2 * sum(length > 1 for length in self.size))
        if self.problem.channels_last or self.size[-1] == 1 < self.geometry.axes[-1].output_size:
            point_bytes += 64  # Each element of a tile is in a memory sector of its own.
        transform_seconds = max(self.points, BLOCK_SIZE) * point_bytes / BYTES_PER_SECOND
        term_work = 8 * prod(self.product_block) + 32 * sum(self.product_block)
        product_seconds = estimate_seconds(
            self.problem.groups * self.points * prod(self.block_counts),
            term_work * self.product_shape[2],
        )
        chunk_seconds = self.pairs * self.channel_count * transform_seconds + product_seconds
        return (
            len(self.first_tiles) * (COST_MARGIN * chunk_seconds + 5 * LAUNCH_SECONDS)
            + COST_MARGIN * self.kernel_count * transform_seconds
            + 5 * LAUNCH_SECONDS
        )

    @cached_property
    def program(self) -> Program:
        rows, columns = self.product_block
        return self.geometry.make_program("fft.cu", ROWS=rows, COLUMNS=columns)

    @cached_property
    def chunk_argument(self) -> Array:
        growth = ERROR_GROWTH + TERM_GROWTH * (self.product_shape[2] + len(self.first_tiles))
        error = growth * float(np.finfo(np.float64).eps) / 2
        return self.geometry.pack_structure(
            *map(Divisor, (self.points, self.point_blocks)),
            min(int(LOCALITY_TOLERANCES[self.geometry.value_dtype] / error), 1 << 30),
            int(MAX_DIRECT_SHARE * self.geometry.out_size),
        )

    def make_launch(
        self, function: str, transform_count: int, arrays: tuple[str, ...], first_tile: int = 0
    ) -> Launch:
        """A launch with a thread for each point of `transform_count` transforms."""
        return Launch(
            self.program,
            function,
            transform_count * self.point_blocks * BLOCK_SIZE,
            arrays,
            self.geometry.argument,
            self.tiling.pack_argument(first_tile),
            self.chunk_argument,
        )

    def transform_inputs(self, x: str, first_tile: int) -> list[Step]:
        count = self.pairs * self.problem.in_channels
        return [
            make_clear_step("guard", 4 * self.guard_size),
            self.make_launch(
                "gather_inputs",
                count,
                (x, "inputs", "guard", "condition" if x == "b" else ""),
                first_tile,
            ),
            Transform("inputs", self.size, count),
        ]

    def launch_product(self, accumulates: bool = False) -> Launch:
        problem = self.problem
        inputs, outputs = problem.group_inputs, problem.group_outputs
        # Each operand's strides in transforms: between groups, and along its two matrix axes.
        strides = {
            "kernels": (outputs * inputs, inputs, 1),
            "inputs": (inputs, 1, problem.in_channels),
            "outputs": (outputs, 1, problem.out_channels),
        }
        if problem.operation == "kernel_grad":
            strides = {
                "outputs": strides["outputs"],
                "inputs": (inputs, problem.in_channels, 1),
                "kernels": strides["kernels"],
            }
        argument = self.geometry.pack_structure(
            *map(Divisor, (self.points, *self.block_counts)),
            problem.groups,
            *self.product_shape,
            accumulates,
            *(stride * self.points for operand in strides.values() for stride in operand),
        )
        thread_count = problem.groups * self.points * prod(self.block_counts)
        return Launch(self.program, "multiply_spectra", thread_count, tuple(strides), argument)

    def configure(self, steps: list[Step], fallback: LaunchConfig) -> LaunchConfig:
        scratch: Scratch = {
            "kernels": ((self.kernel_count, *self.size), SPECTRUM),
            "inputs": ((self.pairs * self.problem.in_channels, *self.size), SPECTRUM),
            "outputs": ((self.pairs * self.problem.out_channels, *self.size), SPECTRUM),
            "guard": ((self.guard_size,), INT32),
            "weight_keys": ((self.problem.out_channels,), INT32),
            "condition": ((2,), INT32),
            **fallback.scratch,
        }
        steps = [make_clear_step("condition", 8), *steps, *fallback.steps]
        return LaunchConfig(tuple(steps), self.seconds, scratch)


def _list_forward_steps(layout: Layout) -> list[Step]:
    steps: list[Step] = [
        launch_weight_maxima(layout.geometry, layout.program),
        layout.make_launch("gather_weights", layout.kernel_count, ("b", "kernels")),
        Transform("kernels", layout.size, layout.kernel_count),
    ]
    count = layout.pairs * layout.problem.out_channels
    arrays = ("outputs", "guard", "weight_keys", "a", "b", "bias", "out", "condition")
    for first_tile in layout.first_tiles:
        steps += [
            *layout.transform_inputs("a", first_tile),
            layout.launch_product(),
            Transform("outputs", layout.size, count, is_inverse=True),
            layout.make_launch("scatter_outputs", count, arrays, first_tile),
        ]
    return steps


def _list_kernel_grad_steps(layout: Layout) -> list[Step]:
    problem = layout.problem
    steps: list[Step] = []
    count = layout.pairs * problem.out_channels
    arrays = ("a", "b", "guard", "outputs", "condition")
    for first_tile in layout.first_tiles:
        steps += [
            *layout.transform_inputs("b", first_tile),
            layout.make_launch("gather_gradients", count, arrays, first_tile),
            Transform("outputs", layout.size, count),
            layout.launch_product(accumulates=first_tile > 0),
        ]
    steps += [
        Transform("kernels", layout.size, layout.kernel_count, is_inverse=True),
        layout.make_launch("scatter_kernel_gradient", layout.kernel_count, ("kernels", "out")),
    ]
    return steps


@memoize()
def choose_layout(problem: Problem) -> Layout:
    """The fastest tile size within `CHUNK_BYTES`, or else the smallest."""
    geometry = Geometry.as_forward(problem)
    layouts = [Layout(geometry, size) for size in product(*map(_list_sizes, geometry.axes))]
    fitting = (layout for layout in layouts if layout.min_bytes <= CHUNK_BYTES)
    return min(fitting, key=lambda layout: layout.seconds, default=layouts[0])


class Fft(TransformAlgorithm):
    """For large kernels."""

    name = "fft"

    def refusal(self, problem: Problem) -> str | None:
        if reason := super().refusal(problem):
            return reason
        geometry = Geometry.as_forward(problem)
        size_bytes = Layout(geometry, tuple(_list_sizes(a)[0] for a in geometry.axes)).min_bytes
        if size_bytes > MAX_KERNEL_BYTES:
            return f"its spectra need {size_bytes >> 20} MiB, over {MAX_KERNEL_BYTES >> 20} MiB"
        return None

    def cost(self, problem: Problem) -> float:
        is_small = prod(problem.kernel_size) < MIN_TAPS
        return inf if is_small else choose_layout(problem).seconds

    def configure(self, problem: Problem) -> LaunchConfig:
        is_kernel_grad, layout = problem.operation == "kernel_grad", choose_layout(problem)
        steps = (_list_kernel_grad_steps if is_kernel_grad else _list_forward_steps)(layout)
        return layout.configure(steps, configure_fallback(problem))

    def scratch(self, problem: Problem) -> int:
        """Leaves out what exceeds a chunk: it is in proportion to the kernel, not to the images."""
        size_bytes = super().scratch(problem)
        return min(size_bytes, CHUNK_BYTES) if fits_index32(problem) else size_bytes
