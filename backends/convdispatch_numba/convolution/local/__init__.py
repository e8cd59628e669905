"""Locally connected layers, with positions or with samples in the vector lanes."""
