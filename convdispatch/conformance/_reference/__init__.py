"""The oracle's implementation. It imports nothing from the library that it checks."""
