"""Choosing the blend coefficient online, with no exact `v` to look at."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._core.noise import derive_seed
from dosa_optax._core.numerics import ratio
from dosa_optax._layout.blueprint import Slot
from dosa_optax._layout.tensors import Layout, Tensor
from dosa_optax._moments.direction import Direction
from dosa_optax._moments.scalars import Scalars
from dosa_optax._paper import descent
from dosa_optax._pool import probes
from dosa_optax._pool.evidence import Series, reconsider
from dosa_optax._sketch import blend, count_sketch
from dosa_optax._sketch.state import SketchState

RULES = ("per_tensor", "global", "global_fixed_hash", "lcb")
GRID = (0.0, 0.25, 0.5, 0.75, 1.0)

_INTERVAL = 20
_DECAY = 0.98
_CONFIDENCE = 0.95
_TRIAL_PROBES = 64
_IMPORTANCE_PROBES = 4096


class Trial(NamedTuple):
    """The last step at a few coordinates, and each grid value's scores since the last switch."""

    grad: jax.Array
    anchor: jax.Array
    decoded: jax.Array
    series: Series


class RuleState(NamedTuple):
    """Each sketched tensor's coefficient, and what the rule `"lcb"` has seen."""

    alpha: jax.Array
    trial: Trial | None


class Evidence(NamedTuple):
    """By tensor index: the anchored directions, and masks of the tiles that have an exact `v`."""

    directions: dict[int, Direction]
    promoted: dict[int, jax.Array]
    sketches: SketchState
    scalars: Scalars

    def root(self, tensor: Tensor) -> jax.Array:
        estimate = self.directions[tensor.index].estimate
        assert estimate is not None
        return estimate.root()

    def sample(self, tensor: Tensor, count: int) -> tuple[jax.Array, ...]:
        """`[1, count]`: the gradient, the anchor's root and the decoded `v`."""
        k = tensor.index
        places = probes.places(tensor.shape, False, count, derive_seed(k))
        arrays = self.directions[k].clean_grad, self.root(tensor), self.sketches.decoded(k)
        grad, root, decoded = (probes.take(places, each)[None] for each in arrays)
        if k in self.promoted:
            # A promoted tile is not blended.
            grad *= ~probes.take(places, self.promoted[k])[None]
        return grad, root, decoded


@dataclasses.dataclass(frozen=True)
class Rule:
    """One of `RULES`."""

    name: str

    def slots(self, layout: Layout) -> RuleState:
        tensors = len(layout.sketchable)
        series = Series._make([Slot(()), *[Slot((len(GRID),))] * 4])
        trial = Trial._make([*[Slot((tensors, _TRIAL_PROBES))] * 3, series])
        return RuleState._make([Slot((tensors,)), trial if self.name == "lcb" else None])

    def advance(self, state: RuleState, evidence: Evidence, floor: jax.Array) -> RuleState:
        if state.trial is not None:
            return _lcb_greedy(state.alpha, state.trial, evidence, floor)
        return RuleState(_closed_form(self.name, state.alpha, evidence), None)


def _closed_form(rule: str, alpha: jax.Array, evidence: Evidence) -> jax.Array:
    """Proposition 4 or Eq. 9, refreshed at intervals because `r` costs a pass over each tensor."""
    blueprint = evidence.sketches.blueprint
    tensors = blueprint.layout.sketchable

    def refreshed() -> jax.Array:
        residual, log_norm = jnp.stack([_residual(t, evidence) for t in tensors], axis=1)
        variances = [
            count_sketch.relative_variance(each.striping.length, each.width, each.backend)
            for each in blueprint.sketchers.values()
        ]
        error = jnp.sqrt(jnp.array(variances, jnp.float32))
        if rule == "per_tensor":
            return blend.optimal_alpha(residual, error)
        if rule == "global":
            error *= blend.ema_error_factor(evidence.scalars.hyper.b2)
        log_weight = 2 * log_norm + jnp.stack([_log_mean_w(t, evidence) for t in tensors])
        return jnp.broadcast_to(blend.global_alpha(log_weight, residual, error), alpha.shape)

    count = evidence.scalars.step
    return jax.lax.cond((count % _INTERVAL == 0) | (count == 1), refreshed, lambda: alpha)


def _lcb_greedy(alpha: jax.Array, trial: Trial, evidence: Evidence, floor: jax.Array) -> RuleState:
    """Eq. 1 for each value of `GRID`, on the gradient after the one that built its step.

    It keeps the cross term, as Proposition 5(a) does. Noise inflates the secant, so without that
    term every change of direction would look like a loss, and the rule would never move.
    """
    tensors, hyper = evidence.sketches.blueprint.layout.sketchable, evidence.scalars.hyper

    def step(alpha: jax.Array | float) -> jax.Array:
        v = blend.blend(trial.anchor, trial.decoded, alpha, floor)
        return -trial.grad / hyper.denominator(jnp.sqrt(v))

    samples = [evidence.sample(tensor, _TRIAL_PROBES) for tensor in tensors]
    grad, root, decoded = map(jnp.concatenate, zip(*samples, strict=True))
    weights = probes.weights([tensor.shape for tensor in tensors], _TRIAL_PROBES)
    taken = step(alpha[0])
    smoothness = descent.secant_smoothness(
        *(jnp.linalg.norm((x * jnp.sqrt(weights)).ravel()) for x in (grad - trial.grad, taken))
    )
    gains = [
        jnp.sum(weights * descent.descent_from_products(grad * d, taken * d, d * d, smoothness))
        for d in (step(value) - taken for value in GRID)
    ]
    series = trial.series.add(jnp.stack(gains), _DECAY)
    grid = jnp.array(GRID, jnp.float32)
    incumbent = jnp.argmin(jnp.abs(grid - alpha[0]))
    due = evidence.scalars.step % _INTERVAL == 0
    choice, series = reconsider(series, incumbent, due, _DECAY, _CONFIDENCE)
    alpha = jnp.broadcast_to(grid[choice], alpha.shape)
    return RuleState(alpha, Trial(grad, root**2, decoded, series))


def _residual(tensor: Tensor, evidence: Evidence) -> jax.Array:
    """`r = |Sv - Sv0| / |Sv|` and `log |v|`: a sketch preserves norms."""
    sketches, root = evidence.sketches, jnp.broadcast_to(evidence.root(tensor), tensor.shape)
    sketched = sketches.v[tensor.index]
    anchor = sketches.blueprint.sketchers[tensor.index].encode(root, square=True)
    unit = jnp.max(jnp.abs(sketched))
    gap, norm = (jnp.linalg.norm(ratio(x, unit).ravel()) for x in (sketched - anchor, sketched))
    return jnp.stack([jnp.where(norm > 0, ratio(gap, norm), 0.0), jnp.log(unit) + jnp.log(norm)])


def _log_mean_w(tensor: Tensor, evidence: Evidence) -> jax.Array:
    """The mean importance weight, with the anchor standing in for `v`."""
    grad, root, _ = evidence.sample(tensor, _IMPORTANCE_PROBES)
    shares = probes.weights([tensor.shape], _IMPORTANCE_PROBES) / float(tensor.size)
    log_w = blend.log_importance(grad, evidence.scalars.hyper.denominator(root) ** 2)
    return jax.nn.logsumexp(log_w + jnp.log(shares))
