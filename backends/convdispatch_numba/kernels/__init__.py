"""The kernels that programs call: Python source, compiled by Numba in a child process."""
