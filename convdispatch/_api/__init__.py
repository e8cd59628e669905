"""The public functions: signatures, docstrings and the hand-over to array adapters."""
