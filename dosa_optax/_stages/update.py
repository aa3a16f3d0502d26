"""One tensor's update: its direction, the clip, then momentum."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax import _xla
from dosa_optax._maths import hashing, rule, sketch, subspace
from dosa_optax._maths.blend import blend
from dosa_optax._maths.matrix import Matrix
from dosa_optax._maths.momentum import predicted_mean_square
from dosa_optax._maths.numerics import (
    Hyperparameters,
    clean,
    narrow,
    ratio,
    straight_through,
    widen,
)
from dosa_optax._stages.handoff import AVERAGED, GRADIENT, Patch, Source
from dosa_optax._stages.sketch import Sketched
from dosa_optax._storage.dense import DenseMomentum, Stored
from dosa_optax._storage.subspace import SubspaceMomentum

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


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def compressed(
    matrix: Matrix,
    dense: DenseMomentum | SubspaceMomentum | None,
    nesterov: bool,
    unrounded: bool,
    layer: jax.Array | None,
    own: Own,
    shared: tuple[Patch | None, Blend | None, jax.Array, Step],
    _: None,
) -> tuple[jax.Array, Stored | None]:
    """The update, and the new momentum. An `unrounded` update is free of this step's rounding."""
    (source, energy, patched, stored), (patch, blending, salt, step) = own, shared
    matrix = matrix.at(layer)
    patches = None
    if patch is not None:
        patches = _Patches(_xla.computed_once(patch.spread(layer)), patch.rescaled)
    if blending is None:
        direction = _direction(source, None, patches, step)
        if patched is not None:
            energy *= ratio(patched, jnp.mean(energy, matrix.across, keepdims=True))
    else:
        blended = _blended_direction(matrix, source, patches, blending, step)
        direction = widen(blended)
        energy = _xla.mean_of(lambda x: widen(x) ** 2, blended, matrix.along)

    clip, mean_energy = jnp.float32(1), jnp.mean(energy, matrix.across, keepdims=True)
    if step.threshold is not None:
        clip = rule.clipping_factor(mean_energy, step.threshold)
    if dense is None or stored is None:
        return narrow(clip * direction, source.grad.dtype), None

    dense = dataclasses.replace(dense, matrix=matrix)
    decay = rule.momentum_decay(step.hyper.b1, step.count - 1, rule.DENSE_RAMP)
    # The pool has already averaged the tiles that hold wider momentum.
    damped = 1 if patches is None else patches.contents != AVERAGED
    if isinstance(dense, SubspaceMomentum):
        separable = blending is None and source.is_separable
        whole = narrow(direction, source.grad.dtype)
        x, gains = source.separated(matrix, step.hyper) if separable else (whole, (1.0, 1.0))
        old = dense.unpack(stored).started()
        projected = dense.project(x, (gains[0] * clip, gains[1]), old.bases)
        norm = (clip * jnp.sqrt(mean_energy * float(matrix.rows * matrix.columns))).reshape(
            -1, 1, 1
        )
        factors, new = subspace.advance(old, subspace.sane(projected, old, norm), decay, nesterov)
        update = clip * (direction if separable else widen(whole)) + damped * dense.product(factors)
        return narrow(update, source.grad.dtype), dense.pack(new)

    kept = decay * damped
    added = (1 - kept) * clip * direction

    def mean_square() -> jax.Array:
        return predicted_mean_square(dense.mean_square(stored), energy * clip**2, decay)

    noise = hashing.Noise(hashing.derive_seed(salt, step.count), layer)
    written = dense.write(stored, kept, added, mean_square, noise)
    update = kept * dense.read(stored) + added
    if not unrounded:
        update = dense.format.repayment(dense.read(written), update, decay)
    update = kept * update + added if nesterov else update
    if dense.format.is_integer:
        # Integers carry no derivative to later steps, so this one takes all that the sum would.
        update = straight_through(update, clip * direction)
    return narrow(update, source.grad.dtype), written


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
    return _xla.overwrite_in_parts(of_part, grad, rest, *parts).reshape(matrix.shape)
