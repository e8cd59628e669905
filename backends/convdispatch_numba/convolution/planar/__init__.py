"""Convolution with positions in the vector lanes."""
