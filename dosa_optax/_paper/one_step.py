"""Algorithm 1's score: Eq. 1 on frozen directions, with the paper's radius or an empirical one.

Steps are unscaled, so the secant measures `rate * beta` and every score is Eq. 1 over the rate.
All vectors live at the probes; the error of scaling their sums up enters the radius.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._core.numerics import mix, newest_weight, ratio
from dosa_optax._layout.blueprint import Slot
from dosa_optax._paper import descent, radii
from dosa_optax._pool import evidence
from dosa_optax._pool.candidates import Candidates
from dosa_optax._pool.evidence import Bounds, Series
from dosa_optax._pool.scores import Measured, Score, Seen
from dosa_optax._sketch.blend import blend

_DECAY = 0.98


class Batches(NamedTuple):
    """Welford's running mean and sum of squared deviations of the scoring gradients."""

    count: jax.Array  # type: ignore[assignment]
    mean: jax.Array
    deviations: jax.Array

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

    m: jax.Array
    v: jax.Array
    direction: jax.Array
    true_direction: jax.Array | None
    step: jax.Array
    previous: jax.Array
    previous_batches: jax.Array
    displacement: jax.Array
    gain: jax.Array | None
    series: Series | None
    batches: Batches | None


@dataclasses.dataclass(frozen=True)
class OneStep(Score):
    """`radius` is the optimizer's, and the other two are `Promotion`'s."""

    radius: str
    directions: str
    gradients: str

    usual_tier = "v"
    probe_share = 1 / 20

    @property
    def reads_sketches(self) -> bool:
        return self.directions == "sketch"

    @property
    def certifies(self) -> bool:
        return self.radius == "paper"

    def describe(self) -> list[str]:
        return ["one_step", self.radius, self.directions, self.gradients]

    def slots(self, candidates: Candidates) -> OneStepProbes:
        probe, scalar = Slot((len(candidates.layer_shapes), candidates.probes)), Slot(())
        averaged = self.gradients == "next" and self.radius == "empirical"
        series = Series._make([scalar, *[Slot((len(candidates.groups),))] * 4])
        others = {
            "true_direction": probe if self.reads_sketches else None,
            "previous_batches": scalar,
            "gain": probe if averaged else None,
            "series": series if averaged else None,
            "batches": Batches._make([scalar, probe, probe])
            if self.gradients == "batches"
            else None,
        }
        return OneStepProbes._make(others.get(field, probe) for field in OneStepProbes._fields)

    def measure(self, probes: OneStepProbes, seen: Seen) -> Measured:
        """On the batches passed to `observe`, or else on this step's gradient as a batch of one."""
        fresh = probes.batches or Batches(jnp.float32(1), seen.grad, jnp.zeros_like(seen.grad))
        scored = _accumulate(probes, seen, fresh)
        due = (fresh.count > 0 if probes.batches else seen.due) & (probes.previous_batches > 0)
        assess = _certify if self.certifies else _assess
        return Measured(_freeze(scored, seen, fresh), due, lambda: assess(scored, seen, fresh))

    def recall(self, probes: OneStepProbes, v: jax.Array, seen: Seen) -> Measured:
        """Eq. 1 needs fresh gradients, so its first round comes later."""
        nothing = jnp.zeros(len(seen.candidates.groups), jnp.float32)
        return Measured(probes._replace(v=v), False, lambda: Bounds.around(nothing, 0.0))


def _accumulate(probes: OneStepProbes, seen: Seen, fresh: Batches) -> OneStepProbes:
    """Adds this step's score to the running means, if the radius needs them."""
    if probes.series is None or probes.gain is None:
        return probes
    terms = _terms(probes, seen, fresh)
    series = probes.series.add(seen.candidates.fold_sums(terms)[0].sum(axis=-1), _DECAY)
    counted = (probes.previous_batches > 0) & (series.count > probes.series.count)
    gain = mix(probes.gain, terms, newest_weight(_DECAY, series.count))
    new, old = (gain, series), (probes.gain, probes.series)
    gain, series = jax.tree.map(lambda a, b: jnp.where(counted, a, b), new, old)
    return probes._replace(gain=gain, series=series)


def _certify(probes: OneStepProbes, seen: Seen, fresh: Batches) -> Bounds:
    """Bounds on the predicted descent of exact `v`, by Eq. 4."""
    score, sampling_error = _estimate(seen, _terms(probes, seen, fresh))
    return Bounds.around(score, _paper_radius(probes, seen, fresh, sampling_error))


def _assess(probes: OneStepProbes, seen: Seen, fresh: Batches) -> Bounds:
    """The same, with an empirical radius."""
    promotion = seen.promotion
    if probes.series is None or probes.gain is None:
        terms, noise = _on_batches(probes, seen, fresh)
    else:
        terms, noise = probes.gain, probes.series.radius(_DECAY, promotion.confidence)
    score, sampling_error = _estimate(seen, terms)
    radius = jnp.hypot(evidence.critical_value(promotion.confidence) * sampling_error, noise)
    tail = evidence.unseen_tail(seen.candidates.fold_sums(terms)[0]) * seen.candidates.unsampled
    lower, upper = score - radius + jnp.minimum(tail, 0), score + radius + jnp.maximum(tail, 0)
    return Bounds(score, lower, upper)


