"""`value_and_step`: a training step that steps each tensor inside the backward pass."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import optax
from jax.typing import ArrayLike

from dosa_optax._backward import microbatches, tracing
from dosa_optax._backward.explanation import Explanation
from dosa_optax._backward.microbatches import Arguments, Weigh
from dosa_optax._backward.rewrite import Recipe, rewritten
from dosa_optax._backward.schedule import OTHER_AXIS, Schedule
from dosa_optax._backward.tracing import LossFn, Tree
from dosa_optax._core import checks
from dosa_optax._layout.tensors import UNMARKED
from dosa_optax._weights.tensor import is_packed
from dosa_optax._weights.trees import has_packed, unpack, unpacked_shapes

# The loss or `(loss, aux)`, and the new parameters and state.
Results = tuple[Tree, optax.Params, optax.OptState]

_NEEDS_ARGNUMS = (
    "`batch_argnums`, the arguments of the loss to cut. For `loss_fn(params, x, y)`, pass "
    "`batch_argnums=(1, 2)`."
)
_NEEDS_WEIGH = (
    '`weigh`. If the loss is a plain mean over the examples, pass `weigh="equally"`. If it is a '
    "mean over the tokens that count, pass a function that counts them in one microbatch, such as "
    "`weigh=lambda tokens, mask: mask.sum()`."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Step(Recipe):
    """What `value_and_step` returns. Call it, or `jax.jit` it."""

    microbatches: int
    batch_argnums: tuple[int, ...]
    weigh: Weigh | None
    offload: bool | None

    def __call__(
        self, params: optax.Params, state: optax.OptState, /, *args: Tree, **kwargs: Tree
    ) -> Results:
        """The loss, or `(loss, aux)`, then the new parameters and the new state."""
        return run(self, params, state, (args, kwargs))[0]

    def explain(
        self, params: optax.Params, state: optax.OptState, /, *args: Tree, **kwargs: Tree
    ) -> Explanation:
        """A table of the tensors that step a layer at a time, and of why the others do not.

        It takes the step's arguments, or `jax.ShapeDtypeStruct`s of them, and computes nothing.
        """
        reordered = functools.partial(_reordered, self)
        order = tracing.while_tracing(reordered, params, state, (args, kwargs))[1]
        return Explanation.of(unpacked_shapes(params), order.placements)


def value_and_step(
    loss_fn: LossFn,
    tx: optax.GradientTransformation,
    *,
    has_aux: bool = False,
    max_norm: ArrayLike | None = None,
    microbatches: int = 1,
    batch_argnums: int | Sequence[int] = (),
    weigh: Weigh | None = None,
    offload: bool | None = None,
    stochastic_rounding: bool = True,
) -> Step:
    """A training step in which the gradients never all exist (our extension).

    Each layer of a `scan` steps as soon as its gradient is known, and any other tensor once the
    backward pass has finished with it. Give DOSA `stacked=find_stacked(...)`, and `jax.jit` the
    step with `donate_argnums=(0, 1)`. The state is that of `tx.init`, so a run may switch between
    this step and the ordinary one. What cannot be reordered is refused, with the remedy.
    The parameters may come from `pack`: the loss and `tx` then see ordinary arrays, of which only
    one layer's exist at a time.

    Args:
      loss_fn: `(params, *args) -> loss`, as `jax.value_and_grad` takes it.
      tx: an optimizer in which no tensor's update reads another's gradient.
      has_aux: `loss_fn` returns `(loss, aux)`, and so does the step in place of the loss.
      max_norm: clips the gradients as `optax.clip_by_global_norm` does. That takes a second
        backward pass, since the norm must be known before any layer steps.
      microbatches: cuts the batch into this many parts, and averages their losses and gradients.
        More than one needs `batch_argnums` and `weigh`. Each part gets PRNG keys of its own, and
        `aux` comes back stacked.
      batch_argnums: which arguments of `loss_fn` are the batch, counted as `jax.grad` counts, so
        that `params` is 0. Their arrays are cut along the first axis, and no others are.
      weigh: `"equally"` for a loss that is a plain mean over the examples. For a masked mean,
        `(*args) -> weight` of one microbatch, such as its count of labelled tokens. A weight of 0
        counts for nothing.
      offload: with microbatches, keep what they save for each layer's backward pass in the host's
        memory. None does so for each array of which a microbatch saves over 64 MiB.
      stochastic_rounding: round 16-bit parameters at random, as `stochastic_round` does.

    Returns:
      `step(params, state, *args) -> (loss, params, state)`. `step.explain`, with the same
      arguments, lists how each tensor steps.

    Examples:
      >>> import dosa_optax as dosa, jax, jax.numpy as jnp
      >>> def loss(stack, x):
      ...     return jnp.mean(jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0] ** 2)
      >>> stack, x = jnp.stack([jnp.eye(64)] * 4), jnp.ones((8, 64))
      >>> tx = dosa.dosa(1e-2, stacked=dosa.find_stacked(loss, stack, x))
      >>> step = dosa.value_and_step(loss, tx)
      >>> before, stack, state = jax.jit(step)(stack, tx.init(stack), x)
      >>> bool(loss(stack, x) < before), step.explain(stack, state, x).rows[0].by_layer
      (True, True)
    """
    if not callable(loss_fn) or not hasattr(tx, "update"):
        raise TypeError("value_and_step takes the loss function, then the optimizer `tx`.")
    tracing.require_plain_optax("tx", tx)
    if max_norm is not None:
        checks.require_number("max_norm", max_norm, "(0, inf)")
    checks.require_integer("microbatches", microbatches, 1)
    argnums = _checked_argnums(batch_argnums)
    _check_weigh(weigh)
    if microbatches > 1 and (not argnums or weigh is None):
        needs = {_NEEDS_ARGNUMS: not argnums, _NEEDS_WEIGH: weigh is None}
        missing = [text for text, is_missing in needs.items() if is_missing]
        raise ValueError(f"`microbatches={microbatches}` needs " + " It also needs ".join(missing))
    if not isinstance(offload, bool | None):
        raise TypeError(f"`offload` must be True, False or None; got {offload!r}.")
    return Step(
        loss_fn,
        tx,
        has_aux,
        max_norm,
        stochastic_rounding,
        int(microbatches),
        argnums,
        weigh,
        offload,
    )


def run(
    step: Step, params: optax.Params, state: optax.OptState, given: Arguments
) -> tuple[Results, Schedule]:
    """The step's results, and the schedule that it followed."""
    results, order = _reordered(step, params, state, given)
    _require_marked_stacks(Explanation.of(unpacked_shapes(params), order.placements))
    return results, order


