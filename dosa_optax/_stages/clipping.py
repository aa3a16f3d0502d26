"""The mean square of an update, per tensor or slice, without holding the update in memory."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from dosa_optax._maths.anchors import Factored
from dosa_optax._maths.numerics import inside_loop, unshared, widen
from dosa_optax._stages.carrier import Handoff
from dosa_optax._storage.layout import Tensor


def plain(tensor: Tensor, update: jax.Array) -> jax.Array:
    """`[slices]`. Accelerators fuse this; a CPU would store `update` first."""
    axes = tuple(range(tensor.matrix.stacked, update.ndim))
    return jnp.mean(update * update, axis=axes).reshape(tensor.matrix.slices)


def by_blocks(tensor: Tensor, update: Callable[[jax.Array | None], jax.Array]) -> jax.Array:
    """`plain` for an unsharded tensor, computing one block of the update at a time."""
    tiling = tensor.tiling
    if tiling.blocks == 1:
        return plain(tensor, update(None))

    # Rows that the tensor's own do not cut short are computed in vectorised runs.
    run = math.gcd(tensor.matrix.columns, tiling.span)

    def energy(block: jax.Array) -> jax.Array:
        values = inside_loop(block, lambda: update(block).reshape(-1, run))
        return jnp.sum(values * values)

    energies = jax.lax.map(energy, jnp.arange(tiling.blocks, dtype=jnp.int32))
    return energies.reshape(tiling.slices, -1).sum(axis=1) / float(tiling.length)


def shortcut(tensor: Tensor, handoff: Handoff) -> jax.Array | None:
    """`plain` for an update without a blend, if it can be had without computing the update."""
    window = None if handoff.select is None else handoff.select.window(tensor)
    matrix = tensor.matrix
    if window is None:
        factored = isinstance(handoff.anchor.blueprint.anchor, Factored)
        return _from_factors(tensor, handoff) if factored else None
    if handoff.has_sketches or tensor.tiling.slices != matrix.slices:
        return None
    energy = window.energy.reshape(matrix.slices, -1).sum(axis=1)
    return energy / float(matrix.rows * matrix.columns)


def _from_factors(tensor: Tensor, handoff: Handoff) -> jax.Array:
    """One weighted pass over the gradient.

    Epsilon is added to each factor rather than to their product. The two agree wherever it is
    negligible or dominant, and differ slightly in between.
    """
    matrix = tensor.matrix
    row, column, grand = handoff.factors[tensor.index]
    row, column, grand = map(handoff.hyper.denominator, (row, column * grand, grand))
    grad = widen(unshared(handoff.grads[tensor.index], reader=3))
    scaled = grad * (1 / row) * (grand / column)
    energy = jnp.sum(scaled * scaled, axis=matrix.row_axes + matrix.column_axes)
    return energy.reshape(matrix.slices) / float(matrix.rows * matrix.columns)
