"""Momentum packed into uint32 words (our extension).

A block has four quarters. At `size` bytes a value it fills `size` pages, and each word holds
the same position of `4 // size` quarters, the earliest in its highest bits. So one gather, one
shift and one mask read any format.
"""

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._maths.numerics import lift, ratio

QUARTERS = 4
INT8_LEVELS = 127


def pack(values: jax.Array, size: int, peak: jax.Array, dither: jax.Array) -> jax.Array:
    """`[..., 4, n]` float32 to `[..., size, n]` words.

    Args:
      values: the block.
      size: 1 for int8, 2 for bfloat16, 4 for float32.
      peak: `[...]`, the largest magnitude in the block; the scale of int8.
      dither: `[..., n]` random words. Rounded to nearest, small int8 values would never decay.
    """
    if size == 4:
        return as_words(values)
    if size == 2:
        halves = jax.lax.bitcast_convert_type(values.astype(jnp.bfloat16), jnp.uint16)
        return halves[..., 0::2, :].astype(jnp.uint32) << 16 | halves[..., 1::2, :]
    levels_per_unit = ratio(INT8_LEVELS, peak)[..., None]
    dither = lift(dither, values.ndim - 1)
    word = jnp.uint32(0)
    for quarter in range(QUARTERS):
        noise = ((dither >> 8 * quarter & 255).astype(jnp.int32).astype(jnp.float32) + 0.5) / 256
        level = jnp.floor(values[..., quarter, :] * levels_per_unit + noise).astype(jnp.int32)
        word |= (level.astype(jnp.uint32) & 255) << 24 - 8 * quarter
    return word[..., None, :]


def peak(values: jax.Array) -> jax.Array:
    """The largest magnitude in each `[..., 4, n]` block.

    Read as signed integers, the largest bits are the largest positive value; read as unsigned,
    the most negative. XLA's CPU back end reduces that pair twice as fast as it reduces floats.
    """
    pair = jax.lax.bitcast_convert_type(values, jnp.int32), as_words(values)
    zeros, axes = (np.int32(0), np.uint32(0)), (values.ndim - 2, values.ndim - 1)
    signed, unsigned = jax.lax.reduce(pair, zeros, lambda a, b: tuple(map(jnp.maximum, a, b)), axes)
    return as_floats(jnp.maximum(signed.astype(jnp.uint32), unsigned & 0x7FFFFFFF))


def page_of_quarter(size: jax.Array) -> jax.Array:
    """`[blocks, 4]`: which of a block's momentum pages holds each quarter."""
    return jnp.arange(QUARTERS, dtype=jnp.int32)[None] * size[:, None] // QUARTERS


def unpack(words: jax.Array, size: jax.Array, peak: jax.Array) -> jax.Array:
    """Reads `[..., blocks, 4, n]` words, gathered by `page_of_quarter`, as float32."""
    size = lift(size.astype(jnp.uint32)[:, None, None], words.ndim)
    quarter = lift(jnp.arange(QUARTERS, dtype=jnp.uint32)[:, None], words.ndim)
    field = words << (8 * size * quarter & 31) & np.uint32(0xFFFFFFFF) << (32 - 8 * size & 31)
    level = jax.lax.bitcast_convert_type(field, jnp.int32).astype(jnp.float32)
    unit = peak[..., None, None] * (2.0**-24 / INT8_LEVELS)
    return jnp.where(size == 1, level * unit, as_floats(field))


def rounding_variance(size: int, peak: jax.Array) -> jax.Array:
    """Variance that one rounding adds to a typical value, a quarter of `peak`."""
    if size == 1:
        return (peak / INT8_LEVELS) ** 2 / 6
    return (peak / 4 * (2.0**-8 if size == 2 else 2.0**-24)) ** 2 / 12


def as_words(values: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(values, jnp.uint32)


def as_floats(words: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(words, jnp.float32)
