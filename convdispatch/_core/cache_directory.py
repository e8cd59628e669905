"""Where compiled kernels are kept between processes."""

import os
from pathlib import Path


def get_cache_directory() -> Path:
    """The directory that the environment names, else the platform's per-user cache directory."""
    if directory := os.environ.get("CONVDISPATCH_CACHE_DIR"):
        return Path(directory)
    if directory := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(directory, "convdispatch")
    from platformdirs import user_cache_path

    return user_cache_path("convdispatch", appauthor=False)
