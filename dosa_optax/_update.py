"""One update of a whole model: the one loop over its tensors."""

import functools

import jax

from dosa_optax._pool.rules import Rules
from dosa_optax._pool.update import PoolUpdate
from dosa_optax._state.momentum import Finish
from dosa_optax._states import Stages
from dosa_optax._step import xla
from dosa_optax._step.layers import Operands, per_tensor
from dosa_optax._step.numerics import Hyperparameters
from dosa_optax._step.scalars import Thresholds
from dosa_optax._step.tensor import Own, Shared, TensorState, step_tensor


@functools.partial(jax.jit, static_argnames=("finish", "rules", "sliceable"), inline=True)
def step_model(
    stages: Stages,
    grads: list[jax.Array],
    params: list[jax.Array | None],
    hyper: Hyperparameters,
    thresholds: Thresholds,
    *,
    finish: Finish,
    rules: Rules,
    sliceable: bool,
) -> tuple[Stages, list[jax.Array]]:
    """From bare states and gradients with their layers first, the new states and the updates."""
    anchors, _, select, last = stages
    layout = anchors.blueprint.layout
    scalars = anchors.next_scalars(hyper, last.blueprint.momentum).clipped_at(thresholds)
    promotion, pagings, tables, pool = None, {}, {}, None
    if select.pool is not None:
        promotion = PoolUpdate.begin(select, rules, scalars, finish.nesterov, sliceable)
        pagings, tables, pool = promotion.pagings, promotion.tables, promotion.pool

    stepped, salts = {}, xla.salts(len(grads), scalars.step)
    # The small go first, so that a large one's temporaries can take their gradients' place.
    for tensor in sorted(layout.filled, key=lambda tensor: tensor.size):
        k = tensor.index
        plan = last.blueprint.plan(tensor, anchors.blueprint, finish, pagings.get(k))
        own = Own(grads[k], TensorState(anchors.arrays(tensor), last.kept(tensor)), params[k])
        stepped[k] = per_tensor(
            functools.partial(step_tensor, plan),
            Operands(own, Shared(scalars, salts[k], tables.get(k)), pool if k in pagings else None),
            tensor.why_whole or (promotion.why_whole(k) if promotion else None),
        )
        pool = stepped[k].pool or pool

    if promotion and pool:
        select = promotion.end(pool, [stepped[k].probes for k in pagings])
    anchors = anchors.advanced(
        scalars.step,
        {k: each.state.anchor for k, each in stepped.items()},
        [each.not_finite for each in stepped.values()],
    )
    last = last.with_kept({k: each.state.momentum for k, each in stepped.items()})
    updates = [stepped[k].update if k in stepped else grad for k, grad in enumerate(grads)]
    return stages._replace(anchor=anchors, select=select, blend=last), updates
