"""Stateless hashes. Saved sketches and probes depend on these exact bits: never change them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

_GOLDEN = np.uint32(0x9E3779B9)


def scramble(x: jax.Array) -> jax.Array:
    """MurmurHash3's 32-bit finaliser (Austin Appleby, public domain)."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def derive_seed(*parts: ArrayLike) -> jax.Array:
    """One uint32 from several integers."""
    seed = jnp.uint32(0)
    for part in parts:
        part = np.uint32(part) if isinstance(part, int) else part
        seed = scramble(seed + _GOLDEN + jnp.asarray(part).astype(jnp.uint32))
    return seed


def hash_grid(shape: tuple[int, int], seed: ArrayLike, first_row: ArrayLike = 0) -> jax.Array:
    """A uint32 for each cell. Two coordinates let a grid grow past 2**32 cells."""
    rows = jax.lax.broadcasted_iota(jnp.uint32, shape, 0) + jnp.asarray(first_row, jnp.uint32)
    columns = jax.lax.broadcasted_iota(jnp.uint32, shape, 1)
    return scramble(rows * _GOLDEN + jnp.asarray(seed, jnp.uint32) + columns)


def uniform(shape: tuple[int, ...], seed: jax.Array) -> jax.Array:
    """Float32 values in [0, 1), built axis by axis so that any sharding stays local."""
    key = jnp.broadcast_to(seed, shape)
    for axis in range(len(shape)):
        key = key * _GOLDEN + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return (scramble(key) >> 8).astype(jnp.float32) * 2.0**-24
