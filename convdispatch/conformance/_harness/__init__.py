"""Builds operands, runs a case on a target, checks the result and reports the outcome."""
