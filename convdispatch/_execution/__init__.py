"""Lowering a `Problem` to what an algorithm supports, and running it in bounded memory."""
