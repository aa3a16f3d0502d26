"""The sizes of trees of arrays, and arrays to time a step on."""

import functools
from typing import Any

import jax


def parameter_count(shapes: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(shapes))


def state_bytes(state: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))


def random_like(shapes: Any, seed: int | jax.Array) -> Any:
    """Uniform values around zero, drawn on the device."""
    leaves, treedef = jax.tree.flatten(shapes)
    keys = jax.random.split(jax.random.key(seed), len(leaves))
    return jax.tree.unflatten(treedef, map(_uniform, keys, leaves))


@functools.partial(jax.jit, static_argnums=1)
def _uniform(key: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    if like.ndim < 3:
        return jax.random.uniform(key, like.shape, minval=-1, maxval=1).astype(like.dtype) / 32
    # A layer at a time, so that drawing the weights never sets the peak.
    layer = jax.ShapeDtypeStruct(like.shape[1:], like.dtype)
    return jax.lax.map(lambda key: _uniform(key, layer), jax.random.split(key, like.shape[0]))
