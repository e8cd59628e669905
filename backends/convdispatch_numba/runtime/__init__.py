"""Programs of compiled kernels, and the thread pool that runs them."""
