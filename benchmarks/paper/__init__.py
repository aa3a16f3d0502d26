"""Reproductions of the paper's tables and figures, one module to a table."""
