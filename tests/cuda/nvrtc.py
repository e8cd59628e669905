"""NVIDIA's own compiler, which needs no driver, and what it reports."""

import re
from typing import NamedTuple

from cuda.bindings import nvrtc

from convdispatch_cupy._kernel import NVRTC_OPTIONS


class Usage(NamedTuple):
    registers: int
    stack_bytes: int
    spilled_bytes: int


def _check_status(status, *results):
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, status
    return results[0] if results else None


def compile_for(source, architecture):
    """Each function's use of resources, and the PTX. The options are those of the backend."""
    options = [*NVRTC_OPTIONS, f"-arch={architecture}"]
    # The compiler's own cache would answer without the report.
    options += ["--ptxas-options=-v", "--no-cache"]
    program = _check_status(*nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = b" " * _check_status(*nvrtc.nvrtcGetProgramLogSize(program))
        _check_status(*nvrtc.nvrtcGetProgramLog(program, log))
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS and b"warning" not in log, log.decode()
        ptx = b" " * _check_status(*nvrtc.nvrtcGetPTXSize(program))
        _check_status(*nvrtc.nvrtcGetPTX(program, ptx))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    reports = re.findall(
        r"Function properties for (\w+)\s.*?(\d+) bytes stack frame, (\d+) bytes spill stores"
        r".*?Used (\d+) registers",
        log.decode(),
        re.DOTALL,
    )
    usages = {
        name: Usage(int(used), int(stack), int(spill)) for name, stack, spill, used in reports
    }
    return usages, ptx.decode()
