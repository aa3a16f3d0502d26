"""What a running optimizer has decided: as scalars for a logger, and as a table."""

import collections
import re
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._core.sizes import ADAMW_BYTES, format_bytes, format_table
from dosa_optax._core.trees import Tree, named_leaves
from dosa_optax._inspect.norms import recorded_norms
from dosa_optax._inspect.plan import optax_size
from dosa_optax._moments.momentum import FORMATS
from dosa_optax._optimizer.state import Stages, find
from dosa_optax._pool.promotion import TIERS
from dosa_optax._pool.state import SelectState
from dosa_optax._weights.trees import unpacked_shapes

_SCREENFUL = 24


def metrics(state: Tree) -> dict[str, jax.Array]:
    """Scalars for a logger. It works under `jit`, and sums over every DOSA state in `state`.

    A state with leading axes, from `vmap` or `pmap`, gives values with those axes.

    Returns:
      `step`; `state_bytes` and `share_of_adamw`, of which `momentum_bytes` are momentum and
      `pool_bytes` the pool; `pages` and `pages_used`; `promotions`, `evictions` and `rounds` so
      far; `v_share` and `momentum_share`, the parts of the model that have an exact `v` and any
      momentum; `not_finite`,
      the gradient elements that counted as zero, and `finite`, True while there were none;
      `unclipped_norm`, the gradient's global norm before `value_and_step`'s `max_norm`, or 0
      without one; `grad_norm` and `update_norm` under `with_norms`; and the mean `alpha` if a
      rule chooses it.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp
      >>> state = dosa.dosa(1e-3, budget="100%").init(jnp.ones((64, 64)))
      >>> float(dosa.metrics(state)["momentum_share"])
      1.0
    """
    return _metrics(find(state)) | recorded_norms(state)


def _metrics(found: list[Stages]) -> dict[str, jax.Array]:
    if jnp.ndim(found[0].anchor.count):
        return jax.vmap(_metrics)(found)
    layouts = [stages.anchor.blueprint.layout for stages in found]
    parameters = float(max(sum(layout.parameters for layout in layouts), 1))
    selects = [s.select for s in found if s.select]
    records = [_on_device(select.record) for select in selects]
    not_finite = sum(_on_device(stages.anchor.not_finite) for stages in found)

    def count(parts: Iterable[jax.Array | int]) -> jax.Array:
        return jnp.asarray(sum(parts), jnp.int32)

    def held(select: SelectState) -> jax.Array:
        return _on_device(select.ledger.pages) > 0

    def promoted(select: SelectState) -> jax.Array:
        candidates = select.blueprint.candidates
        return jnp.sum(candidates.layer_shares(held(select)) * candidates.layer_sizes)

    tensors = [
        (t, s.blend.blueprint.momenta) for s in found for t in s.blend.blueprint.layout.tensors
    ]
    with_v = jnp.float32(sum(t.size for t, _ in tensors if t.why_exact or "v" in t.pins))
    with_momentum = sum(t.size for t, momenta in tensors if t.why_exact or t.index in momenta)
    size = sum(stages.nbytes for stages in found)
    values = {
        "step": _on_device(found[0].anchor.count),
        "state_bytes": jnp.float32(size),
        "share_of_adamw": jnp.float32(size / (ADAMW_BYTES * parameters)),
        "momentum_bytes": jnp.float32(sum(stages.momentum_bytes for stages in found)),
        "pool_bytes": jnp.float32(sum(stages.pool_bytes for stages in found)),
        "pages": count(select.blueprint.pages for select in selects),
        "pages_used": count(held(select).sum(dtype=jnp.int32) for select in selects),
        "promotions": count(record.promotions for record in records),
        "evictions": count(record.evictions for record in records),
        "rounds": count(record.rounds for record in records),
        "v_share": sum(map(promoted, selects), with_v) / parameters,
        "momentum_share": jnp.float32(with_momentum / parameters),
        "not_finite": not_finite,
        "finite": not_finite == 0,
        "unclipped_norm": _on_device(found[0].anchor.norm),
    }
    if alphas := [stages.blend.rule.alpha for stages in found if stages.blend.rule]:
        values["alpha"] = jnp.concatenate(_on_device(alphas)).mean()
    return values


def _on_device(small: Tree) -> Tree:
    """JAX does no arithmetic on a state that was offloaded to the host."""

    def fetch(x: jax.Array) -> jax.Array:
        if jax.typeof(x).memory_space != jax.memory.Space.Host:
            return x
        if isinstance(x, jax.core.Tracer):
            return jax.device_put(x, jax.memory.Space.Device)
        # By way of NumPy, because `device_put` does this differently in each version of JAX.
        return jnp.asarray(np.array(x))

    return jax.tree.map(fetch, small)


