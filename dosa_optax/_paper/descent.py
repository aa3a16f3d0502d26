"""Eq. 1, the predicted descent of a correction, and the secant that it needs."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from dosa_optax._core.numerics import ratio
from dosa_optax._core.trees import Tree


def predicted_descent(
    grad: Tree, anchor: Tree, direction: Tree, smoothness: ArrayLike
) -> jax.Array:
    """Eq. 1: `-<grad, d> - beta <u, d> - beta |d|**2 / 2`.

    Args:
      grad: the gradient, as an array or a tree.
      anchor: the step `u` that would be taken anyway.
      direction: the correction `d` on top of it.
      smoothness: `beta`.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp
      >>> float(dosa.predicted_descent(jnp.ones(2), -jnp.ones(2), -jnp.ones(2), 0.5))
      0.5
    """

    def widened(tree: Tree) -> Tree:
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, jnp.float32)), tree)

    grad, anchor, direction = map(widened, (grad, anchor, direction))
    with_grad, with_anchor, squared = (
        optax.tree.vdot(x, direction) for x in (grad, anchor, direction)
    )
    return descent_from_products(with_grad, with_anchor, squared, smoothness)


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
