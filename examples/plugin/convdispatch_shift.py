"""An example backend: one small matrix product for each tap, on a shifted view of the input."""

from collections.abc import Iterator

import numpy as np

from convdispatch.backend import Algorithm, Array, Backend, Problem


class Shift(Algorithm):
    name = "taps"

    def refusal(self, problem: Problem) -> str | None:
        return None if problem.sharing == "shared" else "it needs shared kernels"

    def cost(self, problem: Problem) -> float:
        return 1e-5 + problem.multiply_adds * 1e-9

    def run(self, problem: Problem, a: Array, b: Array, out: Array, bias: Array | None) -> None:
        # Summing in 64 bits is the simplest way to keep the accuracy guarantee.
        accumulator_dtype = np.result_type(problem.dtype, np.int64)
        total = np.zeros(out.shape, accumulator_dtype)
        a, b = a.astype(accumulator_dtype), b.astype(accumulator_dtype)
        groups, sample_index = problem.groups, "n" if problem.per_sample else ""

        # Index letters: n sample, g group, o output channel, c input channel, j position.
        def group_images(array: Array) -> Array:
            return array.reshape(problem.batch, groups, array.shape[1] // groups, -1)

        def group_weights(array: Array) -> Array:
            return array.reshape(groups, problem.group_outputs, problem.group_inputs)

        for tap, x_part, y_part in iter_taps(problem):
            if problem.operation == "forward":
                terms = "ngcj,goc->ngoj", group_images(a[x_part]), group_weights(b[tap])
                part = total[y_part]
            elif problem.operation == "input_grad":
                terms = "ngoj,goc->ngcj", group_images(a[y_part]), group_weights(b[tap])
                part = total[x_part]
            else:
                terms = (
                    f"ngoj,ngcj->{sample_index}goc",
                    group_images(a[y_part]),
                    group_images(b[x_part]),
                )
                part = total[tap]
            part += np.einsum(*terms).reshape(part.shape)
        out[...] = total


def iter_taps(problem: Problem) -> Iterator[tuple[tuple, tuple, tuple]]:
    """For each tap, as indices: its weights, the inputs it reads and the outputs it writes."""
    for tap in np.ndindex(problem.kernel_size):
        x_part, y_part = [], []
        for m, axis in zip(tap, problem.axes, strict=True):
            sources = np.arange(axis.output_size) * axis.stride + m * axis.dilation - axis.before
            inside = np.flatnonzero((sources >= 0) & (sources < axis.input_size))
            if not inside.size:
                break  # This tap reads padding only.
            first, last = inside[0], inside[-1]
            x_part.append(slice(sources[first], sources[last] + 1, axis.stride))
            y_part.append(slice(first, last + 1))
        else:
            yield (..., *tap), (..., *x_part), (..., *y_part)


backend = Backend("shift", (Shift(),))
