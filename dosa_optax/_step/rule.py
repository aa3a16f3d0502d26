"""The update rule: precondition, clip, average. Dense tensors and pooled tiles share it.

Momentum averages the *preconditioned* gradient, as LaProp does (arXiv 2002.04839). Its values
are then of order one, which suits few bits, and stay valid when a tile gains or loses its `v`.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dosa_optax._step.numerics import Hyperparameters, mix, newest_weight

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


def adam_direction(
    grad: jax.Array,
    mu: jax.Array,
    nu: jax.Array,
    hyper: Hyperparameters,
    count: jax.Array,
    nesterov: bool,
) -> jax.Array:
    """Adam's update, from moments that already include step number `count`."""

    def correction(decay: jax.Array, count: jax.Array) -> jax.Array:
        return newest_weight(decay, count) / (1 - decay)

    momentum = mu * correction(hyper.b1, count)
    if nesterov:
        ahead = mu * correction(hyper.b1, count.astype(jnp.float32) + 1)
        momentum = mix(ahead, grad * correction(hyper.b1, count), 1 - hyper.b1)
    return precondition(momentum, jnp.sqrt(nu * correction(hyper.b2, count)), hyper)
