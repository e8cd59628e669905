"""Time filters: against OpenCV and SciPy, on large and special jobs, and over all kernel sizes."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial, reduce
from typing import Any

import cv2
import numpy as np
from scipy import fft, ndimage, signal

import convdispatch as cd
from convdispatch.backend import LOCALITY_TOLERANCES
from convdispatch.cli.timing import time_interleaved

from .reporting import describe_cpu, format_milliseconds, format_table
from .scoreboard import command
from .scoreboard.measurement import Benchmark, Peer
from .workload import Arrays, Shape, Workload

type NamedCall = tuple[str, Callable[[], Any]]

PROGRAM = "python -m benchmarks.filters"
#: SciPy's direct sums are left out above this many taps, where its FFTs are far ahead.
MAX_DIRECT_TAPS = {1: 1000, 2: 49, 3: 27}
#: For each of our padding modes: NumPy's, `scipy.ndimage`'s and OpenCV's.
MODES = {
    "zeros": ("constant", "constant", cv2.BORDER_CONSTANT),
    "reflect": ("reflect", "mirror", cv2.BORDER_REFLECT_101),
    "circular": ("wrap", "wrap", None),
}
OPENCV_DEPTHS = {"uint8": cv2.CV_8U, "uint16": cv2.CV_16U, "int16": cv2.CV_16S}
OPENCV_DEPTHS |= {"float32": cv2.CV_32F, "float64": cv2.CV_64F}


@dataclass(frozen=True)
class Filter(Workload):
    """`correlate` with "same" padding. `batch` counts colour channels; `dtype` is the result's.

    Attributes:
        kernel: "random", "gaussian", "box" or "sobel".
        data: "noise", or noise with "stars", "nans" or "pauses".
    """

    operations = ("correlate",)

    size: Shape
    taps: int
    kernel: str = "random"
    _: KW_ONLY
    image_dtype: str | None = None
    data: str = "noise"
    mode: str = "zeros"
    stride: int = 1

    @property
    def name(self) -> str:
        parts = {
            "x".join(map(str, self.shapes["image"])): True,
            f"{self.kernel}{self.taps}": True,
            f"s{self.stride}": self.stride > 1,
            f"{self.image_dtype}-to": self.image_dtype,
            self.dtype: True,
            self.data: self.data != "noise",
            self.mode: self.mode != "zeros",
        }
        return "-".join(part for part, applies in parts.items() if applies)

    @property
    def shapes(self) -> dict[str, Shape]:
        image = (*self.size, self.batch) if self.batch > 1 else self.size
        return {"image": image, "kernel": (self.taps,) * len(self.size)}

    @property
    def factors(self) -> list[np.ndarray]:
        """The 1-d kernels of a separable one."""
        if self.kernel == "sobel":
            return [np.array([1, 2, 1]), np.array([-1, 0, 1])]
        line = np.exp(-0.5 * np.linspace(-3, 3, self.taps) ** 2 * (self.kernel == "gaussian"))
        return [] if self.kernel == "random" else [line / line.sum()] * len(self.size)

    def make_arrays(self) -> Arrays:
        rng, shapes = np.random.default_rng(0), self.shapes
        dtype = np.dtype(self.image_dtype or self.dtype)
        if dtype.kind == "u":
            image = rng.integers(0, np.iinfo(dtype).max, shapes["image"], dtype, endpoint=True)
        else:
            image = rng.standard_normal(shapes["image"], dtype)
        flat, indices = image.reshape(-1), rng.integers(image.size, size=100)
        if self.data == "stars":
            flat += 100
            flat[indices] = np.geomspace(1e3, 1e8, len(indices))
        elif self.data == "nans":
            flat[indices] = np.nan
        elif self.data == "pauses":
            for i, part in enumerate(np.array_split(flat, 10)):
                part *= (1, 0, 1, 1e-4)[i % 4]
        if self.factors:
            kernel = reduce(np.multiply.outer, self.factors)
        else:
            kernel = rng.standard_normal(shapes["kernel"]) / self.taps ** (len(self.size) / 2)
        if kernel.dtype.kind == "f":
            kernel = kernel.astype(np.float64 if dtype == np.float64 else np.float32)
        return {"image": image, "kernel": kernel}

    def make_call(self, operation: str, arrays: Arrays, **options: Any) -> partial[Any]:
        options = {"padding_mode": self.mode, "stride": self.stride, **options}
        if self.batch > 1:
            options["channel_axis"] = -1
        if np.dtype(self.dtype).kind in "iu" and self.dtype != "int64":
            options["dtype"] = self.dtype
        return partial(cd.correlate, arrays["image"], arrays["kernel"], **options)

    def compute_exact(self, operation: str, arrays: Arrays, backend: str = "numpy") -> Any:
        """SciPy's FFT in float64, with NaN wherever a window holds one."""
        image, kernel = (arrays[name].astype(np.float64) for name in ("image", "kernel"))
        exact = self.correlate_by(signal.fftconvolve, np.nan_to_num(image), kernel)
        if self.data == "nans":
            counts = self.correlate_by(signal.fftconvolve, np.isnan(image), np.ones_like(kernel))
            exact[counts > 0.5] = np.nan
        if np.dtype(self.dtype).kind == "f":
            return exact
        # A sum within the locality bound of a tie may round either way.
        limits, result = np.iinfo(self.dtype), self.make_call(operation, arrays)()
        exact = exact.clip(limits.min, limits.max)
        bound = LOCALITY_TOLERANCES[np.dtype("f")] * abs(kernel).sum() * image.max()
        is_rounding = abs(result - exact) < 0.5 + (bound if self.kernel != "sobel" else 0)
        return np.where(is_rounding, result, np.rint(exact))

    def correlate_by(self, convolve: Callable[..., Any], image: Any, kernel: Any) -> Any:
        """The filter by one of `scipy.signal`'s FFT convolutions, on as many threads as ours."""
        rank = len(self.size)
        if self.mode == "circular":
            spectrum = (
                fft.rfftn(image, workers=-1) * fft.rfftn(kernel, self.size, workers=-1).conj()
            )
            shifts = [(self.taps - 1) // 2] * rank
            return np.roll(fft.irfftn(spectrum, self.size, workers=-1), shifts, range(rank))
        kernel, mode = np.flip(kernel)[(..., *[None] * (self.batch > 1))], "same"
        if self.mode != "zeros" or self.taps % 2 == 0 or self.stride > 1:
            total = self.taps - self.stride
            widths = [(total // 2, total - total // 2)] * rank + [(0, 0)] * (self.batch > 1)
            image, mode = np.pad(image, widths, MODES[self.mode][0]), "valid"
        with fft.set_workers(cd.get_num_threads()):
            return convolve(image, kernel, mode, range(rank))[(slice(0, None, self.stride),) * rank]

    def iter_peers(self, image: np.ndarray, kernel: np.ndarray) -> Iterator[NamedCall]:
        rank, (_, mode, border) = len(self.size), MODES[self.mode]
        axes, is_float = tuple(range(rank)), image.dtype.kind == "f"
        is_plain = self.stride == 1 and self.taps % 2 == 1 and border is not None
        if is_plain and rank <= 2:
            yield from self._iter_opencv_peers(image, kernel, border)
        if is_plain and self.factors and is_float:

            def correlate_axes() -> Any:
                result = image
                for axis, factor in enumerate(self.factors):
                    result = ndimage.correlate1d(result, factor, axis, mode=mode)
                return result

            yield "ndimage.correlate1d", correlate_axes
        elif is_plain and kernel.size <= MAX_DIRECT_TAPS[rank] and is_float:
            yield (
                "ndimage.correlate",
                partial(ndimage.correlate, image, kernel, mode=mode, axes=axes),
            )
            if rank == 1 and self.mode == "zeros":
                yield "signal.correlate", partial(signal.correlate, image, kernel, "same", "direct")
        if (
            kernel.size > MAX_DIRECT_TAPS[rank] / 20
            and self.taps > 3
            and np.dtype(self.dtype).kind == "f"
        ):
            if self.mode == "circular":
                yield "scipy.fft", partial(self.correlate_by, None, image, kernel)
            else:
                for convolve in signal.fftconvolve, signal.oaconvolve:
                    yield convolve.__name__, partial(self.correlate_by, convolve, image, kernel)

    def _iter_opencv_peers(self, image: Any, kernel: Any, border: int) -> Iterator[NamedCall]:
        """OpenCV has no int64, so it writes int16 where we write that."""
        depth, size = OPENCV_DEPTHS.get(self.dtype, cv2.CV_16S), (self.taps, self.taps)
        image, kernel = (
            np.atleast_2d(image),
            np.atleast_2d(kernel).astype(np.result_type(kernel, "f")),
        )
        if self.kernel == "sobel":
            yield "cv2.Sobel", partial(cv2.Sobel, image, depth, 1, 0, borderType=border)
        elif self.kernel == "box":
            yield "cv2.boxFilter", partial(cv2.boxFilter, image, depth, size, borderType=border)
        elif self.factors and image.dtype == self.dtype:
            sigma = (self.taps - 1) / 6
            yield (
                "cv2.GaussianBlur",
                partial(cv2.GaussianBlur, image, size, sigma, borderType=border),
            )
        if self.factors:
            factors = (factor.astype(kernel.dtype) for factor in self.factors[::-1])
            yield (
                "cv2.sepFilter2D",
                partial(cv2.sepFilter2D, image, depth, *factors, borderType=border),
            )
        yield "cv2.filter2D", partial(cv2.filter2D, image, depth, kernel, borderType=border)


@dataclass(frozen=True)
class FilterBank(Workload):
    """`conv` from `batch` signals to as many, with no padding."""

    operations = ("forward",)

    length: int
    taps: int

    @property
    def name(self) -> str:
        return f"{self.batch}to{self.batch}-{self.length}-k{self.taps}"

    @property
    def shapes(self) -> dict[str, Shape]:
        return {"image": (self.batch, self.length), "kernel": (self.batch, self.batch, self.taps)}

    def make_call(self, operation: str, arrays: Arrays, **options: Any) -> partial[Any]:
        return partial(cd.conv, arrays["image"], arrays["kernel"], **options)

    def compute_exact(self, operation: str, arrays: Arrays, backend: str = "numpy") -> Any:
        return _filter_by_spectra(*(arrays[name].astype(float) for name in ("image", "kernel")))

    def iter_peers(self, image: np.ndarray, kernel: np.ndarray) -> Iterator[NamedCall]:
        yield "scipy.fft", partial(_filter_by_spectra, image, kernel)


def _filter_by_spectra(signals: np.ndarray, kernels: np.ndarray) -> np.ndarray:
    """One transform of each signal and kernel: several times faster than `oaconvolve` per pair."""
    length = signals.shape[1]
    transform = partial(fft.rfft, n=fft.next_fast_len(length, True), workers=cd.get_num_threads())
    spectra = transform(signals)
    sums = [np.einsum("cf,cf->f", spectra, transform(row).conj()) for row in kernels]
    return fft.irfft(sums, transform.keywords["n"])[:, : length - kernels.shape[2] + 1]


@dataclass(frozen=True)
class InterpolatedFilter(Workload):
    """`correlate` with a grid of kernels, at the centres of equal cells of the image."""

    operations = ("correlate",)

    size: Shape
    taps: int
    grid: Shape

    @property
    def name(self) -> str:
        size, grid = ("x".join(map(str, shape)) for shape in (self.size, self.grid))
        return f"{size}-random{self.taps}-grid{grid}-{self.dtype}"

    @property
    def shapes(self) -> dict[str, Shape]:
        return {"image": self.size, "kernel": (self.taps, self.taps, *self.grid)}

    @property
    def nodes(self) -> list[Shape]:
        along = zip(self.size, self.grid, strict=True)
        return [tuple(n // count * i + n // count // 2 for i in range(count)) for n, count in along]

    def make_call(self, operation: str, arrays: Arrays, **options: Any) -> partial[Any]:
        options = {"sharing": "interpolated", "nodes": self.nodes, **options}
        return partial(cd.correlate, arrays["image"], arrays["kernel"], **options)

    def iter_peers(self, image: np.ndarray, kernel: np.ndarray) -> Iterator[NamedCall]:
        from pylops.signalprocessing import NonStationaryConvolve2D

        kernels = np.ascontiguousarray(kernel.transpose(2, 3, 0, 1))
        operator = NonStationaryConvolve2D(
            self.size, kernels, *self.nodes, "numba", dtype=self.dtype
        )
        yield "pylops", partial(operator.H.dot, image)


@dataclass(frozen=True)
class NanOmittingFilter(Filter):
    """`nan_policy="omit"`, against astropy's interpolation."""

    @property
    def name(self) -> str:
        return f"{super().name}-omit"

    def make_call(self, operation: str, arrays: Arrays, **options: Any) -> partial[Any]:
        return super().make_call(operation, arrays, nan_policy="omit", **options)

    def compute_exact(self, operation: str, arrays: Arrays, backend: str = "numpy") -> Any:
        correlate = partial(self.correlate_by, signal.fftconvolve, kernel=arrays["kernel"])
        image, total = arrays["image"], arrays["kernel"].sum()
        return correlate(np.nan_to_num(image)) * total / (total - correlate(np.isnan(image) * 1.0))

    def iter_peers(self, image: np.ndarray, kernel: np.ndarray) -> Iterator[NamedCall]:
        from astropy import convolution

        yield "astropy convolve", partial(convolution.convolve, image, kernel)
        yield "astropy convolve_fft", partial(convolution.convolve_fft, image, kernel)


def iter_peers(workload: Any, operation: str, arrays: Arrays) -> Iterator[Peer]:
    """A peer's FFT spreads NaN everywhere, so on such data it is timed but not checked."""
    cv2.setNumThreads(cd.get_num_threads())
    is_checked = type(workload) is not Filter or workload.data != "nans"
    for name, call in workload.iter_peers(arrays["image"], arrays["kernel"]):
        yield Peer(name, call, np.squeeze if is_checked else None)


SIGNAL, FRAME, VIDEO, VOLUME = (2_000_000,), (2048, 2048), (1080, 1920), (160, 160, 160)
MIRRORED = {"mode": "reflect"}
WORKLOADS = (
    *(Filter("signal", 1, SIGNAL, taps) for taps in (3, 31, 255, 4095, 65_535)),
    Filter("signal", 1, SIGNAL, 101, dtype="float64"),
    Filter("signal", 1, (48_000,), 511, dtype="float64"),
    *(Filter("image", 1, FRAME, taps, **MIRRORED) for taps in (3, 7, 15, 31)),
    *(Filter("image", 1, FRAME, taps) for taps in (101, 511)),
    Filter("image", 1, (1023, 1023), 1023),
    *(Filter("image", 1, (480, 640), taps, **MIRRORED) for taps in (5, 21)),
    *(Filter("image", 1, (1500, 1500), taps, dtype="float64") for taps in (5, 41)),
    Filter("image", 3, VIDEO, 9, **MIRRORED),
    *(Filter("separable", 1, FRAME, taps, "gaussian", **MIRRORED) for taps in (5, 15, 61)),
    Filter("separable", 1, (1500, 1500), 21, "gaussian", dtype="float64", **MIRRORED),
    Filter("separable", 3, VIDEO, 11, "gaussian", **MIRRORED),
    Filter("separable", 1, FRAME, 25, "box", **MIRRORED),
    Filter("integer", 1, VIDEO, 3, "sobel", image_dtype="uint8", dtype="int16", **MIRRORED),
    Filter("integer", 1, VIDEO, 3, "sobel", image_dtype="uint8", dtype="int64", **MIRRORED),
    *(Filter("integer", 3, VIDEO, taps, "gaussian", dtype="uint8", **MIRRORED) for taps in (5, 19)),
    Filter("integer", 3, VIDEO, 5, dtype="uint8", **MIRRORED),
    Filter("integer", 1, FRAME, 7, image_dtype="uint8", **MIRRORED),
    Filter("integer", 1, FRAME, 9, "gaussian", dtype="uint16", **MIRRORED),
    Filter("integer", 1, FRAME, 45, image_dtype="uint16"),
    *(Filter("volume", 1, VOLUME, taps) for taps in (3, 9, 31)),
    Filter("volume", 1, VOLUME, 13, "gaussian", **MIRRORED),
    *(Filter("outliers", 1, FRAME, 65, data=data) for data in ("stars", "nans")),
    Filter("outliers", 1, FRAME, 21, data="nans"),
    Filter("outliers", 1, (1500, 1500), 41, dtype="float64", data="stars"),
    *(Filter("outliers", 1, SIGNAL, 4095, data=data) for data in ("pauses", "nans")),
)
BENCHMARK = Benchmark(
    "filters",
    describe_cpu,
    ("opencv-python-headless",),
    iter_peers,
    targets=dict.fromkeys(["all", *(workload.family for workload in WORKLOADS)], 2.0),
    workloads=WORKLOADS,
    keeps_inexact_peers=True,
)
LARGE_JOBS = replace(
    BENCHMARK,
    name="large-filters",
    packages=("pylops", "astropy"),
    targets={"large": 0.5, "interpolated": 30.0, "omit": 2.0},
    workloads=(
        Filter("large", 1, (4096, 4096), 4096, mode="circular"),
        Filter("large", 1, (3_000_000,), 1_000_000),
        FilterBank("large", 64, 48_000, 2048),
        Filter("large", 1, (2_880_000,), 48_000, stride=2),
        InterpolatedFilter("interpolated", 1, (700, 800), 21, (5, 4), dtype="float64"),
        InterpolatedFilter("interpolated", 1, (512, 512), 15, (4, 4)),
        NanOmittingFilter("omit", 1, (1024, 1024), 15, "gaussian", dtype="float64", data="nans"),
    ),
)


def sweep_kernel_sizes(size: Shape, kernel: str) -> str:
    """Our time for kernels from 3 taps to the image's size, in steps of about 1.5 in weights."""
    rank, rows, previous = len(size), [], None
    count = round(rank * np.log(size[0] / 3) / np.log(1.5)) + 1
    for taps in sorted({round(n) for n in np.geomspace(3, size[0], count)}):
        workload = Filter("sweep", 1, size, taps, kernel)
        call = workload.make_call("correlate", workload.make_arrays())
        call()
        (seconds,) = time_interleaved({"ours": call}, rounds=2).values()
        rows.append([workload.name, format_milliseconds(seconds), seconds / (previous or seconds)])
        previous = seconds
    table = format_table(
        ["filter", "ms", "over the last"], ([*r[:2], f"{r[2]:.2f}x"] for r in rows)
    )
    return f"{table}\n\nThe largest step is {max(row[2] for row in rows):.2f}x.\n"


SWEEPS = (
    ((2**20,), "random"),
    ((1024, 1024), "random"),
    ((1024, 1024), "gaussian"),
    ((96,) * 3, "random"),
)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog=PROGRAM, description=__doc__, add_help=False)
    parser.add_argument("part", choices=["table", "large", "sweep"])
    args, options = parser.parse_known_args(argv or ["table"])
    if args.part != "sweep":
        benchmark = BENCHMARK if args.part == "table" else LARGE_JOBS
        return command.main(benchmark, f"{PROGRAM} {args.part}", options)
    for size, kernel in SWEEPS:
        print(sweep_kernel_sizes(size, kernel))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
