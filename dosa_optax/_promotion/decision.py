"""One round of promotion and eviction, given bounds on every candidate's gain."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._maths import lcb
from dosa_optax._maths.lcb import Bounds
from dosa_optax._maths.numerics import TINY
from dosa_optax._promotion.candidates import Candidates
from dosa_optax._promotion.rules import Rules
from dosa_optax._storage.blueprint import Slot
from dosa_optax._storage.pool import Ledger, reassign


class Record(NamedTuple):
    """What has been decided.

    Attributes:
      bounds: `[groups, tiers]`, from the latest round.
      separated: `[groups]`: at its latest promotion, the group's lower bound exceeded the upper
        bound of every rival. With the paper's radius that is the certificate.
    """

    rounds: Any
    promotions: Any
    evictions: Any
    bounds: Any
    separated: Any


def record_slots(groups: int, tiers: int) -> Record:
    counter, per_tier = Slot((), jnp.int32), Slot((groups, tiers))
    return Record(counter, counter, counter, Bounds._make([per_tier] * 3), Slot((groups,), bool))


def tier_ladder(rules: Rules) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each tier: its moment (0 is `v`), the pages a block then holds, and how many are new."""
    v, sizes = [4] * ("v" in rules.tiers), list(rules.momentum_sizes)
    columns = [0] * len(v) + [1] * len(sizes), v + sizes, v + np.diff([0, *sizes]).tolist()
    moment, reach, added = (np.array(column, np.int32) for column in columns)
    return moment, reach, added


def decide(
    ledger: Ledger,
    record: Record,
    bounds: Bounds,
    candidates: Candidates,
    rules: Rules,
    pages: int,
    page_bytes: int,
) -> tuple[Ledger, Record]:
    """Challengers bid their lower bounds, holders their upper bounds, and the best bids fill."""
    moment, reach, added = tier_ladder(rules)
    unit_of_block = candidates.unit_of_block
    _, first_block, blocks = np.unique(unit_of_block, return_index=True, return_counts=True)
    group = candidates.group_of_block[first_block]
    share = candidates.total_by(unit_of_block) / candidates.group_sizes[group]
    cost = (blocks[:, None] * added).astype(np.int32)
    size = cost.astype(np.float32) * page_bytes

    def net(gain: jax.Array) -> jax.Array:
        value = gain[group] * share[:, None] - rules.price * size
        return value / size if rules.per_byte else value

    offers = Bounds(*map(net, bounds))
    held = ledger.held[first_block][:, moment] >= reach[None]
    defence: Any = jnp.inf
    if rules.hysteresis is not None:
        defence = jnp.fmax(offers.upper, TINY) * (1 + rules.hysteresis)
    bids = jnp.where(held, defence, jnp.nan_to_num(offers.lower, nan=0.0))
    if rules.momentum_sizes:
        # A wider format builds on the narrower one, so it may not outbid it.
        first = int("v" in rules.tiers)
        bids = bids.at[:, first:].set(jax.lax.cummin(bids[:, first:], axis=1))

    def winners(bids: jax.Array) -> jax.Array:
        room = pages - int(candidates.pinned.sum())
        return lcb.fill(bids.ravel(), jnp.asarray(cost).ravel(), room).reshape(bids.shape)

    won = winners(bids)
    if rules.max_per_round is not None or rules.max_total is not None:
        allowed: Any = bids.size if rules.max_per_round is None else rules.max_per_round
        if rules.max_total is not None:
            allowed = jnp.minimum(allowed, rules.max_total - record.promotions)
        admitted = lcb.best_few(bids.ravel(), (won & ~held).ravel(), allowed).reshape(bids.shape)
        won = winners(jnp.where(held | admitted, bids, 0.0))

    wanted = jnp.stack([jnp.max(won * (reach * (moment == k))[None], axis=1) for k in (0, 1)], 1)
    wanted = jnp.asarray(candidates.pinned).at[: len(unit_of_block)].set(wanted[unit_of_block])

    promoted = won & ~held
    in_group = candidates.group_sums(promoted.any(axis=1)[unit_of_block].astype(jnp.int32)) > 0
    unproven = promoted & ~lcb.separated(offers, rivals=~held & ~in_group[group][:, None])
    doubts = candidates.group_sums(unproven.any(axis=1)[unit_of_block].astype(jnp.int32))
    return reassign(ledger, wanted, pages), Record(
        record.rounds + 1,
        record.promotions + promoted.sum(dtype=jnp.int32),
        record.evictions + (held & ~won).sum(dtype=jnp.int32),
        bounds,
        jnp.where(in_group, doubts == 0, record.separated),
    )
