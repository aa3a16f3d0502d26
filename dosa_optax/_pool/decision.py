"""One round of promotion and eviction, given bounds on every candidate's gain.

A *unit* is what one promotion serves: a tile, or all of a group that is offered whole.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._pool import lcb, tiers
from dosa_optax._pool import pages as pools
from dosa_optax._pool.candidates import Candidates
from dosa_optax._pool.lcb import Bounds
from dosa_optax._pool.pages import Ledger
from dosa_optax._pool.rules import Rules
from dosa_optax._pool.tiers import MOMENTUM, Tier, V
from dosa_optax._state.blueprint import Slot
from dosa_optax._step import sums
from dosa_optax._step.numerics import TINY


class Record(NamedTuple):
    """What has been decided.

    Attributes:
      bounds: `[groups, tiers]`, from the latest round.
      separated: `[groups]`, 1 if at its latest promotion the group's lower bound exceeded the
        upper bound of every rival. With the paper's radius that is the certificate.
    """

    rounds: jax.Array
    promotions: jax.Array
    evictions: jax.Array
    bounds: Bounds
    separated: jax.Array


class Ladder(NamedTuple):
    """For each tier: its moment, the pages that a tile then holds, and how many of them are new."""

    moment: np.ndarray
    reach: np.ndarray
    added: np.ndarray

    @classmethod
    def of(cls, offered: tuple[Tier, ...]) -> "Ladder":
        below = [getattr(tiers.narrower(tier, offered), "nbytes", 0) for tier in offered]
        moment, nbytes = np.array([(tier.moment, tier.nbytes) for tier in offered], np.int32).T
        unit = pools.plane_bytes(offered)
        return cls(moment, nbytes // unit, (nbytes - np.array(below, np.int32)) // unit)

    @property
    def built_on_the_last(self) -> list[int]:
        return np.nonzero(self.added < self.reach)[0].tolist()

    def held(self, ledger: Ledger) -> jax.Array:
        """`[tiles, tiers]`: whether a tile has this tier or a wider one."""
        return ledger.planes[:, self.moment] >= self.reach[None]

    def planes(self, held: jax.Array) -> jax.Array:
        """`[tiles, 2]`: the inverse of `held`."""
        reach = [self.reach[None] * (self.moment[None] == moment) for moment in (V, MOMENTUM)]
        return jnp.stack([jnp.max(held * each, axis=1) for each in reach], axis=1)


def record_slots(groups: int, tiers: int) -> Record:
    counter, bounds = Slot((), jnp.int32), Bounds._make([Slot((groups, tiers))] * 3)
    return Record._make([counter, counter, counter, bounds, Slot((groups,), jnp.int8)])


def decide(
    ledger: Ledger,
    record: Record,
    bounds: Bounds,
    candidates: Candidates,
    rules: Rules,
    ladder: Ladder,
    pages: int,
    page_bytes: int,
) -> tuple[Ledger, Record]:
    """Challengers bid their lower bounds, holders their upper bounds, and the best bids fill."""
    whole = np.array([[group.whole] for group in candidates.groups])
    tiles = candidates.group_totals(candidates.layer_tiles)[:, None]
    units, cost = np.where(whole, 1, tiles), np.where(whole, tiles, 1) * ladder.added[None]

    def count_units(marked: jax.Array) -> jax.Array:
        return jnp.minimum(candidates.group_sums(candidates.layer_sums(marked)), units.astype("i4"))

    def net(gain: jax.Array) -> jax.Array:
        size = cost.astype(np.float32) * page_bytes
        value = gain / units.astype(np.float32) - rules.price * size
        return value / size if rules.per_byte else value

    held = ladder.held(ledger)
    holding, offers = count_units(held), Bounds(*map(net, bounds))
    bids, asked = _bids(offers, holding, units.astype(np.int32), ladder, rules)
    costs = jnp.broadcast_to(cost.astype(np.int32), bids.shape).ravel()

    def grants(asked: jax.Array) -> jax.Array:
        return lcb.fill(bids.ravel(), asked.ravel(), costs, pages).reshape(bids.shape)

    granted = grants(asked)
    if rules.max_per_round is not None or rules.max_total is not None:
        allowed: Any = 2**31 - 1 if rules.max_per_round is None else rules.max_per_round
        if rules.max_total is not None:
            allowed = jnp.minimum(allowed, rules.max_total - record.promotions)
        new = granted[1].ravel()
        admitted = lcb.fill(bids[1].ravel(), new, jnp.ones_like(new), allowed)
        granted = grants(asked.at[1].set(admitted.reshape(holding.shape)))

    won = _choose_tiles(held, granted, whole, candidates, ladder)
    promoted = count_units(won & ~held)
    in_group = promoted.any(axis=1, keepdims=True)
    unproven = (promoted > 0) & ~lcb.separated(offers, rivals=(holding < units) & ~in_group)
    return pools.reassign(ledger, ladder.planes(won), pages), Record(
        record.rounds + 1,
        record.promotions + promoted.sum(dtype=jnp.int32),
        record.evictions + count_units(held & ~won).sum(dtype=jnp.int32),
        bounds,
        jnp.where(in_group[:, 0], (~unproven.any(axis=1)).astype(jnp.int8), record.separated),
    )


def _bids(
    offers: Bounds, holding: jax.Array, units: np.ndarray, ladder: Ladder, rules: Rules
) -> tuple[jax.Array, jax.Array]:
    """`[2, groups, tiers]` bids and the units that they ask for: to keep, then to gain."""
    defence = jnp.full_like(offers.upper, jnp.inf)
    if rules.hysteresis is not None:
        defence = jnp.fmax(offers.upper, TINY) * (1 + rules.hysteresis)
    challenge = jnp.nan_to_num(offers.lower, nan=0.0)
    keep, gain, wanted = (list(each.T) for each in (defence, challenge, units - holding))
    # A wider format builds on the narrower one, so it may not outbid it.
    for tier in ladder.built_on_the_last:
        ready = holding[:, tier - 1] - holding[:, tier]
        keep[tier] = jnp.minimum(keep[tier], keep[tier - 1])
        gain[tier] = jnp.minimum(gain[tier], jnp.where(ready > 0, keep[tier - 1], gain[tier - 1]))
        wanted[tier] = jnp.where(ready > 0, ready, wanted[tier - 1])
    bids = jnp.stack([jnp.stack(keep, axis=1), jnp.stack(gain, axis=1)])
    return bids, jnp.stack([holding, jnp.stack(wanted, axis=1)])


def _choose_tiles(
    held: jax.Array, granted: jax.Array, whole: np.ndarray, candidates: Candidates, ladder: Ladder
) -> jax.Array:
    """`[tiles, tiers]`: of each layer's holders and of its others, the first that were granted."""
    tile = jnp.arange(candidates.tiles, dtype=jnp.int32)
    layer = jnp.searchsorted(candidates.layer_edges[1:], tile, side="right", method="compare_all")
    first, group = (
        jnp.asarray(x)[layer] for x in (candidates.layer_edges, candidates.group_of_layer)
    )
    before = sums.sums_before(held)
    holders_before = before[:-1] - before[first]
    kept, gained = granted[:, group]
    won = jnp.where(held, holders_before < kept, (tile - first)[:, None] - holders_before < gained)
    columns = list(jnp.where(jnp.asarray(whole)[group], kept + gained > 0, won).T)
    for tier in ladder.built_on_the_last:
        columns[tier] &= columns[tier - 1]
    return jnp.stack(columns, axis=1)
