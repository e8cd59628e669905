"""Loads and stores: conversions from and to every storage dtype, and partial vectors."""

import ctypes
import mmap
import sys

import ml_dtypes
import numpy as np
import pytest

from convdispatch.backend import get_vector_bits
from convdispatch_numba.compilation import conversions
from convdispatch_numba.compilation.loader import link
from convdispatch_numba.kernels.jit import Kernel
from convdispatch_numba.kernels.simd import (
    Values,
    broadcast,
    get_lane_count,
    load,
    load_first,
    returns_same,
    store,
    store_first,
)
from convdispatch_numba.runtime.addresses import OUT, A
from convdispatch_numba.runtime.program import Schedule

INTEGERS = ["uint8", "int8", "uint16", "int16", "int32", "int64"]
#: The storage dtype and the compute dtype.
FORMATS = [
    *((storage, "float32") for storage in [*INTEGERS, "float16", "bfloat16", "float64"]),
    *((storage, "float64") for storage in ["uint16", "int64", "float32"]),
]
WHOLE, PARTIAL, SCALAR, BROADCAST = ACCESSES = range(4)


@Kernel
def convert(src: Values, dst: Values, count: int, access: int) -> None:
    i, lane_count = 0, get_lane_count(src)
    while i < count:
        length = min(count - i, lane_count)
        if access == WHOLE and length == lane_count:
            store(dst + i, load(src + i))
        elif access == SCALAR:
            dst[i], length = src[i], 1
        elif access == BROADCAST:
            length = 1
            store_first(dst + i, broadcast(src + i), 1)
        else:
            store_first(dst + i, load_first(src + i, length), length)
        i += length


@pytest.fixture(scope="module", autouse=True)
def _compile_in_parallel():
    pairs = [(dtype, pair) for s, dtype in FORMATS for pair in ((s, dtype), (dtype, s))]
    link([convert.specialize(dtype, (*pair, dtype, dtype)) for dtype, pair in pairs])


def run_convert(src, dst, dtype, access=WHOLE, kernel=convert):
    schedule = Schedule(np.dtype(dtype), 0, {A: src.dtype, OUT: dst.dtype})
    # The first element is skipped by the invocation, and the second by the instruction.
    program = schedule.add_program([kernel(A + 1, OUT + 1, count=len(src) - 2, access=access)])
    schedule.add_stage(schedule.make_invocations([program], a=1, out=1))
    schedule.run(src, None, dst)
    return dst[2:]


def list_values(storage):
    """Every value of a dtype of up to 16 bits, else random bit patterns."""
    dtype = np.dtype(storage)
    if dtype.itemsize <= 2:
        return np.arange(-2, 256**dtype.itemsize + 3).astype(f"u{dtype.itemsize}").view(dtype)
    return np.frombuffer(np.random.default_rng(0).bytes(1005 * dtype.itemsize), dtype)


def list_rounding_cases(storage, dtype):
    """Representable values, the midpoints between them and their neighbours, and extremes."""
    with np.errstate(all="ignore"):
        exact = np.unique(list_values(storage).astype(dtype))
        midpoints = np.append(exact[1:] / 2 + exact[:-1] / 2, np.arange(-9, 9, dtype=dtype) / 2)
        extremes = [65519.9, 65520, 2.0**31, -(2.0**31), 2.0**63, 3.4e38, np.inf, -np.inf, np.nan]
        near = [np.nextafter(midpoints, limit) for limit in (-np.inf, np.inf)]
        return np.concatenate([[0, 0], exact, midpoints, *near, extremes]).astype(dtype)


def round_to(values, storage):
    if storage not in INTEGERS:
        return values.astype(storage)
    low, high = np.iinfo(storage).min, np.iinfo(storage).max
    rounded = np.nan_to_num(np.rint(values), nan=-1e30, posinf=1e30, neginf=-1e30).tolist()
    return np.array([min(max(int(value), low), high) for value in rounded], storage)


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    if actual.dtype == ml_dtypes.bfloat16:
        actual, expected = actual.astype("f"), expected.astype("f")
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[actual == 0].all()


@pytest.mark.parametrize(("storage", "dtype"), FORMATS)
def test_loads_convert_as_numpy_does(storage, dtype):
    src = list_values(storage)
    with np.errstate(all="ignore"):
        for access in ACCESSES:
            actual = run_convert(src, np.zeros(len(src), dtype), dtype, access)
            assert_same(actual, src[2:].astype(dtype))


@pytest.mark.parametrize(("storage", "dtype"), FORMATS)
def test_stores_round_half_to_even_and_saturate(storage, dtype):
    src = list_rounding_cases(storage, dtype)
    with np.errstate(all="ignore"):
        expected = round_to(src[2:], storage)
        for access in ACCESSES:
            assert_same(run_convert(src, np.zeros(len(src), storage), dtype, access), expected)


def test_float16_converts_without_hardware_support():
    @returns_same
    def round_to_float16(builder, vector):
        return conversions.decode_float16(builder, conversions.encode_float16(builder, vector))

    @Kernel
    def round_trip(src: Values, dst: Values, count: int, access: int) -> None:
        for i in range(0, count, get_lane_count(src)):
            store_first(dst + i, round_to_float16(load_first(src + i, count - i)), count - i)

    src = list_rounding_cases("float16", "float32")
    with np.errstate(all="ignore"):
        actual = run_convert(src, np.zeros_like(src), "float32", kernel=round_trip)
        assert_same(actual, src[2:].astype("float16").astype("float32"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("storage", ["uint8", "float16", "float64"])
def test_partial_vectors_end_at_a_guard_page(storage):
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    guard_page = ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(guard_page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    for count in range(3, 4 + get_vector_bits() // 32):
        edge, values = pages[: mmap.PAGESIZE].view(storage)[-count:], np.arange(count, dtype="f")
        run_convert(values, edge, "float32", PARTIAL)
        assert (run_convert(edge, np.zeros_like(values), "float32", PARTIAL) == values[2:]).all()


def test_neon_code_has_no_masks_and_no_library_calls(python):
    program = """
        import re
        import llvmlite.binding as llvm
        from convdispatch_numba.compilation import target

        arm = target.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "")
        target.get_target = lambda: arm

        from convdispatch_numba.compilation.codegen import optimize_kernel
        from convdispatch_numba.kernels.jit import Kernel
        from convdispatch_numba.kernels.simd import Values, ir, load_first, store_first
        from convdispatch_numba.kernels.system import pause

        @Kernel
        def add(half: Values, single: Values, byte: Values, count: int) -> None:
            store_first(byte, load_first(half, count) + load_first(single, count), count)

        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        source = add.specialize("float32", ("float16", "float32", "uint8", "")).source
        module = optimize_kernel(source, "add", machine := arm.create_machine())
        # Numba also generates code for the host, so ARM's pause instruction must bypass it.
        spin = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "spin")
        pause(builder := ir.IRBuilder(spin.append_basic_block()))
        builder.ret_void()
        module.link_in(llvm.parse_assembly(str(spin.module)))
        module.triple, module.data_layout = arm.triple, str(machine.target_data)
        has_masks = "llvm.masked" in str(module)
        opcodes = set(re.findall(r"^\\t(\\w+)", machine.emit_assembly(module), re.MULTILINE))
        print(has_masks, sorted(opcodes & {"bl", "blr", "fcvtl", "isb"}))
    """
    assert python(program, CONVDISPATCH_VECTOR_BITS=128, NUMBA_OPT=0) == "False ['fcvtl', 'isb']"
