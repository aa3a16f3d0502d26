"""Stateless hashes, the noise that is made of them, and rounding at random.

Saved sketches and probes depend on `scramble`, `derive_seed` and `hash_grid`: never change them.
They take NumPy's arrays as well as JAX's. Rounding noise is no part of any format.
"""

import functools
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from dosa_optax._core.numerics import Shape

Words = TypeVar("Words", jax.Array, np.ndarray)

SIXTEEN_BITS = jnp.bfloat16, jnp.float16
_GOLDEN = np.uint32(0x9E3779B9)
# There is a key for each of so many axes, and one to add.
_AXIS_KEYS = 3

Keys = tuple[jax.Array, ...]


def scramble(x: Words) -> Words:
    """MurmurHash3's 32-bit finaliser (Austin Appleby, public domain)."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def derive_seed(*parts: int) -> int:
    """One 32-bit number from several, on the host."""
    seed = np.zeros(1, np.uint32)
    for part in parts:
        seed = scramble(seed + _GOLDEN + np.uint32(part))
    return int(seed[0])


def hash_grid(rows: Words, columns: Words, seed: int | jax.Array) -> Words:
    """A uint32 for each cell. Two coordinates let a grid grow past 2**32 cells."""
    word = np.uint32(seed) if isinstance(seed, int) else seed
    return scramble(rows * _GOLDEN + word + columns)


def keys(step: ArrayLike, stream: int) -> Keys:
    """The random words from which all noise of one `stream` is made in one step."""
    offsets = np.arange(1 + _AXIS_KEYS, dtype=np.uint32) + np.uint32(derive_seed(stream))
    words = scramble(jnp.asarray(step).astype(jnp.uint32) * _GOLDEN + scramble(offsets))
    # They are hashed once. As one array, they would make a GPU join the kernels that read them,
    # and each gradient would wait for the others.
    return jax.lax.optimization_barrier(tuple(jnp.unstack(words)))


def salt(index: int, shape: Shape = ()) -> np.ndarray:
    """Words that lie far apart, for the tensor of this index: one, or one for each layer."""
    layers = np.arange(np.prod(shape, dtype=int), dtype=np.uint32)
    return ((layers + np.uint32(index * 2**12 % 2**32)) * _GOLDEN).reshape(shape)


class Noise(NamedTuple):
    """Uniform noise for one tensor: the sum of its coordinates, each times a key.

    That is pairwise independent (Dietzfelbinger, STACS 1996), and costs no hash for each element.
    `salt` moves every coordinate, and an axis along which it varies needs none. So a layer gets
    the same noise alone as in its stack, and a tensor the same alone as in a group.
    """

    keys: Keys
    salt: jax.Array | np.ndarray

    def __call__(self, shape: Shape) -> jax.Array:
        return uniform(self.words(shape))

    def other(self, number: int) -> "Noise":
        """Unrelated noise, for a tensor's second or third rounding in one step."""
        return self._replace(keys=self.keys[number:] + self.keys[:number])

    def terms(self, shape: Shape) -> list[jax.Array]:
        """Thin arrays whose sum is `words`."""
        (start, *of_axes), rank = self.keys, len(shape)
        *places, last = jnp.indices(shape, jnp.uint32, sparse=True) or [jnp.uint32(0)]
        salt = jax.lax.broadcast_to_rank(self.salt, rank)
        if rank > 2 and not self.salt.ndim:
            # What layers share would be made once, outside their scan, and stored.
            salt += places[0] * _GOLDEN

        def key(axis: int) -> jax.Array:
            turn, place = divmod(rank - 1 - axis, _AXIS_KEYS)
            return scramble(of_axes[place] + np.uint32(turn)) if turn else of_axes[place]

        # A term without the salt would be shared by equal tensors, and a GPU would join their
        # kernels.
        others = [key(a) * (x + salt) for a, x in enumerate(places) if salt.shape[a] < shape[a]]
        return [of_axes[0] * (last + salt), *others[::-1], jax.lax.broadcast_to_rank(start, rank)]

    def words(self, shape: Shape) -> jax.Array:
        # From the last axis on, no partial sum is small enough for a GPU to want to store it.
        return functools.reduce(jnp.add, self.terms(shape))

    def centred(self, shape: Shape) -> jax.Array:
        """From -1/2 to 1/2, in fewer instructions."""
        signed = jax.lax.bitcast_convert_type(self.words(shape), jnp.int32)
        return signed.astype(jnp.float32) * 2.0**-32


class ScrambledNoise(Noise):
    """Dearer, but rare events in different cells are independent, and not only in pairs."""

    def words(self, shape: Shape) -> jax.Array:
        return scramble(super().words(shape))


def uniform(words: jax.Array) -> jax.Array:
    """Float32 values in [0, 1)."""
    return jax.lax.bitcast_convert_type(words >> 9 | np.uint32(0x3F800000), jnp.float32) - 1


def at_random(exact: jax.Array, dtype: DTypeLike, words: jax.Array) -> jax.Array:
    """In float32, one of the two values of a 16-bit `dtype` around each element, without bias."""
    bits = jax.lax.bitcast_convert_type(exact, jnp.uint32)
    if jnp.dtype(dtype) == jnp.bfloat16:
        # A carry out of the lower half rounds up, as often as that half is large.
        kept = (bits + (words >> 16)) & np.uint32(0xFFFF0000)
        rounded = jax.lax.bitcast_convert_type(kept, jnp.float32)
    else:
        # Below float16's smallest normal number its spacing no longer shrinks.
        exponent = jnp.clip(bits << 1 >> 24, np.uint32(127 - 14), np.uint32(127 + 16)) - 10
        spacing, inverse = (
            jax.lax.bitcast_convert_type(e << 23, jnp.float32) for e in (exponent, 254 - exponent)
        )
        dither = (words >> 20).astype(jnp.float32) / 2**12
        rounded = jnp.floor(exact * inverse + dither) * spacing
    return jnp.where(jnp.isfinite(exact), rounded, exact)
