"""`value_and_step`: one training step, assembled from the loss's graph and the optimizer's."""

import dataclasses
import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from dosa_optax import _checks, _layers, _rounding
from dosa_optax._backward import clipping, graph, microbatches
from dosa_optax._backward.execute import Execution
from dosa_optax._backward.explanation import Explanation
from dosa_optax._backward.graph import Graph, Value
from dosa_optax._backward.microbatches import Batch, Weigh
from dosa_optax._backward.schedule import Backward, Schedule, dependence, schedule
from dosa_optax._states import Stages, find, is_stage
from dosa_optax._storage.layout import UNMARKED
from dosa_optax._storage.trees import named_leaves

_REMEDIES = {
    "clip_by_global_norm": "Pass `max_norm=` to value_and_step instead.",
    "MultiSteps": "Pass `microbatches=` to value_and_step instead.",
    "apply_if_finite": "Leave it out: DOSA counts an element that is not finite as zero.",
}


class _Program(NamedTuple):
    """`results` is `(loss, aux)` and `new` is `(params, state)`, as trees of values."""

    backward: Backward
    schedule: Schedule
    batch: Batch
    each: dict[Value, jax.Array]
    old: Any
    results: Any
    new: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """The result of `value_and_step`. Call it, or `jax.jit` it."""

    loss_fn: Callable[..., Any]
    tx: optax.GradientTransformation
    has_aux: bool
    max_norm: ArrayLike | None
    microbatches: int
    stochastic_rounding: bool
    weigh: Weigh | None

    def __call__(self, params: Any, state: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        batch = self._batch(args, kwargs)
        if why := self._why_ordinary(state):
            warnings.warn(f"value_and_step takes the ordinary step: {why}.", stacklevel=2)
            (loss, aux), new = self._ordinary(params, state, batch)
        else:
            program = self._program(params, state, batch)
            _warn_of_unmarked_stacks(params, program.schedule)
            (loss, aux), new = _execute(program)
        loss = batch.mean(loss if batch.stacks else loss[None])
        return (loss, aux) if self.has_aux else loss, *new

    def explain(self, params: Any, state: Any, /, *args: Any, **kwargs: Any) -> Explanation:
        """A table of the tensors that step a layer at a time, and of why the others do not.

        It takes the step's arguments, or `jax.ShapeDtypeStruct`s of them, and computes nothing.
        """
        leaves, treedef = jax.tree.flatten((params, state, args, kwargs))
        reasons = [self._why_ordinary(state)] * len(jax.tree.leaves(params))

        def look(arrays: dict[int, Any]) -> None:
            params, state, *rest = jax.tree.unflatten(
                treedef, map(arrays.get, range(len(leaves)), leaves)
            )
            reasons[:] = self._program(params, state, self._batch(*rest)).schedule.why_whole

        if not any(reasons):
            jax.eval_shape(look, {k: x for k, x in enumerate(leaves) if hasattr(x, "shape")})
        return Explanation.of(params, reasons)

    def _batch(self, args: Any, kwargs: Any) -> Batch:
        batch = microbatches.split((args, kwargs), self.microbatches)
        return batch.weighed(self.weigh) if self.weigh else batch

    def _why_ordinary(self, state: Any) -> str | None:
        optimizers = _optimizers(state)
        if self.max_norm is not None and not optimizers:
            raise ValueError(
                "`max_norm` keeps the last norm in DOSA's state, and `state` has none. Use DOSA in "
                "`tx`; at budget='100%' it is AdamW."
            )
        if not graph.jaxprs_are_known():
            return f"it does not know the jaxprs of JAX {jax.__version__}"
        if any(stages.blend and stages.blend.blueprint.rule for stages in optimizers):
            return "a rule chooses `alpha` from all the gradients"
        return None

    def _gradients(self, join: Callable[[Any], Any], params: Any, batch: Any) -> tuple[Any, Any]:
        args, kwargs = join(batch)
        value, grads = jax.value_and_grad(self.loss_fn, has_aux=self.has_aux)(
            params, *args, **kwargs
        )
        return grads, value if self.has_aux else (value, None)

    def _apply(self, params: Any, updates: Any, state: Any, loss: jax.Array) -> Any:
        if not self.stochastic_rounding:
            return optax.apply_updates(params, updates)
        # Any number that changes from step to step will do.
        optimizers, loss = _optimizers(state), jnp.mean(loss, dtype=jnp.float32)
        count = optimizers[0].anchor.count if optimizers else loss.view(jnp.uint32)
        return _rounding.apply_at_step(params, updates, count)

    def _ordinary(self, params: Any, state: Any, batch: Batch) -> tuple[Any, Any]:
        one = functools.partial(self._gradients, batch.join, params)
        grads, results = batch.mean_and_stack(one, batch.stacks) if batch.stacks else one([])
        if batch.shares is not None:
            grads = microbatches.unless_weightless(batch.shares, grads)
        if self.max_norm is not None:
            leaves, treedef = jax.tree.flatten(grads)
            leaves, norm = clipping.clip(leaves, [None] * len(leaves), self.max_norm, state)
            grads, state = jax.tree.unflatten(treedef, leaves), clipping.with_norm(state, norm)
        updates, new_state = self.tx.update(grads, state, params)
        return results, (self._apply(params, updates, state, results[0]), new_state)

    def _program(self, params: Any, state: Any, batch: Batch) -> _Program:
        whole = Graph()
        params, state = old = jax.tree.map(whole.input, (params, state))
        each = {Value(jax.typeof(stack[0])): stack for stack in batch.stacks}
        grads, results = whole.add(functools.partial(self._gradients, batch.join), params, [*each])
        with _layers.marking():
            update = graph.trace(self.tx.update, grads, state, params)
        leaves, treedef = jax.tree.flatten(grads)
        used = _used_gradients(update, grads, state, params)
        gradients = [leaf if index in used else None for index, leaf in enumerate(leaves)]
        terms = [leaves[index] for index in used]
        backward = Backward(whole, jax.tree.leaves(results), [*terms, results[0]])

        if batch.shares is not None:
            terms = whole.add(microbatches.unless_weightless, whole.input(batch.shares), terms)
        if self.max_norm is not None:
            axes = {
                x: a for loop in backward.loops(backward.later(terms)) for x, a in loop.axes.items()
            }
            pieces = [axes.get(term) for term in terms]
            with _layers.marking():
                terms, norm = whole.add(
                    lambda terms, state: clipping.clip(terms, pieces, self.max_norm, state),
                    terms,
                    state,
                )
        leaves = list(map(dict(zip(used, terms, strict=True)).get, range(len(leaves)), leaves))
        updates, new_state = update(whole, jax.tree.unflatten(treedef, leaves), state, params)
        if self.max_norm is not None:
            new_state = whole.add(clipping.with_norm, new_state, norm)
        new = whole.add(self._apply, params, updates, state, results[0]), new_state
        flat = jax.tree.leaves
        order = schedule(backward, flat(params), gradients, flat(new[0]), flat(new))
        return _Program(backward, order, batch, each, old, results, new)


def value_and_step(
    loss_fn: Callable[..., Any],
    tx: optax.GradientTransformation,
    *,
    has_aux: bool = False,
    max_norm: ArrayLike | None = None,
    microbatches: int = 1,
    weigh: Weigh | None = None,
    stochastic_rounding: bool = True,
) -> Step:
    """A training step in which the gradients never all exist (our extension).

    Each layer of a `scan` steps as soon as its gradient is known, and any other tensor once the
    backward pass has finished with it. Mark the scanned tensors with `stacked=`, and `jax.jit` the
    step with `donate_argnums=(0, 1)`. The state is that of `tx.init`, so a run may switch between
    this step and the ordinary one.

    Args:
      loss_fn: `(params, *args) -> loss`, as `jax.value_and_grad` takes it.
      tx: an optimizer in which no tensor's update reads another's gradient.
      has_aux: `loss_fn` returns `(loss, aux)`, and so does the step in place of the loss.
      max_norm: scales each layer's gradient of each tensor by `max_norm / max(max_norm, its own
        norm, the last step's global norm)`. This step's global norm is known too late.
      microbatches: cuts every array in `args` into this many parts along its first axis, and
        averages their losses and gradients. A PRNG key is split, and `aux` comes back stacked.
      weigh: `(*args) -> weight` of one microbatch, such as its count of labelled tokens. The
        loss and the gradient are then weighted means, and a weight of 0 counts for nothing.
      stochastic_rounding: round 16-bit parameters at random, as `stochastic_round` does.

    Returns:
      `step(params, state, *args) -> (loss, params, state)`. `step.explain`, with the same
      arguments, lists how each tensor steps.

    Examples:
      >>> import dosa_optax as dosa, jax, jax.numpy as jnp
      >>> def loss(stack, x):
      ...     return jnp.mean(jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0] ** 2)
      >>> stack, x = jnp.stack([jnp.eye(64)] * 4), jnp.ones((8, 64))
      >>> tx = dosa.dosa(1e-2, stacked=True)
      >>> step = dosa.value_and_step(loss, tx)
      >>> before, stack, state = jax.jit(step)(stack, tx.init(stack), x)
      >>> bool(loss(stack, x) < before), step.explain(stack, state, x).rows[0].by_layer
      (True, True)
    """
    if not callable(loss_fn) or not hasattr(tx, "update"):
        raise TypeError("value_and_step takes the loss function, then the optimizer `tx`.")
    if max_norm is not None:
        _checks.require_number("max_norm", max_norm, "(0, inf)")
    _checks.require_integer("microbatches", microbatches, 1)
    if weigh is not None and not callable(weigh):
        raise TypeError(
            "`weigh` must be a function of the loss's arguments after `params`, such as "
            f"`lambda tokens, mask: mask.sum()`; got {weigh!r}."
        )
    return Step(loss_fn, tx, has_aux, max_norm, int(microbatches), stochastic_rounding, weigh)


def _optimizers(state: Any) -> list[Stages]:
    return find(state) if any(map(is_stage, jax.tree.leaves(state, is_leaf=is_stage))) else []


def _used_gradients(update: Callable[..., Any], *arguments: Any) -> list[int]:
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
                "which value_and_step never has together. "
                + _REMEDIES.get(name, "Leave it out, or take the ordinary step.")
            )
    outputs = (x for x in jax.tree.leaves((updates, state)) if bits[x] > 0)
    used = functools.reduce(operator.or_, (bits[x] for x in outputs), 0)
    return [index for index in range(used.bit_length()) if used >> index & 1]


def _warn_of_unmarked_stacks(params: Any, order: Schedule) -> None:
    pairs = zip(named_leaves(params), order.why_whole, strict=True)
    if names := [leaf.name for leaf, why in pairs if why == UNMARKED]:
        warnings.warn(
            f"{len(names)} scanned tensors, such as {names[0]!r}, keep their whole gradients. Mark "
            "them with the optimizer's `stacked=`, so that they can step a layer at a time.",
            stacklevel=3,
        )


def _execute(program: _Program) -> tuple[Any, Any]:
    (results, of_results), (new, of_new) = map(jax.tree.flatten, (program.results, program.new))
    pairs = zip(new, jax.tree.leaves(program.old), strict=False)
    replaces = {a: b for a, b in pairs if (a.shape, a.aval.dtype) == (b.shape, b.aval.dtype)}
    execution = Execution(program.backward, program.schedule, program.batch, program.each, replaces)
    results, new = execution.run(results, new)
    return jax.tree.unflatten(of_results, results), jax.tree.unflatten(of_new, new)
