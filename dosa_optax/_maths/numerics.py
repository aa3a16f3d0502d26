"""Float32 guards and running averages shared by every moment."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

# Leaves room to square a gradient and sum millions of the squares in float32.
LARGEST_GRADIENT = 2.0**50
TINY = 1e-30


class Hyperparameters(NamedTuple):
    """Adam's scalars as float32. `eps_root` is None when it is known to be zero."""

    b1: jax.Array
    b2: jax.Array
    eps: jax.Array
    eps_root: jax.Array | None

    def denominator(self, root: jax.Array) -> jax.Array:
        """`sqrt(v + eps_root) + eps`, given `root = sqrt(v)`."""
        if self.eps_root is not None:
            root = jnp.sqrt(root * root + self.eps_root)
        return root + self.eps


def saturate(gradient: jax.Array) -> jax.Array:
    """The gradient in float32, safe to square. Infinities become NaN rather than hide."""
    gradient = widen(gradient)
    bounded = jnp.clip(gradient, -LARGEST_GRADIENT, LARGEST_GRADIENT)
    return jnp.where(jnp.isinf(gradient), jnp.nan, bounded)


def widen(gradient: jax.Array) -> jax.Array:
    """The gradient in float32; a finite float64 stays finite."""
    if gradient.dtype.itemsize > 4:
        bounded = jnp.clip(gradient, -LARGEST_GRADIENT, LARGEST_GRADIENT)
        gradient = jnp.where(jnp.isfinite(gradient), bounded, gradient)
    return gradient.astype(jnp.float32)


def sum_of_squares(x: jax.Array, axes: tuple[int, ...], reader: int) -> jax.Array:
    """`sum(x * x)` in float32, keeping the reduced axes. `reader` is as in `unshared`."""
    x = widen(unshared(x, reader))
    return jnp.sum(x * x, axis=axes, keepdims=True)


def unshared(x: jax.Array, reader: int) -> jax.Array:
    """`x`, with work on it kept apart from equal work by a reader of another number.

    XLA merges equal expressions, then stores what two readers share. For a gradient's square
    that is a temporary as large as the tensor, which is slower than squaring twice.
    """
    for _ in range(reader):
        x = jax.lax.optimization_barrier(x)
    return x


def inside_loop(index: jax.Array, compute: Callable[[], Any]) -> Any:
    """`compute()`, in a loop over `index`, for a slice of a whole-tensor expression.

    XLA would hoist the expression out of the loop and store it. It hoists nothing from a branch.
    """
    shapes = jax.eval_shape(compute)
    return jax.lax.cond(index >= 0, compute, lambda: jax.tree.map(jnp.zeros_like, shapes))


@jax.jit
def opaque(value: ArrayLike, runtime: jax.Array) -> jax.Array:
    """An offset that XLA's CPU back end cannot fold, given any uint32 vector from the state.

    Kernels that differ only in a constant are compiled once each. Given it as an operand, all
    the layers of a model share one. Neither a sort nor a reduction is fused into its readers.
    """
    offset = jnp.asarray(value, jnp.uint32)

    def hidden() -> jax.Array:
        larger = jnp.sort(runtime | jnp.uint32(2**31))
        return jax.lax.reduce(larger, offset, jax.lax.min, (0,))

    return jax.lax.platform_dependent(cpu=hidden, default=lambda: offset)


def newest_weight(decay: ArrayLike, count: ArrayLike) -> jax.Array:
    """Weight of sample number `count` in an average that is bias-corrected at every step."""
    decay, count = jnp.asarray(decay, jnp.float32), jnp.asarray(count, jnp.float32)
    return jnp.where(count <= 1, 1.0, (1 - decay) / -jnp.expm1(count * jnp.log(decay)))


def mix(average: jax.Array, sample: jax.Array, weight: ArrayLike) -> jax.Array:
    """Moves `average` towards `sample`."""
    return (1 - weight) * average + weight * sample


def ratio(numerator: ArrayLike, denominator: ArrayLike) -> jax.Array:
    """A quotient with a non-negative denominator, where 0/0 is 0."""
    return jnp.asarray(numerator) / jnp.maximum(denominator, TINY)


def lift(x: jax.Array, rank: int) -> jax.Array:
    """Adds leading axes of length one up to `rank`."""
    return jax.lax.broadcast_to_rank(x, rank)
