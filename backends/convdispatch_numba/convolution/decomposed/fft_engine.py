"""Transforms for overlap-save: `scipy.fft` on several threads, which it runs without the GIL.

Its own `workers=` divides lines between vector and scalar code by the thread count, which changes
bits. So large arrays are transformed axis by axis here, in chunks that depend on their shape alone.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial
from math import prod

import numpy as np

from convdispatch.backend import (
    Array,
    FftEngine,
    Shape,
    ceil_div,
    get_num_threads,
    import_atomically,
)

_CHUNK_POINTS = 2**17
_MAX_WHOLE_POINTS = 2**19

_is_in_task: ContextVar[bool] = ContextVar("convdispatch_fft_task", default=False)


class ThreadedFftEngine(FftEngine):
    def __init__(self) -> None:
        super().__init__(np)

    def map[T, R](
        self, function: Callable[[T], R], tasks: Sequence[T], max_concurrency: int | None = None
    ) -> Iterator[R]:
        """A pool lasts for one call, so that its threads inherit the floating-point mode."""
        thread_count = min(get_num_threads(), len(tasks), max_concurrency or len(tasks))
        if thread_count == 1 or _is_in_task.get():
            yield from map(function, tasks)
            return
        context = copy_context()
        context.run(_is_in_task.set, True)
        with ThreadPoolExecutor(thread_count, "convdispatch-fft") as pool:
            submitted = (pool.submit(context.copy().run, function, task) for task in tasks)
            # Few tasks are queued, so that an interrupt has few to wait for.
            pending = deque(itertools.islice(submitted, 2 * thread_count))
            while pending:
                yield pending.popleft().result()
                pending.extend(itertools.islice(submitted, 1))

    def transform(self, values: Array, points: Shape, axes: Shape) -> Array:
        fft, shape = import_atomically("scipy.fft"), list(values.shape)
        for axis, size in zip(axes, points, strict=True):
            shape[axis] = size
        if prod(shape) <= _MAX_WHOLE_POINTS or prod(shape) == points[-1]:
            return fft.rfftn(values, points, axes)  # type: ignore[no-any-return]
        shape[axes[-1]] = points[-1] // 2 + 1
        spectrum = np.zeros(shape, np.result_type(values, np.complex64))
        # Lines that hold only padding are skipped.
        filled = [slice(size) for size in values.shape]
        for axis in reversed(axes):
            filled[axis] = slice(None)
            lines = spectrum[tuple(filled)]
            if axis == axes[-1]:
                self._transform_lines(partial(fft.rfft, n=points[-1]), values, lines, axis)
            else:
                self._transform_lines(partial(fft.fft, overwrite_x=True), lines, lines, axis)
        return spectrum

    def invert(self, spectrum: Array, points: Shape, axes: Shape, counts: Shape) -> Array:
        fft = import_atomically("scipy.fft")
        for axis, count in zip(axes[:-1], counts, strict=False):
            self._transform_lines(partial(fft.ifft, overwrite_x=True), spectrum, spectrum, axis)
            spectrum = spectrum[(slice(None),) * axis + (slice(count),)]
        axis, invert_lines = axes[-1], partial(fft.irfft, n=points[-1])
        if 2 * spectrum.size <= _MAX_WHOLE_POINTS or spectrum.size == spectrum.shape[axis]:
            return invert_lines(spectrum, axis=axis)  # type: ignore[no-any-return]
        shape = (*spectrum.shape[:axis], counts[-1], *spectrum.shape[axis + 1 :])
        values = np.empty(shape, spectrum.real.dtype)
        self._transform_lines(invert_lines, spectrum, values, axis)
        return values

    def _transform_lines(
        self, function: Callable[..., Array], source: Array, target: Array, axis: int
    ) -> None:
        """Fill `target` with the leading part of `function(source, axis=axis)`."""
        split = max(set(range(source.ndim)) - {axis}, key=source.shape.__getitem__)
        size = source.shape[split]
        length = size
        if 2 * source.size > _MAX_WHOLE_POINTS:
            line_count = source.size // source.shape[axis] // size
            # At least 16 lines, for the vector lanes and for whole cache lines.
            length = max(
                size * _CHUNK_POINTS // max(source.size, target.size), ceil_div(16, line_count)
            )

        def transform_chunk(start: int) -> None:
            index = (slice(None),) * split + (slice(start, start + length),)
            result = function(source[index], axis=axis)
            if not np.may_share_memory(result, target):
                target[index] = result[(slice(None),) * axis + (slice(target.shape[axis]),)]

        for _ in self.map(transform_chunk, range(0, size, length)):
            pass
