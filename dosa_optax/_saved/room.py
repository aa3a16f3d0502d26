"""Refusing an optimizer that would lose part of a saved state, with the options that keep it."""

import collections
import dataclasses
import glob
import math
from typing import NoReturn

from dosa_optax._core.checks import rank_of
from dosa_optax._core.sizes import ADAMW_BYTES
from dosa_optax._core.trees import Tree, named_leaves
from dosa_optax._layout.blueprint import total_bytes
from dosa_optax._layout.tensors import MOMENTUM_PINS, Layout, Tensor
from dosa_optax._moments.momentum import FORMATS
from dosa_optax._moments.state import AnchorBlueprint, BlendBlueprint, suits
from dosa_optax._optimizer.budget import Blueprints
from dosa_optax._paper.alpha_rules import RULES, Rule
from dosa_optax._paper.one_step import OneStep
from dosa_optax._pool.promotion import Promotion
from dosa_optax._pool.scores import Horizon
from dosa_optax._pool.state import SelectBlueprint, design_pool
from dosa_optax._saved.carry import lies_alike, tile_ages
from dosa_optax._saved.record import EXACT, NO_PAGE, Saved, SavedTensor
from dosa_optax._sketch.state import SketchBlueprint

# Options by name, as the code that a user would write.
Advice = dict[str, str]


def asks_for_pool(blueprints: Blueprints) -> bool:
    """Even if the budget has left no room for one. Stages that are chained by hand do not say."""
    return dict(blueprints[0].made_with).get("promotion") != "False"


def require_room(saved: Saved, blueprints: Blueprints, params: Tree) -> None:
    """Rounding to another format loses nothing in this sense, nor does a pool nobody asks for."""
    keeping = _keeping(saved, blueprints)
    (first, sketches, pool, last), (now, sketches_now, pool_now, last_now) = keeping, blueprints
    pairs = zip(first.layout.tensors, now.layout.tensors, strict=True)
    repinned = [tensor.name for tensor, before in pairs if tensor.pins != before.pins]
    pages, room = (each.pages if each else 0 for each in (pool, pool_now))
    losses = {
        f"its {first.anchor} anchors": first.anchor != now.anchor,
        "its momentum": last.momentum != last_now.momentum,
        "its sketches, which have other widths, moments or hashes": sketches != sketches_now,
        f"exact `v` that needs {pages} pages, where the pool has {room}": pages > room,
    }
    lost = [f"moments of {repinned[0]!r}"] if repinned else [k for k, x in losses.items() if x]
    if not lost:
        return _require_candidates(saved, pool_now)

    options, pool_bytes = dict(now.made_with), _allowance(pool) if pool and pages else 0
    if options.get("momentum") == "auto":
        # A budget that has to grow is not to be spent on wider momentum.
        last = dataclasses.replace(last, momentum=_saved_momentum(saved, first))
    advice = {"momentum": repr(last.momentum)}
    advice |= {"anchor": repr(first.anchor)} if first.anchor != now.anchor else {}
    advice |= _pins_advice(first.layout) if repinned else {}
    advice |= _sketch_advice(sketches, params) if sketches else {}
    if "budget" not in options:
        # The four stages, chained by hand, each have their own.
        sizes = {"sketch_moments": sketches and sketches.nbytes, "lcb_select": pool_bytes}
        budgets = (f" Give {stage} a budget of '{n}B' or more." for stage, n in sizes.items() if n)
        _refuse(lost, advice, "".join(budgets))
    needed = pool_bytes + sum(each.nbytes for each in (first, sketches, last) if each)
    if pool_bytes or options["budget"] != "None":
        size = max(needed, sum(each.nbytes for each in blueprints if each))
        advice = {"budget": f"'{size}B'"} | advice
    is_adamw = needed >= ADAMW_BYTES * first.layout.parameters or not first.layout.compressed
    _refuse(lost, {"budget": "'100%'"} if is_adamw and options["pins"] == "False" else advice)


