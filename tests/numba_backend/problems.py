"""Problems and references, for tests that bypass the dispatcher and the cost model."""

from dataclasses import replace

import numpy as np

import convdispatch as cd
from convdispatch._frontend.geometry import resolve_forward_axes
from convdispatch._frontend.options import Options
from convdispatch.backend import Problem
from convdispatch_numba.convolution.executable import run_config

OPERATIONS = "forward", "input_grad", "kernel_grad"


def make_problem(operation, x_shape, out_channels, kernel, dtype, period=1, groups=1, **options):
    """`period` is each axis's, or "local". `x_shape` has its channels first."""
    batch, in_channels, *size = x_shape
    names = options.keys() & {"stride", "dilation", "padding"}
    geometry = Options(**{name: options.pop(name) for name in names}).freeze()
    axes = tuple(
        replace(axis, period=axis.output_size if period == "local" else period)
        for axis in resolve_forward_axes(size, kernel, geometry)
    )
    sharing = {1: "shared", "local": "local"}.get(period, "tiled")
    return Problem(
        operation,
        batch,
        in_channels,
        out_channels,
        axes,
        np.dtype(dtype),
        sharing,
        groups,
        **options,
    )


def compute_expected(problem, a, b, bias=None):
    """The NumPy backend's result in float64."""
    options = {
        "stride": [axis.stride for axis in problem.axes],
        "dilation": [axis.dilation for axis in problem.axes],
        "padding": [(axis.before, max(axis.after, 0)) for axis in problem.axes],
        "backend": "numpy",
    }
    for name in ("sharing", "groups", "padding_mode", "channels_last"):
        options[name] = getattr(problem, name)
    a, b = a.astype(np.float64), b.astype(np.float64)
    if problem.operation == "forward":
        result = cd.conv(a, b, **options)
    else:
        result = getattr(cd, f"conv_{problem.operation}")(a, b, problem.shapes[2], **options)
    spatial_shape = [1] * (0 if problem.channels_last else problem.rank)
    return result if bias is None else result + bias.reshape(-1, *spatial_shape)


def compute_result(config, a, b, bias=None):
    problem = config.descriptor.problem
    out = np.empty(problem.shapes[2], problem.dtype)
    run_config(config, np.ascontiguousarray(a), np.ascontiguousarray(b), out, bias)
    return out
