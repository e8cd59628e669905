"""Where the entries of a convolution's sparse matrix lie, and which weight each one is."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .padding import get_source_indices
from .problem import Array, Problem


@dataclass(frozen=True)
class SparseStructure:
    """One channels-first sample's matrix, in CSR form, without its values.

    Every output channel has the same number of entries, in the same order. Padding other than
    zeros can put several entries of a row in one column.

    Attributes:
        weight_indices: For each entry of one output channel `o`, its index in `w[o].ravel()`.
    """

    shape: tuple[int, int]
    indptr: NDArray[Any]
    indices: NDArray[Any]
    weight_indices: NDArray[np.intp]

    @property
    def nbytes(self) -> int:
        return self.indptr.nbytes + self.indices.nbytes + self.weight_indices.nbytes

    def get_values(self, w: Array) -> Array:
        """The matrix's entries for the kernel `w`."""
        return w.reshape(len(w), -1).take(self.weight_indices, axis=1, mode="clip").ravel()


def build_sparse_structure(problem: Problem) -> SparseStructure:
    """The structure for one sample. A weight that is not connected has a negative column."""
    # For each output position and tap: the flat input position, and whether it is not zero padding.
    sources = np.zeros((1, 1), np.int64)
    is_input = np.ones((1, 1), bool)
    phases = np.zeros(1, np.int64)
    for axis, mode in zip(problem.axes, problem.padding_modes, strict=True):
        outputs = np.arange(axis.output_size)
        windows = outputs[:, None] * axis.stride + np.arange(axis.kernel_size) * axis.dilation
        axis_sources = get_source_indices(windows - axis.before, axis.input_size, mode)[:, None]
        shape = len(sources) * axis.output_size, -1
        sources = (sources[:, None, :, None] * axis.input_size + axis_sources).reshape(shape)
        is_input = (is_input[:, None, :, None] & (axis_sources >= 0)).reshape(shape)
        phases = (phases[:, None] * axis.period + outputs % axis.period).ravel()

    width, taps, tiles = problem.group_inputs, sources.shape[1], prod(problem.periods)
    entries = np.broadcast_to(is_input[:, None], (len(sources), width, taps))
    row_lengths = width * is_input.sum(axis=1)
    kernel_indices = np.arange(width * taps).reshape(width, taps)
    phases = phases[:, None, None]
    weight_indices = (
        kernel_indices * tiles + phases
        if problem.sharing == "tiled"
        else phases * kernel_indices.size + kernel_indices
    )

    plane = prod(problem.input_size)
    shape = problem.out_channels * len(sources), problem.in_channels * plane
    entry_count = problem.out_channels * int(row_lengths.sum())
    index_dtype = np.int32 if max(entry_count, *shape) < 2**31 else np.int64
    if problem.connections:
        channels = np.array(problem.connections)
    else:
        groups = np.arange(problem.in_channels).reshape(problem.groups, width)
        channels = groups.repeat(problem.group_outputs, axis=0)
    entry_channels = np.broadcast_to(np.arange(width)[:, None], entries.shape)[entries]
    indices = (channels * plane).astype(index_dtype).take(entry_channels, axis=1)
    indices += np.broadcast_to(sources[:, None], entries.shape)[entries].astype(index_dtype)

    indptr = np.zeros(shape[0] + 1, index_dtype)
    np.cumsum(np.tile(row_lengths, problem.out_channels), out=indptr[1:])
    return SparseStructure(shape, indptr, indices.ravel(), weight_indices[entries].astype(np.intp))
