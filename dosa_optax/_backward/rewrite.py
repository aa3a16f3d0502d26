"""One graph of the loss's gradient and the optimizer, run in the order that frees gradients."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from dosa_optax._backward import graph, microbatches
from dosa_optax._backward.backward_pass import Backward
from dosa_optax._backward.clipping import Clipping, with_norm
from dosa_optax._backward.execute import Execution
from dosa_optax._backward.graph import Graph, Value
from dosa_optax._backward.microbatches import Batch
from dosa_optax._backward.schedule import Schedule, dependence, schedule
from dosa_optax._backward.tracing import LossFn, Tree
from dosa_optax._core import marking
from dosa_optax._core.trees import named_leaves
from dosa_optax._weights import rounding
from dosa_optax._weights.tensor import is_packed
from dosa_optax._weights.trees import codes_alone, has_packed, unpack

_REMEDIES = {
    "clip_by_global_norm": "Pass `max_norm=` to value_and_step instead.",
    "MultiSteps": "Pass `microbatches=` to value_and_step instead.",
    "apply_if_finite": "Leave it out: DOSA counts an element that is not finite as zero.",
}
_ANY_REMEDY = "Leave out what couples them, such as a rule for `alpha`, or take the ordinary step."


class Outcome(NamedTuple):
    """With microbatches, `loss` and `aux` have an entry for each."""

    loss: jax.Array
    aux: Tree
    params: optax.Params
    state: optax.OptState


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """The parts of a training step: see `value_and_step`."""

    loss_fn: LossFn
    tx: optax.GradientTransformation
    has_aux: bool
    max_norm: ArrayLike | None
    stochastic_rounding: bool

    def gradients(
        self, batch: Batch, params: optax.Params, arrays: Sequence[jax.Array]
    ) -> tuple[Tree, Tree]:
        """Those of the microbatch that has these `arrays`, and its `(loss, aux)`."""
        args, kwargs = batch.join(arrays)
        value, grads = jax.value_and_grad(self.loss_fn, has_aux=self.has_aux)(
            params, *args, **kwargs
        )
        return grads, value if self.has_aux else (value, None)

    def apply(
        self, params: optax.Params, updates: optax.Updates, state: optax.OptState, loss: jax.Array
    ) -> optax.Params:
        """`state` is the one before the step."""
        if not self.stochastic_rounding:
            return optax.apply_updates(params, updates)
        if (count := _step_number(state)) is None:
            return rounding.apply_without_a_count(params, updates, loss)
        return rounding.apply_at_step(params, updates, count)


def rewritten(
    recipe: Recipe, params: optax.Params, state: optax.OptState, batch: Batch, offload: bool | None
) -> tuple[Outcome, Schedule]:
    graph.require_known_jaxprs()
    whole = Graph()
    stored, state = old = jax.tree.map(whole.input, (params, state))
    with marking.marking():
        params = whole.add(unpack, stored) if has_packed(stored) else stored
    each = {Value(jax.typeof(stack[0])): stack for stack in batch.stacks}
    grads, (loss, aux) = whole.add(functools.partial(recipe.gradients, batch), params, [*each])
    with marking.marking():
        update = graph.trace(recipe.tx.update, grads, state, params)
    leaves, treedef = jax.tree.flatten(grads)
    used = _used_gradients(update, grads, state, params)
    gradients = [leaf if index in used else None for index, leaf in enumerate(leaves)]
    terms, results = [leaves[index] for index in used], jax.tree.leaves((loss, aux))
    backward = Backward(whole, results, [*terms, loss], each)

    if (shares := batch.shares) is not None:
        axes = backward.layer_axes(terms)
        terms = whole.add(lambda x: microbatches.unless_weightless(shares, x, axes), terms)
    clipping = None if recipe.max_norm is None else Clipping.add(whole, terms, recipe.max_norm)
    terms = clipping.clipped if clipping else terms
    leaves = list(map(dict(zip(used, terms, strict=True)).get, range(len(leaves)), leaves))
    updates, new_state = update(whole, jax.tree.unflatten(treedef, leaves), state, params)
    if clipping:
        new_state = whole.add(with_norm, new_state, clipping.norm)
    updates = _without_frozen(stored, updates)
    with marking.marking():
        stepped = whole.add(recipe.apply, stored, updates, state, loss)

    flat = jax.tree.leaves
    new = flat((stepped, new_state))
    order = schedule(backward, flat(params), gradients, flat(codes_alone(stepped)), new, offload)
    _require_effects_in_order(order, batch)
    pairs = zip(new, flat(old), strict=False)
    replaces = {a: b for a, b in pairs if (a.shape, a.aval.dtype) == (b.shape, b.aval.dtype)}
    if clipping:
        arrays = clipping.run(backward, order, batch, each, replaces, results, new)
    else:
        arrays = Execution(backward, order, batch, each, replaces).run(results, new)
    treedef = jax.tree.structure(Outcome(loss, aux, stepped, new_state))
    return jax.tree.unflatten(treedef, arrays), order


def _used_gradients(update: Callable[..., Tree], *arguments: Tree) -> list[int]:
    """The tensors that are not frozen. It refuses an update that reads another's gradient."""
    alone = Graph()
    grads, *rest = jax.tree.map(lambda value: Value(value.aval), arguments)
    updates, state = update(alone, grads, *rest)
    bits = dependence(alone.nodes, alone, jax.tree.leaves(grads))
    for index, leaf in enumerate(named_leaves(updates)):
        if bits[leaf.value] & ~(1 << index):
            nodes = alone.ancestors([leaf.value])
            culprit = next((n for n in nodes if bits[n.outputs[0]].bit_count() > 1), None)
            name = culprit.origin() if culprit else "`tx`"
            raise ValueError(
                f"{name} makes the update of {leaf.name!r} depend on other tensors' gradients, "
                "which value_and_step never has together. " + _REMEDIES.get(name, _ANY_REMEDY)
            )
    observed = [x for node in alone.nodes if node.has_effects for x in node.inputs]
    outputs = (x for x in jax.tree.leaves((updates, state, observed)) if bits[x] > 0)
    used = functools.reduce(operator.or_, (bits[x] for x in outputs), 0)
    return [index for index in range(used.bit_length()) if used >> index & 1]


