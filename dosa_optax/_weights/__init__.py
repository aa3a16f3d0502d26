"""Weights with no master copy: random rounding, and packing in 8 to 12 bits (our extension)."""
