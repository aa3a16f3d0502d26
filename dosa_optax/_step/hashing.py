"""Stateless hashes. Saved sketches and probes depend on the first four: never change them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dosa_optax._step.layers import is_marking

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
    shape: tuple[int, ...], seed: jax.Array, layer: jax.Array | None = None, salt: ArrayLike = 0
) -> tuple[jax.Array, ...]:
    """Random words for each axis, whose sum is pairwise independent and costs no hash a cell.

    Each coordinate has a random multiplier (Dietzfelbinger, STACS 1996). `salt` is any word, which
    moves the first one. With `layer`, `shape` is that part of a longer first axis.
    """

    offsets = np.arange(1, len(shape) + 3, dtype=np.uint32) * _GOLDEN
    # Hashed once. A GPU would give the hash and each axis's product a kernel of their own.
    start, *factors = jax.lax.optimization_barrier([scramble(scramble(seed) + k) for k in offsets])
    places = jnp.indices(shape, jnp.uint32, sparse=True)
    first, *rest = places or [jnp.uint32(0)]
    first += jnp.asarray(salt, jnp.uint32) + (0 if layer is None else layer.astype(jnp.uint32))
    return *map(jnp.multiply, factors, [first, *rest]), start


def salt(index: int | jax.Array) -> ArrayLike:
    """Words that lie far apart, for `noise`."""
    return np.uint32(index * int(_GOLDEN) % 2**32) if isinstance(index, int) else index * _GOLDEN


def uniform(words: tuple[jax.Array, ...]) -> jax.Array:
    """Float32 values in [0, 1), from the result of `noise` or any part of it."""
    one_to_two = sum(words[1:], words[0]) >> 9 | np.uint32(0x3F800000)
    return jax.lax.bitcast_convert_type(one_to_two, jnp.float32) - 1


class Noise(NamedTuple):
    """Uniform noise for a tensor, or the part of it that falls to one layer."""

    seed: jax.Array
    layer: jax.Array | None = None
    salt: ArrayLike = 0

    def __call__(self, shape: tuple[int, ...]) -> jax.Array:
        return uniform((self.words(shape),))

    def words(self, shape: tuple[int, ...]) -> jax.Array:
        *axes, start = noise(shape, *self)
        # From the last axis on, no partial sum is small enough for a GPU to want to store it. But
        # `value_and_step` would store one that lacks the first axis, for all the layers to share.
        terms = axes if is_marking() else axes[::-1]
        return (functools.reduce(jnp.add, terms) + start).reshape(shape)

    def centred(self, shape: tuple[int, ...]) -> jax.Array:
        """From -1/2 to 1/2, in fewer instructions."""
        signed = jax.lax.bitcast_convert_type(self.words(shape), jnp.int32)
        return signed.astype(jnp.float32) * 2.0**-32


class ScrambledNoise(Noise):
    """Dearer, but rare events in different cells are independent, and not only in pairs."""

    def words(self, shape: tuple[int, ...]) -> jax.Array:
        return scramble(super().words(shape))
