"""Refusing an optimizer that would lose part of a saved state, with the options that keep it."""

import collections
import dataclasses
import glob
import math

from dosa_optax._core.checks import rank_of
from dosa_optax._core.sizes import ADAMW_BYTES
from dosa_optax._core.trees import Tree, named_leaves
from dosa_optax._layout.blueprint import total_bytes
from dosa_optax._layout.tensors import MOMENTUM_PINS, Tensor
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
    """Even if the budget has left no room for one."""
    first, _, pool, _ = blueprints
    return pool is not None or dict(first.made_with).get("promotion", "False") != "False"


def require_room(saved: Saved, blueprints: Blueprints, params: Tree) -> None:
    """Rounding to another format loses nothing in this sense, nor does a pool nobody asks for."""
    first, sketches, pool, last = blueprints
    _require_pins(saved, blueprints)
    options, losses = dict(first.made_with), []

    anchor = _keeping_anchor(saved, first)
    if anchor != first.anchor:
        losses.append(f"its {anchor} anchors")
    momentum = _keeping_momentum(saved, first, last)
    if momentum != last.momentum:
        losses.append("its momentum")
    elif options.get("momentum") == "auto":
        # Should the budget have to grow, that is not to widen momentum.
        momentum = _saved_momentum(saved, first)
    wanted = _keeping_sketches(saved, first, sketches)
    if wanted != sketches:
        losses.append("its sketches, which have other widths, moments or hashes")
    wanted_pool = _keeping_pool(saved, blueprints)
    pages, room = (0 if each is None else each.pages for each in (wanted_pool, pool))
    if pages > room:
        losses.append(f"exact `v` that needs {pages} pages, where the pool has {room}")
    if not losses:
        return

    advice = {"anchor": repr(anchor)} if anchor != first.anchor else {}
    advice |= {"momentum": repr(momentum)} | (_sketch_advice(wanted, params) if wanted else {})
    pool_bytes = _allowance(wanted_pool) if wanted_pool and pages else 0
    if "budget" not in options:
        # The four stages, chained by hand, each have their own.
        stages = {"sketch_moments": wanted and wanted.nbytes, "lcb_select": pool_bytes}
        budgets = [f" Give {k} a budget of '{n}B' or more." for k, n in stages.items() if n]
        _refuse(losses, advice, "".join(budgets))
    rule = Rule(options["alpha"]) if wanted and options["alpha"] in RULES else None
    rest = dataclasses.replace(first, anchor=anchor), wanted
    rest += (dataclasses.replace(last, momentum=momentum, rule=rule),)
    needed = pool_bytes + sum(each.nbytes for each in rest if each)
    if pool_bytes or options["budget"] != "None":
        size = max(needed, sum(each.nbytes for each in blueprints if each))
        advice = {"budget": f"'{size}B'"} | advice
    is_adamw = needed >= ADAMW_BYTES * first.layout.parameters
    _refuse(losses, {"budget": "'100%'"} if is_adamw else advice)


def _refuse(losses: list[str], advice: Advice, more: str = "") -> None:
    options = ", ".join(f"{name}={value}" for name, value in advice.items())
    raise ValueError(
        f"`optimizer` cannot hold all of `saved`: it would lose {'; and '.join(losses)}. To keep "
        f"it all, build it with `{options}`.{more} dosa.convert can then shrink the state."
    )


