"""The user's side of Algorithm 1: fresh batches on which to score the candidates."""

import jax

from dosa_optax._core.numerics import as_real, clean
from dosa_optax._core.trees import Tree, named_leaves
from dosa_optax._layout.mirror import is_stage
from dosa_optax._optimizer.state import advance, find
from dosa_optax._paper.one_step import OneStep
from dosa_optax._pool.state import SelectState


def observe(state: Tree, grads: Tree) -> Tree:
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
    if not any(_takes_batches(stages.select) for stages in find(state)):
        raise ValueError(
            "This optimizer has no pool that takes batches. Build it with "
            "promotion=dosa.Promotion(gradients='batches'), and a budget that leaves room for one."
        )
    by_name = {leaf.name: as_real(leaf.value) for leaf in named_leaves(grads)}

    def add_batch(stage: Tree) -> Tree:
        if not _takes_batches(stage):
            return stage
        chosen = {}
        for tensor, _, _ in stage.blueprint.candidates.members:
            if getattr(by_name.get(tensor.name), "shape", None) != tensor.own_shape:
                raise ValueError(f"`grads` needs {tensor.name!r}, with shape {tensor.own_shape}.")
            chosen[tensor.index] = tensor.layers_first(by_name[tensor.name])
        return advance(_add_batch, stage, chosen)[0]

    return jax.tree.map(add_batch, state, is_leaf=is_stage)


def _takes_batches(stage: object) -> bool:
    score = stage.blueprint.score if isinstance(stage, SelectState) else None
    return isinstance(score, OneStep) and score.gradients == "batches"


@jax.jit
def _add_batch(state: SelectState, grads: dict[int, jax.Array]) -> tuple[SelectState, None]:
    batches = state.probes.batches.add(clean(state.blueprint.candidates.sample(grads)))
    return state._replace(probes=state.probes._replace(batches=batches)), None
