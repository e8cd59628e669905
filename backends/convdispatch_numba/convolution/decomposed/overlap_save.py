"""The core's overlap-save, on this machine's threads."""

from __future__ import annotations

from typing import Any

from convdispatch.backend import Array, run_overlap_save, transform_kernel

from ...planning.overlap_save import OverlapSaveConfig
from ..executable import Executable
from .fft_engine import ThreadedFftEngine
from .tile_fft import TileFftEngine


class OverlapSaveExecutable(Executable):
    def __init__(self, config: OverlapSaveConfig, is_packed: bool) -> None:
        super().__init__(config, is_packed)
        self._plan = config.plan
        self._engine = TileFftEngine() if config.uses_tile_fft else ThreadedFftEngine()

    def pack(self, w: Array) -> Any:
        return transform_kernel(self._plan, self._engine, w)

    def run(self, a: Array, b: Any, out: Array, bias: Array | None) -> bool:
        run_overlap_save(self._plan, self._engine, a, b, out, bias)
        return True