def _require_pins(saved: Saved, blueprints: Blueprints) -> None:
    first, _, pool, last = blueprints
    members = {member.tensor.index for member in pool.candidates.members} if pool else set()

    def keeping(tensor: Tensor, old: SavedTensor) -> tuple[str, ...]:
        if tensor.why_exact:
            return tensor.pins
        if old.anchor.name == EXACT:
            return ("exact",)
        loses_momentum = old.has_momentum and tensor.index not in last.momenta
        if old.anchor.name == "dense" and ("v" not in tensor.pins or loses_momentum):
            name = old.momentum.name if old.momentum else None
            return ("v", name) if name in MOMENTUM_PINS else ("v",)
        loses_v = old.pooled_v and asks_for_pool(blueprints) and "v" not in tensor.pins
        loses = loses_momentum or loses_v or (old.buckets and "floor" in tensor.pins)
        return () if loses else tensor.pins

    tensors, names = first.layout.filled, collections.defaultdict(list)
    pins = {tensor: keeping(tensor, saved.tensors[tensor.index]) for tensor in tensors}
    for tensor, kept in pins.items():
        for pin in kept:
            names[pin].append(glob.escape(tensor.name))
    if changed := [tensor.name for tensor in tensors if pins[tensor] != tensor.pins]:
        fields = ", ".join(f"{pin}={each}" for pin, each in names.items())
        advice = {"pins": f"dosa.Pins({fields})"}
        if "budget" in dict(first.made_with):
            is_adamw = all(old.anchor.name == EXACT for old in saved.tensors)
            advice = {"budget": "'100%'"} if is_adamw else advice | {"budget": "None"}
        _refuse([f"moments of {changed[0]!r} that it does not keep for that tensor"], advice)
    for tensor in first.layout.unpinned if pool else ():
        if saved.tensors[tensor.index].pooled_v and tensor.index not in members:
            advice = {"promotion": "dosa.Promotion(candidates='blocks')"}
            _refuse([f"the exact `v` of {tensor.name!r}, which is no candidate"], advice)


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
    """Buckets cannot be kept by any option once their tensor lies in other stripes."""
    layout = first.layout
    old = [(t, saved.tensors[t.index].buckets) for t in layout.sketchable]
    kept = {t.index: buckets for t, buckets in old if buckets and lies_alike(buckets, t)}
    if saved.hashes is None or not any(buckets for _, buckets in old) or (new and not kept):
        return new
    if new is None and dict(first.made_with).get("sketch", "None") == "None":
        raise ValueError(
            "`saved` has sketches, and `optimizer` keeps none. Give it the `alpha`, the "
            "Promotion(directions='sketch') or the sketch_moments that the saved one had. "
            "dosa.convert can then drop them."
        )

    def width(tensor: Tensor) -> int:
        if new and tensor.index not in kept:
            return new.sketchers[tensor.index].width
        buckets = saved.tensors[tensor.index].buckets
        return min(buckets.width, tensor.striping.length) if buckets else 1

    has_m = any(x and "m" in x.moments for _, x in old) or (new and "m" in new.moments)
    made_with = new.made_with if new else ()
    shape = tuple(map(width, layout.sketchable)), "mv" if has_m else "v"
    return SketchBlueprint(layout, *shape, *saved.hashes, made_with=made_with)  # type: ignore[arg-type]


def _sketch_advice(sketches: SketchBlueprint, params: Tree) -> Advice:
    paths, widths = {leaf.name: leaf.path for leaf in named_leaves(params)}, {}
    for tensor in sketches.layout.tensors:
        sketcher, branch = sketches.sketchers.get(tensor.index), widths
        *outer, last = "", *paths.get(tensor.name, tensor.name.split("/"))
        for key in outer:
            branch = branch.setdefault(key, {})
        branch[last] = math.prod(sketcher.shape) if sketcher else 1
    fields = f"backend={sketches.backend!r}, seed={sketches.seed}, moments={sketches.moments!r}"
    return {"sketch": f"dosa.Sketch({fields})", "widths": repr(widths[""])}


def _keeping_pool(saved: Saved, blueprints: Blueprints) -> SelectBlueprint | None:
    """The pool that is asked for, with a page for each tile that holds any saved `v`."""
    first, _, pool, _ = blueprints
    if pool is None and asks_for_pool(blueprints):
        # With every tensor for a candidate, this is at least as large as the one that had no room.
        options = dict(first.made_with)
        name, *fields = options["promotion"].split()
        score, tier = (
            OneStep(*fields) if name == "one_step" else Horizon(),
            options["Promotion.tiers"],
        )
        promotion = Promotion(tiers=None if tier == "None" else (tier,), probes=1)
        pool = design_pool(first.layout, None, 2**62, promotion, score)
    if pool is None:
        return None
    held = (tile_ages(saved, member) != NO_PAGE for member in pool.candidates.members)
    return dataclasses.replace(pool, pages=sum(int(each.sum()) for each in held))


def _allowance(pool: SelectBlueprint) -> int:
    """Enough for this pool, even if its probes grow to their share of it."""
    others = pool.nbytes - total_bytes(pool.slots.probes)
    return max(pool.nbytes, math.ceil(others / (1 - pool.score.probe_share)))
