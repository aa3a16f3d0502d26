"""The mean square of an update, per tensor or slice, without holding the update in memory."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from dosa_optax._maths.anchors import Factored
from dosa_optax._maths.numerics import inside_loop, unshared, widen
from dosa_optax._maths.words import QUARTERS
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

    def energy(block: jax.Array) -> jax.Array:
        values = inside_loop(block, lambda: update(block))
        return jnp.sum(values * values)

    energies = jax.lax.map(energy, jnp.arange(tiling.blocks, dtype=jnp.int32))
    return energies.reshape(tiling.slices, -1).sum(axis=1) / float(tiling.length)


def has_shortcut(tensor: Tensor, handoff: Handoff) -> bool:
    """Whether `from_factors` applies, given that there is no blend."""
    paged = (
        handoff.select is not None and tensor.index in handoff.select.blueprint.candidates.starts
    )
    whole_rows = QUARTERS * tensor.tiling.span % tensor.matrix.columns == 0
    factored = isinstance(handoff.anchor.blueprint.anchor, Factored)
    return factored and (not paged or (whole_rows and not tensor.tiling.stripes))


def from_factors(tensor: Tensor, handoff: Handoff) -> jax.Array:
    """`plain` from one weighted pass over the gradient, plus the ledger's block energies.

    Epsilon is added to each factor rather than to their product. The two agree wherever it is
    negligible or dominant, and differ slightly in between.
    """
    matrix, tiling = tensor.matrix, tensor.tiling
    row, column, grand = handoff.factors[tensor.index]
    row, column, grand = map(handoff.hyper.denominator, (row, column * grand, grand))
    row_weight, pooled = 1 / row, jnp.zeros(matrix.slices, jnp.float32)
    window = None if handoff.select is None else handoff.select.window(tensor)
    if window is not None:
        paged = (window.age[:, 0] + window.age[:, 1] != 0).reshape(matrix.slices, -1)
        rows_per_block = QUARTERS * tiling.span // matrix.columns
        paged_rows = jnp.repeat(paged, rows_per_block, axis=1)[:, : matrix.rows]
        row_weight = jnp.where(paged_rows.reshape(row.shape), 0.0, row_weight)
        pooled = window.energy.reshape(matrix.slices, -1).sum(axis=1)
    grad = widen(unshared(handoff.grads[tensor.index], reader=3))
    scaled = grad * row_weight * (grand / column)
    anchored = jnp.sum(scaled * scaled, axis=matrix.row_axes + matrix.column_axes)
    return (anchored.reshape(matrix.slices) + pooled) / float(matrix.rows * matrix.columns)
