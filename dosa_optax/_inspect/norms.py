"""Keeping the norms of a step's gradient and update, for `metrics`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from dosa_optax._core.numerics import squares


class NormsState(NamedTuple):
    inner_state: optax.OptState
    grad_norm: jax.Array
    update_norm: jax.Array


def with_norms(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`tx`, with the global norms of its last gradient and update in its state.

    `metrics` then has `grad_norm` and `update_norm`. Inside `value_and_step` they are summed a
    layer at a time, so no gradient is kept for them. Elements that are not finite count as zero.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp
      >>> params, tx = jnp.ones((64, 64)), dosa.with_norms(dosa.dosa(0.1))
      >>> _, state = tx.update(params / 2, tx.init(params), params)
      >>> float(dosa.metrics(state)["grad_norm"])
      32.0
    """
    inner = optax.with_extra_args_support(tx)

    def init(params: optax.Params) -> NormsState:
        return NormsState(inner.init(params), jnp.zeros((), "float32"), jnp.zeros((), "float32"))

    def update(
        grads: optax.Updates, state: NormsState, params: optax.Params | None = None, **extra: object
    ) -> tuple[optax.Updates, NormsState]:
        updates, inner_state = inner.update(grads, state.inner_state, params, **extra)
        return updates, NormsState(inner_state, _norm(grads), _norm(updates))

    return optax.GradientTransformationExtraArgs(init, update)


def recorded_norms(state: optax.OptState) -> dict[str, jax.Array]:
    """Those of all the groups that `with_norms` wraps, taken together."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, NormsState))
    found = [node for node in nodes if isinstance(node, NormsState)]
    names = NormsState._fields[1:] if found else ()
    return {
        name: jnp.sqrt(sum(jax.tree.leaves(getattr(each, name))[0] ** 2 for each in found))
        for name in names
    }


def _norm(tree: optax.Updates) -> jax.Array:
    return jnp.sqrt(sum((squares(x).sum() for x in jax.tree.leaves(tree)), jnp.float32(0)))
