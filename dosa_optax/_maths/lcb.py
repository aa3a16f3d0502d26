"""Choosing by lower confidence bound, for one winner or for a set that must fit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dosa_optax._maths.evidence import Series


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


def fill(priority: jax.Array, cost: jax.Array, capacity: int) -> jax.Array:
    """Takes offers of positive priority, best first, passing over those that no longer fit."""
    order = jnp.argsort(-priority, stable=True)
    cost, wanted = cost[order], priority[order] > 0

    def room(taken: jax.Array) -> jax.Array:
        return capacity - jnp.sum(cost, where=taken)

    def fitting(taken: jax.Array) -> jax.Array:
        return wanted & ~taken & (cost <= room(taken))

    def take_prefix(taken: jax.Array) -> jax.Array:
        waiting = fitting(taken)
        return taken | waiting & (jnp.cumsum(cost * waiting) <= room(taken))

    taken = jax.lax.while_loop(lambda t: fitting(t).any(), take_prefix, jnp.zeros_like(wanted))
    return jnp.zeros_like(taken).at[order].set(taken, unique_indices=True)


def best_few(priority: jax.Array, among: jax.Array, count: ArrayLike) -> jax.Array:
    """Marks the `count` highest priorities of those marked in `among`."""
    order = jnp.argsort(jnp.where(among, -priority, jnp.inf), stable=True)
    return among & (jnp.argsort(order) < count)
