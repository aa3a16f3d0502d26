"""Carrying a state that an earlier release saved into today's."""

import jax
import numpy as np
import optax

from dosa_optax._division import as_released
from dosa_optax._saved import format_2
from dosa_optax._saved.format_1 import carry as format_1
from dosa_optax._saved.leaves import loaded
from dosa_optax._state.mirror import is_stage
from dosa_optax._step.layers import Tree


def migrate(saved: Tree, optimizer: optax.GradientTransformation, params: Tree) -> Tree:
    """Turns a state that an earlier release saved into a state for `optimizer`.

    A state of format 2 needs this only if the same options now divide the budget otherwise, as
    `dosa.dosa(rate)` does, which no longer has a pool. What is laid out as before stays bit for
    bit, and the rest is fitted as `convert` fits it.

    From format 1, with `momentum=None` every moment keeps its format. Otherwise pooled momentum
    becomes dense momentum, and as much exact `v` as fits stays in the pool. The probes start
    afresh. If a pool or a sketch cannot take what was saved, a warning says how to keep it. The
    work is done on the host, which holds several float32 arrays as large as the model.

    Args:
      saved: the old state: a raw tree (from an Orbax restore without a template, or from
        `flax.serialization.msgpack_restore`), a list of its leaves, or a pickle, loaded or as
        bytes. Like any pickle, those must come from someone you trust.
      optimizer: with the wrappers and the options that saved it. For format 1, `momentum` may be
        any, and `budget` too unless one of the two is 100%.
      params: the parameters, or `jax.ShapeDtypeStruct`s of them. The state is placed as they are.

    Raises:
      ValueError: if `saved` does not fit `optimizer` and `params`.
    """
    fresh = optimizer.init(params)
    if not any(map(is_stage, jax.tree.leaves(fresh, is_leaf=is_stage))):
        raise ValueError("`optimizer` must contain DOSA, as the one that saved the state did.")
    with as_released(True):
        released = jax.eval_shape(lambda: optimizer.init(params))
    saved = loaded(saved)
    if format_2.is_format_2(jax.tree.leaves(saved)):
        state = format_2.carry(saved, optimizer, params, released, fresh)
    else:
        state = format_1.carry(saved, released, fresh)
    return jax.tree.map(_placed_like, state, fresh)


def _placed_like(value: np.ndarray, fresh: jax.Array) -> jax.Array:
    return jax.device_put(value, fresh.sharding if fresh.committed else None)
