"""Probes: a few fixed coordinates of every block, which stand in for the whole (our extension)."""

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._maths import hashing
from dosa_optax._storage.tiling import Tiling


def positions(lengths: np.ndarray, count: int, seed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`[blocks, count]` offsets, one from each of equal strata, and the strata's sizes.

    Sums weighted by those sizes are unbiased, and exact once `count` reaches a block's length.
    """
    length = jnp.asarray(lengths, jnp.uint32)[:, None]
    edges = jnp.arange(count + 1, dtype=jnp.uint32)[None] * length // count
    sizes = edges[:, 1:] - edges[:, :-1]
    inside = hashing.hash_grid((len(lengths), count), seed) % jnp.maximum(sizes, 1)
    return (edges[:, :-1] + inside).astype(jnp.int32), sizes.astype(jnp.float32)


def sample(tiling: Tiling, offsets: jax.Array, x: jax.Array) -> jax.Array:
    """`[*stripes, blocks, count]` values of `x`."""
    blocks = tiling.to_blocks(x).reshape(*tiling.stripes, tiling.blocks, -1)
    rows = jnp.arange(tiling.blocks, dtype=jnp.int32)[:, None]
    return blocks.at[..., rows, offsets].get(mode="promise_in_bounds")
