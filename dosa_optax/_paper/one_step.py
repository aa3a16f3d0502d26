"""Algorithm 1's score: Eq. 1 on frozen directions, with the paper's radius or an empirical one.

Steps are unscaled, so the secant measures `rate * beta` and every score is Eq. 1 over the rate.
All vectors live at the probes; the error of scaling their sums up enters the radius.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._paper import radii
from dosa_optax._paper.blend import blend
from dosa_optax._pool import evidence, scores
from dosa_optax._pool.evidence import Series
from dosa_optax._pool.lcb import Bounds
from dosa_optax._pool.rules import Scoring
from dosa_optax._pool.sampling import Sampler
from dosa_optax._state.blueprint import Slot
from dosa_optax._step.numerics import Hyperparameters, mix, newest_weight, ratio

_DECAY = 0.98


class Batches(NamedTuple):
    """Welford's running mean and sum of squared deviations of the scoring gradients."""

    count: Any
    mean: Any
    deviations: Any

    def add(self, grad: jax.Array) -> "Batches":
        count = self.count + 1
        mean = self.mean + (grad - self.mean) / count
        return Batches(count, mean, self.deviations + (grad - self.mean) * (grad - mean))


class OneStepProbes(NamedTuple):
    """What the last update froze, for the next gradient to score.

    Attributes:
      direction: the candidate's step minus the anchor's, as decoded.
      true_direction: the same from the probes' exact `m` and `v`.
      step: the last update, `u`.
      previous: the last scoring gradient, a mean over `previous_batches` batches.
      displacement: the sum of the updates since `previous` was taken.
      gain: the running mean of each probe's term of Eq. 1, and `series` that of their sums.
    """

    m: Any
    v: Any
    direction: Any
    true_direction: Any
    step: Any
    previous: Any
    previous_batches: Any
    displacement: Any
    gain: Any
    series: Any
    batches: Any


def slots(layers: int, probes: int, groups: int, rules: Scoring) -> OneStepProbes:
    probe, scalar, per_group = Slot((layers, probes)), Slot(()), Slot((groups,))
    averaged = rules.gradients == "next" and rules.radius == "empirical"
    return OneStepProbes(
        m=probe,
        v=probe,
        direction=probe,
        true_direction=probe if rules.directions == "sketch" else None,
        step=probe,
        previous=probe,
        previous_batches=scalar,
        displacement=probe,
        gain=probe if averaged else None,
        series=Series._make([scalar, *[per_group] * 4]) if averaged else None,
        batches=Batches(scalar, probe, probe) if rules.gradients == "batches" else None,
    )


def scoring_gradient(probes: OneStepProbes, grad: jax.Array) -> Batches:
    """The batches passed to `observe`, or else this step's gradient as a batch of one."""
    return probes.batches or Batches(jnp.float32(1), grad, jnp.zeros_like(grad))


def accumulate(probes: OneStepProbes, sampler: Sampler, fresh: Batches) -> OneStepProbes:
    """Adds this step's score to the running means, if the radius needs them."""
    if probes.series is None:
        return probes
    terms = _terms(probes, sampler, fresh)
    series = probes.series.add(sampler.fold_sums(terms)[0].sum(axis=-1), _DECAY)
    counted = (probes.previous_batches > 0) & (series.count > probes.series.count)
    gain = mix(probes.gain, terms, newest_weight(_DECAY, series.count))
    new, old = (gain, series), (probes.gain, probes.series)
    gain, series = jax.tree.map(lambda a, b: jnp.where(counted, a, b), new, old)
    return probes._replace(gain=gain, series=series)


def assess(probes: OneStepProbes, sampler: Sampler, fresh: Batches) -> Bounds:
    """`[groups, 1]` bounds on the predicted descent of exact `v`."""
    rules = sampler.rules
    if rules.radius == "paper":
        score, sampling_error = _estimate(sampler, _terms(probes, sampler, fresh))
        radius = _paper_radius(probes, sampler, fresh, sampling_error)
        return Bounds.around(score[:, None], radius[:, None])
    if probes.series is None:
        terms, noise = _on_batches(probes, sampler, fresh)
    else:
        terms, noise = probes.gain, probes.series.radius(_DECAY, rules.confidence)
    score, sampling_error = _estimate(sampler, terms)
    radius = jnp.hypot(evidence.critical_value(rules.confidence) * sampling_error, noise)
    tail = evidence.unseen_tail(sampler.fold_sums(terms)[0]) * sampler.candidates.unsampled
    lower, upper = score - radius + jnp.minimum(tail, 0), score + radius + jnp.maximum(tail, 0)
    return Bounds(score[:, None], lower[:, None], upper[:, None])


def freeze(
    probes: OneStepProbes,
    fresh: Batches,
    grad: jax.Array,
    anchor_root: jax.Array,
    decoded: list[jax.Array],
    has_v: jax.Array,
    hyper: Hyperparameters,
    count: jax.Array,
) -> OneStepProbes:
    """Algorithm 1, lines 10 and 1-4: updates the moments, then fixes the next directions."""
    m = mix(probes.m, grad, newest_weight(hyper.b1, count))
    v = mix(probes.v, grad * grad, newest_weight(hyper.b2, count))
    anchor = hyper.denominator(anchor_root)

    def direction(m: jax.Array, v: jax.Array) -> jax.Array:
        return m / anchor - m / hyper.denominator(jnp.sqrt(v))

    exact = direction(m, v)
    if not decoded:
        probes = probes._replace(direction=exact)
    else:
        sketched = direction(decoded[0], blend(anchor_root**2, decoded[1], alpha=1.0))
        probes = probes._replace(direction=sketched, true_direction=exact)

    in_use = jnp.where(has_v[:, None], hyper.denominator(jnp.sqrt(v)), anchor)
    step, scored = -grad / in_use, fresh.count > 0
    return probes._replace(
        m=m,
        v=v,
        step=step,
        previous=jnp.where(scored, fresh.mean, probes.previous),
        previous_batches=jnp.where(scored, fresh.count, probes.previous_batches),
        displacement=jnp.where(scored, 0.0, probes.displacement) + step,
        batches=jax.tree.map(jnp.zeros_like, probes.batches),
    )


