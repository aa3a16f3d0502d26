"""Choosing the blend coefficient online, with no exact `v` to look at."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._paper import blend, sketch
from dosa_optax._paper.sketches import SketchState
from dosa_optax._pool import lcb, probes, scores
from dosa_optax._pool.evidence import Series
from dosa_optax._stages.handoff import Handoff
from dosa_optax._state.blueprint import Slot
from dosa_optax._state.layout import Layout, Tensor
from dosa_optax._step import hashing
from dosa_optax._step.numerics import ratio

RULES = ("per_tensor", "global", "global_fixed_hash", "lcb")
GRID = (0.0, 0.25, 0.5, 0.75, 1.0)

_INTERVAL = 20
_DECAY = 0.98
_CONFIDENCE = 0.95
_TRIAL_PROBES = 64
_IMPORTANCE_PROBES = 4096


class Trial(NamedTuple):
    """The last step at a few coordinates, and each grid value's scores since the last switch."""

    grad: Any
    anchor: Any
    decoded: Any
    series: Any


def trial_slots(layout: Layout) -> Trial:
    sampled = Slot((len(layout.sketchable), _TRIAL_PROBES))
    return Trial(sampled, sampled, sampled, Series._make([Slot(()), *[Slot((len(GRID),))] * 4]))


def closed_form(rule: str, alpha: jax.Array, handoff: Handoff, sketches: SketchState) -> jax.Array:
    """Proposition 4 or Eq. 9, refreshed at intervals because `r` costs a pass over each tensor."""
    blueprint = sketches.blueprint

    def refreshed() -> jax.Array:
        residual, log_norm = jnp.stack(
            [_residual(t, handoff, sketches) for t in blueprint.tensors], axis=1
        )
        variances = [
            sketch.relative_variance(each.striping.length, each.width, each.backend)
            for each in blueprint.sketchers.values()
        ]
        error = jnp.sqrt(jnp.array(variances, jnp.float32))
        if rule == "per_tensor":
            return blend.optimal_alpha(residual, error)
        if rule == "global":
            error *= blend.ema_error_factor(handoff.scalars.hyper.b2)
        log_weight = 2 * log_norm + jnp.stack(
            [_log_mean_w(t, handoff, sketches) for t in blueprint.tensors]
        )
        return jnp.broadcast_to(blend.global_alpha(log_weight, residual, error), alpha.shape)

    count = handoff.anchor.count
    return jax.lax.cond((count % _INTERVAL == 0) | (count == 1), refreshed, lambda: alpha)


def lcb_greedy(
    alpha: jax.Array, trial: Trial, handoff: Handoff, sketches: SketchState, floor: jax.Array
) -> tuple[jax.Array, Trial]:
    """Eq. 1 for each value of `GRID`, on the gradient after the one that built its step.

    It keeps the cross term, as Proposition 5(a) does. Noise inflates the secant, so without that
    term every change of direction would look like a loss, and the rule would never move.
    """
    tensors, hyper = sketches.blueprint.tensors, handoff.scalars.hyper

    def step(alpha: jax.Array | float) -> jax.Array:
        v = blend.blend(trial.anchor, trial.decoded, alpha, floor)
        return -trial.grad / hyper.denominator(jnp.sqrt(v))

    samples = [_sample(tensor, handoff, sketches, _TRIAL_PROBES) for tensor in tensors]
    grad, root, decoded = map(jnp.concatenate, zip(*samples, strict=True))
    weights = probes.weights([tensor.shape for tensor in tensors], _TRIAL_PROBES)
    taken = step(alpha[0])
    smoothness = scores.secant_smoothness(
        *(jnp.linalg.norm((x * jnp.sqrt(weights)).ravel()) for x in (grad - trial.grad, taken))
    )
    gains = [
        jnp.sum(weights * scores.descent_from_products(grad * d, taken * d, d * d, smoothness))
        for d in (step(value) - taken for value in GRID)
    ]
    series = trial.series.add(jnp.stack(gains), _DECAY)
    grid = jnp.array(GRID, jnp.float32)
    incumbent = jnp.argmin(jnp.abs(grid - alpha[0]))
    due = handoff.anchor.count % _INTERVAL == 0
    choice, series = lcb.reconsider(series, incumbent, due, _DECAY, _CONFIDENCE)
    return jnp.broadcast_to(grid[choice], alpha.shape), Trial(grad, root**2, decoded, series)


def _residual(tensor: Tensor, handoff: Handoff, sketches: SketchState) -> jax.Array:
    """`r = |Sv - Sv0| / |Sv|` and `log |v|`: a sketch preserves norms."""
    v = sketches.of(tensor)
    sketched, anchor = (
        v.buckets,
        v.sketcher.encode(handoff.directions[tensor.index].source.root, v.seed, True),
    )
    unit = jnp.max(jnp.abs(sketched))
    gap, norm = (jnp.linalg.norm(ratio(x, unit).ravel()) for x in (sketched - anchor, sketched))
    return jnp.stack([jnp.where(norm > 0, ratio(gap, norm), 0.0), jnp.log(unit) + jnp.log(norm)])


def _log_mean_w(tensor: Tensor, handoff: Handoff, sketches: SketchState) -> jax.Array:
    """The mean importance weight, with the anchor standing in for `v`."""
    grad, root, _ = _sample(tensor, handoff, sketches, _IMPORTANCE_PROBES)
    shares = probes.weights([tensor.shape], _IMPORTANCE_PROBES) / float(tensor.size)
    log_w = blend.log_importance(grad, handoff.scalars.hyper.denominator(root) ** 2)
    return jax.nn.logsumexp(log_w + jnp.log(shares))


def _sample(
    tensor: Tensor, handoff: Handoff, sketches: SketchState, count: int
) -> tuple[jax.Array, ...]:
    """The gradient, the anchor's root and the decoded `v`. A promoted tile is not blended."""
    view = probes.view(tensor.shape, 1, count, hashing.derive_seed(tensor.index))
    source = jax.tree.map(view, handoff.directions[tensor.index].source)
    grad, paged = source.clean, handoff.paged
    if paged and (paging := dict(paged.pagings).get(tensor.index)):
        tiers = paging.holdings(None, paged.tables[tensor.index], paged.pool).tier
        grad *= ~view(paging.tiling.spread(tiers.any(axis=1)))
    return grad, source.root, view(sketches.of(tensor).decode())
