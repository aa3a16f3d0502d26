"""The parts of a training step."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from dosa_optax._backward.arguments import LossFn, Tree
from dosa_optax._backward.microbatches import Batch
from dosa_optax._states import Stages, find, is_stage
from dosa_optax._weights import rounding


class Outcome(NamedTuple):
    """With microbatches, `loss` and `aux` have an entry for each."""

    loss: Any
    aux: Tree
    params: optax.Params
    state: optax.OptState


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    loss_fn: LossFn
    tx: optax.GradientTransformation
    has_aux: bool
    max_norm: ArrayLike | None
    stochastic_rounding: bool

    def gradients(self, batch: Batch, params: Tree, arrays: Sequence[Any]) -> tuple[Tree, Tree]:
        """Those of the microbatch that has these `arrays`, and its `(loss, aux)`."""
        args, kwargs = batch.join(arrays)
        value, grads = jax.value_and_grad(self.loss_fn, has_aux=self.has_aux)(
            params, *args, **kwargs
        )
        return grads, value if self.has_aux else (value, None)

    def apply(self, params: Tree, updates: Tree, state: Tree, loss: jax.Array) -> Tree:
        """`state` is the one before the step."""
        if not self.stochastic_rounding:
            return optax.apply_updates(params, updates)
        if (count := _step_number(state)) is None:
            return rounding.apply_without_a_count(params, updates, loss)
        return rounding.apply_at_step(params, updates, count)


def dosa_states(state: Tree) -> list[Stages]:
    return find(state) if any(map(is_stage, jax.tree.leaves(state, is_leaf=is_stage))) else []


def _step_number(state: Tree) -> jax.Array | None:
    if optimizers := dosa_states(state):
        return optimizers[0].anchor.count
    counts = [
        leaf
        for path, leaf in jax.tree.leaves_with_path(state, is_leaf=_counts_in_circles)
        if jax.tree_util.GetAttrKey("count") in path[-2:] and jnp.shape(leaf) == ()
    ]
    return functools.reduce(jnp.maximum, counts) if counts else None


def _counts_in_circles(node: Tree) -> bool:
    return isinstance(node, optax.ApplyEvery)
