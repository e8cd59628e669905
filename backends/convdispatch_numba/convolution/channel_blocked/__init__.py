"""Convolution with channels or groups in the vector lanes."""
