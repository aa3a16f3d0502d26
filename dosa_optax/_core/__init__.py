"""Checks, trees, numerics, noise and compiler tricks: nothing here knows of an optimizer."""