class Holding(NamedTuple):
    """One candidate, or one pin.

    Attributes:
      candidate: a tensor, a layer of a stack, or your own label.
      tier: `"v16"`, `"v"`, or a pinned momentum format.
      held: the share of the candidate that has this tier; 0 if none does.
      nbytes: the bytes that this takes.
      score: the gain of the whole candidate in the latest round, between `lower` and `upper`.
        NaN if pinned.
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
    """The text of a report. `rows` has every candidate as data, promoted or not."""

    rows: tuple[Holding, ...]

    def __repr__(self) -> str:
        return str(self)


def report(state: Tree, params: Tree = None, *, full: bool = False) -> Report:
    """A table of what is promoted, with scores and radii. Call it outside `jit`.

    Args:
      state: any optimizer state that contains DOSA's.
      params: the parameters; with them the table also counts those that DOSA does not handle,
        and gives the size of `optax.adamw` for 16-bit ones.
      full: list every promotion. Otherwise a long table adds up tensors that differ by a number.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp
      >>> params = {"w": jnp.ones((256, 256))}
      >>> print(dosa.report(dosa.dosa(1e-3, budget=0.0).init(params), params))
      DOSA at step 0: 2.1 KiB of state, 0.4% of AdamW's 512.0 KiB.
      Exact: 0 tensors. Compressed: 1. There is no pool.
    """
    found, params = find(state), unpacked_shapes(params)
    values = jax.device_get(metrics(state))
    layouts = [stages.anchor.blueprint.layout for stages in found]
    rows = [row for stages in found for row in _holdings(stages) + _pinned(stages)]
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
    lines += optax_size(params, adamw)
    formats = {name for stages in found for name in stages.blend.blueprint.formats}
    if formats:
        size = format_bytes(sum(stages.momentum_bytes for stages in found))
        lines.append(f"Momentum: {' and '.join(sorted(formats))}, {size}.")
    if values["pages"]:
        lines.append(
            f"Pool: {values['pages_used']} of {values['pages']} pages in use after "
            f"{values['rounds']} rounds, {values['promotions']} promotions and "
            f"{values['evictions']} evictions."
        )
    elif compressed:
        lines[-1] += " There is no pool."
    if rows:
        lines.append(_promoted_table(rows, full))
    if not values["finite"]:
        lines.append(
            f"{values['not_finite']} gradient elements were not finite, and counted as zero."
        )
    text = Report("\n".join(lines))
    text.rows = tuple(rows)
    return text


def describe(tier: str) -> str:
    return f"exact {tier}" if tier in TIERS else f"{tier} momentum"


def _holdings(stages: Stages) -> list[Holding]:
    if stages.select is None:
        return []
    blueprint = stages.select.blueprint
    pages, record = jax.device_get((stages.select.ledger.pages, stages.select.record))
    candidates, rows = blueprint.candidates, []
    tiles = np.add.reduceat(pages > 0, candidates.layer_edges[:-1], dtype=int)
    for index, (name, layers, _) in enumerate(candidates.groups):
        count = int(tiles[layers].sum())
        held = count / int(candidates.layer_tiles[layers].sum()), count * blueprint.page_bytes
        score, lower, upper = (float(bound[index]) for bound in record.bounds)
        certified = bool(record.separated[index]) if blueprint.score.certifies else None
        rows.append(Holding(name, blueprint.tier, *held, score, lower, upper, certified))
    return rows


def _pinned(stages: Stages) -> list[Holding]:
    nbytes = TIERS | {name: each.bits // 8 for name, each in FORMATS.items()}
    return [
        Holding(tensor.name, pin, 1.0, tensor.size * nbytes[pin], np.nan, np.nan, np.nan, None)
        for tensor in stages.anchor.blueprint.layout.compressed
        for pin in tensor.pins
        if pin in nbytes
    ]


def _promoted_table(rows: list[Holding], full: bool) -> str:
    def cells(row: Holding) -> list[str]:
        evidence = [f"{row.score:.3g}", f"{row.score - row.lower:.3g}"]
        verdict = {None: "empirical", True: "certified", False: "not certified"}[row.certified]
        why = ["", "", "pinned"] if np.isnan(row.score) else [*evidence, verdict]
        return [
            row.candidate,
            describe(row.tier),
            f"{row.held:.0%}",
            format_bytes(row.nbytes),
            *why,
        ]

    header = ["promoted", "tier", "held", "bytes", "score", "radius", "decision"]
    promoted = [row for row in rows if row.held]
    if len(promoted) > _SCREENFUL and not full:
        return _table_by_kind(rows)
    if promoted:
        return format_table(header, [cells(row) for row in promoted])
    best = max(rows, key=lambda row: row.lower)
    return (
        f"Nothing is promoted. The best bound is {best.candidate} ({best.tier}): score "
        f"{best.score:.3g}, radius {best.score - best.lower:.3g}."
    )


def _table_by_kind(rows: list[Holding]) -> str:
    kinds = collections.defaultdict(list)
    for row in rows:
        kinds[re.sub(r"\d+", "*", row.candidate), row.tier].append(row)
    sizes = {kind: sum(row.nbytes for row in group) for kind, group in kinds.items()}
    held = sorted(filter(sizes.get, kinds), key=lambda kind: -sizes[kind])
    cells = [
        [
            name,
            describe(tier),
            f"{sum(row.held > 0 for row in kinds[name, tier])} of {len(kinds[name, tier])}",
            format_bytes(sizes[name, tier]),
        ]
        for name, tier in held[:_SCREENFUL]
    ]
    more = f"{len(held) - _SCREENFUL} smaller kinds are left out. " * (len(held) > _SCREENFUL)
    table = format_table(["promoted", "tier", "candidates", "bytes"], cells)
    return f"{table}\n{more}`full=True` lists each candidate with its score."
