"""The long-horizon score (our extension): what each tier takes off the AdaGrad bound.

Every gain is a *share* of the bound times the bound's *magnitude*. Magnitudes are sums of
heavy-tailed terms, so their intervals are taken in logs.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._pool import evidence, scores, tiers
from dosa_optax._pool.lcb import Bounds
from dosa_optax._pool.pages import Ledger
from dosa_optax._pool.sampling import Sampler
from dosa_optax._pool.tiers import MOMENTUM, Tier, V
from dosa_optax._state.blueprint import Slot
from dosa_optax._step import xla
from dosa_optax._step.formats import FORMATS
from dosa_optax._step.numerics import TINY, Hyperparameters, mix, newest_weight, ratio

# Scores follow the last 50 steps or so, which lets pages move when the problem changes.
_RECENT_DECAY = 0.98
# The pool is paid for, so momentum is worth a little even where nothing oscillates.
_MOMENTUM_PRIOR = 0.02
# Dense momentum's rounding noise is reckoned, not measured, so its interval is narrow. At full
# worth it would outbid far larger gains that the probes are less sure of.
_ROUNDING_WORTH = 0.05
_REMEMBERED_DECAY = 0.999
_LEAST_SHARE = 1e-7


class HorizonProbes(NamedTuple):
    """Exact statistics at the probes.

    `remembered` is each group's oscillating share from before it had momentum. Momentum removes
    the oscillation that earned it, and without this memory would then be evicted.
    """

    v: Any
    recent_square: Any
    oscillation: Any
    one_back: Any
    two_back: Any
    remembered: Any


def slots(layers: int, probes: int, groups: int) -> HorizonProbes:
    single, half = (Slot((layers, probes), d) for d in (jnp.float32, jnp.bfloat16))
    return HorizonProbes(single, single, single, half, half, Slot((groups,)))


def observe(
    probes: HorizonProbes, grad: jax.Array, hyper: Hyperparameters, count: jax.Array
) -> HorizonProbes:
    recent = newest_weight(_RECENT_DECAY, count)
    earlier = (past.astype(jnp.float32) for past in (probes.one_back, probes.two_back))
    return probes._replace(
        v=mix(probes.v, grad * grad, newest_weight(hyper.b2, count)),
        recent_square=mix(probes.recent_square, grad * grad, recent),
        oscillation=mix(probes.oscillation, scores.oscillation(grad, *earlier), recent),
        one_back=grad.astype(jnp.bfloat16),
        two_back=probes.one_back,
    )


def assess(
    probes: HorizonProbes,
    sampler: Sampler,
    anchor_root: jax.Array,
    ledger: Ledger,
    hyper: Hyperparameters,
    count: jax.Array,
    offered: tuple[Tier, ...],
    dense: str | None,
) -> tuple[Bounds, jax.Array]:
    """`[groups, tiers]` bounds on the gain, and the new `remembered`.

    A tier's gain is over the one before it. `dense` is the momentum that all tensors have.
    """
    candidates, rules = sampler.candidates, sampler.rules
    anchor, exact = hyper.denominator(anchor_root), hyper.denominator(jnp.sqrt(probes.v))
    square = probes.recent_square
    sums = sampler.fold_sums(
        square / anchor, anchor, square / exact, exact, probes.oscillation / exact
    )
    values, errors = evidence.jackknife(_statistics, sums)
    radii = evidence.critical_value(rules.confidence) * errors * candidates.unsampled[None]
    slack, oscillating, *logs = (Bounds.around(*pair) for pair in zip(values, radii, strict=True))
    anchor_bound, exact_bound, slow_bound = (Bounds(*map(jnp.exp, log)) for log in logs)

    holding = candidates.group_sums(candidates.layer_sums(ledger.planes[:, MOMENTUM] > 0))
    kept = probes.remembered * _REMEMBERED_DECAY**rules.interval * (holding > 0)

    def without(noise: jax.Array) -> Bounds:
        """What goes with rounding noise of this variance, relative to the gradient's."""
        share = jnp.maximum(1 - jax.lax.rsqrt(1 + noise), _LEAST_SHARE)
        return Bounds(*(share * bound for bound in exact_bound))

    def gain(tier: Tier, narrower: Tier | None) -> Bounds:
        if tier.moment == V:
            # Noise in a young `v` looks like slack: 1 / (4 t) of the bound for normal gradients.
            bias = newest_weight(hyper.b2, count) / 4
            exact_v = _product(Bounds(*(share - bias for share in slack)), anchor_bound)
            return without(jnp.float32(0)) if narrower else exact_v
        # Rounding momentum acts like gradient noise 1 / (1 - b1) times as large.
        if narrower:
            peak = jnp.ones_like(kept)
            if ledger.peak is not None:
                peaks = candidates.group_sums(candidates.layer_sums(ledger.peak))
                peak = jnp.where(holding > 0, ratio(peaks, holding), 1.0)
            return without(tiers.rounding_variance(narrower.nbytes, peak) / (1 - hyper.b1) ** 2)
        if dense in FORMATS:
            # Momentum of white noise has `(1 - b1) / (1 + b1)` of its mean square.
            return without(_ROUNDING_WORTH * FORMATS[dense].relative_noise() / (1 - hyper.b1**2))
        shares = Bounds(*(scores.damping_gain(share) + _MOMENTUM_PRIOR for share in oscillating))
        momentum = _product(shares, exact_bound)
        earned = (scores.damping_gain(kept) + _MOMENTUM_PRIOR) * slow_bound.score * (holding > 0)
        return momentum._replace(upper=jnp.maximum(momentum.upper, earned))

    gains = [gain(tier, tiers.narrower(tier, offered)) for tier in offered]
    remembered = jnp.maximum(kept, oscillating.score)
    silent = sums[2].sum(axis=-1) == 0
    bounds = (jnp.stack(parts, axis=1) for parts in zip(*gains, strict=True))
    return Bounds(*(jnp.where(silent[:, None], 0.0, bound) for bound in bounds)), remembered


def _statistics(sums: jax.Array) -> jax.Array:
    over_anchor, anchor, over_exact, exact, oscillation = sums
    anchor_bound = scores.adagrad_bound(over_anchor, anchor)
    exact_bound = scores.adagrad_bound(over_exact, exact)
    magnitudes = (anchor_bound, exact_bound, exact)
    return xla.stack(
        [
            jnp.maximum(ratio(anchor_bound - exact_bound, anchor_bound), -1),
            jnp.clip(ratio(oscillation, over_exact), -1, 1),
            *(jnp.log(jnp.maximum(magnitude, TINY)) for magnitude in magnitudes),
        ]
    )


def _product(share: Bounds, magnitude: Bounds) -> Bounds:
    # A group whose mass sits on one probe has an error of e**60; no tensor is that uncertain.
    least = jnp.maximum(magnitude.lower, magnitude.score / 100)
    most = jnp.minimum(magnitude.upper, magnitude.score * 100)
    return Bounds(
        share.score * magnitude.score,
        jnp.minimum(share.lower * least, share.lower * most),
        jnp.maximum(share.upper * least, share.upper * most),
    )