def _keeping(saved: Saved, blueprints: Blueprints) -> Blueprints:
    """The nearest optimizer that would lose nothing. Its pool has only the pages that it needs."""
    first, sketches, _, last = blueprints
    layout = _keeping_pins(saved, blueprints)
    first = dataclasses.replace(first, layout=layout)
    last = dataclasses.replace(last, layout=layout)
    first = dataclasses.replace(first, anchor=_keeping_anchor(saved, first))
    sketches = _keeping_sketches(saved, first, sketches)
    # Without room for sketches, there was no rule either.
    alpha = dict(first.made_with).get("alpha")
    rule = Rule(alpha) if sketches and alpha in RULES else last.rule
    last = dataclasses.replace(last, momentum=_keeping_momentum(saved, first, last), rule=rule)
    return first, sketches, _keeping_pool(saved, blueprints, layout), last


def _refuse(losses: list[str], advice: Advice, more: str = "") -> NoReturn:
    options = ", ".join(f"{name}={value}" for name, value in advice.items())
    raise ValueError(
        f"`optimizer` cannot hold all of `saved`: it would lose {'; and '.join(losses)}. To keep "
        f"it all, build it with `{options}`.{more} dosa.convert can then shrink the state."
    )


def _require_candidates(saved: Saved, pool: SelectBlueprint | None) -> None:
    members = {member.tensor.index for member in pool.candidates.members} if pool else set()
    for tensor in pool.layout.unpinned if pool else ():
        if saved.tensors[tensor.index].pooled_v and tensor.index not in members:
            raise ValueError(
                f"`saved` has an exact `v` for {tensor.name!r}, which is no candidate of "
                "`optimizer`. Give it the saved one's `Promotion.candidates`. dosa.convert can "
                "then move the state to others."
            )


def _keeping_pins(saved: Saved, blueprints: Blueprints) -> Layout:
    first, _, _, last = blueprints

    def repinned(tensor: Tensor, old: SavedTensor) -> Tensor:
        if tensor.why_exact:
            return tensor
        if old.anchor.name == EXACT:
            return dataclasses.replace(tensor, pins=("exact",), why_exact="pinned")
        loses_momentum = old.has_momentum and tensor.index not in last.momenta
        if old.anchor.name == "dense" and ("v" not in tensor.pins or loses_momentum):
            name = old.momentum.name if old.momentum else ""
            return dataclasses.replace(
                tensor, pins=("v", name) if name in MOMENTUM_PINS else ("v",)
            )
        loses_v = old.pooled_v and asks_for_pool(blueprints) and "v" not in tensor.pins
        loses = loses_momentum or loses_v or (old.buckets and "floor" in tensor.pins)
        return dataclasses.replace(tensor, pins=()) if loses else tensor

    tensors = tuple(map(repinned, first.layout.tensors, saved.tensors))
    return dataclasses.replace(first.layout, tensors=tensors)


def _pins_advice(layout: Layout) -> Advice:
    patterns = collections.defaultdict(list)
    for tensor in layout.tensors:
        for pin in tensor.pins:
            patterns[pin].append(glob.escape(tensor.name))
    return {"pins": f"dosa.Pins({', '.join(f'{pin}={x}' for pin, x in patterns.items())})"}


def _keeping_anchor(saved: Saved, first: AnchorBlueprint) -> str:
    """Any anchor can stand for the factored one."""
    free = (k for k, anchor in first.anchors.items() if anchor.name != "dense")
    names = {saved.tensors[k].anchor.name for k in free} - {"factored"}
    return min(names, default=first.anchor)


def _saved_momentum(saved: Saved, first: AnchorBlueprint) -> str | None:
    """The `momentum` that holds the free tensors' as it was, or as nearly as `b1` allows."""
    tensors = [saved.tensors[tensor.index] for tensor in first.layout.unpinned]
    # Beside subspaces, thin matrices had 8 bits.
    names = sorted((old.momentum.name for old in tensors if old.momentum), key=rank_of)
    name = names[-1] if names else "int4" if any(old.pooled_momentum for old in tensors) else None
    if name not in FORMATS:
        return name
    wider = (each for each in FORMATS if FORMATS[each].bits >= FORMATS[name].bits)
    return next(each for each in wider if suits(each, first.decays[0]))