def _estimate(sampler: Sampler, terms: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each group's sum, and its standard error."""
    total, error = evidence.jackknife(lambda sums: sums, sampler.fold_sums(terms)[0])
    return total, error * sampler.candidates.unsampled


def _norm(sampler: Sampler, x: jax.Array, z: float = 0.0) -> jax.Array:
    """The norm over all groups, moved by `z` standard errors."""
    unit = jnp.max(jnp.abs(x))
    total, error = _estimate(sampler, ratio(x, unit) ** 2)
    return unit * jnp.sqrt(jnp.maximum(total.sum() + z * jnp.linalg.norm(error), 0.0))


def _smoothness(
    probes: OneStepProbes, sampler: Sampler, fresh: Batches, z: float = 0.0
) -> jax.Array:
    change = _norm(sampler, fresh.mean - probes.previous, z)
    return scores.secant_smoothness(change, _norm(sampler, probes.displacement, -z))


def _terms(probes: OneStepProbes, sampler: Sampler, fresh: Batches) -> jax.Array:
    d, smoothness = probes.direction, _smoothness(probes, sampler, fresh)
    return scores.descent_from_products(fresh.mean * d, probes.step * d, d * d, smoothness)


def _noise_variance(probes: OneStepProbes, fresh: Batches) -> jax.Array:
    """Of one batch, per coordinate. With a single batch, all change is taken for noise."""
    change = (fresh.mean - probes.previous) ** 2 / 2
    return jnp.where(fresh.count > 1, ratio(fresh.deviations, fresh.count - 1), change)


def _on_batches(
    probes: OneStepProbes, sampler: Sampler, fresh: Batches
) -> tuple[jax.Array, jax.Array]:
    """Eq. 1's terms, and the radius of the batches' noise. Its share of the secant is removed."""
    d, critical = probes.direction, evidence.critical_value(sampler.rules.confidence)
    noise = _noise_variance(probes, fresh) * (1 / fresh.count + ratio(1.0, probes.previous_batches))
    change = (fresh.mean - probes.previous) ** 2
    # One batch cannot tell noise from change.
    total, error = _estimate(sampler, change - noise * (fresh.count > 1))
    wobble = jnp.sqrt(_estimate(sampler, 2 * change * noise)[0].sum())
    doubt = jnp.hypot(jnp.linalg.norm(error), wobble)
    displacement = _norm(sampler, probes.displacement)
    low, smoothness, high = (
        scores.secant_smoothness(jnp.sqrt(jnp.maximum(total.sum() + z * doubt, 0)), displacement)
        for z in (-critical, 0, critical)
    )
    terms = scores.descent_from_products(fresh.mean * d, probes.step * d, d * d, smoothness)
    curvature = _estimate(sampler, probes.step * d + d * d / 2)[0]
    variance = _estimate(sampler, _noise_variance(probes, fresh) * d * d / fresh.count)[0]
    of_secant = curvature * jnp.maximum(high - smoothness, smoothness - low)
    return terms, jnp.hypot(critical * jnp.sqrt(variance), of_secant)


def _paper_radius(
    probes: OneStepProbes, sampler: Sampler, fresh: Batches, sampling_error: jax.Array
) -> jax.Array:
    """Eq. 4, with every sampled quantity at the unfavourable end of its interval."""
    candidates, rules = sampler.candidates, sampler.rules
    groups, delta = len(candidates.groups), (1 - rules.confidence) / 3
    z = math.sqrt(2 * math.log(2 * groups / delta))
    loudest = jnp.sqrt(jnp.max(_noise_variance(probes, fresh)))
    sigma = loudest if rules.sigma is None else rules.sigma

    def at_most(terms: jax.Array) -> jax.Array:
        total, error = _estimate(sampler, terms)
        return jnp.abs(total) + z * error

    true = probes.direction if probes.true_direction is None else probes.true_direction
    smoothness = _smoothness(probes, sampler, fresh)
    secant_noise = radii.smoothness_deviation(
        sigma,
        int(candidates.layer_sizes.sum()),
        jnp.minimum(fresh.count, probes.previous_batches),
        _norm(sampler, probes.displacement, -z),
        delta,
    )
    return z * sampling_error + radii.certified_radius(
        gradient_deviation=radii.gradient_deviation(sigma, fresh.count, groups, delta),
        smoothness_deviation=secant_noise + _smoothness(probes, sampler, fresh, z) - smoothness,
        smoothness=smoothness,
        grad_norm=_norm(sampler, fresh.mean, z),
        anchor_norm=_norm(sampler, probes.step, z),
        direction_norm=jnp.sqrt(at_most(true**2)),
        anchor_dot_direction=at_most(probes.step * true),
        sketch_error=jnp.sqrt(at_most((probes.direction - true) ** 2)),
    )
