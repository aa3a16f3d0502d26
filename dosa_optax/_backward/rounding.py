"""States that release 0.1.0 pickled name this class by this module."""

from dosa_optax._weights.rounding import StochasticRoundState

__all__ = ["StochasticRoundState"]
