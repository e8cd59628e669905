"""A conformance target that passes CuPy arrays."""

from contextlib import contextmanager, nullcontext

import cupy
import numpy as np

import convdispatch as cd
from convdispatch import conformance

LAST_DEVICE = cupy.cuda.Device(cupy.cuda.runtime.getDeviceCount() - 1)


def upload(value):
    if isinstance(value, cd.PreparedKernel):
        return cd.prepare(upload(value.array))
    return cupy.asarray(value) if isinstance(value, np.ndarray | list) else value


@contextmanager
def watch_device(device, may_wait):
    """Make a new stream current on `device`, but leave device 0 the current one.

    The stand-in checks that all work goes to that device and stream, and that nothing waits.
    """
    journal = getattr(cupy.cuda, "journal", lambda: nullcontext([]))
    with device, cupy.cuda.Stream(non_blocking=True) as stream:
        with cupy.cuda.Device(0), journal() as entries:
            yield
        stream.synchronize()
    assert {(entry.device, entry.stream) for entry in entries} <= {(device.id, stream.ptr)}
    assert may_wait or not [entry for entry in entries if entry.kind == "wait"]


class OnDevice(conformance.Target):
    """Passes CuPy arrays, so that the core converts, pads and slices them on the device."""

    def __call__(self, function, *arguments, out=None, **options):
        with LAST_DEVICE as device:
            arguments, target = [upload(value) for value in arguments], upload(out)
            if "indices" in options:
                options["indices"] = upload(options["indices"])
            device.synchronize()
        kinds = {value.dtype.kind for value in arguments if hasattr(value, "dtype")}
        with watch_device(device, may_wait=kinds.isdisjoint("fc")):
            result = super().__call__(function, *arguments, out=target, **options)
        if options.get("return_indices"):
            assert all(array.device == device for array in result)
            return tuple(array.get() for array in result)
        assert isinstance(result, cupy.ndarray) and result.device == device
        if out is None:
            return result.get()
        assert result is target
        out[...] = result.get()
        return out
