"""Ahead-of-time compilation of kernels: Python function to object code to function pointer.

`loader` looks a kernel up in `disk_cache` by its `fingerprint`, and on a miss has `process_pool`
run `codegen` in a child process. Only `codegen` and `numba_types` import Numba, so the user's
process needs llvmlite alone, and is independent of Numba's configuration, locks and import time.
"""
