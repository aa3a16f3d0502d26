"""One tensor's update: its direction, the clip, then momentum."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._paper import sketch
from dosa_optax._paper.blend import blend
from dosa_optax._stages.handoff import AVERAGED, GRADIENT, Patch, Source
from dosa_optax._stages.sketch import Sketched
from dosa_optax._step import bases as subspace
from dosa_optax._step import hashing, rule, xla
from dosa_optax._step.dense import DenseMomentum, Stored
from dosa_optax._step.formats import predicted_mean_square
from dosa_optax._step.matrix import Matrix
from dosa_optax._step.numerics import (
    Hyperparameters,
    clean,
    narrow,
    ratio,
    straight_through,
    widen,
)
from dosa_optax._step.subspace import SubspaceMomentum

_DEEP_STACK = 8


class Step(NamedTuple):
    """What all tensors share. A threshold of None means no clipping."""

    count: jax.Array  # type: ignore[assignment]
    hyper: Hyperparameters
    threshold: Any
    exact_threshold: Any
    blend_floor: jax.Array


class Blend(NamedTuple):
    sketch: Sketched
    alpha: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Patches:
    """A `Patch`, spread over its tensor."""

    contents: jax.Array
    rescaled: bool = dataclasses.field(metadata={"static": True})


class Own(NamedTuple):
    """`energy` is each line's mean square under the anchor, and `patched` each layer's as it is."""

    source: Source
    energy: jax.Array
    patched: jax.Array | None
    stored: Stored | None


class _Clipped(NamedTuple):
    """A tensor's direction, which is `clip * of(stored)`, with each line's mean square.

    `damped` is false where the pool has already averaged a tile in wider momentum.
    """

    stored: jax.Array
    of: Callable[[jax.Array], jax.Array]
    clip: jax.Array
    energy: jax.Array
    damped: Any


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def compressed(
    matrix: Matrix,
    dense: DenseMomentum | SubspaceMomentum | None,
    nesterov: bool,
    repay: bool,
    layer: jax.Array | None,
    own: Own,
    shared: tuple[Patch | None, Blend | None, jax.Array, Step],
    _: None,
) -> tuple[jax.Array, Stored | None]:
    """The update, and the new momentum. `repay` is as in `Format.repaid`."""
    (patch, blending, salt, step), matrix = shared, matrix.at(layer)
    direction = _clipped(matrix, own, patch, blending, step, layer)
    decay = rule.momentum_decay(step.hyper.b1, step.count - 1, rule.DENSE_RAMP)
    if dense is None or own.stored is None:
        update, new = direction.clip * direction.of(direction.stored), None
    elif isinstance(dense, SubspaceMomentum):
        separable = blending is None and own.source.is_separable
        gains = own.source.gains(matrix, step.hyper) if separable else None
        dense = dataclasses.replace(dense, matrix=matrix)
        update, new = _in_subspace(dense, own.stored, direction, gains, decay, nesterov)
    else:
        noise = hashing.Noise(hashing.derive_seed(salt, step.count), layer)
        dense = dataclasses.replace(dense, matrix=matrix)
        update, new = _averaged(dense, own.stored, direction, noise, decay, nesterov, repay)
    return narrow(update, own.source.grad.dtype), new


def _clipped(
    matrix: Matrix, own: Own, patch: Patch | None, blending: Blend | None, step: Step, layer: Any
) -> _Clipped:
    source, energy, patched, _ = own
    patches = None
    if patch is not None:
        patches = _Patches(xla.computed_once(patch.spread(layer)), patch.rescaled)

    def anchored(grad: jax.Array) -> jax.Array:
        return _direction(dataclasses.replace(source, grad=grad), None, patches, step)

    stored = source.grad
    if blending is not None:
        stored = _blended_direction(matrix, source, patches, blending, step)
        energy = xla.mean_of(lambda x: widen(x) ** 2, stored, matrix.along)
    elif patched is not None:
        energy *= ratio(patched, jnp.mean(energy, matrix.across, keepdims=True))
    clip = jnp.float32(1)
    if step.threshold is not None:
        clip = rule.clipping_factor(jnp.mean(energy, matrix.across, keepdims=True), step.threshold)
    damped = 1 if patches is None else patches.contents != AVERAGED
    return _Clipped(stored, anchored if blending is None else widen, clip, energy * clip**2, damped)


def _averaged(
    dense: DenseMomentum,
    old: Stored,
    direction: _Clipped,
    noise: hashing.Noise,
    decay: jax.Array,
    nesterov: bool,
    repay: bool,
) -> tuple[jax.Array, Stored]:
    stored, of, clip, energy, damped = direction
    kept, plain = decay * damped, of(stored)
    added = (1 - kept) * clip * plain

    def mean_square() -> jax.Array:
        return predicted_mean_square(dense.mean_square(old), energy, decay)

    new = dense.write(old, kept, added, mean_square, noise)
    update = dense.read(new)
    if repay:
        update = dense.format.repayment(update, kept * dense.read(old) + added, decay)
    if nesterov:
        update = rule.average(update, clip * of(xla.read_again(stored, new.values)), kept)
    # Integers carry no derivative to later steps, so this one takes all that their sum would.
    return straight_through(update, clip * plain) if dense.format.is_integer else update, new


def _in_subspace(
    dense: SubspaceMomentum,
    stored: Stored,
    direction: _Clipped,
    gains: tuple[jax.Array, jax.Array] | None,
    decay: jax.Array,
    nesterov: bool,
) -> tuple[jax.Array, Stored]:
    """With `gains` the products read the gradient itself, and the direction is never stored."""
    x, of, clip, energy, damped = direction
    if gains is None:
        x, of = narrow(of(x), x.dtype), widen
    matrix, old, (rows, columns) = dense.matrix, dense.unpack(stored).started(), gains or (1.0, 1.0)
    projected = dense.project(x, (rows * clip, columns), old.bases)
    norm = jnp.sqrt(energy.sum(matrix.across) * matrix.count(matrix.along)).reshape(-1, 1, 1)
    factors, new = subspace.advance(old, subspace.sane(projected, old, norm), decay, nesterov)
    return clip * of(x) + damped * dense.product(factors), dense.pack(new)


@functools.partial(jax.jit, static_argnums=(0, 1))
def exact(
    matrix: Matrix, nesterov: bool, layer: Any, own: Any, step: Step, _: None
) -> tuple[jax.Array, jax.Array]:
    """Adam's update, and its new `mu`. `nu` already includes this gradient."""
    grad, mu, nu = own
    cleaned = clean(grad)
    mu = rule.average(mu.astype(jnp.float32), cleaned, step.hyper.b1).astype(mu.dtype)
    update = rule.adam_direction(cleaned, widen(mu), nu, step.hyper, step.count, nesterov)
    if step.exact_threshold is not None:
        mean_square = jnp.mean(update * update, matrix.axes, keepdims=True)
        update *= rule.clipping_factor(mean_square, step.exact_threshold)
    return narrow(update, grad.dtype), mu


