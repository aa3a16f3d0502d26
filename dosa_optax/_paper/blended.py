"""A tensor's direction under the anchored residual blend, Eq. 8."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._paper import sketch
from dosa_optax._paper.blend import blend
from dosa_optax._paper.sketches import Sketched
from dosa_optax._step import rule, sums, xla
from dosa_optax._step.direction import Direction, Source
from dosa_optax._step.layers import Tree
from dosa_optax._step.matrix import Matrix
from dosa_optax._step.numerics import Hyperparameters, narrow, widen
from dosa_optax._step.scalars import Scalars

_DEEP_STACK = 8


class Blend(NamedTuple):
    """The blend never falls below `floor` times the anchor."""

    sketch: Sketched
    alpha: jax.Array
    floor: jax.Array


def blended(matrix: Matrix, direction: Direction, blending: Blend, scalars: Scalars) -> Direction:
    """Decoding is too dear to repeat, so the direction takes the gradient's place."""
    source, promoted = direction.source, direction.promoted
    has_v = promoted.has_v() if promoted else None
    if promoted:
        readers = [direction.mean_square, blending.sketch.buckets.sum()]
        source = dataclasses.replace(source, grad=xla.after(source.grad, readers, scalars.step))
    stored = xla.finished(_elements(matrix, source, has_v, blending, scalars.hyper), scalars.step)
    source = dataclasses.replace(source, grad=stored)
    direction = dataclasses.replace(direction, source=source, blended=True)
    energy = sums.mean_of(lambda x: widen(x) ** 2, stored, matrix.along, zero_where=has_v)
    # Spread over all lines, what the pool's tiles add is right for the clip.
    energy += 0.0 if direction.from_pool is None else direction.from_pool
    mean_square = jnp.mean(energy, matrix.across, keepdims=True)
    return dataclasses.replace(direction, energy=energy, mean_square=mean_square)


def _elements(
    matrix: Matrix, source: Source, has_v: jax.Array | None, blending: Blend, hyper: Hyperparameters
) -> jax.Array:
    """In the gradient's dtype. Tiles with a `v` of their own keep the gradient."""

    def direction(source: Source, has_v: jax.Array | None, decoded: jax.Array) -> jax.Array:
        v = blend(source.root**2, decoded, blending.alpha, blending.floor)
        elements = narrow(rule.precondition(source.clean, jnp.sqrt(v), hyper), source.grad.dtype)
        return elements if has_v is None else jnp.where(has_v, source.grad, elements)

    folded, axis = blending.sketch, int(matrix.stacked)
    if not folded.sketcher.columns or matrix.stacked > 1:
        return direction(source, has_v, folded.decode())

    # A deep stack goes by whole layers, and anything else by whole periods of rows.
    by_layer, all_buckets = matrix.layers >= _DEEP_STACK, folded.sketcher.by_layer(folded.buckets)

    def of_part(grad: jax.Array, rest: Tree, start: jax.Array | int) -> jax.Array:
        limit, anchor, has_v, buckets = rest
        buckets, start = (buckets, 0) if by_layer else (all_buckets, start)
        decoded = sketch.unfold(buckets, grad.shape[axis], folded.seed, start)
        part = dataclasses.replace(source, grad=grad, limit=limit, anchor=anchor)
        return direction(part, has_v, decoded.reshape(grad.shape))

    grad, *rest = jax.tree.map(matrix.joined, (source.grad, source.limit, source.anchor, has_v))
    rest.append(all_buckets if by_layer else None)
    parts = (0, 1) if by_layer else (axis, all_buckets.shape[-2])
    return xla.overwrite_in_parts(of_part, grad, rest, *parts).reshape(matrix.shape)
