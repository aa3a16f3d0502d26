"""What a score must do, and our two: the long-horizon one, and gains that the user fixes."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._core.numerics import TINY, mix, newest_weight, ratio
from dosa_optax._core.trees import Tree
from dosa_optax._layout.blueprint import Slot
from dosa_optax._moments.scalars import Hyperparameters
from dosa_optax._pool import evidence
from dosa_optax._pool.candidates import Candidates
from dosa_optax._pool.evidence import Bounds
from dosa_optax._pool.promotion import Promotion

# Scores follow the last 50 steps or so, which lets pages move when the problem changes.
_RECENT_DECAY = 0.98


class Seen(NamedTuple):
    """One step's view of the candidates. `grad`, `root` and `decoded` are `[layers, probes]`.

    Attributes:
      count: the steps that the probes have seen.
      due: whether `Promotion.interval` calls for a round.
      root: of the anchor.
      decoded: the sketches' `m` and `v`, if the score reads them.
      held: whether each tile has an exact `v`.
    """

    candidates: Candidates
    promotion: Promotion
    hyper: Hyperparameters
    count: jax.Array  # type: ignore[assignment]
    due: jax.Array
    rounds: jax.Array
    grad: jax.Array
    root: jax.Array
    decoded: tuple[jax.Array, ...]
    held: jax.Array


class Measured(NamedTuple):
    """The new probes, whether to hold a round, and how to get its `[groups]` bounds."""

    probes: Tree
    due: jax.Array | bool
    assess: Callable[[], Bounds]


@dataclasses.dataclass(frozen=True)
class Score:
    """What an exact `v` is worth to each candidate."""

    evicts: ClassVar[bool] = False
    usual_tier: ClassVar[str] = "v16"
    # Of the pool's allowance.
    probe_share: ClassVar[float] = 1 / 40

    def describe(self) -> list[str]:
        raise NotImplementedError

    def slots(self, candidates: Candidates) -> Tree:
        """The statistics that it keeps at the probes."""
        raise NotImplementedError

    def measure(self, probes: Tree, seen: Seen) -> Measured:
        raise NotImplementedError

    def recall(self, probes: Tree, v: jax.Array, seen: Seen) -> Measured:
        """The same from another optimizer's `v`, with no gradient."""
        raise NotImplementedError

    @property
    def reads_sketches(self) -> bool:
        return False

    @property
    def certifies(self) -> bool:
        return False


class HorizonProbes(NamedTuple):
    v: jax.Array
    recent_square: jax.Array


@dataclasses.dataclass(frozen=True)
class Horizon(Score):
    """What an exact `v` takes off the AdaGrad bound.

    For a preconditioner `P` at its best rate, that bound is `sqrt(sum(v / P) * sum(P))`. It is
    smallest exactly when `P` is proportional to `sqrt(v)`. The gain is a *share* of the anchor's
    bound times its *magnitude*, a sum of heavy-tailed terms whose interval is taken in logs.
    """

    evicts = True

    def describe(self) -> list[str]:
        return ["horizon"]

    def slots(self, candidates: Candidates) -> HorizonProbes:
        return HorizonProbes._make([Slot((len(candidates.layer_shapes), candidates.probes))] * 2)

    def measure(self, probes: HorizonProbes, seen: Seen) -> Measured:
        square, decays = seen.grad * seen.grad, (seen.hyper.b2, _RECENT_DECAY)
        weights = (newest_weight(decay, seen.count) for decay in decays)
        probes = HorizonProbes(*map(mix, probes, (square, square), weights))
        return Measured(probes, seen.due, lambda: _assess(probes, seen))

    def recall(self, probes: HorizonProbes, v: jax.Array, seen: Seen) -> Measured:
        probes = HorizonProbes(v, v)
        return Measured(probes, True, lambda: _assess(probes, seen))


@dataclasses.dataclass(frozen=True)
class Fixed(Score):
    """`gains` has one for a parameter of each member. They are acted on once."""

    gains: tuple[float, ...] = ()

    def describe(self) -> list[str]:
        return ["fixed"]

    def slots(self, candidates: Candidates) -> None:
        return None

    def measure(self, probes: None, seen: Seen) -> Measured:
        candidates = seen.candidates
        layers = [member.tiling.layers for member in candidates.members]
        gains = np.repeat(np.array(self.gains, np.float32), layers) * candidates.layer_sizes
        totals = jnp.asarray(candidates.group_totals(gains))
        return Measured(None, seen.rounds == 0, lambda: Bounds(totals, totals, totals))

    def recall(self, probes: None, v: jax.Array, seen: Seen) -> Measured:
        return self.measure(probes, seen)


def _assess(probes: HorizonProbes, seen: Seen) -> Bounds:
    candidates, hyper, square = seen.candidates, seen.hyper, probes.recent_square
    anchor, exact = hyper.denominator(seen.root), hyper.denominator(jnp.sqrt(probes.v))
    sums = candidates.fold_sums(square / anchor, anchor, square / exact, exact)
    values, errors = evidence.jackknife(_share_and_log_magnitude, sums)
    radii = evidence.critical_value(seen.promotion.confidence) * errors * candidates.unsampled[None]
    # Noise in a young `v` looks like a gain: 1 / (4 t) of the bound for normal gradients.
    share = Bounds.around(values[0] - newest_weight(hyper.b2, seen.count) / 4, radii[0])
    # A group whose mass sits on one probe has an error of e**60; no tensor is that uncertain.
    magnitude, factor = jnp.exp(values[1]), jnp.minimum(jnp.exp(radii[1]), 100)
    least, most = magnitude / factor, magnitude * factor
    bounds = (
        share.score * magnitude,
        jnp.minimum(share.lower * least, share.lower * most),
        jnp.maximum(share.upper * least, share.upper * most),
    )
    silent = sums[2].sum(axis=-1) == 0
    return Bounds(*(jnp.where(silent, 0.0, bound) for bound in bounds))


def _share_and_log_magnitude(sums: jax.Array) -> jax.Array:
    over_anchor, anchor, over_exact, exact = jnp.sqrt(sums)
    bound = over_anchor * anchor
    share = jnp.maximum(ratio(bound - over_exact * exact, bound), -1)
    # On a GPU a stack may fail to compile, if it is fused with the jackknife's normalisation.
    return jnp.stack([share, jnp.log(jnp.maximum(bound, TINY))])