def _direction(
    source: Source, root: jax.Array | None, patches: _Patches | None, step: Step
) -> jax.Array:
    """Under `root` if one is given, except where the pool has patched the gradient."""
    anchored = source.direction(step.hyper)
    direction = anchored if root is None else rule.precondition(source.clean, root, step.hyper)
    if patches is None or (patches.rescaled and root is None):
        return direction
    patched = anchored if patches.rescaled else widen(source.grad)
    return jnp.where(patches.contents == GRADIENT, direction, patched)


def _blended_direction(
    matrix: Matrix, source: Source, patches: _Patches | None, blending: Blend, step: Step
) -> jax.Array:
    """The direction under Eq. 8, in the gradient's dtype so that it can take its place."""

    def direction(source: Source, patches: _Patches | None, decoded: jax.Array) -> jax.Array:
        v = blend(source.root**2, decoded, blending.alpha, step.blend_floor)
        return narrow(_direction(source, jnp.sqrt(v), patches, step), source.grad.dtype)

    folded, axis = blending.sketch, int(matrix.stacked)
    if not folded.sketcher.columns:
        return direction(source, patches, folded.decode())

    # A deep stack goes by whole layers, and anything else by whole periods of rows.
    by_layer, all_buckets = matrix.layers >= _DEEP_STACK, folded.sketcher.by_layer(folded.buckets)

    def of_part(grad: jax.Array, rest: Any, start: Any) -> jax.Array:
        limit, anchor, patches, buckets = rest
        buckets, start = (buckets, 0) if by_layer else (all_buckets, start)
        decoded = sketch.unfold(buckets, grad.shape[axis], folded.seed, start)
        part = dataclasses.replace(source, grad=grad, limit=limit, anchor=anchor)
        return direction(part, patches, decoded.reshape(grad.shape))

    grad, *rest = jax.tree.map(matrix.joined, (source.grad, source.limit, source.anchor, patches))
    rest.append(all_buckets if by_layer else None)
    parts = (0, 1) if by_layer else (axis, all_buckets.shape[-2])
    return xla.overwrite_in_parts(of_part, grad, rest, *parts).reshape(matrix.shape)