def _reordered(
    step: Step, params: optax.Params, state: optax.OptState, given: Arguments
) -> tuple[Results, Schedule]:
    tracing.require_arrays(params)
    tracing.require_plain_optax("state", state)
    if has_packed(params) and not step.stochastic_rounding:
        raise ValueError(
            "Packed weights would lose every small update without `stochastic_rounding`. "
            "Leave that argument out."
        )
    if step.microbatches == 1:
        batch = microbatches.undivided(given)
    else:
        batch = microbatches.split(given, step.microbatches, step.batch_argnums)
    if callable(step.weigh):
        batch = batch.weighed(step.weigh)
    state = _state_for_weights(step.tx, params, state)
    (loss, aux, params, state), order = rewritten(step, params, state, batch, step.offload)
    if batch.stacks or batch.shares is not None:
        loss = batch.mean(loss if batch.stacks else loss[None])
    return ((loss, aux) if step.has_aux else loss, params, state), order


def _checked_argnums(given: int | Sequence[int]) -> tuple[int, ...]:
    argnums = tuple(given) if isinstance(given, Sequence) else (given,)
    if not all(type(place) is int and place > 0 for place in argnums):
        raise ValueError(
            "`batch_argnums` must be positions among the loss's arguments, from 1, since `params` "
            f"is 0; got {given!r}."
        )
    return argnums


def _check_weigh(weigh: Weigh | None) -> None:
    is_equally = isinstance(weigh, str) and weigh == "equally"
    if not (weigh is None or is_equally or callable(weigh)):
        raise TypeError(
            '`weigh` must be "equally", or a function of the loss\'s arguments after `params`, '
            f"such as `lambda tokens, mask: mask.sum()`; got {weigh!r}."
        )


def _state_for_weights(
    tx: optax.GradientTransformation, params: optax.Params, state: optax.OptState
) -> optax.OptState:
    """`state`, with what another library's `init` made of packed tensors made again for weights."""
    if not has_packed(state):
        return state
    fresh = tx.init(unpack(params))
    return jax.tree.map(lambda x, y: y if is_packed(x) else x, state, fresh, is_leaf=is_packed)


def _require_marked_stacks(explanation: Explanation) -> None:
    """A few may stay unmarked, since `find_stacked` marks only those with the commonest axis."""
    unmarked = [row for row in explanation.rows if row.why in (UNMARKED, OTHER_AXIS)]
    by_layer = [row for row in explanation.rows if row.by_layer]
    if sum(row.nbytes for row in unmarked) > sum(row.nbytes for row in by_layer):
        raise ValueError(
            f"The step would hold the whole gradients of the scanned tensors, such as "
            f"{unmarked[0].name!r}. Give the optimizer `stacked=dosa.find_stacked(loss_fn, params, "
            "*args)`, so that they can step a layer at a time."
        )
