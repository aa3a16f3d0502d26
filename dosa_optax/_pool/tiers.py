"""How the pool stores a tile's moments (our extension).

A value is cut into *planes*, most significant first, and each plane of a tile fills one page.
So all formats share one pool, and bfloat16 widens to float32 by gaining pages.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from dosa_optax._step.numerics import ratio

V, MOMENTUM = 0, 1
_INT8_LEVELS = 127


class Tier(NamedTuple):
    """Something that a tile can be promoted to: a moment, at so many bytes a value."""

    name: str
    moment: int
    nbytes: int


# Within a moment, each tier builds on the one before it.
TIERS = {
    tier.name: tier
    for tier in (
        Tier("v16", V, 2),
        Tier("v", V, 4),
        Tier("int8", MOMENTUM, 1),
        Tier("bfloat16", MOMENTUM, 2),
        Tier("float32", MOMENTUM, 4),
    )
}


def narrower(tier: Tier, offered: tuple[Tier, ...]) -> Tier | None:
    """The offered tier that this one builds on."""
    below = [other for other in offered[: offered.index(tier)] if other.moment == tier.moment]
    return below[-1] if below else None


def encode(values: jax.Array, nbytes: int, peak: jax.Array, noise: jax.Array) -> jax.Array:
    """Words whose highest `nbytes` hold `values`. Rounded to nearest, small changes would vanish.

    Args:
      values: float32.
      nbytes: 1 for int8, 2 for bfloat16, 4 for float32.
      peak: the largest magnitude among the values; the scale of int8.
      noise: uniform on [0, 1).
    """
    if nbytes == 1:
        level = jnp.floor(ratio(values, peak) * _INT8_LEVELS + noise)
        return _as(jnp.clip(level, -_INT8_LEVELS, _INT8_LEVELS).astype(jnp.int32) << 24, jnp.uint32)
    words = _as(values, jnp.uint32)
    return words + (noise * 2**16).astype(jnp.int32).astype(jnp.uint32) if nbytes == 2 else words


def decode(planes: list[jax.Array], nbytes: jax.Array | int, peak: jax.Array | None) -> jax.Array:
    """Float32 from the highest `nbytes` of these planes. `peak` is None if none can be int8."""
    bits = 8 * planes[0].dtype.itemsize
    first, *rest = (p.astype(jnp.uint32) << 32 - bits * (k + 1) for k, p in enumerate(planes))
    words = sum((plane * (8 * nbytes > bits * k) for k, plane in enumerate(rest, 1)), first)
    if peak is None:
        return _as(words, jnp.float32)
    level = (_as(words, jnp.int32) >> 24).astype(jnp.float32)
    return jnp.where(nbytes == 1, level * (peak / _INT8_LEVELS), _as(words, jnp.float32))


def to_planes(words: jax.Array, count: int, dtype: DTypeLike) -> list[jax.Array]:
    bits = 8 * jnp.dtype(dtype).itemsize
    return [(words >> np.uint32(32 - bits * (plane + 1))).astype(dtype) for plane in range(count)]


def rounding_variance(nbytes: int, peak: jax.Array) -> jax.Array:
    """Variance that one rounding adds to a typical value, a quarter of `peak`."""
    if nbytes == 1:
        return (peak / _INT8_LEVELS) ** 2 / 6
    return (peak / 4 * (2.0**-8 if nbytes == 2 else 2.0**-24)) ** 2 / 6


def _as(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    return jax.lax.bitcast_convert_type(x, dtype)
