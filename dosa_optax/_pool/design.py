"""The shape of `lcb_select`'s state: how an allowance becomes probes, a ledger and a pool."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._checks import require_number
from dosa_optax._options import Promotion
from dosa_optax._paper import one_step
from dosa_optax._pool import horizon
from dosa_optax._pool import pages as pools
from dosa_optax._pool.candidates import Candidates, Member, members_of
from dosa_optax._pool.decision import Ladder, record_slots
from dosa_optax._pool.evidence import FOLDS
from dosa_optax._pool.rules import Rules, Scoring
from dosa_optax._pool.tiers import MOMENTUM, TIERS, Tier
from dosa_optax._state.blueprint import Blueprint, Slot, total_bytes
from dosa_optax._state.layout import Layout
from dosa_optax._step.formats import FORMATS

_PROBE_SHARE = 1 / 20
_MOST_PROBES = 512


class SelectState(NamedTuple):
    """Parts that the budget or the options leave unused are None.

    `observed` counts the steps that the probes have seen.
    """

    blueprint: "SelectBlueprint"
    header: jax.Array
    pool: Any
    ledger: Any
    probes: Any
    record: Any
    observed: Any = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SelectBlueprint(Blueprint):
    """The pool and its candidates.

    Attributes:
      momentum: the dense format that the tiers improve on.
      labels: the index and label of each tensor that is offered, even if there is no pool.
      fixed_gains: a gain per parameter for each member and tier, or empty.
      rules: those of `init`, for `convert`. An update goes by its own optimizer's.
    """

    allowance: int
    scoring: Scoring
    momentum: str | None
    labels: tuple[tuple[int, bool | str], ...]
    tiers: tuple[Tier, ...] = ()
    candidates: Candidates = dataclasses.field(default_factory=lambda: Candidates((), 0))
    pages: int = 0
    fixed_gains: tuple[tuple[float, ...], ...] = ()
    rules: Rules | None = dataclasses.field(default=None, compare=False)

    def identity(self) -> list[Any]:
        if not self.pages:
            return ["select"]
        scoring = self.scoring._replace(radius="")
        return ["select", self.labels, self.candidates.probes, self.pages, self.tiers, scoring]

    @property
    def ladder(self) -> Ladder:
        return Ladder.of(self.tiers)

    @property
    def page_bytes(self) -> int:
        return self.layout.page_size * pools.plane_bytes(self.tiers) if self.tiers else 0

    def in_use(self, rules: Rules | None) -> tuple[Tier, ...]:
        """The tiers that tiles are promoted to.

        Beside dense momentum, wider momentum earns next to nothing and doubles the pool's cost.
        So a pool that `v` alone can fill leaves it out unless it is asked for. Beside fewer than 8
        bits it earns more than a needless `v`, so there only a small pool does.
        """
        by_default = rules and not rules.tiers and rules.score == "horizon"
        dense = FORMATS.get(self.momentum or "")
        pages_a_tile = 1 if dense and dense.bits >= 8 else 1 / 4
        if by_default and dense and self.pages <= pages_a_tile * self.candidates.tiles:
            return tuple(tier for tier in self.tiers if tier.moment != MOMENTUM)
        return self.tiers

    def pages_of(self, member: Member) -> pools.Pages:
        layout, axes = self.layout, member.tensor.striping.sharded_axes
        return pools.Pages(member.tiling.tile_shape, layout.stripes, axes, layout.page_length)

    def probe_slots(self) -> Any:
        candidates = self.candidates
        shape = len(candidates.layer_shapes), candidates.probes, len(candidates.groups)
        if self.scoring.score == "fixed":
            return None
        if self.scoring.score == "horizon":
            return horizon.slots(*shape)
        return one_step.slots(*shape, self.scoring)

    def design(self) -> SelectState:
        if not self.candidates.members:
            return SelectState._make([self, self.header, *[None] * 5])
        pool = pools.pool_slot(self.layout, self.pages, self.tiers)
        ledger = pools.ledger_slots(self.candidates.tiles, self.tiers)
        record = record_slots(len(self.candidates.groups), len(self.tiers))
        parts = pool, ledger, self.probe_slots(), record, Slot((), jnp.int32)
        return SelectState._make([self, self.header, *parts])


def design_pool(
    layout: Layout,
    params: Any,
    allowance: int,
    rules: Rules,
    promotion: Promotion,
    momentum: str | None,
) -> SelectBlueprint:
    """The largest pool that fits beside what is pinned, or none if no promotion would."""
    candidates = Candidates(members_of(layout, promotion.candidates, params), FOLDS)
    labels = tuple((member.tensor.index, member.label) for member in candidates.members)
    least = SelectBlueprint(layout, allowance, rules.scoring, momentum, labels, rules=rules)
    room = allowance - layout.pinned_bytes
    if not candidates.members:
        return least
    offered = _offered(rules, momentum, room / (candidates.tiles * layout.page_size))
    full = dataclasses.replace(least, tiers=offered, candidates=candidates)
    if callable(promotion.score):
        tensors = [member.tensor for member in candidates.members]
        gains = [[promotion.score(t.name, tier.name) for tier in offered] for t in tensors]
        for gain in jax.tree.leaves(gains, is_leaf=lambda x: x is None):
            require_number("The result of Promotion.score", gain, "(-inf, inf)")
        full = dataclasses.replace(full, fixed_gains=tuple(tuple(map(float, g)) for g in gains))
    else:
        probes = _probes_per_layer(full, room, promotion.probes)
        full = dataclasses.replace(full, candidates=Candidates(candidates.members, probes))

    added = full.ladder.added
    pages = min((room - full.nbytes) // full.page_bytes, candidates.tiles * int(added.sum()))
    if pages >= added.min():
        return dataclasses.replace(full, pages=pages)
    by_budget = dataclasses.replace(promotion, probes=None)
    if (
        promotion.probes
        and design_pool(layout, params, allowance, rules, by_budget, momentum).pages
    ):
        raise ValueError(
            f"`Promotion.probes={promotion.probes}` leaves no room for a pool. Ask for fewer, "
            "leave it out, or raise `budget`."
        )
    return least


def _offered(rules: Rules, momentum: str | None, room: float) -> tuple[Tier, ...]:
    """The tiers. `room` is in bytes for each element of the candidates."""

    bits = FORMATS[momentum].bits if momentum in FORMATS else 0

    def improves(tier: Tier) -> bool:
        return tier.moment != MOMENTUM or 8 * tier.nbytes > bits

    if rules.tiers:
        if useless := [name for name in rules.tiers if not improves(TIERS[name])]:
            raise ValueError(
                f"`Promotion.tiers` offers {useless[0]!r}, which is no wider than "
                f"momentum={momentum!r}. Leave it out, or narrow `momentum`."
            )
        return tuple(TIERS[name] for name in rules.tiers)
    if not momentum:
        return tuple(tier for tier in TIERS.values() if tier.name != "v16")
    # Each tier costs every tensor a pass, so 32 bits are offered only once 16 cannot fill the pool.
    wider = [tier for tier in TIERS.values() if improves(tier) and tier.nbytes > 1]
    narrow = [tier for tier in wider if tier.nbytes == 2]
    return tuple(narrow if room <= 2 * len(narrow) else wider)


def _probes_per_layer(with_fewest: SelectBlueprint, room: int, per_tile: int | None) -> int:
    candidates = with_fewest.candidates
    largest = int(candidates.layer_sizes.max())
    if per_tile is not None:
        asked = min(int(per_tile) * candidates.tiles // len(candidates.layer_shapes), largest)
        return -(-asked // FOLDS) * FOLDS
    affordable = int(room * _PROBE_SHARE) // total_bytes(with_fewest.probe_slots())
    return FOLDS * max(min(affordable, min(_MOST_PROBES, largest // 16) // FOLDS), 1)
