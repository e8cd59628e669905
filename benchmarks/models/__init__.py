"""Whole PyTorch models: `convert` and `freeze` against eager PyTorch and other runtimes."""
