"""Everything that a backend may import from the core."""

from ._core.arrays import get_accumulator_dtype
from ._core.cache import Cache, memoize
from ._core.cache_directory import get_cache_directory
from ._core.fork import fork_lock
from ._core.imports import import_atomically
from ._core.machine import count_usable_cores, get_memory_limit, get_usable_cpus, get_vector_bits
from ._core.overflow import find_max_magnitude
from ._core.overlap_save import (
    FftCosts,
    FftEngine,
    FftPass,
    OverlapSavePlan,
    PassTransforms,
    plan_overlap_save,
    run_overlap_save,
    transform_kernel,
)
from ._core.padding import get_source_indices, iter_padding_segments
from ._core.partition import Subproblem, slice_problem, split_range
from ._core.problem import (
    CONVOLUTIONS,
    OPTIONAL_OPERATIONS,
    POOLINGS,
    Array,
    Axis,
    NativeFeature,
    Operation,
    PaddingMode,
    Problem,
    Shape,
    Sharing,
    ceil_div,
)
from ._core.protocol import Algorithm, Backend, BackendError, UnsupportedProblemError
from ._core.sparse import SparseStructure, build_sparse_structure
from ._core.threads import HostThreadTeam, get_num_threads, host_thread_team
from ._core.tolerances import ACCURACY_TOLERANCES, LOCALITY_TOLERANCES

__all__ = [
    "ACCURACY_TOLERANCES",
    "CONVOLUTIONS",
    "LOCALITY_TOLERANCES",
    "OPTIONAL_OPERATIONS",
    "POOLINGS",
    "Algorithm",
    "Array",
    "Axis",
    "Backend",
    "BackendError",
    "Cache",
    "FftCosts",
    "FftEngine",
    "FftPass",
    "HostThreadTeam",
    "NativeFeature",
    "Operation",
    "OverlapSavePlan",
    "PaddingMode",
    "PassTransforms",
    "Problem",
    "Shape",
    "Sharing",
    "SparseStructure",
    "Subproblem",
    "UnsupportedProblemError",
    "build_sparse_structure",
    "ceil_div",
    "count_usable_cores",
    "find_max_magnitude",
    "fork_lock",
    "get_accumulator_dtype",
    "get_cache_directory",
    "get_memory_limit",
    "get_num_threads",
    "get_source_indices",
    "get_usable_cpus",
    "get_vector_bits",
    "host_thread_team",
    "import_atomically",
    "iter_padding_segments",
    "memoize",
    "plan_overlap_save",
    "run_overlap_save",
    "slice_problem",
    "split_range",
    "transform_kernel",
]
