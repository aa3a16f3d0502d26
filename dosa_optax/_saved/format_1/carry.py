"""Carrying a state of format 1 into today's."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._paper.sketches import SketchState
from dosa_optax._pool import pages
from dosa_optax._pool.design import SelectState
from dosa_optax._pool.tiers import MOMENTUM, V
from dosa_optax._saved import transfer
from dosa_optax._saved.format_1.decode import Reader, Saved, decode, refuse
from dosa_optax._saved.leaves import leaves_of
from dosa_optax._saved.transfer import Known
from dosa_optax._state import mirror
from dosa_optax._state.anchors import AnchorState
from dosa_optax._state.blueprint import PerTensor
from dosa_optax._state.budget import format_bytes
from dosa_optax._state.layout import Tensor
from dosa_optax._states import Stages, find, is_stage
from dosa_optax._step.dense import Stored
from dosa_optax._step.layers import Tree
from dosa_optax._step.scalars import hyperparameters


def carry(saved: Tree, released: Tree, fresh: Tree) -> Tree:
    """On the host. `fresh` is a new state, and `released` the same with the pool that it had."""
    reader, optimizers = (
        Reader(leaves_of(saved, fresh)),
        zip(find(released), find(fresh), strict=True),
    )
    nodes, treedef = jax.tree.flatten_with_path(fresh, is_leaf=is_stage)
    new = []
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        for path, node in nodes:
            if isinstance(node, AnchorState):
                as_saved, target = next(optimizers)
                target = jax.tree.map(_blank, target)
                stages = (stage for stage in _carry(decode(reader, as_saved), target) if stage)
            if is_stage(node):
                new.append(jax.device_get(mirror.shaped_like(next(stages), node)))
            else:
                new.append(reader.take(jax.tree_util.keystr(path), *node.shape, dtype=node.dtype))
    if reader.peek() is not None:
        refuse("it has more arrays than the wrappers of `optimizer` keep")
    return jax.tree.unflatten(treedef, new)


def _blank(leaf: jax.Array) -> np.ndarray:
    """A fresh leaf on the host. Only headers are not zeros, and they are replicated."""
    return (
        np.asarray(leaf.addressable_data(0))
        if leaf.shape == (2,)
        else np.zeros(leaf.shape, leaf.dtype)
    )


def _carry(saved: Saved, target: Stages) -> Stages:
    anchor, sketch, select, last = target
    blueprint, layout = anchor.blueprint, anchor.blueprint.layout
    known, held = {}, {}
    for tensor in layout.compressed:
        known[tensor.index], held[tensor.index] = _recall(saved, blueprint.anchor, tensor)

    def second_moment(tensor: Tensor) -> Any:
        if tensor.index in known and "v" in tensor.pins:
            return (known[tensor.index].v,)
        return saved.anchors.get(tensor.index, anchor.arrays(tensor))

    def momentum(tensor: Tensor) -> Stored:
        empty, dense = last.stored(tensor), last.blueprint.dense.get(tensor.index)
        if dense:
            return jax.jit(dense.holding)(empty, known[tensor.index].momentum)
        return (
            Stored(jnp.asarray(saved.mu[tensor.index]), None) if tensor.index in saved.mu else empty
        )

    anchor = anchor.with_arrays(list(map(second_moment, layout.tensors)))
    anchor = anchor._replace(count=saved.count, not_finite=np.int32(not saved.finite))
    if last:
        last = last.with_stored(list(map(momentum, layout.tensors)))._replace(alpha=saved.alpha)
    return Stages(
        anchor,
        sketch and _carry_sketches(saved, sketch, known),
        select and _carry_pool(saved, select, known, held),
        last,
    )


def _recall(saved: Saved, kind: Any, tensor: Tensor) -> tuple[Known, tuple[np.ndarray, ...]]:
    """A compressed tensor's moments, and the bytes that each element had of `v` and of momentum."""
    root = kind.root(kind.prepare(tensor.matrix, saved.anchors[tensor.index]))
    anchor = np.broadcast_to(np.square(root), tensor.shape)
    if saved.pool is None or tensor.index not in saved.pool.starts:
        zero, never = (np.broadcast_to(np.zeros((), t), tensor.shape) for t in ("f4", "i4"))
        return Known(anchor, zero, never, never, zero), (never, never)
    v, momentum, share = saved.pool.moments(tensor.index, saved.geometry.blocks[tensor.index])
    known = Known(
        np.where(v.age > 0, v.values, anchor), momentum.values, v.age, momentum.age, share
    )
    return known, (v.nbytes, momentum.nbytes)


