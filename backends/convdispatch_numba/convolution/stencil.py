"""Stencil programs: each task packs a block with its halo, and filters it in place, pass by pass.

The last pass writes the result. Channels that are interleaved count as a part of the last axis.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from convdispatch.backend import ceil_div, get_source_indices, split_range

from ..kernels.jit import Instruction
from ..kernels.stencil import ZERO_PADDING, get_stencil, pack_padded_rows
from ..planning.stencil import FLAT_TILE, TALL_TILE, StencilConfig, StencilPass
from ..runtime.addresses import BIAS, OUT, A, B
from .executable import ScheduledExecutable
from .offsets import Offsets, get_row_major_strides, make_grid, make_range, make_table


class _AxisVariant(NamedTuple):
    """Blocks along one axis that share a program.

    Attributes:
        sources: The input behind each packed position, from the block's first output on; or
            `ZERO_PADDING`.
        interior: The packed positions that are not padding.
        starts: The first output of each block.
    """

    length: int
    sources: Offsets
    interior: range
    starts: list[int]


class StencilExecutable(ScheduledExecutable):
    def __init__(self, config: StencilConfig, is_packed: bool) -> None:
        super().__init__(config, is_packed)
        problem, lanes, self.config = self.problem, self.lane_count, config
        self.channel_count = config.interleaved_count
        shape = [n + a.span - 1 for n, a in zip(config.block_shape, problem.axes, strict=True)]
        # An odd number of cache lines, so that the rows of a column do not compete for one set.
        line = 64 // problem.dtype.itemsize
        pitch = (ceil_div(shape[-1] * self.channel_count + lanes, line) | 1) * line
        self.strides = *get_row_major_strides(shape[:-1], pitch), self.channel_count
        # Partial tiles read past the block.
        slack = (TALL_TILE[0] - 1) * self.strides[0] + FLAT_TILE[1] * lanes
        self.block = self.schedule.reserve_scratch(prod(shape[:-1]) * pitch + slack)

        samples, groups = np.divmod(
            make_range(problem.batch * problem.groups // self.channel_count),
            problem.groups // self.channel_count,
        )
        sizes = [size for size in problem.kernel_size if size > 1]
        weight_count = sum(sizes) if config.is_separable else prod(sizes)
        programs = np.empty(
            [
                len(split_range(a.dst_size, n))
                for a, n in zip(self.axes[1:], config.block_shape, strict=True)
            ],
            np.int64,
        )
        for variants in itertools.product(*map(self._find_variants, range(problem.rank))):
            indices = (
                np.array(v.starts) // n for v, n in zip(variants, config.block_shape, strict=True)
            )
            programs[np.ix_(*indices)] = self.schedule.add_program(self._emit_block(variants))
        a, out = (
            make_grid(
                samples * strides.axes[0] + groups * strides.channel,
                *map(make_range, programs.shape, np.multiply(config.block_shape, strides.axes[1:])),
            ).reshape(len(groups), -1)
            for strides in (self.src_strides, self.dst_strides)
        )
        invocations = self.schedule.make_invocations(
            programs.ravel(), a=a, b=groups[:, None] * weight_count, out=out, bias=groups[:, None]
        )
        self.schedule.add_stage(invocations.reshape(-1, 1, invocations.shape[-1]))

    def _find_variants(self, i: int) -> list[_AxisVariant]:
        axis, mode = self.problem.axes[i], self.problem.padding_modes[i]
        src_size, dst_size = self.axes[1 + i].src_size, self.axes[1 + i].dst_size
        before = axis.span - 1 - axis.before if self.descriptor.is_transposed else axis.before
        variants: dict[int | None, _AxisVariant] = {}
        for outputs in split_range(dst_size, self.config.block_shape[i]):
            positions = range(outputs.start - before, outputs.stop - before + axis.span - 1)
            interior = range(
                max(-positions.start, 0), min(src_size - positions.start, len(positions))
            )
            is_inner = (
                len(interior) == len(positions) and len(outputs) == self.config.block_shape[i]
            )
            if (key := None if is_inner else outputs.start) not in variants:
                sources = get_source_indices(positions, src_size, mode)
                sources = np.where(sources < 0, ZERO_PADDING, sources - outputs.start)
                variants[key] = _AxisVariant(len(outputs), sources, interior, [])
            variants[key].starts.append(outputs.start)
        return list(variants.values())

    def _emit_block(self, variants: Sequence[_AxisVariant]) -> Iterator[Instruction]:
        yield self._emit_pack(variants)
        shape, first_weight = [len(variant.sources) for variant in variants], 0
        for each in self.config.passes:
            for i in each.axes:
                shape[i] = variants[i].length
            yield self._emit_pass(each, shape, first_weight)
            first_weight += self.problem.kernel_size[each.sliding_axis]

    def _emit_pack(self, variants: Sequence[_AxisVariant]) -> Instruction:
        *outer, (_, sources, interior, _) = variants
        count = self.channel_count
        first = int(sources[interior.start]) if interior else 0
        along = zip(outer, self.src_strides.axes[1:], strict=False)
        is_padding = make_grid(*((v.sources == ZERO_PADDING).astype(np.int64) for v in outer))
        rows = make_grid(*(v.sources * (v.sources != ZERO_PADDING) * stride for v, stride in along))
        targets = make_grid(*map(make_range, (len(v.sources) for v in outer), self.strides))
        edges = np.r_[
            : min(interior.start, len(sources)), max(interior.stop, interior.start) : len(sources)
        ]
        is_zero = (sources[edges] == ZERO_PADDING).repeat(count)
        edge_sources = make_grid((sources[edges] - first) * count, make_range(count))
        return pack_padded_rows(
            A,
            self.block,
            rows=make_table(np.where(is_padding, ZERO_PADDING, rows + first * count), targets),
            start=interior.start * count,
            count=len(interior) * count,
            edges=make_table(
                np.where(is_zero, ZERO_PADDING, edge_sources),
                make_grid(edges * count, make_range(count)),
            ),
            width=len(sources) * count,
        )

    def _emit_pass(self, each: StencilPass, shape: list[int], first_weight: int) -> Instruction:
        """`shape` is that of the pass's result."""
        problem, (axes, sliding, (mr, nr)) = self.problem, each
        is_last = each is self.config.passes[-1]
        dst_strides = self.dst_strides.axes[1:] if is_last else self.strides
        rows = [np.arange(0, n, mr if i == sliding else 1) for i, n in enumerate(shape[:-1])]
        row_counts = (np.minimum(shape[i] - r, mr) * (i == sliding) for i, r in enumerate(rows))
        lines = make_table(
            make_grid(*(r * stride for r, stride in zip(rows, self.strides, strict=False))),
            make_grid(*(r * stride for r, stride in zip(rows, dst_strides, strict=False))),
            make_grid(*row_counts) if mr > 1 else 1,
        )

        sizes = [size if i in axes else 1 for i, size in enumerate(problem.kernel_size)]
        tap_strides = [a.dilation * s for a, s in zip(problem.axes, self.strides, strict=True)]
        weight_strides = np.array(get_row_major_strides(sizes))
        if self.descriptor.is_transposed:
            first_weight, weight_strides = first_weight + prod(sizes) - 1, -weight_strides
        tap_count, sizes[sliding] = sizes[sliding], 1
        columns = make_table(
            make_grid(*map(make_range, sizes, tap_strides)),
            make_grid(*map(make_range, sizes, weight_strides)) + first_weight,
        )
        return get_stencil(mr, nr)(
            self.block,
            OUT if is_last else self.block,
            B,
            lines,
            width=shape[-1] * self.channel_count,
            columns=columns,
            tap_count=tap_count,
            tap_stride=tap_strides[sliding],
            weight_stride=weight_strides[sliding],
            dst_stride=dst_strides[sliding],
            bias=BIAS,
            adds_bias=is_last,
        )
