"""Probes: a few fixed coordinates of every layer, which stand in for the whole (our extension)."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dosa_optax._step import hashing

View = Callable[[jax.Array], jax.Array]

_MOST_STRATIFIED = 2**31 - 1


def view(
    shape: tuple[int, ...], layers: int, count: int, seed: jax.Array, layer: jax.Array | None = None
) -> View:
    """Takes `[layers, count]` values from any array that broadcasts to `shape`.

    There is one from each of `count` equal strata. Axes past what int32 can count are drawn whole.
    With `layer`, the array holds that one alone, and gives its row.
    """
    rows, first = (layers, 0) if layer is None else (1, layer)
    layer_shape = shape[layers > 1 :]
    drawn = _drawn_axes(layer_shape)
    starts, sizes = _strata(np.array([math.prod(layer_shape[drawn:])]), count)

    def below(bound: ArrayLike, draw: int) -> jax.Array:
        words = hashing.hash_grid((rows, count), hashing.derive_seed(seed, draw), first)
        return (words % jnp.asarray(bound, jnp.uint32)).astype(jnp.int32)

    indices = [jnp.arange(rows, dtype=jnp.int32)[:, None]] * (layers > 1)
    indices += [below(size, axis + 1) for axis, size in enumerate(layer_shape[:drawn])]
    indices += jnp.unravel_index(starts + below(jnp.maximum(sizes, 1), 0), layer_shape[drawn:])

    def take(x: jax.Array) -> jax.Array:
        at = tuple(index * (size > 1) for index, size in zip(indices, x.shape, strict=False))
        return x.at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return take


def weights(layer_shapes: list[tuple[int, ...]], count: int) -> jax.Array:
    """`[len(layer_shapes), count]`: the elements that each probe stands for.

    Sums so weighted are unbiased, and exact once `count` reaches a layer's size.
    """
    parts = [
        (shape[:drawn], shape[drawn:]) for shape in layer_shapes for drawn in [_drawn_axes(shape)]
    ]
    drawn, stratified = (
        np.array([math.prod(p) for p in part]) for part in zip(*parts, strict=True)
    )
    return _strata(stratified, count)[1].astype(jnp.float32) * drawn[:, None].astype(np.float32)


def _drawn_axes(shape: tuple[int, ...]) -> int:
    return next(a for a in range(len(shape)) if math.prod(shape[a:]) <= _MOST_STRATIFIED)


def _strata(lengths: np.ndarray, count: int) -> tuple[jax.Array, jax.Array]:
    """Where each stratum starts, and its size."""
    size, longer = (jnp.asarray(part[:, None], jnp.int32) for part in np.divmod(lengths, count))
    index = jnp.arange(count, dtype=jnp.int32)[None]
    return index * size + jnp.minimum(index, longer), size + (index < longer)
