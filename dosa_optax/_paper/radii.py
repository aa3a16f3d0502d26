"""The certificate of section 3.1: Eq. 3 to 6 and Assumption 2."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dosa_optax._core.numerics import ratio


def gradient_deviation(
    sigma: ArrayLike, batches: ArrayLike, candidates: int, delta: float
) -> jax.Array:
    """Eq. 3: `sqrt(2 sigma**2 log(2K / delta) / M)`."""
    return jnp.sqrt(2 * math.log(2 * candidates / delta) / jnp.asarray(batches)) * sigma


def smoothness_deviation(
    sigma: ArrayLike, size: int, batches: ArrayLike, displacement: ArrayLike, delta: float
) -> jax.Array:
    """Assumption 2: `2 sigma sqrt(n log(4n / delta) / M) / |W_t - W_(t-1)|`."""
    spread = jnp.sqrt(size * math.log(4 * size / delta) / jnp.asarray(batches))
    return ratio(2 * spread * sigma, displacement)


def certified_radius(
    *,
    gradient_deviation: ArrayLike,
    smoothness_deviation: ArrayLike,
    smoothness: ArrayLike,
    grad_norm: ArrayLike,
    anchor_norm: ArrayLike,
    direction_norm: ArrayLike,
    anchor_dot_direction: ArrayLike,
    sketch_error: ArrayLike,
) -> jax.Array:
    """Eq. 4. `sketch_error` is the `q` of Eq. 2, a bound on `|decoded - true direction|`."""
    norm, error = jnp.asarray(direction_norm), jnp.asarray(sketch_error)
    return (
        gradient_deviation * norm
        + smoothness_deviation * (jnp.abs(anchor_dot_direction) + norm**2 / 2)
        + (grad_norm + smoothness * (anchor_norm + norm)) * error
        + smoothness * error**2 / 2
    )


def identifies_best(radii: ArrayLike, gap: ArrayLike) -> jax.Array:
    """Eq. 5: whether the radii are small enough for the true gap between the best two."""
    return 2 * jnp.max(jnp.asarray(radii)) < gap


def required_accuracy(
    gap: ArrayLike, candidates: int, score_scale: ArrayLike, smoothness: ArrayLike
) -> jax.Array:
    """Eq. 6: a sketch error `q` that suffices. `score_scale` is the paper's `R_score`."""
    share = jnp.asarray(gap) / (4 * candidates)
    return jnp.minimum(share / (2 * score_scale), jnp.sqrt(share / smoothness))
