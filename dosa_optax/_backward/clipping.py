"""Clipping gradients that never all exist."""

from typing import Any

import jax
import jax.numpy as jnp

from dosa_optax._state.anchors import AnchorState
from dosa_optax._states import find, is_stage
from dosa_optax._step import sums
from dosa_optax._step.layers import Operands, per_tensor
from dosa_optax._step.numerics import squares, widen


def clip(
    grads: list[jax.Array], axes: list[int | None], max_norm: Any, state: Any
) -> tuple[list[jax.Array], jax.Array]:
    """Clips each *piece*: a layer along its entry of `axes`, or else a whole tensor.

    Returns:
      The gradients, and their global norm before clipping.
    """
    last = find(state)[0].anchor.norm
    clipped, total = [], jnp.float32(0)
    for grad, axis in zip(grads, axes, strict=True):
        pieces = grad[None] if axis is None else jnp.moveaxis(grad, axis, 0)
        pieces, of_tensor = per_tensor(_clip_pieces, Operands(pieces, (max_norm, last)), None)
        clipped.append(
            pieces.reshape(grad.shape) if axis is None else jnp.moveaxis(pieces, 0, axis)
        )
        total += of_tensor
    norm = jnp.sqrt(total)
    # After a step without a usable gradient, the one before is the better guess.
    return clipped, jnp.where((norm > 0) & jnp.isfinite(norm), norm, last)


def with_norm(state: Any, norm: jax.Array) -> Any:
    def store(node: Any) -> Any:
        if not is_stage(node) or not isinstance(node, AnchorState):
            return node
        return node._replace(norm=jax.tree.map(lambda old: norm.astype(old.dtype), node.norm))

    return jax.tree.map(store, state, is_leaf=is_stage)


@jax.jit
def _clip_pieces(
    layer: Any, pieces: jax.Array, shared: Any, _: None
) -> tuple[jax.Array, jax.Array]:
    """What is not finite adds nothing to a norm, and stays as it is for DOSA to count."""
    max_norm, last = shared
    totals = squares(pieces)
    if pieces.ndim > 1 and pieces.size:
        mean = sums.mean_of(squares, pieces, tuple(range(1, pieces.ndim)))
        totals = mean * float(pieces[0].size)
    factor = max_norm / jnp.maximum(jnp.maximum(max_norm, last), jnp.sqrt(totals))
    wide = pieces if jnp.iscomplexobj(pieces) else widen(pieces)
    return (wide * factor).astype(pieces.dtype), totals.sum()
