"""Finding backends, and selecting the algorithm for a `Problem`."""
