"""What a candidate is worth: the paper's one-step score and our long-horizon ones."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dosa_optax._step.numerics import ratio


def descent_from_products(
    grad_dot_direction: ArrayLike,
    anchor_dot_direction: ArrayLike,
    direction_squared: ArrayLike,
    smoothness: ArrayLike,
) -> jax.Array:
    """Eq. 1 from its three inner products. It is linear in them, so terms may be summed later."""
    curvature = jnp.asarray(anchor_dot_direction) + jnp.asarray(direction_squared) / 2
    return -jnp.asarray(grad_dot_direction) - smoothness * curvature


def descent_after_step(
    grad_dot_direction: ArrayLike, direction_squared: ArrayLike, smoothness: ArrayLike
) -> jax.Array:
    """Eq. 1 on a gradient that was taken after the step `u`, and so already holds `beta u`."""
    return descent_from_products(grad_dot_direction, 0.0, direction_squared, smoothness)


def secant_smoothness(gradient_change: ArrayLike, displacement: ArrayLike) -> jax.Array:
    """Assumption 2, from two norms: `|g_t - g_(t-1)| / |W_t - W_(t-1)|`; 0 if nothing moved."""
    return jnp.where(jnp.asarray(displacement) > 0, ratio(gradient_change, displacement), 0.0)


def adagrad_bound(sum_v_over_p: ArrayLike, sum_p: ArrayLike) -> jax.Array:
    """`sqrt(sum(v / P) * sum(P))`: the regret bound of preconditioner `P` at its best rate.

    It is smallest, `sum(sqrt(v))`, exactly when `P` is proportional to `sqrt(v)`. The excess is
    the long-horizon score of exact `v` (our extension).
    """
    return jnp.sqrt(sum_v_over_p) * jnp.sqrt(sum_p)


def oscillation(grad: jax.Array, one_back: jax.Array, two_back: jax.Array) -> jax.Array:
    """One sample of the gradient energy that flips sign every step (our extension).

    Its mean is 0 for white noise and for a steady gradient, so shorter steps earn nothing.
    """
    return grad * (two_back - one_back) / 2


def damping_gain(oscillating_share: jax.Array) -> jax.Array:
    """The share of the AdaGrad bound that goes when momentum cancels the oscillation."""
    return 1 - jnp.sqrt(1 - jnp.clip(oscillating_share, 0, 1))
