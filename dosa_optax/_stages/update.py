"""One tensor's update: its direction, the clip, then momentum."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax import _xla
from dosa_optax._maths import hashing, rule
from dosa_optax._maths.blend import blend
from dosa_optax._maths.matrix import Matrix
from dosa_optax._maths.momentum import predicted_mean_square
from dosa_optax._maths.numerics import Hyperparameters, clean, narrow, ratio, widen
from dosa_optax._stages.handoff import AVERAGED, GRADIENT, Patch, Source
from dosa_optax._stages.sketch import Sketched
from dosa_optax._storage.dense import DenseMomentum, Stored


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


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def compressed(
    matrix: Matrix,
    dense: DenseMomentum | None,
    nesterov: bool,
    source: Source,
    energy: jax.Array,
    patch: Patch | None,
    blending: Blend | None,
    stored: Stored,
    salt: jax.Array,
    step: Step,
) -> tuple[jax.Array, Stored]:
    """The update, and the new momentum. `energy` is each line's mean square under the anchor."""
    root, contents = source.root, patch and _xla.computed_once(patch.spread())
    if blending is not None:
        root = jnp.sqrt(blend(root**2, blending.sketch.decode(), blending.alpha, step.blend_floor))
    direction = rule.precondition(source.clean, root, step.hyper)
    if patch is not None:
        direction = jnp.where(contents == GRADIENT, direction, widen(source.grad))
        energy *= ratio(patch.mean_square, jnp.mean(energy, matrix.across, keepdims=True))
    if blending is not None:
        energy = _xla.mean_of(direction**2, matrix.along)

    clip = jnp.float32(1)
    if step.threshold is not None:
        clip = rule.clipping_factor(jnp.mean(energy, matrix.across, keepdims=True), step.threshold)
    if dense is None:
        return narrow(clip * direction, source.grad.dtype), stored

    decay = rule.momentum_decay(step.hyper.b1, step.count - 1, rule.DENSE_RAMP)
    # The pool has already averaged the tiles that hold wider momentum.
    kept = decay if patch is None else decay * (contents != AVERAGED)
    added = (1 - kept) * clip * direction

    def mean_square() -> jax.Array:
        return predicted_mean_square(dense.mean_square(stored), energy * clip**2, decay)

    new = dense.write(stored, kept, added, mean_square, hashing.derive_seed(salt, step.count))
    update = dense.format.repayment(dense.read(new), kept * dense.read(stored) + added, decay)
    return narrow(kept * update + added if nesterov else update, source.grad.dtype), new


@functools.partial(jax.jit, static_argnums=(0, 1))
def exact(
    matrix: Matrix, nesterov: bool, grad: jax.Array, mu: jax.Array, nu: jax.Array, step: Step
) -> tuple[jax.Array, jax.Array]:
    """Adam's update, and its new `mu`. `nu` already includes this gradient."""
    cleaned = clean(grad)
    mu = rule.average(mu.astype(jnp.float32), cleaned, step.hyper.b1).astype(mu.dtype)
    update = rule.adam_direction(cleaned, widen(mu), nu, step.hyper, step.count, nesterov)
    if step.exact_threshold is not None:
        mean_square = jnp.mean(update * update, matrix.axes, keepdims=True)
        update *= rule.clipping_factor(mean_square, step.exact_threshold)
    return narrow(update, grad.dtype), mu