def _require_effects_in_order(order: Schedule, batch: Batch) -> None:
    if any(node.channels and node.outputs for node in order.later):
        raise ValueError(
            "`tx` reads a `Ref` or an ordered callback, whose order value_and_step would change. "
            "Keep the value in the optimizer's state instead, or take the ordinary step."
        )
    # Every microbatch finishes a segment, or a layer, before any starts the next.
    touched: set[Hashable] = set()
    for segment in order.segments if batch.stacks else ():
        channels = {channel for node in segment.nodes for channel in node.channels}
        if channels & touched or (channels and segment.loop):
            raise ValueError(
                "`microbatches` would change the order in which the loss uses a `Ref` or an "
                "ordered callback. Return the value as `aux`, or use one microbatch."
            )
        touched |= channels


def _without_frozen(params: optax.Params, updates: optax.Updates) -> optax.Updates:
    """`updates`, with None for a packed tensor that is frozen. Adding zeros would unpack it."""

    def kept(param: object, update: Value | None) -> Value | None:
        return None if is_packed(param) and update and _is_zero(update) else update

    return jax.tree.map(kept, params, updates, is_leaf=is_packed) if has_packed(params) else updates


def _is_zero(value: Value) -> bool:
    if value.node is None:
        is_literal = not value.shape and not isinstance(value.array, jax.Array)
        return is_literal and not np.any(value.array)
    keeps_zeros = value.node.name in ("broadcast_in_dim", "convert_element_type", "mul", "neg")
    return keeps_zeros and any(map(_is_zero, value.node.inputs))


def _step_number(state: optax.OptState) -> jax.Array | None:
    """The largest `count` that any transformation keeps, which seeds the rounding."""
    counts = [
        leaf
        for path, leaf in jax.tree.leaves_with_path(state, is_leaf=_counts_in_circles)
        if jax.tree_util.GetAttrKey("count") in path[-2:] and jnp.shape(leaf) == ()
    ]
    return functools.reduce(jnp.maximum, counts) if counts else None


def _counts_in_circles(node: object) -> bool:
    return isinstance(node, optax.ApplyEvery)
