"""Each operation as one stacked matrix product. The core keeps the patches small by slicing."""

from __future__ import annotations

from dataclasses import replace
from math import prod

import numpy as np

from convdispatch.backend import Algorithm, Array, Axis, Problem, memoize

from ._indexed_patches import IndexedPatches, is_small
from ._matmul import multiply_matrices
from ._patches import Patches


@memoize(lambda patches: patches.nbytes)
def _get_patches(problem: Problem) -> Patches:
    is_indexed = is_small(problem) or problem.padding_mode != "zeros"
    return (IndexedPatches if is_indexed else Patches)(problem)


@memoize()
def _as_forward_problem(problem: Problem) -> Problem | None:
    """An input gradient as a forward pass with the kernel flipped, if that saves time.

    Copying patches out is several times faster than adding them back.
    """
    is_plain = problem.sharing == "shared" and all(axis.stride == 1 for axis in problem.axes)
    if problem.operation != "input_grad" or not is_plain or is_small(problem):
        return None
    axes = tuple(
        Axis(a.output_size, a.input_size, a.kernel_size, 1, a.dilation, a.span - 1 - a.before)
        for a in problem.axes
    )
    inputs, outputs = problem.out_channels, problem.in_channels
    forward = Problem("forward", problem.batch, inputs, outputs, axes, problem.dtype)
    forward = replace(forward, groups=problem.groups)
    moved_elements = forward.patch_elements + 8 * prod(problem.w_shape)
    return forward if moved_elements <= 1.6 * problem.patch_elements else None


def _flip_kernel(problem: Problem, w: Array) -> Array:
    flipped = w.reshape(problem.groups, problem.group_outputs, problem.group_inputs, -1)[..., ::-1]
    return np.ascontiguousarray(flipped.swapaxes(1, 2))


class Im2col(Algorithm):
    name = "im2col"

    def handles(self, feature: str, problem: Problem) -> bool:
        if feature == "padding_mode":
            return problem.sharing == "shared" and not problem.connections and is_small(problem)
        return feature in ("bias", "zero_weights")

    def cost(self, problem: Problem) -> float:
        relative_width = problem.dtype.itemsize / 4
        per_element = 1.2e-9 if problem.operation == "input_grad" else 0.5e-9
        copy_seconds = per_element * (problem.patch_elements + sum(map(prod, problem.shapes)))
        matrix_count = problem.groups * prod(problem.periods)
        return (
            5e-6
            + copy_seconds
            + 1e-7 * matrix_count
            + 1.5e-11 * relative_width * problem.multiply_adds
        )

    def scratch(self, problem: Problem) -> int:
        patches = _get_patches(_as_forward_problem(problem) or problem)
        elements = 2 * prod(patches.patches_shape) + 3 * prod(patches.outputs_shape)
        return (elements + 2 * prod(patches.padded_shape)) * problem.dtype.itemsize

    def run(self, problem: Problem, a: Array, b: Array, out: Array, bias: Array | None) -> None:
        if problem.operation == "input_grad" and (forward := _as_forward_problem(problem)):
            problem, b = forward, _flip_kernel(problem, b)
        patches, operation = _get_patches(problem), problem.operation
        if operation == "kernel_grad":
            outputs, columns = patches.read_outputs(a), patches.im2col(b).mT
            if problem.sharing == "tiled":
                patches.view_kernels(out)[...] = multiply_matrices(outputs, columns)
            else:
                multiply_matrices(outputs, columns, patches.view_kernels(out))
            return

        kernels = patches.view_kernels(b)
        if problem.sharing == "tiled":
            kernels = np.ascontiguousarray(kernels)
        if operation == "input_grad":
            patches.col2im(multiply_matrices(kernels.mT, patches.read_outputs(a)), out)
        elif patches.outputs_need_no_copy:
            multiply_matrices(kernels, patches.im2col(a), out.reshape(patches.outputs_shape))
        else:
            patches.write_outputs(multiply_matrices(kernels, patches.im2col(a)), out)
        if bias is not None:
            out += bias.reshape(patches.bias_shape)
