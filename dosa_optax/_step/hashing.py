"""Stateless hashes. Saved sketches and probes depend on the first four: never change them."""

from typing import NamedTuple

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
    return hash_cells(rows, columns, seed)


def hash_cells(rows: ArrayLike, columns: jax.Array, seed: ArrayLike) -> jax.Array:
    return scramble(jnp.uint32(rows) * _GOLDEN + jnp.asarray(seed, jnp.uint32) + columns)


def noise(
    shape: tuple[int, ...], seed: jax.Array, layer: jax.Array | None = None
) -> tuple[jax.Array, ...]:
    """Random words along each axis. Their sum is pairwise independent, and costs no hash a cell.

    With `layer`, `shape` is that part of a longer first axis.
    """

    def along(axis: int) -> jax.Array:
        line = [size if other == axis else 1 for other, size in enumerate(shape)]
        start = scramble(seed + np.uint32(axis + 1))
        if axis == 0 and layer is not None:
            start += _GOLDEN * layer.astype(jnp.uint32)
        return scramble(start + _GOLDEN * jax.lax.broadcasted_iota(jnp.uint32, line, axis))

    return tuple(map(along, range(len(shape)))) or (scramble(seed),)


def uniform(words: tuple[jax.Array, ...]) -> jax.Array:
    """Float32 values in [0, 1), from the result of `noise` or any part of it."""
    one_to_two = sum(words[1:], words[0]) >> 9 | np.uint32(0x3F800000)
    return jax.lax.bitcast_convert_type(one_to_two, jnp.float32) - 1


class Noise(NamedTuple):
    """Uniform noise for a tensor, or the part of it that falls to one layer."""

    seed: jax.Array
    layer: jax.Array | None = None

    def __call__(self, shape: tuple[int, ...]) -> jax.Array:
        return uniform(noise(shape, *self))
