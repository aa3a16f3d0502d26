"""Carrying a saved optimizer into a fresh state: as it was where that fits, and else fitted.

It goes a tensor at a time, so that only one is ever decoded.
"""

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._core.trees import Tree
from dosa_optax._layout.blueprint import Blueprint, Slot
from dosa_optax._layout.tensors import Tensor, moved_first
from dosa_optax._moments.anchors import Arrays
from dosa_optax._moments.momentum import Levels, Momentum, Stored
from dosa_optax._moments.scalars import Hyperparameters
from dosa_optax._moments.state import AnchorBlueprint, AnchorState, BlendBlueprint, BlendState
from dosa_optax._optimizer.budget import Blueprints
from dosa_optax._optimizer.state import Stages
from dosa_optax._pool.candidates import Member
from dosa_optax._pool.pages import Ledger
from dosa_optax._pool.state import SelectBlueprint, SelectState
from dosa_optax._saved import fitting
from dosa_optax._saved.fitting import Known
from dosa_optax._saved.geometry import Stripes
from dosa_optax._saved.record import (
    BITS,
    EXACT,
    NO_PAGE,
    Buckets,
    Candidate,
    Coded,
    Saved,
    SavedTensor,
    levels,
)
from dosa_optax._sketch.state import SketchBlueprint, SketchState

_USUAL_DECAYS = 0.9, 0.999


def carried(saved: Saved, blueprints: Blueprints) -> Stages:
    """Bare states. `room.require_room` has checked that they can take it all."""
    first, sketches, pool, last = blueprints
    decays = zip(first.decays, _USUAL_DECAYS, strict=True)
    b1, b2 = (usual if decay is None else decay for decay, usual in decays)
    hyper = Hyperparameters.of(b1, b2, 1e-8)
    return Stages(
        _anchors(saved, first, hyper),
        None if sketches is None else _sketches(saved, sketches, hyper),
        None if pool is None else _pool(saved, pool),
        _momenta(saved, last, hyper),
    )


def lies_alike(buckets: Buckets, tensor: Tensor) -> bool:
    """Whether each element has its old place in a sketch, so that the buckets can stay."""
    striping = tensor.striping
    stripes = Stripes(striping.stripes, striping.sharded_axes, striping.layers)
    return buckets.order == _order(tensor) and buckets.stripes == stripes


def tile_ages(saved: Saved, member: Member) -> np.ndarray:
    """For each of today's tiles, the age of the oldest exact `v` in it, or `NO_PAGE`."""
    tensor, _, tiling = member
    ages, pooled = np.full(tiling.tiles, NO_PAGE, np.int32), saved.tensors[tensor.index].pooled_v
    if pooled:
        numbers, trailing = _tile_numbers(tiling), range(tiling.axis + 1, len(tensor.shape))
        age = _moved(pooled().age, tensor).max(tuple(trailing), keepdims=True)
        np.maximum.at(ages, np.asarray(numbers), age)
    return ages


def _anchors(saved: Saved, blueprint: AnchorBlueprint, hyper: Hyperparameters) -> AnchorState:
    def arrays(tensor: Tensor) -> Arrays:
        old, anchor = saved.tensors[tensor.index], blueprint.anchors.get(tensor.index)
        slots = blueprint.tensor_slots(tensor)
        if kept := _kept(old.anchor, anchor.name if anchor else EXACT, slots, tensor):
            return kept
        if anchor is None:
            return (jax.device_get(_known(old, tensor).as_adam(saved.count, hyper)[1]),)
        # Fitted to the pages too, a factored estimate would change where there were none.
        v = _moved(old.v() if anchor.name == "dense" else old.anchored_v(), tensor)
        return jax.device_get(fitting.anchor_holding(anchor, v, fitting.salt(tensor)))

    state = _blank(blueprint).with_arrays({t.index: arrays(t) for t in blueprint.layout.filled})
    return state._replace(count=saved.count, not_finite=saved.not_finite, norm=saved.norm)


def _momenta(saved: Saved, blueprint: BlendBlueprint, hyper: Hyperparameters) -> BlendState:
    def stored(tensor: Tensor) -> Stored:
        old, momentum = saved.tensors[tensor.index], blueprint.momenta.get(tensor.index)
        slots = jax.tree.leaves(blueprint.tensor_slots(tensor))
        # Where there was dense momentum it had followed the pooled one, and carries on from it.
        if kept := _kept(old.momentum, momentum.name if momentum else EXACT, slots, tensor):
            return Stored(*kept)
        if momentum is None:
            return Stored(jax.device_get(_known(old, tensor).as_adam(saved.count, hyper)[0]))
        return jax.device_get(_repacked(old, momentum, tensor) or _fitted(old, momentum, tensor))

    state, layout = _blank(blueprint), blueprint.layout
    tensors = (t for t in layout.filled if t.why_exact or t.index in blueprint.momenta)
    had = (tensor for tensor in tensors if saved.tensors[tensor.index].has_momentum)
    state = state.with_stored({tensor.index: stored(tensor) for tensor in had})
    if not (saved.alpha and blueprint.rule and saved.alpha.rule == blueprint.rule.name):
        return state

    before = [k for k, old in enumerate(saved.tensors) if old.buckets]
    alphas = dict(zip(before, saved.alpha.values, strict=False))
    # A tensor that is sketched only now joins the others, which under most rules are all equal.
    alpha = np.array([alphas.get(t.index, saved.alpha.values[0]) for t in layout.sketchable])
    places = [(k, saved.tensors[k].order) for k in before]
    same_places = places == [(t.index, _order(t)) for t in layout.sketchable]
    trial = _refilled(state.rule.trial, saved.alpha.trial * same_places)
    return state._replace(rule=state.rule._replace(alpha=alpha, trial=trial))


