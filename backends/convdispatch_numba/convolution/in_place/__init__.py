"""Convolutions that access the images in place, as packing them would dominate their time."""
