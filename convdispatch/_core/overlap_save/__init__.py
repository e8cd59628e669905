"""Convolution with shared kernels by overlap-save FFT, for NumPy and CuPy arrays.

`plan_overlap_save` chooses the transform sizes from a `Problem`, and `run_overlap_save` runs the
plan on the transforms and threads of an `FftEngine`. Locality holds for any values.
"""

from .engine import FftEngine, PassTransforms
from .execution import run_overlap_save, transform_kernel
from .planning import FftCosts, FftPass, OverlapSavePlan, plan_overlap_save

__all__ = [
    "FftCosts",
    "FftEngine",
    "FftPass",
    "OverlapSavePlan",
    "PassTransforms",
    "plan_overlap_save",
    "run_overlap_save",
    "transform_kernel",
]
