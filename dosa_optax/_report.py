"""Seeing where the bytes go: before training, in a logger, and as a table."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._alias import scale_by_dosa
from dosa_optax._promotion.decision import tier_ladder
from dosa_optax._states import Stages, find
from dosa_optax._storage.blueprint import total_bytes
from dosa_optax._storage.budget import ADAMW_BYTES, Budget, format_bytes
from dosa_optax._storage.layout import Tensor
from dosa_optax._storage.trees import named_leaves


class PlanRow(NamedTuple):
    """One tensor: how it is stored, and the bytes of that and of its sketches."""

    name: str
    shape: tuple[int, ...]
    storage: str
    anchor_bytes: int
    sketch_bytes: int
    blocks: int


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """The bytes that `init` will allocate. Print it for a table.

    Attributes:
      rows: one per tensor.
      total_bytes: all of the state.
      budget_bytes: the budget for this model.
      floor_bytes: the state at `budget=0.0`, without pins.
      pool_bytes: the pages that promotion hands out.
      adamw_bytes: float32 AdamW's state.
    """

    rows: tuple[PlanRow, ...]
    total_bytes: int
    budget_bytes: int
    floor_bytes: int
    pool_bytes: int
    adamw_bytes: int

    def __repr__(self) -> str:
        cells = [
            [r.name, "x".join(map(str, r.shape)), r.storage]
            + [format_bytes(size) if size else "" for size in (r.anchor_bytes, r.sketch_bytes)]
            + [str(r.blocks or "")]
            for r in self.rows
        ]
        tensors = sum(row.anchor_bytes + row.sketch_bytes for row in self.rows)
        totals = {
            "tensors": tensors,
            "pool": self.pool_bytes,
            "probes and tables": self.total_bytes - tensors - self.pool_bytes,
            "total": self.total_bytes,
            "budget": self.budget_bytes,
            "floor": self.floor_bytes,
            "AdamW": self.adamw_bytes,
        }
        lines = [
            _table(["tensor", "shape", "storage", "bytes", "sketches", "blocks"], cells),
            "",
            *(
                f"{name:<18}{format_bytes(size):>12}{size / max(self.adamw_bytes, 1):>9.2%}"
                for name, size in totals.items()
            ),
        ]
        if self.budget_bytes < min(self.floor_bytes, self.adamw_bytes):
            lines.append("The budget is below the floor, so DOSA runs at the floor.")
        return "\n".join(lines)


def plan(params: Any, budget: str | float = "10%", **options: Any) -> Plan:
    """Shows where a budget will go, without allocating anything.

    Args:
      params: the parameters, or `jax.ShapeDtypeStruct`s of them.
      budget: as in `scale_by_dosa`.
      **options: any other argument of `scale_by_dosa`.

    Examples:
      >>> import dosa_optax as dosa, jax
      >>> params = {"kernel": jax.ShapeDtypeStruct((768, 12, 64), "float32")}
      >>> dosa.plan(params, budget="1MiB").rows[0].storage
      'factored 768x768'
    """
    if unknown := options.keys() - inspect.signature(scale_by_dosa).parameters.keys():
        raise TypeError(f"`plan` takes the arguments of scale_by_dosa, not {sorted(unknown)}.")
    if not jax.tree.leaves(params):
        raise ValueError("`params` holds no parameters to plan for.")

    def design(budget: str | float, **changes: Any) -> Stages:
        init = scale_by_dosa(budget, **(options | changes)).init
        return find(jax.eval_shape(lambda: init(params)))[0]

    stages = design(budget)
    layout = stages.anchor.blueprint.layout
    return Plan(
        tuple(_plan_row(stages, tensor) for tensor in layout.tensors),
        stages.nbytes,
        Budget.parse(budget).bytes_for(layout.parameters),
        design(0.0, pins=None, **_without_explicit_widths(options)).nbytes,
        stages.select.blueprint.pages * layout.page_bytes,
        ADAMW_BYTES * layout.parameters,
    )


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


def _without_explicit_widths(options: dict[str, Any]) -> dict[str, Any]:
    return {} if isinstance(options.get("widths"), str) else {"widths": None}


def _plan_row(stages: Stages, tensor: Tensor) -> PlanRow:
    anchor, sketch, matrix = stages.anchor.blueprint, stages.sketch.blueprint, tensor.matrix
    storage = f"exact ({tensor.why_exact})"
    if not tensor.why_exact:
        layers = f"{matrix.slices} of " if matrix.stacked else ""
        pins = f" (pinned {', '.join(tensor.pins)})" if tensor.pins else ""
        storage = f"{anchor.anchor.name} {layers}{matrix.rows}x{matrix.columns}{pins}"
    sketched = any(other.index == tensor.index for other in sketch.tensors)
    return PlanRow(
        tensor.name,
        tensor.shape,
        storage,
        total_bytes(anchor.tensor_slots(tensor)),
        sketch.tensor_slot(tensor).nbytes * len(sketch.moments) if sketched else 0,
        tensor.tiling.blocks if tensor.index in stages.select.blueprint.candidates.starts else 0,
    )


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
        return _table(header, [cells(row) for row in promoted])
    best = max(rows, key=lambda row: row.lower)
    return (
        f"Nothing is promoted. The best bound is {best.candidate} ({best.tier}): score "
        f"{best.score:.3g}, radius {best.score - best.lower:.3g}."
    )


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
