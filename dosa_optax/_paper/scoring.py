"""The user's side of Algorithm 1: the score itself, and fresh batches to evaluate it on."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from dosa_optax._pool.design import SelectState
from dosa_optax._pool.sampling import sample_all
from dosa_optax._pool.scores import descent_from_products
from dosa_optax._stages import plumbing
from dosa_optax._state.trees import named_leaves
from dosa_optax._states import find, is_stage
from dosa_optax._step.numerics import as_real, clean


def predicted_descent(grad: Any, anchor: Any, direction: Any, smoothness: ArrayLike) -> jax.Array:
    """Eq. 1: `-<grad, d> - beta <u, d> - beta |d|**2 / 2`.

    Args:
      grad: the gradient, as an array or a tree.
      anchor: the step `u` that would be taken anyway.
      direction: the correction `d` on top of it.
      smoothness: `beta`.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp
      >>> float(dosa.predicted_descent(jnp.ones(2), -jnp.ones(2), -jnp.ones(2), 0.5))
      0.5
    """

    def widened(tree: Any) -> Any:
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, jnp.float32)), tree)

    grad, anchor, direction = map(widened, (grad, anchor, direction))
    products = (optax.tree.vdot(x, direction) for x in (grad, anchor, direction))
    return descent_from_products(*products, smoothness=smoothness)  # type: ignore[misc]


def observe(state: Any, grads: Any) -> Any:
    """Adds one fresh scoring batch (Algorithm 1, line 5), and returns the new state.

    Call it `M` times at the current parameters. The next `update` scores the frozen candidates
    on the mean, and promotes. Only the probes are kept, so each gradient can be freed at once.
    The first round only starts the secant. It needs `Promotion(gradients="batches")`.

    Args:
      state: any optimizer state that contains DOSA's.
      grads: the gradient of one batch, for all parameters.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp
      >>> params = jnp.ones((256, 256))
      >>> tx = dosa.scale_by_dosa(promotion=dosa.Promotion(gradients="batches"))
      >>> state = dosa.observe(tx.init(params), grads=params)
    """
    selects = [stages.select for stages in find(state) if stages.select is not None]
    if not any(select.blueprint.scoring.gradients == "batches" for select in selects):
        raise ValueError(
            "This optimizer scores on the next training gradient and takes no batches. Build it "
            "with promotion=dosa.Promotion(gradients='batches')."
        )
    by_name = {leaf.name: as_real(leaf.value) for leaf in named_leaves(grads)}

    def add_batch(stage: Any) -> Any:
        if not isinstance(stage, SelectState) or getattr(stage.probes, "batches", None) is None:
            return stage
        chosen = {}
        for tensor, _, _ in stage.blueprint.candidates.members:
            if getattr(by_name.get(tensor.name), "shape", None) != tensor.own_shape:
                raise ValueError(f"`grads` needs {tensor.name!r}, with shape {tensor.own_shape}.")
            chosen[tensor.index] = tensor.layers_first(by_name[tensor.name])
        return plumbing.advance(_add_batch, stage, chosen, like=lambda _: ())[0]

    return jax.tree.map(add_batch, state, is_leaf=is_stage)


@jax.jit
def _add_batch(state: SelectState, grads: dict[int, jax.Array]) -> tuple[SelectState, tuple[()]]:
    candidates, seed = state.blueprint.candidates, state.blueprint.scoring.seed
    batches = state.probes.batches.add(sample_all(candidates, seed, jax.tree.map(clean, grads)))
    return state._replace(probes=state.probes._replace(batches=batches)), ()
