"""Float32 guards and running averages shared by every moment."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

# Leaves room to square a gradient and sum millions of the squares in float32.
LARGEST_GRADIENT = 2.0**50
TINY = 1e-30

Axes = tuple[int, ...]
Shape = tuple[int, ...]


def saturate(gradient: jax.Array) -> jax.Array:
    """The gradient in float32, safe to square. Infinities become NaN rather than hide."""
    gradient = widen(gradient)
    bounded = jnp.clip(gradient, -LARGEST_GRADIENT, LARGEST_GRADIENT)
    return jnp.where(jnp.isinf(gradient), jnp.nan, bounded)


def clean(gradient: jax.Array, limit: ArrayLike = LARGEST_GRADIENT) -> jax.Array:
    """The gradient in float32, saturated at `limit`. What is not finite counts as zero."""
    gradient, bound = widen(gradient), jnp.asarray(limit, jnp.float32)
    saturated = jnp.minimum(jnp.maximum(gradient, -bound), bound)
    return jax.lax.select(jnp.isfinite(gradient), saturated, jnp.zeros_like(saturated))


def narrow(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x` in a gradient's dtype. A finite value stays finite."""
    if dtype == jnp.float16:
        largest = float(jnp.finfo(jnp.float16).max)
        x = jnp.clip(x, -largest, largest)
    return x.astype(dtype)


def widen(gradient: jax.Array) -> jax.Array:
    """The gradient in float32; a finite float64 stays finite."""
    if gradient.dtype.itemsize > 4:
        bounded = jnp.clip(gradient, -LARGEST_GRADIENT, LARGEST_GRADIENT)
        gradient = jnp.where(jnp.isfinite(gradient), bounded, gradient)
    return gradient.astype(jnp.float32)


def as_real(x: ArrayLike) -> jax.Array:
    """A complex array's real and imaginary parts, along a new last axis. A real one as it is."""
    x = jnp.asarray(x)
    return jnp.stack([x.real, x.imag], axis=-1) if jnp.iscomplexobj(x) else x


@jax.custom_jvp
def straight_through(value: jax.Array, smooth: jax.Array) -> jax.Array:
    """`value`, with the derivative of `smooth`."""
    return value


straight_through.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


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


def pad_axis(x: jax.Array, axis: int, length: int) -> jax.Array:
    """Extends one axis with zeros."""
    if x.shape[axis] == length:
        return x
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = (0, length - x.shape[axis], 0)
    return jax.lax.pad(x, jnp.zeros((), x.dtype), widths)


def squares(x: jax.Array) -> jax.Array:
    """Each element's, in float32. What is not finite gives zero."""
    return squares(x.real) + squares(x.imag) if jnp.iscomplexobj(x) else clean(x) ** 2
