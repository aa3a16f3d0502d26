"""CountSketch along the last axis, with hashes computed where they are used.

Coordinate `i` sits at row `i // width`, column `i % width` of a grid, and has a hashed sign. It is
added to a hashed bucket, or under the hash `"fold"` to the bucket of its column.
"""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp

from dosa_optax._core.noise import hash_grid
from dosa_optax._core.numerics import pad_axis

Backend = Literal["scatter", "fold"]

# The input is read in up to this many parts, so temporaries stay a small share of it.
_PARTS = 16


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
    rows = -(-length // width)
    part_rows = -(-rows // _PARTS)
    parts = -(-rows // part_rows)

    def add_part(index: jax.Array, sketch: jax.Array) -> jax.Array:
        padded = pad_axis(x, -1, parts * part_rows * width)
        split = padded.reshape(*x.shape[:-1], parts, part_rows, width)
        part = transform(jax.lax.dynamic_index_in_dim(split, index, -3, keepdims=False))
        negative, buckets = _hashes(index * part_rows, part_rows, width, seed, backend)
        return sketch.at[..., buckets].add(_signed(part, negative), mode="promise_in_bounds")

    return jax.lax.fori_loop(0, parts, add_part, jnp.zeros_like(transform(x[..., :width])))


def decode(
    sketch: jax.Array, length: int, seed: int | jax.Array, backend: Backend = "scatter"
) -> jax.Array:
    """The unbiased estimate of every coordinate."""
    width = sketch.shape[-1]
    if width >= length:
        return sketch
    rows = -(-length // width)
    negative, buckets = _hashes(0, rows, width, seed, backend)
    values = _signed(sketch.at[..., buckets].get(mode="promise_in_bounds"), negative)
    return values.reshape(*sketch.shape[:-1], rows * width)[..., :length]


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
    first_row: int | jax.Array, rows: int, width: int, seed: int | jax.Array, backend: Backend
) -> tuple[jax.Array, jax.Array]:
    """Whether each cell's sign is negative, and its bucket."""
    row, column = jnp.indices((rows, width), jnp.uint32)
    words = hash_grid(row + jnp.asarray(first_row).astype(jnp.uint32), column, seed)
    buckets = column if backend == "fold" else (words & 0x7FFFFFFF) % width
    return words >> 31 == 1, buckets.astype(jnp.int32)


def _signed(values: jax.Array, negative: jax.Array) -> jax.Array:
    return jnp.where(jax.lax.broadcast_to_rank(negative, values.ndim), -values, values)
