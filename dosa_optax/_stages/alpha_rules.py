"""Choosing the blend coefficient online, with no exact `v` to look at."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._maths import blend, hashing, lcb, scores, sketch
from dosa_optax._maths.anchors import View
from dosa_optax._maths.evidence import Series
from dosa_optax._maths.numerics import lift, ratio
from dosa_optax._stages.carrier import Handoff
from dosa_optax._storage import probes
from dosa_optax._storage.blueprint import Slot, striped
from dosa_optax._storage.layout import Layout, Tensor

Reader = Callable[[Tensor, View], jax.Array]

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
    count = sum(t.tiling.blocks * _per_block(t, _TRIAL_PROBES) for t in layout.upgradable)
    sampled = striped(layout, count)
    return Trial(sampled, sampled, sampled, Series._make([Slot(()), *[Slot((len(GRID),))] * 4]))


def closed_form(rule: str, alpha: jax.Array, handoff: Handoff) -> jax.Array:
    """Proposition 4 or Eq. 9, refreshed at intervals because `r` costs a pass over each tensor."""
    blueprint = handoff.sketch.blueprint

    def refreshed() -> jax.Array:
        residual, log_norm = jnp.stack([_residual(t, handoff) for t in blueprint.tensors], axis=1)
        variances = [
            sketch.relative_variance(t.tiling.length, blueprint.width(t), blueprint.backend)
            for t in blueprint.tensors
        ]
        error = jnp.sqrt(jnp.array(variances, jnp.float32))
        if rule == "per_tensor":
            return blend.optimal_alpha(residual, error)
        if rule == "global":
            error *= blend.ema_error_factor(handoff.hyper.b2)
        log_weight = 2 * log_norm + jnp.stack([_log_mean_w(t, handoff) for t in blueprint.tensors])
        return jnp.broadcast_to(blend.global_alpha(log_weight, residual, error), alpha.shape)

    count = handoff.anchor.count
    return jax.lax.cond((count % _INTERVAL == 0) | (count == 1), refreshed, lambda: alpha)


def lcb_greedy(
    alpha: jax.Array, trial: Trial, handoff: Handoff, floor: jax.Array
) -> tuple[jax.Array, Trial]:
    """Eq. 1 for each value of `GRID`, on the gradient after the one that built its step."""
    tensors, hyper = handoff.sketch.blueprint.tensors, handoff.hyper

    def sampled(read: Reader) -> tuple[jax.Array, jax.Array]:
        pairs = [_sample(t, read, _TRIAL_PROBES) for t in tensors]
        values, weights = (jnp.concatenate(parts, axis=-1) for parts in zip(*pairs, strict=True))
        return values, weights

    def step(alpha: jax.Array | float) -> jax.Array:
        v = blend.blend(trial.anchor, trial.decoded, alpha, floor)
        return -trial.grad / hyper.denominator(jnp.sqrt(v))

    grad, weights = sampled(handoff.grad)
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
    due = (handoff.anchor.count % _INTERVAL == 0) & handoff.anchor.finite
    choice, series = lcb.reconsider(series, incumbent, due, _DECAY, _CONFIDENCE)
    return jnp.broadcast_to(grid[choice], alpha.shape), Trial(
        grad,
        sampled(handoff.root)[0] ** 2,
        sampled(functools.partial(handoff.sketch.decode, "v"))[0],
        series,
    )


def _residual(tensor: Tensor, handoff: Handoff) -> jax.Array:
    """`r = |Sv - Sv0| / |Sv|` and `log |v|`: a sketch preserves norms."""
    sketched = handoff.sketch.sketch("v", tensor)
    anchor = handoff.sketch.blueprint.encode(tensor, handoff.root(tensor), square=True)
    unit = jnp.max(jnp.abs(sketched))
    gap, norm = (jnp.linalg.norm(ratio(x, unit).ravel()) for x in (sketched - anchor, sketched))
    return jnp.stack([jnp.where(norm > 0, ratio(gap, norm), 0.0), jnp.log(unit) + jnp.log(norm)])


def _log_mean_w(tensor: Tensor, handoff: Handoff) -> jax.Array:
    """The mean importance weight, with the anchor standing in for `v`."""
    hyper = handoff.hyper
    grad, weights = _sample(tensor, handoff.grad, _IMPORTANCE_PROBES)
    root, _ = _sample(tensor, handoff.root, _IMPORTANCE_PROBES)
    log_w = blend.log_importance(grad, hyper.denominator(root) ** 2)
    return jax.nn.logsumexp(log_w + jnp.log(weights / float(tensor.size)))


def _per_block(tensor: Tensor, probes: int) -> int:
    tiling = tensor.tiling
    return -(-probes * tiling.slices // (tiling.blocks * tiling.lanes))


def _sample(tensor: Tensor, read: Reader, count: int) -> tuple[jax.Array, jax.Array]:
    tiling, seed = tensor.tiling, hashing.derive_seed(tensor.index)
    offsets, weights = probes.positions(tiling.block_lengths(), _per_block(tensor, count), seed)
    values = read(tensor, functools.partial(probes.sample, tiling, offsets))
    values = values.reshape(*tiling.stripes, -1)
    return values, lift(weights.ravel(), values.ndim)
