"""The numbers that every tensor shares in one update, worked out once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dosa_optax._core import noise, xla
from dosa_optax._core.checks import require_choice, require_decay, require_number
from dosa_optax._core.numerics import newest_weight

DEFAULT_B2 = 0.999
_SMALLEST_EPS = 1e-18
# Momentum's decay is a half after so many steps.
_RAMP = 10


class Hyperparameters(NamedTuple):
    """Adam's scalars as float32. `eps_root` is None when it is known to be zero."""

    b1: jax.Array
    b2: jax.Array
    eps: jax.Array
    eps_root: jax.Array | None

    @classmethod
    def of(
        cls, b1: ArrayLike, b2: ArrayLike, eps: ArrayLike, eps_root: ArrayLike = 0.0
    ) -> "Hyperparameters":
        def decay(value: ArrayLike) -> jax.Array:
            if isinstance(value, int | float):
                return jnp.float32(value)
            # bfloat16 rounds every decay above 0.998 to 1, which would freeze the moment.
            value = jnp.asarray(value, jnp.float32)
            return jnp.where(value >= 1, DEFAULT_B2, value)

        unused = isinstance(eps_root, int | float) and eps_root == 0
        least = jnp.maximum(jnp.asarray(eps, jnp.float32), _SMALLEST_EPS)
        return cls(decay(b1), decay(b2), least, None if unused else as_scalar(eps_root))

    def denominator(self, root: jax.Array) -> jax.Array:
        """`sqrt(v + eps_root) + eps`, given `root = sqrt(v)`."""
        if self.eps_root is not None:
            root = jnp.sqrt(root * root + self.eps_root)
        return root + self.eps


def check_hyperparameters(
    b1: ArrayLike, b2: ArrayLike, eps: ArrayLike, eps_root: ArrayLike
) -> None:
    require_decay("b1", b1)
    require_decay("b2", b2)
    require_number("eps", eps, "[0, inf)")
    require_number("eps_root", eps_root, "[0, inf)")


class Thresholds(NamedTuple):
    """The largest RMS of a compressed tensor's direction, and of an exact one's update."""

    compressed: ArrayLike | None = None
    exact: ArrayLike | None = None

    @classmethod
    def of(cls, clipping_threshold: ArrayLike | str | None) -> "Thresholds":
        if isinstance(clipping_threshold, str):
            require_choice("clipping_threshold", clipping_threshold, ("auto", None))
            return cls(compressed=1.0)
        if clipping_threshold is not None:
            require_number("clipping_threshold", clipping_threshold, "(0, inf]")
        return cls(clipping_threshold, clipping_threshold)


class Scalars(NamedTuple):
    """What changes from step to step.

    Attributes:
      step: counted from 1.
      weight: the newest gradient's, in an anchor.
      longest_v_decay: `b2`, or less while the start of the run is being forgotten.
      decay: of momentum. It starts at 0, so that the first steps are not short.
      corrections: Adam's for the bias of `mu`, of the next `mu`, and of `nu`.
      keys: of this step's rounding noise.
    """

    step: jax.Array
    hyper: Hyperparameters
    weight: jax.Array
    longest_v_decay: jax.Array
    decay: jax.Array
    corrections: tuple[jax.Array, ...]
    keys: noise.Keys
    thresholds: Thresholds = Thresholds()

    @classmethod
    def at(cls, step: jax.Array, hyper: Hyperparameters, forget_start: bool) -> "Scalars":
        t = step.astype(jnp.float32)
        decays = jnp.stack([hyper.b1, hyper.b1, hyper.b2])
        weights = newest_weight(decays, t + jnp.array([0, 1, 0], jnp.float32))
        # Adafactor's weight, which forgets the first, large gradients sooner than `b2` does.
        least_weight = t**-0.8 if forget_start else 0.0
        return cls(
            step,
            hyper,
            jnp.maximum(weights[2], least_weight),
            jnp.minimum(hyper.b2, 1 - least_weight),
            jnp.minimum(hyper.b1, (t - 1) / (t - 1 + _RAMP)),
            xla.computed_once(tuple(jnp.unstack(weights / (1 - decays)))),
            noise.keys(step, stream=0),
        )

    def clipped_at(self, thresholds: Thresholds) -> "Scalars":
        return self._replace(thresholds=jax.tree.map(as_scalar, thresholds))


def as_scalar(value: ArrayLike) -> jax.Array:
    """An option as float32, so that changing it compiles nothing."""
    return jnp.asarray(value, jnp.float32)
