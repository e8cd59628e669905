"""The search for a problem's cheapest configuration. It imports no Numba."""