def _keeping_momentum(saved: Saved, first: AnchorBlueprint, last: BlendBlueprint) -> str | None:
    """Any dense format can take any momentum, but a subspace only a subspace."""
    name, rank = _saved_momentum(saved, first), rank_of(last.momentum)
    has_subspaces = any(rank_of(momentum.name) for momentum in last.momenta.values())
    takes = 0 < rank_of(name) <= rank if has_subspaces else last.momentum is not None
    # With `b1=0` nothing reads momentum.
    return last.momentum if takes or name is None or first.decays[0] == 0 else name


def _keeping_sketches(
    saved: Saved, first: AnchorBlueprint, new: SketchBlueprint | None
) -> SketchBlueprint | None:
    """No option keeps a tensor's buckets once it lies in other stripes, so those are let go."""
    layout = first.layout
    old = {t: buckets for t in layout.sketchable if (buckets := saved.tensors[t.index].buckets)}
    if new is None and old and dict(first.made_with).get("sketch", "None") == "None":
        raise ValueError(
            "`saved` has sketches, and `optimizer` keeps none. Give it the `alpha`, the "
            "Promotion(directions='sketch') or the sketch_moments that the saved one had. "
            "dosa.convert can then drop them."
        )
    old = {t: buckets for t, buckets in old.items() if new is None or lies_alike(buckets, t)}
    hashes = saved.hashes if old else (new.backend, new.seed) if new else None
    if hashes is None:
        return None

    def width(tensor: Tensor) -> int:
        if tensor in old:
            return min(old[tensor].width, tensor.striping.length)
        return new.sketchers[tensor.index].width if new and tensor.index in new.sketchers else 1

    sketched = [each.moments for each in (*old.values(), new) if each]
    moments = "mv" if any("m" in each for each in sketched) else "v"
    widths, made_with = tuple(map(width, layout.sketchable)), new.made_with if new else ()
    return SketchBlueprint(layout, widths, moments, *hashes, made_with=made_with)


def _sketch_advice(sketches: SketchBlueprint, params: Tree) -> Advice:
    paths = {leaf.name: leaf.path for leaf in named_leaves(params)}
    widths: dict[str, Tree] = {}
    for tensor in sketches.layout.tensors:
        sketcher, branch = sketches.sketchers.get(tensor.index), widths
        path = "", *paths.get(tensor.name, tuple(tensor.name.split("/")))
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        branch[path[-1]] = math.prod(sketcher.shape) if sketcher else 1
    fields = f"backend={sketches.backend!r}, seed={sketches.seed}, moments={sketches.moments!r}"
    return {"sketch": f"dosa.Sketch({fields})", "widths": repr(widths[""])}


def _keeping_pool(saved: Saved, blueprints: Blueprints, layout: Layout) -> SelectBlueprint | None:
    """The pool that is asked for, with a page for each tile that holds any saved `v`."""
    first, _, pool, _ = blueprints
    if asks_for_pool(blueprints) and (pool is None or pool.layout != layout):
        # With every tensor for a candidate, this is no smaller than the one that is asked for.
        options = dict(first.made_with + (pool.made_with if pool else ()))
        name, *fields = options.get("promotion", "horizon").split()
        tier, probes = options.get("Promotion.tiers", "v"), options.get("Promotion.probes", "None")
        promotion = Promotion(
            tiers=None if tier == "None" else (tier,), probes=1 if probes == "None" else int(probes)
        )
        score = OneStep(*fields) if name == "one_step" else Horizon()
        pool = design_pool(layout, None, 2**62, promotion, score)
    if pool is None:
        return None
    held = (tile_ages(saved, member) != NO_PAGE for member in pool.candidates.members)
    return dataclasses.replace(pool, pages=sum(int(each.sum()) for each in held))


def _allowance(pool: SelectBlueprint) -> int:
    """Enough for this pool, even if its probes grow to their share of it."""
    others = pool.nbytes - total_bytes(pool.slots.probes)
    return max(pool.nbytes, math.ceil(others / (1 - pool.score.probe_share)))
