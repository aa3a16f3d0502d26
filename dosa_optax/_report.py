"""What a running optimizer has decided: as scalars for a logger, and as a table."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._promotion.decision import tier_ladder
from dosa_optax._states import Stages, find
from dosa_optax._storage.budget import ADAMW_BYTES, format_bytes
from dosa_optax._storage.trees import named_leaves
from dosa_optax._tables import format_table


def metrics(state: Any) -> dict[str, jax.Array]:
    """Scalars for a logger. It works under `jit`, and sums over every DOSA state in `state`.

    Returns:
      `step`; `state_bytes` and `share_of_adamw`; `pages` and `pages_used`; `promotions`,
      `evictions` and `rounds` so far; `v_share` and `momentum_share`, the parts of the model that
      have each moment exactly; `finite`, False once a gradient was not; and the mean `alpha` if a
      rule chooses it.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp
      >>> state = dosa.dosa(1e-3, budget="100%").init(jnp.ones((64, 64)))
      >>> float(dosa.metrics(state)["momentum_share"])
      1.0
    """
    found = find(state)
    layouts = [stages.anchor.blueprint.layout for stages in found]
    parameters = float(max(sum(layout.parameters for layout in layouts), 1))
    selects = [s.select for s in found if s.select is not None and s.select.pool is not None]
    records = [select.record for select in selects if select.record is not None]

    def count(parts: Any) -> jax.Array:
        return sum(parts, jnp.int32(0))

    def share(moment: int) -> jax.Array:
        exact = jnp.float32(sum(tensor.size for layout in layouts for tensor in layout.exact))
        held = ((s.ledger.held[:, moment] > 0) * s.blueprint.candidates.sizes for s in selects)
        return sum((sizes.sum() for sizes in held), exact) / parameters

    size = sum(stages.nbytes for stages in found)
    values = {
        "step": found[0].anchor.count,
        "state_bytes": jnp.float32(size),
        "share_of_adamw": jnp.float32(size / (ADAMW_BYTES * parameters)),
        "pages": count(select.blueprint.pages for select in selects),
        "pages_used": count(select.ledger.held.sum(dtype=jnp.int32) for select in selects),
        "promotions": count(record.promotions for record in records),
        "evictions": count(record.evictions for record in records),
        "rounds": count(record.rounds for record in records),
        "v_share": share(0),
        "momentum_share": share(1),
        "finite": jnp.stack([stages.anchor.finite for stages in found]).all(),
    }
    if alphas := [s.blend.alpha for s in found if s.blend and s.blend.alpha is not None]:
        values["alpha"] = jnp.concatenate(alphas).mean()
    return values


class Holding(NamedTuple):
    """One candidate at one tier.

    Attributes:
      candidate: a tensor, a layer of a stack, a part of either, or your own label.
      tier: `"v"`, or a momentum format.
      held: the share of the candidate that has this tier; 0 if none does.
      nbytes: the pages that this takes.
      score: the gain of the whole candidate in the latest round, between `lower` and `upper`.
        For a wider momentum format it is the gain over the narrower one. NaN if pinned.
      certified: whether Eq. 4 separated it from every rival when it was promoted. None unless
        `radius="paper"`.
    """

    candidate: str
    tier: str
    held: float
    nbytes: int
    score: float
    lower: float
    upper: float
    certified: bool | None


class Report(str):
    """The text of a report. `rows` has every candidate and tier as data, promoted or not."""

    rows: tuple[Holding, ...]

    def __repr__(self) -> str:
        return str(self)


def report(state: Any, params: Any = None) -> Report:
    """A table of what is promoted, with scores and radii. Call it outside `jit`.

    Args:
      state: any optimizer state that contains DOSA's.
      params: the parameters; with them the table also counts those that DOSA does not handle.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp
      >>> params = {"w": jnp.ones((256, 256))}
      >>> print(dosa.report(dosa.dosa(1e-3, budget=0.0).init(params), params))
      DOSA at step 0: 2.1 KiB of state, 0.4% of AdamW's 512.0 KiB.
      Exact: 0 tensors. Compressed: 1. The budget leaves no pool.
    """
    found = find(state)
    values = jax.device_get(metrics(state))
    layouts = [stages.anchor.blueprint.layout for stages in found]
    rows = [row for stages in found for row in _holdings(stages)]
    adamw = ADAMW_BYTES * sum(layout.parameters for layout in layouts)
    exact = sum(len(layout.exact) for layout in layouts)
    compressed = sum(len(layout.compressed) for layout in layouts)
    lines = [
        f"DOSA at step {values['step']}: {format_bytes(sum(s.nbytes for s in found))} of state, "
        f"{values['share_of_adamw']:.1%} of AdamW's {format_bytes(adamw)}.",
        f"Exact: {exact} tensors. Compressed: {compressed}.",
    ]
    if (others := len(named_leaves(params)) - sum(len(x.tensors) for x in layouts)) > 0:
        lines[-1] += f" Not handled by DOSA: {others}."
    if values["pages"]:
        lines.append(
            f"Pool: {values['pages_used']} of {values['pages']} pages in use after "
            f"{values['rounds']} rounds, {values['promotions']} promotions and "
            f"{values['evictions']} evictions."
        )
        lines.append(_promoted_table(rows))
    elif compressed:
        lines[-1] += " The budget leaves no pool."
    if not values["finite"]:
        lines.append("A gradient was not finite, so promotion has stopped.")
    text = Report("\n".join(lines))
    text.rows = tuple(rows)
    return text


def _holdings(stages: Stages) -> list[Holding]:
    if stages.select is None or stages.select.pool is None:
        return []
    blueprint = stages.select.blueprint
    candidates, rules, page = blueprint.candidates, blueprint.rules, blueprint.layout.page_bytes
    held, record = jax.device_get((stages.select.ledger.held, stages.select.record))
    moments, reaches, _ = tier_ladder(rules)
    rows = []
    for index, (name, blocks, _) in enumerate(candidates.groups):
        certified = bool(record.separated[index]) if rules.radius == "paper" else None
        for column, tier in enumerate(rules.tiers):
            holding = held[blocks, moments[column]] == reaches[column]
            share = float(np.average(holding, weights=candidates.sizes[blocks]))
            size = int(holding.sum()) * int(reaches[column]) * page
            score, lower, upper = (float(bound[index, column]) for bound in record.bounds)
            rows.append(Holding(name, tier, share, size, score, lower, upper, certified))
    for member in candidates.members:
        tensor = member.tensor
        for tier, pages in zip(tensor.pins, filter(None, member.pinned), strict=True):
            size = pages * tensor.tiling.blocks * page
            rows.append(Holding(tensor.name, tier, 1.0, size, np.nan, np.nan, np.nan, None))
    return rows


def _promoted_table(rows: list[Holding]) -> str:
    def cells(row: Holding) -> list[str]:
        tier = "exact v" if row.tier == "v" else f"{row.tier} momentum"
        evidence = [f"{row.score:.3g}", f"{row.score - row.lower:.3g}"]
        verdict = {None: "empirical", True: "certified", False: "not certified"}[row.certified]
        why = ["", "", "pinned"] if np.isnan(row.score) else [*evidence, verdict]
        return [row.candidate, tier, f"{row.held:.0%}", format_bytes(row.nbytes), *why]

    header = ["promoted", "tier", "held", "bytes", "score", "radius", "decision"]
    if promoted := [row for row in rows if row.held]:
        return format_table(header, [cells(row) for row in promoted])
    best = max(rows, key=lambda row: row.lower)
    return (
        f"Nothing is promoted. The best bound is {best.candidate} ({best.tier}): score "
        f"{best.score:.3g}, radius {best.score - best.lower:.3g}."
    )
