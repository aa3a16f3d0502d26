"""Optimizers compared under one search over four settings, on runs of up to 10,000 steps."""
