"""Performance tracking. `docs/benchmarking.md` says how to run it."""
