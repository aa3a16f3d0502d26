"""The shape of `lcb_select`'s state: how an allowance becomes probes, a ledger and a pool."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from dosa_optax._checks import require_number
from dosa_optax._maths.numerics import opaque
from dosa_optax._options import Promotion
from dosa_optax._promotion import horizon, one_step
from dosa_optax._promotion.candidates import Candidates, members_of
from dosa_optax._promotion.decision import record_slots, tier_ladder
from dosa_optax._promotion.rules import Rules
from dosa_optax._storage import pool as pools
from dosa_optax._storage.blueprint import Blueprint, total_bytes
from dosa_optax._storage.layout import Layout, Tensor

_PROBE_SHARE = 1 / 16
_FEWEST_PROBES, _MOST_PROBES = 8, 256


class SelectState(NamedTuple):
    """Parts that the budget or the options leave unused are None."""

    blueprint: "SelectBlueprint"
    header: Any
    pool: Any
    ledger: Any
    probes: Any
    record: Any

    def window(self, tensor: Tensor) -> pools.Ledger | None:
        """A tensor's part of the ledger, if it has one."""
        start = self.blueprint.candidates.starts.get(tensor.index)
        if start is None:
            return None
        return self.ledger.window(opaque(start, self.header), tensor.tiling.blocks)

    def moments(self, tensor: Tensor, block: jax.Array | None = None) -> pools.Moments | None:
        """A tensor's pooled moments in its own shape, or those of one of its blocks."""
        window, tiling = self.window(tensor), tensor.tiling
        if window is None:
            return None
        if block is not None:
            return pools.read(self.pool, window.window(block, 1), tiling.span)
        return jax.tree.map(tiling.from_blocks, pools.read(self.pool, window, tiling.span))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SelectBlueprint(Blueprint):
    """`fixed_gains` has a gain per parameter for each free tensor and tier, or is empty."""

    rules: Rules
    candidates: Candidates
    pages: int
    fixed_gains: tuple[tuple[float, ...], ...]

    def identity(self) -> list[Any]:
        if not self.pages:
            return ["select"]
        rules = self.rules
        members = [[m.tensor.index, m.label, m.pinned] for m in self.candidates.members]
        scoring = [rules.score, rules.tiers, rules.directions, rules.gradients, rules.seed]
        return ["select", members, self.candidates.probes, self.pages, scoring]

    @property
    def has_v(self) -> bool:
        offered = bool(self.candidates.free) and "v" in self.rules.tiers
        return offered or bool(self.candidates.pinned[:, 0].any())

    @property
    def momentum_sizes(self) -> tuple[int, ...]:
        offered = self.rules.momentum_sizes if self.candidates.free else ()
        return tuple(sorted({*offered, *self.candidates.pinned[:, 1].tolist()} - {0}))

    def probe_slots(self) -> Any:
        candidates = self.candidates
        shape = self.layout, len(candidates.lengths), candidates.probes, len(candidates.groups)
        if not candidates.free or self.rules.score == "fixed":
            return None
        if self.rules.score == "horizon":
            return horizon.slots(*shape)
        return one_step.slots(*shape, self.rules)

    def slots(self) -> SelectState:
        if not self.candidates.members:
            return SelectState(self, self.header, None, None, None, None)
        groups = len(self.candidates.groups)
        return SelectState(
            self,
            self.header,
            pools.pool_slot(self.layout, self.pages),
            pools.ledger_slots(self.layout, self.candidates.pinned),
            self.probe_slots(),
            record_slots(groups, len(self.rules.tiers)) if groups else None,
        )


def design_pool(
    layout: Layout, params: Any, allowance: int, rules: Rules, promotion: Promotion
) -> SelectBlueprint:
    """The largest pool that fits. If no promotion would, the least that the pins need."""
    members = members_of(layout, promotion.candidates, params)
    pinned_only = Candidates(tuple(member for member in members if member.label is None), 0)
    pinned_pages = int(pinned_only.pinned.sum())
    least = SelectBlueprint(layout, rules, pinned_only, pinned_pages, ())
    if len(pinned_only.members) == len(members):
        return least

    full = dataclasses.replace(least, candidates=Candidates(members, 1), pages=0)
    if callable(promotion.score):
        gains = [[promotion.score(t.name, k) for k in rules.tiers] for t in full.candidates.free]
        for gain in jax.tree.leaves(gains, is_leaf=lambda x: x is None):
            require_number("The result of Promotion.score", gain, "(-inf, inf)")
        full = dataclasses.replace(full, fixed_gains=tuple(tuple(map(float, g)) for g in gains))
    else:
        probes = _probes_per_stripe(full, allowance - least.nbytes, promotion.probes)
        full = dataclasses.replace(full, candidates=Candidates(members, probes))

    added = tier_ladder(rules)[2]
    useful = pinned_pages + len(full.candidates.lengths) * int(added.sum())
    pages = min((allowance - full.nbytes) // layout.page_bytes, useful)
    if pages - pinned_pages >= added.min():
        return dataclasses.replace(full, pages=pages)
    by_budget = dataclasses.replace(promotion, probes=None)
    if (
        promotion.probes
        and design_pool(layout, params, allowance, rules, by_budget).candidates.free
    ):
        raise ValueError(
            f"`Promotion.probes={promotion.probes}` leaves no room for a pool. Ask for fewer, "
            "leave it out, or raise `budget`."
        )
    return least


def _probes_per_stripe(with_one_probe: SelectBlueprint, allowance: int, asked: int | None) -> int:
    stripes = math.prod(with_one_probe.layout.stripes)
    longest = int(np.max(with_one_probe.candidates.lengths))
    if asked is None:
        affordable = int(allowance * _PROBE_SHARE) // total_bytes(with_one_probe.probe_slots())
        most = min(_MOST_PROBES // stripes, longest // 16)
        return max(min(affordable, most), _FEWEST_PROBES // stripes, 1)
    return min(-(-int(asked) // stripes), longest)
