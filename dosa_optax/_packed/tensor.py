"""Packed weights that release 0.1.0 pickled name their class by this module."""

from dosa_optax._weights.tensor import Packed

__all__ = ["Packed"]
