"""Choosing by lower confidence bound, for one winner or for a set that must fit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dosa_optax._pool.evidence import Series


class Bounds(NamedTuple):
    """Each candidate's gain over the incumbent, and its confidence interval."""

    score: jax.Array
    lower: jax.Array
    upper: jax.Array

    @classmethod
    def around(cls, score: jax.Array, radius: ArrayLike) -> "Bounds":
        return cls(score, score - radius, score + radius)


def reconsider(
    series: Series, incumbent: jax.Array, due: jax.Array, decay: float, confidence: float
) -> tuple[jax.Array, Series]:
    """Algorithm 1, line 9, when `due`: the best lower bound wins if it beats the incumbent's 0.

    Scores are relative to the incumbent, so the series starts afresh after a switch.
    """
    lower = series.mean - series.radius(decay, confidence)
    choice = jnp.where(due & (jnp.max(lower) > 0), jnp.argmax(lower), incumbent).astype(jnp.int32)
    return choice, jax.tree.map(lambda x: jnp.where(choice == incumbent, x, 0), series)


def separated(bounds: Bounds, rivals: jax.Array) -> jax.Array:
    """Eq. 5 as it can be observed: a lower bound above 0 and every rival's upper bound."""
    return bounds.lower > jnp.max(bounds.upper, where=rivals, initial=0.0)


def fill(priority: jax.Array, count: jax.Array, cost: jax.Array, capacity: ArrayLike) -> jax.Array:
    """How many units each bid is granted, when it asks for `count` that cost `cost` apiece.

    Bids of positive priority are served best first, passing over units that no longer fit.
    """
    order = jnp.argsort(-priority, stable=True)
    cost, asked = cost[order], jnp.where(priority > 0, count, 0)[order]

    def room(granted: jax.Array) -> jax.Array:
        return jnp.subtract(capacity, jnp.sum(granted * cost, dtype=jnp.int32))

    def waiting(granted: jax.Array) -> jax.Array:
        return jnp.where(cost <= room(granted), asked - granted, 0)

    def serve(granted: jax.Array) -> jax.Array:
        wanted = waiting(granted)
        ahead = jnp.cumsum(wanted * cost, dtype=jnp.int32) - wanted * cost
        return granted + jnp.clip((room(granted) - ahead) // cost, 0, wanted)

    granted = jax.lax.while_loop(lambda g: waiting(g).any(), serve, jnp.zeros_like(asked))
    return jnp.zeros_like(granted).at[order].set(granted, unique_indices=True)
