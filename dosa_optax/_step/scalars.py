"""The numbers that every tensor shares in one update, worked out once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dosa_optax._step import hashing, rule
from dosa_optax._step.numerics import Hyperparameters, newest_weight

DEFAULT_B2 = 0.999
_SMALLEST_EPS = 1e-18
# A long matrix takes its shorter factor from one of this many parts of its lines.
WINDOWS = 8
_LEAST_UNSEEN = 1e-4

# The largest RMS of a compressed tensor's direction, and of an exact one's update.
Thresholds = tuple[ArrayLike | None, ArrayLike | None]


class Scalars(NamedTuple):
    """What changes from step to step. A threshold of None means no clipping.

    Attributes:
      step: counted from 1.
      weight: the newest gradient's, in an anchor.
      decay: of dense momentum.
      adam: `rule.adam_coefficients`, for exact tensors.
      seed: of this step's rounding noise.
      window: which part of a long matrix's lines is read, and `unseen` the share not read so far.
    """

    step: jax.Array
    hyper: Hyperparameters
    weight: jax.Array
    decay: jax.Array
    adam: jax.Array
    seed: jax.Array
    window: jax.Array
    unseen: jax.Array
    threshold: jax.Array | None = None
    exact_threshold: jax.Array | None = None

    @classmethod
    def at(cls, step: jax.Array, hyper: Hyperparameters, forgets_early: bool) -> "Scalars":
        weight = newest_weight(hyper.b2, step)
        return cls(
            step,
            hyper,
            jnp.maximum(weight, rule.early_weight(step)) if forgets_early else weight,
            rule.momentum_decay(hyper.b1, step - 1, rule.DENSE_RAMP),
            rule.adam_coefficients(hyper, step),
            hashing.derive_seed(step),
            (step - 1) % WINDOWS,
            jnp.maximum(1 - step.astype(jnp.float32) / WINDOWS, _LEAST_UNSEEN),
        )

    def batched(self, x: jax.Array) -> jax.Array:
        """`x`, for a small computation that all tensors may share a kernel for: see `adam`.

        It must not depend on a gradient, which would then wait for the others.
        """
        return x * self.adam[-1]

    def clipped_at(self, thresholds: Thresholds) -> "Scalars":
        threshold, exact_threshold = map(scalar, thresholds)
        return self._replace(threshold=threshold, exact_threshold=exact_threshold)


def hyperparameters(
    b1: ArrayLike, b2: ArrayLike, eps: ArrayLike, eps_root: ArrayLike
) -> Hyperparameters:
    def decay(value: ArrayLike) -> jax.Array:
        # bfloat16 rounds every decay above 0.998 to 1, which would freeze the moment.
        value = jnp.asarray(value, jnp.float32)
        return jnp.where(value >= 1, DEFAULT_B2, value)

    unused = isinstance(eps_root, int | float) and eps_root == 0
    return Hyperparameters(
        decay(b1),
        decay(b2),
        jnp.maximum(jnp.asarray(eps, jnp.float32), _SMALLEST_EPS),
        None if unused else jnp.asarray(eps_root, jnp.float32),
    )


def scalar(value: ArrayLike | None) -> jax.Array | None:
    """An option as float32, so that changing it compiles nothing. None stays None."""
    return None if value is None else jnp.asarray(value, jnp.float32)
