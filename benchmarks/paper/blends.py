"""The paper's blend as an optimizer, and a control that takes steps of the same length."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

import dosa_optax as dosa
from benchmarks.harness.weights import parameter_count
from benchmarks.paper.optimizers import WEIGHT_DECAY
from benchmarks.paper.training import Factory

Backend = Literal["scatter", "fold"]

TUNED_ALPHA = 0.75
_BYTES_PER_BUCKET = 4


def scale_by_blend(
    shapes: Any,
    alpha: float | str,
    backend: Backend,
    buckets_per_parameter: float = 0.1,
    widths: str = "uniform",
    tail_masses: Any = None,
) -> optax.GradientTransformation:
    """Eq. 8 with promotions suppressed, and `B = buckets_per_parameter * n`.

    The paper splits `B` evenly between sketches of `m` and `v`. Without promotions nothing reads
    the first, so this keeps only the second, at the same width.
    """
    floor = dosa.plan(shapes, 0.0, alpha=alpha).floor_bytes
    buckets = round(buckets_per_parameter * parameter_count(shapes) / 2)
    sketch = dosa.Sketch(backend=backend, share=1.0, moments="v", tail_masses=tail_masses)
    budget = f"{floor + _BYTES_PER_BUCKET * buckets}B"
    return dosa.scale_by_dosa(budget, momentum=None, alpha=alpha, widths=widths, sketch=sketch)


def graft(
    direction: optax.GradientTransformation, length: optax.GradientTransformation
) -> optax.GradientTransformation:
    """The updates of `direction`, each tensor's rescaled to its norm under `length`."""

    def rescale(along: jax.Array, like: jax.Array) -> jax.Array:
        norm = jnp.linalg.norm(along)
        return along * (jnp.linalg.norm(like) / jnp.where(norm > 0, norm, 1.0))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        along, direction_state = direction.update(grads, state[0], params)
        like, length_state = length.update(grads, state[1], params)
        return jax.tree.map(rescale, along, like), (direction_state, length_state)

    return optax.GradientTransformation(
        lambda params: (direction.init(params), length.init(params)), update
    )


def descend(scaling: optax.GradientTransformation) -> Factory:
    return lambda rate, shapes: optax.chain(
        scaling, optax.add_decayed_weights(WEIGHT_DECAY), optax.scale_by_learning_rate(rate)
    )
