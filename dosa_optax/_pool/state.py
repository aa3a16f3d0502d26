"""The third stage's state: how an allowance becomes probes, a ledger and a pool."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._core.checks import require_number
from dosa_optax._core.trees import Tree
from dosa_optax._layout.blueprint import Blueprint, Options, Slot, total_bytes
from dosa_optax._layout.tensors import Layout
from dosa_optax._pool import pages as pools
from dosa_optax._pool.candidates import Candidates, Member, members_of
from dosa_optax._pool.decision import Record, decide
from dosa_optax._pool.evidence import FOLDS, Bounds
from dosa_optax._pool.pages import Ledger, Pages
from dosa_optax._pool.promotion import TIERS, Promotion
from dosa_optax._pool.scores import Fixed, Measured, Score

_MOST_PROBES = 512


class SelectState(NamedTuple):
    """The pool of exact second moments, and the evidence by which it is handed out.

    Attributes:
      header: JSON that says how this state is laid out.
      pool: the pages.
      probes: the score's statistics, and `observed` the number of steps in them.
    """

    blueprint: "SelectBlueprint"
    header: jax.Array
    pool: jax.Array
    ledger: Ledger
    probes: Tree
    observed: jax.Array
    record: Record

    def decided(self, measured: Measured, promotion: Promotion) -> "SelectState":
        """With new probes, and after a round if one is due."""
        blueprint, before = self.blueprint, (self.ledger, self.record)
        if not blueprint.score.evicts:
            promotion = dataclasses.replace(promotion, hysteresis=None)

        def after() -> tuple[Ledger, Record]:
            room = blueprint.pages, blueprint.page_bytes
            return decide(*before, measured.assess(), blueprint.candidates, promotion, *room)

        ledger, record = jax.lax.cond(measured.due, after, lambda: before)
        return self._replace(ledger=ledger, probes=measured.probes, record=record)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SelectBlueprint(Blueprint):
    """A page has `page_length` values in each stripe.

    `promotion` is that of `init`, for `convert`. An update goes by its own optimizer's.
    """

    score: Score
    tier: str
    candidates: Candidates
    page_length: int
    pages: int
    promotion: Promotion = dataclasses.field(default_factory=Promotion, compare=False)

    @property
    def page_bytes(self) -> int:
        return self.page_length * math.prod(self.layout.stripes) * TIERS[self.tier]

    def pages_of(self, member: Member) -> Pages:
        axes = member.tensor.striping.sharded_axes
        return Pages(member.tiling.tile_shape, self.layout.stripes, axes, self.page_length)

    def design(self) -> SelectState:
        candidates, counter = self.candidates, Slot((), jnp.int32)
        pool = pools.pool_slot(self.layout, self.pages, self.page_length, TIERS[self.tier])
        ledger, groups = Ledger._make([Slot((candidates.tiles,), jnp.int32)] * 2), candidates.groups
        bounds, flags = Bounds._make([Slot((len(groups),))] * 3), Slot((len(groups),), jnp.int8)
        record = Record._make([counter, counter, counter, bounds, flags])
        probes = self.score.slots(candidates)
        return SelectState._make([self, self.header, pool, ledger, probes, counter, record])

    def describe(self) -> dict[str, object]:
        members = {
            tensor.index: [label, tensor.striping.sharded_axes, tiling.cuts, tiling.extent]
            for tensor, label, tiling in self.candidates.members
        }
        return {
            "tier": self.tier,
            "page": [*self.layout.stripes, self.page_length],
            "score": [*self.score.describe(), self.candidates.seed],
            "tiles": self.layout.by_kind([members.get(t.index) for t in self.layout.compressed]),
        }


def design_pool(
    layout: Layout,
    params: Tree,
    allowance: int,
    promotion: Promotion,
    score: Score,
    made_with: Options = (),
) -> SelectBlueprint | None:
    """The largest pool that fits in `allowance` bytes, or None if not even a page does."""
    length, (tier,) = pools.page_length(layout), promotion.tiers or (score.usual_tier,)
    members = members_of(layout, promotion.candidates, params, length * math.prod(layout.stripes))
    if not members:
        return None
    if callable(promotion.score):
        gains = [promotion.score(member.tensor.name, tier) for member in members]
        for gain in gains:
            require_number("The result of Promotion.score", gain, "(-inf, inf)")
        score = Fixed(tuple(map(float, gains)))

    def with_probes(per_tile: int | None) -> SelectBlueprint | None:
        fewest = Candidates(members, FOLDS, int(promotion.seed))
        candidates = dataclasses.replace(fewest, probes=_probes(fewest, score, allowance, per_tile))
        parts = score, tier, candidates, length, 0, promotion.of_a_round()
        empty = SelectBlueprint(layout, *parts, made_with=made_with)
        pages = min((allowance - empty.nbytes) // empty.page_bytes, candidates.tiles)
        return dataclasses.replace(empty, pages=pages) if pages > 0 else None

    blueprint = with_probes(promotion.probes)
    if blueprint is None and promotion.probes and with_probes(None):
        raise ValueError(
            f"`Promotion.probes={promotion.probes}` leaves no room for a pool. Ask for fewer, "
            "leave it out, or raise `budget`."
        )
    return blueprint


def _probes(fewest: Candidates, score: Score, allowance: int, per_tile: int | None) -> int:
    """For each layer."""
    largest, size = int(fewest.layer_sizes.max()), total_bytes(score.slots(fewest))
    if not size:
        return 0
    if per_tile is not None:
        asked = min(int(per_tile) * fewest.tiles // len(fewest.layer_shapes), largest)
        return -(-asked // FOLDS) * FOLDS
    affordable = int(allowance * score.probe_share) // size
    return FOLDS * max(min(affordable, min(_MOST_PROBES, largest // 16) // FOLDS), 1)
