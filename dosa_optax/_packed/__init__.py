"""Weights in 8 to 12 bits, with no master copy (our extension)."""
