"""Probes: a few fixed coordinates of every layer, which stand in for the whole (our extension)."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._core.noise import derive_seed, hash_grid
from dosa_optax._core.numerics import Shape

# The probes' indices along each axis of a layer. Each is `[count]`, or `[layers, count]`.
Places = tuple[np.ndarray, ...]

_MOST_STRATIFIED = 2**31 - 1


def places(shape: Shape, layered: bool, count: int, seed: int) -> Places:
    """One from each of `count` equal strata. Axes past what int32 can count are drawn whole."""
    layers, shape = (shape[0], shape[1:]) if layered else (1, shape)
    drawn, grid = _drawn_axes(shape), np.indices((layers, count), np.uint32)

    def below(bound: np.ndarray | int, draw: int) -> np.ndarray:
        return hash_grid(grid[0], grid[1], derive_seed(seed, draw)).astype(np.int64) % bound

    length, stratum = math.prod(shape[drawn:]), np.arange(count)
    size, longer = divmod(length, count)
    flat = stratum * size + np.minimum(stratum, longer)
    flat = np.minimum(flat + below(np.maximum(size + (stratum < longer), 1), 0), length - 1)
    indices = [below(extent, axis + 1) for axis, extent in enumerate(shape[:drawn])]
    indices += np.unravel_index(flat, shape[drawn:])
    return tuple((each if layered else each[0]).astype(np.int32) for each in indices)


def take(places: Places, x: jax.Array) -> jax.Array:
    """The values at the probes, of any array that broadcasts to the tensor."""
    shape = places[0].shape
    indices = *jnp.indices(shape, jnp.int32, sparse=True)[:-1], *places
    zeros = jnp.zeros(shape, jnp.int32)
    at = tuple(index if size > 1 else zeros for index, size in zip(indices, x.shape, strict=False))
    return x.at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)


def weights(layer_shapes: list[Shape], count: int) -> jax.Array:
    """`[len(layer_shapes), count]`: the elements that each probe stands for.

    Sums so weighted are unbiased, and exact once `count` reaches a layer's size.
    """
    drawn = np.array([[math.prod(shape[: _drawn_axes(shape)])] for shape in layer_shapes])
    stratified = np.array([[math.prod(shape[_drawn_axes(shape) :])] for shape in layer_shapes])
    size, longer = (jnp.asarray(part, jnp.int32) for part in np.divmod(stratified, count))
    sizes = size + (jnp.arange(count, dtype=jnp.int32)[None] < longer)
    return sizes.astype(jnp.float32) * drawn.astype(np.float32)


def _drawn_axes(shape: Shape) -> int:
    return next(a for a in range(len(shape)) if math.prod(shape[a:]) <= _MOST_STRATIFIED)
