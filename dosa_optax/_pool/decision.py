"""One round of promotion and eviction, given bounds on every candidate's gain.

A *unit* is what one promotion serves: a tile, or all of a group that is offered whole.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dosa_optax._core.numerics import TINY
from dosa_optax._pool.candidates import Candidates, marked_before
from dosa_optax._pool.evidence import Bounds
from dosa_optax._pool.pages import Ledger
from dosa_optax._pool.promotion import Promotion


class Record(NamedTuple):
    """What has been decided.

    Attributes:
      bounds: each group's, from the latest round.
      separated: for each group, 1 if at its latest promotion its lower bound exceeded the upper
        bound of every rival. With the paper's radius that is the certificate.
    """

    rounds: jax.Array
    promotions: jax.Array
    evictions: jax.Array
    bounds: Bounds
    separated: jax.Array


def decide(
    ledger: Ledger,
    record: Record,
    bounds: Bounds,
    candidates: Candidates,
    promotion: Promotion,
    pages: int,
    page_bytes: int,
) -> tuple[Ledger, Record]:
    """Challengers bid their lower bounds, holders their upper bounds, and the best bids fill."""
    whole = np.array([group.whole for group in candidates.groups])
    tiles = candidates.group_totals(candidates.layer_tiles)
    units, cost = (np.where(whole, *each).astype(np.int32) for each in ((1, tiles), (tiles, 1)))

    def count_units(marked: jax.Array) -> jax.Array:
        return jnp.minimum(candidates.group_sums(candidates.layer_sums(marked)), units)

    def net(gain: jax.Array) -> jax.Array:
        size = cost.astype(np.float32) * page_bytes
        value = gain / units.astype(np.float32) - promotion.price * size
        return value / size if promotion.per_byte else value

    held, offers = ledger.pages > 0, Bounds(*map(net, bounds))
    holding, challenge = count_units(held), jnp.nan_to_num(offers.lower, nan=0.0)
    defence = jnp.full_like(challenge, jnp.inf)
    if promotion.hysteresis is not None:
        defence = jnp.fmax(offers.upper, TINY) * (1 + promotion.hysteresis)

    def grants(wanted: jax.Array) -> jax.Array:
        bids, asked = jnp.concatenate([defence, challenge]), jnp.concatenate([holding, wanted])
        return _fill(bids, asked, jnp.asarray(np.tile(cost, 2)), pages).reshape(2, -1)

    kept, gained = grants(jnp.asarray(units) - holding)
    if (allowed := _allowed_promotions(promotion, record)) is not None:
        kept, gained = grants(_fill(challenge, gained, jnp.ones_like(gained), allowed))

    won = _choose_tiles(held, kept, gained, whole, candidates)
    promoted = count_units(won & ~held)
    # Eq. 5 as it can be observed: a lower bound above 0 and above every rival's upper bound.
    best_rival = jnp.max(offers.upper, where=(holding < units) & (promoted == 0), initial=0.0)
    return ledger.reassigned(won, pages), Record(
        record.rounds + 1,
        record.promotions + promoted.sum(dtype=jnp.int32),
        record.evictions + count_units(held & ~won).sum(dtype=jnp.int32),
        bounds,
        jnp.where(promoted > 0, (offers.lower > best_rival).astype(jnp.int8), record.separated),
    )


def _allowed_promotions(promotion: Promotion, record: Record) -> ArrayLike | None:
    if promotion.max_total is None:
        return promotion.max_per_round
    left = promotion.max_total - record.promotions
    return left if promotion.max_per_round is None else jnp.minimum(left, promotion.max_per_round)


def _fill(bids: jax.Array, count: jax.Array, cost: jax.Array, capacity: ArrayLike) -> jax.Array:
    """How many units each bid is granted, when it asks for `count` that cost `cost` apiece.

    Positive bids are served best first, passing over units that no longer fit.
    """
    order = jnp.argsort(-bids, stable=True)
    cost, asked = cost[order], jnp.where(bids > 0, count, 0)[order]

    def room(granted: jax.Array) -> jax.Array:
        return jnp.subtract(capacity, jnp.sum(granted * cost, dtype=jnp.int32))

    def waiting(granted: jax.Array) -> jax.Array:
        return jnp.where(cost <= room(granted), asked - granted, 0)

    def serve(granted: jax.Array) -> jax.Array:
        wanted = waiting(granted)
        ahead = jnp.cumsum(wanted * cost, dtype=jnp.int32) - wanted * cost
        return granted + jnp.clip((room(granted) - ahead) // cost, 0, wanted)

    granted = jax.lax.while_loop(lambda g: waiting(g).any(), serve, jnp.zeros_like(asked))
    return jnp.zeros_like(granted).at[order].set(granted, unique_indices=True)


def _choose_tiles(
    held: jax.Array, kept: jax.Array, gained: jax.Array, whole: np.ndarray, candidates: Candidates
) -> jax.Array:
    """Of each layer's holders and of its other tiles, the first that were granted."""
    layer = candidates.layer_of_tile
    first, group = candidates.layer_edges[layer], candidates.group_of_layer[layer]
    before = marked_before(held)
    holders_before = before[:-1] - before[first]
    others_before = np.arange(candidates.tiles, dtype=np.int32) - first - holders_before
    won = jnp.where(held, holders_before < kept[group], others_before < gained[group])
    return jnp.where(whole[group], (kept + gained)[group] > 0, won)
