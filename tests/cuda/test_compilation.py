"""Every kernel, through NVIDIA's own compiler."""

import re
from dataclasses import replace
from functools import cache
from itertools import product

import ml_dtypes
import numpy as np
import pytest

import convdispatch as cd
from convdispatch_cupy import _separable
from convdispatch_cupy._kernel import Program
from convdispatch_cupy._launch import Launch
from tests.cuda import nvrtc, variants
from tests.cuda.on_device import OnDevice

TUNED = list(variants.iter_tuned_variants())


@cache
def compile_exactly(program, architecture):
    usages, ptx = nvrtc.compile_for(program.source, architecture)
    # No floating-point atomics, tensor cores, approximate division or flushing of subnormals.
    assert not re.search(
        r"\b(atom|red)\S*\.b?f\d|\b(w?mma|wgmma)\.|\bdiv\.(approx|full)|\.ftz", ptx
    )
    assert usages
    return usages


def find_programs(variant, monkeypatch):
    """The programs that a variant's call launches, which are not run."""
    programs = set()
    variant.select_tile(monkeypatch)
    monkeypatch.setattr(Launch, "__call__", lambda launch, *_: programs.add(launch.program))
    call = variant.call
    a, b, _ = call.operands()
    shape = {"conv": None, "conv_input_grad": call.x, "conv_kernel_grad": call.w}[call.function]
    OnDevice("cupy", variant.algorithm)(getattr(cd, call.function), a, b, shape, **call.options)
    return programs


@pytest.mark.parametrize("program", list(variants.iter_general_programs()), ids=variants.get_label)
def test_general_kernels_compile(program):
    compile_exactly(program, "sm_80")


@pytest.mark.parametrize("variant", TUNED, ids=lambda variant: variant.label)
def test_tuned_kernels_stay_in_registers(variant, uncached_patch):
    programs = find_programs(variant, uncached_patch)
    assert programs
    # The other algorithms are far from the register limit.
    is_near_limit = variant.algorithm in ("gemm", "depthwise", "local")
    for program, architecture in product(programs, ["sm_90", *["sm_80"] * is_near_limit]):
        for function, usage in compile_exactly(program, architecture).items():
            assert usage.spilled_bytes == usage.stack_bytes == 0, (program.file, function)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_separable_kernels_compile(dtype):
    macros = {"RANK": 2, "PADDING": "PERIODIC", "TILE_ROWS": _separable.TILE_ROWS}
    macros["MAX_TAPS"] = _separable.MAX_TAPS
    program = Program("separable.cu", np.dtype(dtype), variants.INDEX32, tuple(macros.items()))
    assert not any(usage.spilled_bytes for usage in compile_exactly(program, "sm_90").values())


@pytest.mark.parametrize("file", variants.GENERAL_DTYPES)
def test_bfloat16_compiles(file):
    program = next(each for each in variants.iter_general_programs() if each.file == file)
    compile_exactly(replace(program, dtype=np.dtype(ml_dtypes.bfloat16)), "sm_90")


def test_a_spill_would_be_detected(uncached_patch):
    programs = find_programs(TUNED[0], uncached_patch)
    (source,) = (program.source for program in programs if program.file == "gemm.cu")
    source = source.replace("__launch_bounds__(THREADS, 1)", "__launch_bounds__(THREADS, 8)")
    usages, _ = nvrtc.compile_for(source, "sm_90")
    assert usages["multiply_tiles"].spilled_bytes > 0
