"""Other libraries. Each module's `iter_peers` dispatches on the type of the workload."""
