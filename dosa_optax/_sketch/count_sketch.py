"""CountSketch along the last axis, with hashes computed where they are used.

Coordinate `i` sits at row `i // width`, column `i % width` of a grid, and has a hashed sign. It is
added to a hashed bucket, or under the hash `"fold"` to the bucket of its column.
"""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._core.noise import hash_grid

Backend = Literal["scatter", "fold"]

# Coordinates are counted in 32 bits.
LONGEST = 2**32 - 1
# The input is read in up to this many parts, so temporaries stay a small share of it.
_PARTS = 64


def encode(
    x: jax.Array,
    width: int,
    seed: int | jax.Array,
    backend: Backend = "scatter",
    transform: Callable[[jax.Array], jax.Array] = lambda part: part,
) -> jax.Array:
    """The sketch of `transform(x)`, where `transform` is element-wise and keeps 0 at 0."""
    length = x.shape[-1]
    if width >= length:
        return transform(x)
    part_length = -(-length // _PARTS)

    def add_part(index: jax.Array, sketch: jax.Array) -> jax.Array:
        # Padding would copy `x`. The last part starts early, and leaves out what was added.
        first = index.astype(jnp.uint32) * part_length
        start = jnp.minimum(first, np.uint32(length - part_length))
        places = start + jnp.arange(part_length, dtype=jnp.uint32)
        part = transform(jax.lax.dynamic_slice_in_dim(x, start, part_length, x.ndim - 1))
        part = jnp.where(jax.lax.broadcast_to_rank(places >= first, x.ndim), part, 0)
        negative, buckets = _hashes(places, width, seed, backend)
        return sketch.at[..., buckets].add(_signed(part, negative), mode="promise_in_bounds")

    parts = -(-length // part_length)
    return jax.lax.fori_loop(0, parts, add_part, jnp.zeros_like(transform(x[..., :width])))


def decode(
    sketch: jax.Array, length: int, seed: int | jax.Array, backend: Backend = "scatter"
) -> jax.Array:
    """The unbiased estimate of every coordinate."""
    width = sketch.shape[-1]
    if width >= length:
        return sketch
    negative, buckets = _hashes(jnp.arange(length, dtype=jnp.uint32), width, seed, backend)
    return _signed(sketch.at[..., buckets].get(mode="promise_in_bounds"), negative)


def relative_variance(length: int, width: int, backend: Backend = "scatter") -> float:
    """`e**2 = E|decoded - x|**2 / |x|**2`: how many others share a coordinate's bucket.

    For a fold whose width does not divide the length, this is the mean over coordinates.
    """
    if width >= length:
        return 0.0
    if backend == "scatter":
        return (length - 1) / width
    rows, longer_columns = divmod(length, width)
    return rows - 1 + longer_columns * (rows + 1) / length


def _hashes(
    places: jax.Array, width: int, seed: int | jax.Array, backend: Backend
) -> tuple[jax.Array, jax.Array]:
    """Whether each coordinate's sign is negative, and its bucket."""
    row, column = jnp.divmod(places, np.uint32(width))
    words = hash_grid(row, column, seed)
    buckets = column if backend == "fold" else (words & 0x7FFFFFFF) % width
    return words >> 31 == 1, buckets.astype(jnp.int32)


def _signed(values: jax.Array, negative: jax.Array) -> jax.Array:
    return jnp.where(jax.lax.broadcast_to_rank(negative, values.ndim), -values, values)