def _repacked(old: SavedTensor, momentum: Momentum, tensor: Tensor) -> Stored | None:
    """The same levels and scales, if they only move to wider fields or along another axis."""
    if not (isinstance(momentum, Levels) and old.momentum and old.momentum.name in BITS):
        return None
    bits = BITS[old.momentum.name]
    # The levels of two bits lie between those of the others.
    if not (bits == BITS[momentum.name] or 2 < bits < BITS[momentum.name]):
        return None
    words, scale = old.momentum.arrays
    if _moved(scale, tensor).shape != momentum.shapes(tensor.shape)[1][0]:
        return None
    unpacked = _moved(levels(words, bits, old.shape), tensor).astype(np.int32)
    return Stored(momentum.packing(tensor.shape).pack(unpacked), _moved(scale, tensor))


def _fitted(old: SavedTensor, momentum: Momentum, tensor: Tensor) -> Stored:
    values = _moved(old.mean_direction(), tensor)
    return fitting.momentum_holding(momentum, values, fitting.salt(tensor))


def _sketches(saved: Saved, blueprint: SketchBlueprint, hyper: Hyperparameters) -> SketchState:
    def buckets(tensor: Tensor, moment: str) -> Tree:
        old = saved.tensors[tensor.index]
        if old.buckets and moment in old.buckets.moments and lies_alike(old.buckets, tensor):
            return old.buckets.moments[moment]
        # To sketch what a sketch decodes would square its error, so this starts from the anchor.
        sketcher = blueprint.sketchers[tensor.index]
        return jax.device_get(fitting.sketch_of(sketcher, moment, _known(old, tensor), hyper))

    tensors, moments = blueprint.layout.sketchable, blueprint.moments
    return _blank(blueprint).with_buckets(
        {
            tensor.index: {moment: buckets(tensor, moment) for moment in moments}
            for tensor in tensors
        }
    )


def _pool(saved: Saved, blueprint: SelectBlueprint) -> SelectState:
    state, candidates = _blank(blueprint), blueprint.candidates
    members, starts = candidates.members, candidates.first_tiles[:-1]
    ages = np.concatenate([tile_ages(saved, member) for member in members])
    pages, pool = np.cumsum(ages != NO_PAGE, dtype=np.int32) * (ages != NO_PAGE), state.pool
    for member, own in zip(members, np.split(pages, starts[1:]), strict=True):
        if own.any():
            v = _moved(saved.tensors[member.tensor.index].v(), member.tensor)
            pool = fitting.with_tiles(member.tiling, blueprint.pages_of(member), pool, own, v)
    ledger = Ledger._make([pages, np.maximum(ages, 0)])
    state = state._replace(pool=jax.device_get(pool), ledger=ledger)
    if (old := saved.evidence) is None:
        return state

    now = tuple(
        Candidate(tensor.index, label, tiling.layers, _order(tensor), int(start))
        for (tensor, label, tiling), start in zip(members, starts, strict=True)
    )
    same_score = old.score == blueprint.score.describe()[0]
    same_groups = same_score and [x[:3] for x in old.candidates] == [x[:3] for x in now]
    same_places = same_score and (old.candidates, old.seed) == (now, candidates.seed)
    counters = _refilled(state.record[:3], old.counters)
    record = state.record._make(counters + _refilled(state.record[3:], old.verdicts * same_groups))
    probes, observed = _refilled((state.probes, state.observed), old.probes * same_places)
    return state._replace(record=record, probes=probes, observed=observed)


def _kept(old: Coded | None, name: str, slots: list[Slot], tensor: Tensor) -> Tree:
    """Arrays in one format and of the same shapes mean the same."""
    arrays = tuple(_moved(x, tensor) for x in old.arrays) if old and old.name == name else ()
    return arrays if [x.shape for x in arrays] == [slot.shape for slot in slots] else ()


def _refilled(blank: Tree, arrays: tuple[np.ndarray, ...]) -> Tree:
    """`blank` with these leaves if they have its shapes, and otherwise as it is."""
    leaves, treedef = jax.tree.flatten(blank)
    fits = [x.shape for x in arrays] == [x.shape for x in leaves]
    return jax.tree.unflatten(treedef, arrays) if fits else blank


def _known(old: SavedTensor, tensor: Tensor) -> Known:
    return Known._make([_moved(old.v(), tensor), _moved(old.mean_direction(), tensor), None])


def _blank(blueprint: Blueprint) -> Tree:
    """A fresh state on the host, where it takes no memory."""

    def filled(slot: Slot) -> np.ndarray:
        return np.broadcast_to(np.asarray(slot.fill, slot.dtype), slot.shape)

    return jax.tree.map(filled, blueprint.slots)


def _moved(x: np.ndarray, tensor: Tensor) -> Tree:
    """From the parameter's own axes to those of today's state."""
    return np.moveaxis(x, tensor.layer_axis, 0) if tensor.layer_axis else x


def _order(tensor: Tensor) -> tuple[int, ...]:
    return moved_first(tuple(range(len(tensor.shape))), tensor.layer_axis)


_tile_numbers = jax.jit(lambda tiling: tiling.spread(jnp.arange(tiling.tiles)), static_argnums=0)