def _carry_sketches(saved: Saved, state: SketchState, known: dict[int, Known]) -> SketchState:
    blueprint = state.blueprint
    stripings = {
        index: saved.geometry.blocks[index].striping for index in saved.sketches.get("v", {})
    }
    old = {k: (each, saved.sketches["v"][k].shape[-1]) for k, each in stripings.items()}
    indices = range(len(blueprint.layout.tensors))
    if old == {k: (each.striping, each.width) for k, each in blueprint.sketchers.items()}:
        kept: dict[str, Any] = {
            m: PerTensor(map(x.get, indices)) for m, x in saved.sketches.items()
        }
        return jax.tree.map(lambda new, old: old.reshape(new.shape), state, state._replace(**kept))
    if old:
        widths = {
            blueprint.layout.tensors[k].name: s.parts * width for k, (s, width) in old.items()
        }
        warnings.warn(
            "The saved sketches have other widths or stripes than `optimizer` gives them, so they "
            f"restart from the anchors. To keep them, give `widths` these values: {widths}.",
            stacklevel=5,
        )
    return transfer.fit_sketches(state, known, hyperparameters(0.9, 0.999, 1e-8, 0.0))


def _carry_pool(
    saved: Saved, state: SelectState, known: dict[int, Known], held: dict[int, Any]
) -> SelectState:
    blueprint, candidates = state.blueprint, state.blueprint.candidates
    dropped = sum(int(np.sum(each)) for t in blueprint.layout.unpinned for each in held[t.index])
    if state.pool is not None and saved.pool is not None:
        by_moment = (
            np.concatenate(
                [transfer.tile_maxima(m, held[m.tensor.index][k]) for m in candidates.members]
            )
            for k in (V, MOMENTUM)
        )
        nbytes = np.stack(list(by_moment), axis=1)
        planes, dropped = _fit(nbytes, state)
        state = state._replace(
            ledger=pages.reassign(state.ledger, jnp.asarray(planes), blueprint.pages)
        )
        state = jax.jit(transfer.fill_pool)(state, known)
        if saved.pool.counters:
            names = "rounds", "promotions", "evictions"
            counters = dict(zip(names, saved.pool.counters, strict=True))
            state = state._replace(record=state.record._replace(**counters))
        if blueprint.scoring.score == "horizon":
            tiles = [
                transfer.tile_maxima(m, known[m.tensor.index].oscillating)
                for m in candidates.members
            ]
            by_layer = np.maximum.reduceat(np.concatenate(tiles), candidates.layer_edges[:-1])
            remembered = np.array([by_layer[group.layers].max() for group in candidates.groups])
            state = state._replace(probes=state.probes._replace(remembered=remembered))
    if dropped and blueprint.momentum is None:
        warnings.warn(
            f"The pool is {format_bytes(dropped)} short for the saved moments, or lacks their "
            "tiers, so some start afresh. To keep them all, raise `budget` and leave "
            "`Promotion.tiers` out.",
            stacklevel=5,
        )
    return state


def _fit(nbytes: np.ndarray, state: SelectState) -> tuple[np.ndarray, int]:
    """The planes that each tile gets for the bytes a value that it had, and the bytes left over."""
    blueprint, unit = state.blueprint, state.pool.dtype.itemsize
    planes, lost = np.zeros_like(nbytes, np.int32), 0
    for moment in (V,) if blueprint.momentum else (V, MOMENTUM):
        had = nbytes[:, moment]
        widths = np.array([0, *(t.nbytes for t in blueprint.tiers if t.moment == moment)])
        widths_given = widths[np.minimum(np.searchsorted(widths, had), len(widths) - 1)]
        planes[:, moment] = widths_given // unit
        lost += int(np.maximum(had - widths_given, 0).sum()) * blueprint.layout.page_size
    # Momentum goes first: it is back within tens of steps, while `v` takes thousands.
    fits = (np.cumsum(planes.T) <= blueprint.pages).reshape(2, -1).T
    return planes * fits, lost + int(planes[~fits].sum()) * blueprint.page_bytes
