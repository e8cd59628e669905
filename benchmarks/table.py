"""The one table of workloads, read by asv, pytest-benchmark and the scoreboard."""

from __future__ import annotations

from .pooling import BiasGradient, IndexedPooling, Pooling
from .workload import Convolution, Workload

#: Each family's target for the geometric mean of the fastest peer's time over ours.
TARGETS = {
    "dense": 2.8,
    "large-kernel": 5.0,
    "grouped": 2.0,
    "few-channels": 4.0,
    "pointwise-strided": 1.3,
    "local": 6.0,
    "tiled": 3.0,
    "pooling": 1.0,
    "pooling-indices": 1.0,
    "bias": 1.0,
}
OVERALL_TARGET = 3.0
ROW_FLOOR = 0.9

# Family, batch, input channels, output channels, input size, kernel size.
WORKLOADS: list[Workload] = [
    Convolution("dense", 8, 64, 64, (56, 56), 3),
    Convolution("dense", 8, 256, 256, (14, 14), 3),
    Convolution("dense", 8, 512, 512, (7, 7), 3),
    Convolution("dense", 1, 32, 32, (32, 32, 32), 3),
    Convolution("dense", 8, 64, 64, (28, 28), 3, dtype="float64"),
    Convolution("dense", 1, 51, 77, (67, 93), 3, tier="odd"),
    Convolution("dense", 2, 16, 16, (14, 14), 3, tier="small"),
    Convolution("large-kernel", 8, 48, 128, (27, 27), 5),
    Convolution("large-kernel", 4, 16, 16, (8000,), 129),
    Convolution("large-kernel", 4, 32, 48, (40, 40), 7),
    Convolution("large-kernel", 1, 13, 21, (75, 101), 11, tier="odd"),
    Convolution("large-kernel", 1, 4, 4, (500,), 33, tier="small"),
    Convolution("grouped", 8, 144, 144, (56, 56), 3, groups=144),
    Convolution("grouped", 8, 96, 96, (56, 56), 7, groups=96),
    Convolution("grouped", 2, 64, 64, (56, 56), 31, groups=64),
    Convolution("grouped", 8, 128, 128, (56, 56), 3, groups=32),
    Convolution("grouped", 8, 96, 96, (112, 112), 3, stride=2, groups=96),
    Convolution("grouped", 8, 672, 672, (14, 14), 5, groups=672),
    Convolution("grouped", 8, 208, 208, (14, 14), 3, groups=26),
    Convolution("grouped", 3, 75, 75, (45, 61), 5, stride=2, groups=75, tier="odd"),
    Convolution("grouped", 1, 70, 42, (53, 67), 3, groups=7, tier="odd"),
    Convolution("grouped", 1, 32, 32, (14, 14), 3, groups=32, tier="small"),
    Convolution("few-channels", 8, 3, 64, (224, 224), 7, stride=2),
    Convolution("few-channels", 8, 3, 32, (224, 224), 3, stride=2),
    Convolution("few-channels", 64, 1, 6, (28, 28), 5),
    Convolution("few-channels", 1, 1, 1, (767, 1021), 5, tier="odd"),
    Convolution("few-channels", 1, 35, 3, (127, 171), 3, tier="odd"),
    Convolution("few-channels", 1, 3, 8, (32, 32), 3, tier="small"),
    Convolution("pointwise-strided", 8, 256, 64, (56, 56), 1),
    Convolution("pointwise-strided", 8, 96, 576, (14, 14), 1),
    Convolution("pointwise-strided", 8, 128, 128, (56, 56), 3, stride=2),
    Convolution("pointwise-strided", 4, 384, 384, (1500,), 3),
    Convolution("pointwise-strided", 1, 150, 221, (47, 59), 1, tier="odd"),
    Convolution("pointwise-strided", 3, 45, 91, (57, 43), 3, stride=2, tier="odd"),
    Convolution("pointwise-strided", 1, 32, 16, (14, 14), 1, tier="small"),
    Convolution("local", 32, 16, 16, (32, 32), 3, sharing="local"),
    Convolution("local", 8, 16, 16, (63, 63), 9, sharing="local"),
    Convolution("local", 4, 12, 12, (40, 40), 5, sharing="local"),
    Convolution("local", 1, 7, 11, (45, 53), 5, sharing="local", tier="odd"),
    Convolution("local", 4, 4, 4, (12, 12), 3, sharing="local", tier="small"),
    Convolution("tiled", 8, 64, 64, (56, 56), 3, sharing="tiled", tiles=2),
    Convolution("tiled", 1, 37, 45, (59, 71), 3, sharing="tiled", tiles=3, tier="odd"),
    Convolution("tiled", 2, 8, 8, (14, 14), 3, sharing="tiled", tiles=2, tier="small"),
    # Family, batch, channels, input size, window, stride, padding.
    Pooling("pooling", 8, 64, (112, 112), 3, 2, 1),
    Pooling("pooling", 8, 256, (56, 56), 2, 2),
    Pooling("pooling", 8, 192, (28, 28), 3, 1, 1),
    Pooling("pooling", 2, 32, (32, 32, 32), 2, 2),
    Pooling("pooling", 1, 37, (131, 173), 5, 3, 2, tier="odd"),
    Pooling("pooling", 4, 75, (3001,), 4, 4, tier="odd"),
    Pooling("pooling", 32, 510, (7, 7), 7, 7, tier="odd"),
    Pooling("pooling", 2, 16, (28, 28), 2, 2, tier="small"),
]

#: Rows that are measured on the CPU only.
CPU_WORKLOADS: list[Workload] = [
    IndexedPooling("pooling-indices", 8, 64, (112, 112), 3, 2, 1),
    IndexedPooling("pooling-indices", 8, 256, (56, 56), 2, 2),
    BiasGradient("bias", 8, 64, (112, 112)),
    BiasGradient("bias", 32, 512, (7, 7)),
]


def get_one_per_family(tier: str) -> list[Workload]:
    """Each family's first workload of `tier`."""
    by_family: dict[str, Workload] = {}
    for workload in WORKLOADS:
        if workload.tier == tier:
            by_family.setdefault(workload.family, workload)
    return list(by_family.values())


BY_NAME = {workload.name: workload for workload in WORKLOADS + CPU_WORKLOADS}
#: The families that the overall target covers.
CONVOLUTION_FAMILIES = {each.family for each in WORKLOADS if isinstance(each, Convolution)}
