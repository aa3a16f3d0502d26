"""The update rule: precondition, clip, average. Dense tensors and pooled tiles share it.

Momentum averages the *preconditioned* gradient, as LaProp does (arXiv 2002.04839). Its values
are then of order one, which suits few bits, and stay valid when a tile gains or loses its `v`.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dosa_optax._step.numerics import Hyperparameters, newest_weight

# Dense momentum starts with the run, and the pool's in the middle of it.
DENSE_RAMP, POOL_RAMP = 10, 3


def precondition(grad: jax.Array, root: jax.Array, hyper: Hyperparameters) -> jax.Array:
    """The *direction* `g / (sqrt(v) + eps)`, given `root = sqrt(v)`."""
    return grad / hyper.denominator(root)


def clipping_factor(mean_square: ArrayLike, threshold: ArrayLike) -> jax.Array:
    """What scales an RMS down to `threshold`."""
    return 1 / jnp.maximum(1.0, jnp.sqrt(mean_square) / threshold)


def v_decay(b2: jax.Array, age: jax.Array) -> jax.Array:
    """A promoted `v` counts the anchor as one sample, and averages evenly until `b2` takes over."""
    return jnp.minimum(b2, 1 - 1 / (age.astype(jnp.float32) + 2))


def early_weight(count: jax.Array) -> jax.Array:
    """Adafactor's weight for the newest square, which forgets the first, large gradients sooner."""
    return count.astype(jnp.float32) ** -0.8


def momentum_decay(b1: jax.Array, age: jax.Array, ramp: int) -> jax.Array:
    """Starts at 0 and is half at age `ramp`, so that the update's size does not jump."""
    age = age.astype(jnp.float32)
    return jnp.minimum(b1, age / (age + ramp))


def average(momentum: jax.Array, direction: jax.Array, decay: ArrayLike) -> jax.Array:
    """One step of momentum. Applied twice to the same direction, it is Nesterov's form."""
    return decay * momentum + (1 - decay) * direction


def adam_coefficients(hyper: Hyperparameters, step: jax.Array) -> jax.Array:
    """`b1`, `b2`, and the bias corrections of `mu`, of the next `mu` and of `nu`, then a 1.

    They are one array because a GPU joins kernels that share an operand, unless it is a scalar.
    A model's vectors then step in a few launches.
    """
    decays = jnp.stack([hyper.b1, hyper.b1, hyper.b2])
    steps = step.astype(jnp.float32) + jnp.array([0, 1, 0], jnp.float32)
    corrections = newest_weight(decays, steps) / (1 - decays)
    return jax.lax.optimization_barrier(
        jnp.concatenate([decays[1:], corrections, jnp.ones(1, jnp.float32)])
    )


def adam_second_moment(nu: jax.Array, grad: jax.Array, coefficients: jax.Array) -> jax.Array:
    return average(nu, grad * grad, coefficients[1])


def adam(
    grad: jax.Array,
    mu: jax.Array,
    nu: jax.Array,
    hyper: Hyperparameters,
    coefficients: jax.Array,
    nesterov: bool,
) -> tuple[jax.Array, jax.Array]:
    """Adam's update and its new `mu`, given a `nu` that already includes this gradient."""
    b1, _, now, ahead, of_nu, _ = coefficients
    mu = average(mu.astype(jnp.float32), grad, b1).astype(mu.dtype)
    momentum = mu.astype(jnp.float32)
    momentum = average(momentum * ahead, grad * now, b1) if nesterov else momentum * now
    return precondition(momentum, jnp.sqrt(nu * of_nu), hyper), mu
