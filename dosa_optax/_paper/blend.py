"""The anchored residual blend of section 3.3 and its closed-form coefficients."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dosa_optax._step.numerics import TINY, ratio

ANCHOR_SHARE = 0.1


def blend(
    anchor: ArrayLike, decoded: ArrayLike, alpha: ArrayLike, floor: ArrayLike = ANCHOR_SHARE
) -> jax.Array:
    """Eq. 8, held above `floor * anchor` (our extension): decoded values can be negative."""
    anchor = jnp.asarray(anchor)
    return jnp.maximum(anchor + alpha * (decoded - anchor), floor * anchor)


def optimal_alpha(residual: ArrayLike, sketch_error: ArrayLike) -> jax.Array:
    """Proposition 4: `r**2 / (r**2 + e**2)`. If both are 0 any value is optimal; this gives 0."""
    bias = jnp.square(residual)
    return ratio(bias, bias + jnp.square(sketch_error))


def log_importance(grad: ArrayLike, v: ArrayLike, eps: ArrayLike = 0.0) -> jax.Array:
    """`log(g**2 / (4 (v + eps)**3))`, the weights `w` less the rate, which cancels in Eq. 9."""
    log_v = jnp.log(jnp.maximum(jnp.asarray(v) + eps, TINY))
    return 2 * jnp.log(jnp.abs(grad) / 2) - 3 * log_v


def ema_error_factor(b2: ArrayLike) -> jax.Array:
    """`sqrt((1 - b2) / (1 + b2))`: how averaging shrinks noise that is fresh at every step."""
    return jnp.sqrt((1 - jnp.asarray(b2)) / (1 + b2))


def global_alpha(log_weight: ArrayLike, residual: ArrayLike, sketch_error: ArrayLike) -> jax.Array:
    """Eq. 9 over tensors, with `log_weight = log(kappa_T n_T)`.

    As published, `sketch_error` is `e_T * ema_error_factor(b2)`. With a fixed hash the same
    coordinates collide at every step and nothing averages out: pass plain `e_T` for that form.
    """
    weight = jnp.nan_to_num(jax.nn.softmax(jnp.asarray(log_weight)))
    bias = jnp.sum(weight * jnp.square(residual))
    return ratio(bias, bias + jnp.sum(weight * jnp.square(sketch_error)))
