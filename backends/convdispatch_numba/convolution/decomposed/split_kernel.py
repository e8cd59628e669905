"""A kernel whose offset tables would not fit in scratch, as a sum of kernel partitions.

A partition is the same layer with fewer taps, and its padding shifted to where those start.
"""

from __future__ import annotations

import numpy as np

from convdispatch.backend import Array

from ...planning.decomposed import SplitKernelConfig
from ..executable import Executable, run_config


class SplitKernelExecutable(Executable):
    def __init__(self, config: SplitKernelConfig, is_packed: bool) -> None:
        super().__init__(config, is_packed)
        leading = (slice(None),) * (2 + config.axis_index)
        self._partitions = [
            ((*leading, slice(taps.start, taps.stop)), each)
            for taps, each in config.partitions.items()
        ]

    def run(self, a: Array, b: Array, out: Array, bias: Array | None) -> bool:
        if self.descriptor.is_kernel_grad:
            for index, config in self._partitions:
                part = np.empty(out[index].shape, out.dtype)
                run_config(config, a, b, part, None, is_cached=False)
                out[index] = part
            return True
        total = np.zeros(out.shape)
        for index, config in self._partitions:
            run_config(config, a, np.ascontiguousarray(b[index]), out, bias, is_cached=False)
            total += out
            bias = None
        out[...] = total
        return True
