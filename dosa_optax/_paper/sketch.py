"""CountSketch along the last axis, with hashes computed where they are used.

Coordinate `i` sits at row `i // width`, column `i % width` of a grid and has a hashed sign.
`"fold"` adds it to the bucket of its column; `"scatter"` adds it to a hashed bucket.
"""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dosa_optax._step import hashing
from dosa_optax._step.numerics import lift, pad_axis

Backend = Literal["fold", "scatter"]

# The input is read in up to this many parts, so temporaries stay a small share of it.
_SCATTER_PARTS, _FOLD_PARTS = 16, 24


def encode(
    x: jax.Array,
    width: int,
    seed: ArrayLike,
    backend: Backend,
    transform: Callable[[jax.Array], jax.Array] = lambda part: part,
) -> jax.Array:
    """The sketch of `transform(x)`, where `transform` is element-wise and keeps 0 at 0."""
    length = x.shape[-1]
    if width >= length:
        return transform(x)
    if backend == "fold":
        return fold(x[..., None], width, seed, transform)[..., 0]
    rows = -(-length // width)
    part_rows = -(-rows // _SCATTER_PARTS)
    parts = -(-rows // part_rows)
    part_length = part_rows * width

    def scatter_part(index: jax.Array, sketch: jax.Array) -> jax.Array:
        def take() -> jax.Array:
            split = pad_axis(x, -1, parts * part_length).reshape(*x.shape[:-1], parts, part_length)
            return jax.lax.dynamic_index_in_dim(split, index, -2, keepdims=False)

        hashes = hashing.hash_grid((part_rows, width), seed, index * part_rows)
        part = transform(take()).reshape(*x.shape[:-1], part_rows, width)
        values = _apply_sign(part, hashes)
        return sketch.at[..., _bucket(hashes, width)].add(values, mode="promise_in_bounds")

    return jax.lax.fori_loop(0, parts, scatter_part, jnp.zeros_like(transform(x[..., :width])))


def fold(
    runs: jax.Array, period: int, seed: ArrayLike, transform: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """The fold of `[..., runs, run]` to `period` runs, so that a matrix's rows can stay rows."""

    def signed(first_row: int, rows: int, count: int = period) -> jax.Array:
        start = first_row * period
        part = transform(runs[..., start : start + rows * count, :])
        return _with_signs(part, period, seed, start)

    def summed(part: jax.Array) -> jax.Array:
        return jnp.sum(part.reshape(*part.shape[:-2], -1, period, part.shape[-1]), axis=-3)

    # Whole rows are added in equal parts and the rest apart, because padding is not vectorised.
    whole_rows, leftover = divmod(runs.shape[-2], period)
    part_rows = -(-whole_rows // _FOLD_PARTS)
    parts, spare_rows = divmod(whole_rows, part_rows)
    folded = signed(0, part_rows)
    for part in range(1, parts):
        folded += signed(part * part_rows, part_rows)
    sketch = summed(folded)
    if spare_rows:
        sketch += summed(signed(parts * part_rows, spare_rows))
    if leftover:
        sketch += pad_axis(signed(whole_rows, 1, leftover), -2, period)
    return sketch


def unfold(folded: jax.Array, count: int, seed: ArrayLike, start: ArrayLike = 0) -> jax.Array:
    """Decodes `count` runs from a `[..., period, run]` fold. `start` is a multiple of that."""
    period = folded.shape[-2]
    repeated = jnp.tile(folded, (-(-count // period), 1))[..., :count, :]
    return _with_signs(repeated, period, seed, start)


def _with_signs(runs: jax.Array, period: int, seed: ArrayLike, start: ArrayLike) -> jax.Array:
    """Gives its signs to `[..., runs, run]`, which begins at run `start` of a grid row."""
    place, offset = (jax.lax.broadcasted_iota(jnp.uint32, runs.shape[-2:], a) for a in (0, 1))
    rows, within = (place // period, place % period) if len(place) > period else (0, place)
    rows += jnp.uint32(start) // period
    hashes = hashing.hash_cells(rows, within * runs.shape[-1] + offset, seed)
    return _apply_sign(runs, hashes)


def decode(sketch: jax.Array, length: int, seed: ArrayLike, backend: Backend) -> jax.Array:
    """The unbiased estimate of every coordinate."""
    width = sketch.shape[-1]
    if width >= length:
        return sketch
    rows = -(-length // width)
    hashes = hashing.hash_grid((rows, width), seed)
    if backend == "fold":
        values = jnp.broadcast_to(sketch[..., None, :], (*sketch.shape[:-1], rows, width))
    else:
        values = sketch.at[..., _bucket(hashes, width)].get(mode="promise_in_bounds")
    return _apply_sign(values, hashes).reshape(*sketch.shape[:-1], rows * width)[..., :length]


def relative_variance(length: int, width: int, backend: Backend) -> float:
    """`e**2 = E|decoded - x|**2 / |x|**2`: how many others share a coordinate's bucket.

    For a fold whose width does not divide the length, this is the mean over coordinates.
    """
    if width >= length:
        return 0.0
    if backend == "scatter":
        return (length - 1) / width
    rows, longer_columns = divmod(length, width)
    return rows - 1 + longer_columns * (rows + 1) / length


def _apply_sign(values: jax.Array, hashes: jax.Array) -> jax.Array:
    return jnp.where(lift(hashes >> 31, values.ndim) == 1, -values, values)


def _bucket(hashes: jax.Array, width: int) -> jax.Array:
    return ((hashes & 0x7FFFFFFF) % width).astype(jnp.int32)