def _freeze(probes: OneStepProbes, seen: Seen, fresh: Batches) -> OneStepProbes:
    """Algorithm 1, lines 10 and 1-4: updates the moments, then fixes the next directions."""
    grad, anchor_root, decoded, hyper, count = (
        seen.grad,
        seen.root,
        seen.decoded,
        seen.hyper,
        seen.count,
    )
    has_v = seen.candidates.layer_shares(seen.held) > 0.5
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


def _estimate(seen: Seen, terms: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each group's sum, and its standard error."""
    total, error = evidence.jackknife(lambda sums: sums, seen.candidates.fold_sums(terms)[0])
    return total, error * seen.candidates.unsampled


def _norm(seen: Seen, x: jax.Array, z: float = 0.0) -> jax.Array:
    """The norm over all groups, moved by `z` standard errors."""
    unit = jnp.max(jnp.abs(x))
    total, error = _estimate(seen, ratio(x, unit) ** 2)
    return unit * jnp.sqrt(jnp.maximum(total.sum() + z * jnp.linalg.norm(error), 0.0))


def _smoothness(probes: OneStepProbes, seen: Seen, fresh: Batches, z: float = 0.0) -> jax.Array:
    change = _norm(seen, fresh.mean - probes.previous, z)
    return descent.secant_smoothness(change, _norm(seen, probes.displacement, -z))


def _terms(probes: OneStepProbes, seen: Seen, fresh: Batches) -> jax.Array:
    d, smoothness = probes.direction, _smoothness(probes, seen, fresh)
    return descent.descent_from_products(fresh.mean * d, probes.step * d, d * d, smoothness)


def _noise_variance(probes: OneStepProbes, fresh: Batches) -> jax.Array:
    """Of one batch, per coordinate. With a single batch, all change is taken for noise."""
    change = (fresh.mean - probes.previous) ** 2 / 2
    return jnp.where(fresh.count > 1, ratio(fresh.deviations, fresh.count - 1), change)


def _on_batches(probes: OneStepProbes, seen: Seen, fresh: Batches) -> tuple[jax.Array, jax.Array]:
    """Eq. 1's terms, and the radius of the batches' noise. Its share of the secant is removed."""
    d, critical = probes.direction, evidence.critical_value(seen.promotion.confidence)
    noise = _noise_variance(probes, fresh) * (1 / fresh.count + ratio(1.0, probes.previous_batches))
    change = (fresh.mean - probes.previous) ** 2
    # One batch cannot tell noise from change.
    total, error = _estimate(seen, change - noise * (fresh.count > 1))
    wobble = jnp.sqrt(_estimate(seen, 2 * change * noise)[0].sum())
    doubt = jnp.hypot(jnp.linalg.norm(error), wobble)
    displacement = _norm(seen, probes.displacement)
    low, smoothness, high = (
        descent.secant_smoothness(jnp.sqrt(jnp.maximum(total.sum() + z * doubt, 0)), displacement)
        for z in (-critical, 0, critical)
    )
    terms = descent.descent_from_products(fresh.mean * d, probes.step * d, d * d, smoothness)
    curvature = _estimate(seen, probes.step * d + d * d / 2)[0]
    variance = _estimate(seen, _noise_variance(probes, fresh) * d * d / fresh.count)[0]
    of_secant = curvature * jnp.maximum(high - smoothness, smoothness - low)
    return terms, jnp.hypot(critical * jnp.sqrt(variance), of_secant)


def _paper_radius(
    probes: OneStepProbes, seen: Seen, fresh: Batches, sampling_error: jax.Array
) -> jax.Array:
    """Eq. 4, with every sampled quantity at the unfavourable end of its interval."""
    candidates, promotion = seen.candidates, seen.promotion
    groups, delta = len(candidates.groups), (1 - promotion.confidence) / 3
    z = math.sqrt(2 * math.log(2 * groups / delta))
    loudest = jnp.sqrt(jnp.max(_noise_variance(probes, fresh)))
    sigma = loudest if promotion.sigma is None else promotion.sigma

    def at_most(terms: jax.Array) -> jax.Array:
        total, error = _estimate(seen, terms)
        return jnp.abs(total) + z * error

    true = probes.direction if probes.true_direction is None else probes.true_direction
    smoothness = _smoothness(probes, seen, fresh)
    secant_noise = radii.smoothness_deviation(
        sigma,
        int(candidates.layer_sizes.sum()),
        jnp.minimum(fresh.count, probes.previous_batches),
        _norm(seen, probes.displacement, -z),
        delta,
    )
    return z * sampling_error + radii.certified_radius(
        gradient_deviation=radii.gradient_deviation(sigma, fresh.count, groups, delta),
        smoothness_deviation=secant_noise + _smoothness(probes, seen, fresh, z) - smoothness,
        smoothness=smoothness,
        grad_norm=_norm(seen, fresh.mean, z),
        anchor_norm=_norm(seen, probes.step, z),
        direction_norm=jnp.sqrt(at_most(true**2)),
        anchor_dot_direction=at_most(probes.step * true),
        sketch_error=jnp.sqrt(at_most((probes.direction - true) ** 2)),
    )
