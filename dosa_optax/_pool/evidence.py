"""Bounds on a gain, and our empirical radii: errors from sampling and from noisy steps."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.typing import ArrayLike

from dosa_optax._core.numerics import mix, newest_weight, ratio

FOLDS = 16
# Set by simulation: 48 log-normal terms then cover 95%, and normal ones 97%.
_TAIL = 6


class Bounds(NamedTuple):
    """Each candidate's gain over the incumbent, and its confidence interval."""

    score: jax.Array
    lower: jax.Array
    upper: jax.Array

    @classmethod
    def around(cls, score: jax.Array, radius: ArrayLike) -> "Bounds":
        return cls(score, score - radius, score + radius)


def critical_value(confidence: float, freedom: ArrayLike = FOLDS - 1) -> jax.Array:
    """The two-sided Student quantile, for one degree of freedom or more.

    JAX has none, so it is interpolated in SciPy's: its log is nearly linear in `1 / freedom`.
    """
    inverses = np.linspace(1e-6, 1, 65, dtype=np.float32)
    logs = np.log(scipy.special.stdtrit(1 / inverses, (1 + confidence) / 2), dtype=np.float32)
    if isinstance(freedom, int):
        return jnp.float32(np.exp(np.interp(1 / freedom, inverses, logs)))
    return jnp.exp(jnp.interp(1 / jnp.asarray(freedom, jnp.float32), inverses, logs))


def jackknife(
    statistic: Callable[[jax.Array], jax.Array], fold_sums: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A statistic of sums and its standard error. The last axis of `fold_sums` is the fold."""
    # Adding up the other folds, unlike subtracting this one, survives a dominant fold.
    others = (1 - jnp.eye(FOLDS, dtype=fold_sums.dtype)) * (FOLDS / (FOLDS - 1))
    replicates = statistic(jnp.matmul(fold_sums, others, precision="highest"))
    centred = replicates - replicates.mean(-1, keepdims=True)
    unit = jnp.max(jnp.abs(centred), axis=-1, keepdims=True)
    error = unit[..., 0] * jnp.sqrt((FOLDS - 1) * jnp.mean(ratio(centred, unit) ** 2, axis=-1))
    return statistic(fold_sums.sum(-1, keepdims=True))[..., 0], error


def unseen_tail(fold_sums: jax.Array) -> jax.Array:
    """How far to stretch the interval of a sum, signed by the side on which its terms are skewed.

    A few probes mostly miss a long tail, and then understate both the sum and its error. This is
    the third-moment term of Johnson's t (JASA, 1978), enlarged because it is understated too.
    """
    centred = fold_sums - fold_sums.mean(-1, keepdims=True)
    unit = jnp.max(jnp.abs(centred), axis=-1, keepdims=True)
    scaled = ratio(centred, unit)
    return _TAIL * unit[..., 0] * ratio(jnp.sum(scaled**3, -1), jnp.sum(scaled**2, -1))


class Series(NamedTuple):
    """Running statistics of one score per candidate. It starts from zeros."""

    count: jax.Array  # type: ignore[assignment]
    mean: jax.Array
    variance: jax.Array
    lag_covariance: jax.Array
    last: jax.Array

    def add(self, score: jax.Array, decay: float) -> "Series":
        """Takes in one step's scores, unless one of them is not finite."""
        count = self.count + 1
        weight = newest_weight(decay, count)
        surprise = jnp.where(count > 1, score - self.mean, 0.0)
        new = Series(
            count,
            mix(self.mean, score, weight),
            (1 - weight) * (self.variance + weight * surprise**2),
            mix(self.lag_covariance, surprise * (self.last - self.mean), weight),
            score,
        )
        finite = jnp.all(jnp.isfinite(new.variance) & jnp.isfinite(score))
        return jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, self)

    def radius(self, decay: float, confidence: float) -> jax.Array:
        """Half-width of the mean's interval, widened for correlation between neighbours."""
        kept = decay**self.count
        samples = (1 + decay) / (1 - decay) * (1 - kept) / (1 + kept)
        # The estimate of a correlation runs low by about (1 + 4 rho) / n.
        measured = jnp.clip(ratio(self.lag_covariance, self.variance), -1, 1)
        correlation = jnp.clip(measured + ratio(1 + 4 * measured, samples), 0, 0.95)
        independent = samples * (1 - correlation) / (1 + correlation)
        freedom = jnp.maximum(independent - 1, 1)
        radius = critical_value(confidence, freedom) * jnp.sqrt(self.variance / freedom)
        return jnp.where(self.count >= 5, radius, jnp.inf)


def reconsider(
    series: Series, incumbent: jax.Array, due: jax.Array, decay: float, confidence: float
) -> tuple[jax.Array, Series]:
    """Algorithm 1, line 9, when `due`: the best lower bound wins if it beats the incumbent's 0.

    Scores are relative to the incumbent, so the series starts afresh after a switch.
    """
    lower = series.mean - series.radius(decay, confidence)
    choice = jnp.where(due & (jnp.max(lower) > 0), jnp.argmax(lower), incumbent).astype(jnp.int32)
    return choice, jax.tree.map(lambda x: jnp.where(choice == incumbent, x, 0), series)
