"""Helpers that most test files share."""

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import optax

import dosa_optax as dosa
from dosa_optax._moments.scalars import Hyperparameters
from dosa_optax._optimizer.state import find
from dosa_optax._saved import sources

enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64
EVERY_OTHER_STEP = dosa.Promotion(interval=2)


def normal_tree(shapes, seed=0, dtype=np.float32, scale=1.0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: jnp.asarray((scale * rng.normal(size=shape)).astype(dtype)),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def gradient_stream(shapes, steps, seed=0, dtype=np.float32):
    """Noisy gradients whose variance does not factor, so that `v` is worth promoting."""
    rng = np.random.default_rng(seed)
    is_shape = lambda node: isinstance(node, tuple)  # noqa: E731
    scales = jax.tree.map(lambda s: np.exp(rng.normal(size=s)), shapes, is_leaf=is_shape)
    return [
        jax.tree.map(lambda s: np.asarray(s * rng.normal(size=s.shape)).astype(dtype), scales)
        for _ in range(steps)
    ]


def run(tx, stream, params=None, state=None, wrap=jax.jit):
    """Every step's updates, and the last state."""
    params = stream[0] if params is None else params
    state = jax.jit(tx.init)(params) if state is None else state
    update, updates = wrap(tx.update), []
    for grads in stream:
        step, state = update(grads, state, params)
        updates.append(step)
    return updates, state


def training_step(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def state_bytes(state):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))


def abstract(shapes, dtype=jnp.float32):
    is_shape = lambda node: isinstance(node, tuple)  # noqa: E731
    return jax.tree.map(lambda s: jax.ShapeDtypeStruct(s, dtype), shapes, is_leaf=is_shape)


def rms(x):
    return float(np.sqrt(np.mean(np.square(np.asarray(x, np.float64)))))


def stages_of(state):
    """The `anchor`, `sketch`, `select` and `blend` of the one DOSA in any wrappers."""
    (stages,) = find(state)
    return stages


def held(state, tier):
    """The share of each candidate that holds a tier, if any does."""
    rows = dosa.report(state).rows
    return {row.candidate: row.held for row in rows if row.tier == tier and row.held}


def share_of(state, tensor, tiers):
    """The share of a tensor that holds one of `tiers`, over all the candidates cut from it."""
    rows = [row for row in dosa.report(state).rows if row.candidate.split(" ")[0] == tensor]
    parts = {row.candidate for row in rows}
    return sum(row.held for row in rows if row.tier in tiers) / len(parts)


def assert_pages_have_one_owner(state):
    for select in (stages.select for stages in find(state) if stages.select):
        owned = np.asarray(select.ledger.pages)[np.asarray(select.ledger.pages) > 0]
        assert len(set(owned)) == len(owned)
        assert owned.max(initial=0) <= len(select.pool)


def promoted_at_once(tier="v"):
    return dosa.Promotion(score=lambda name, tier: 1.0, tiers=(tier,))


def scanned(tx, grads):
    """Every update, for gradients that are stacked along their first axis."""

    def steps(grads):
        params = jax.tree.map(lambda x: jnp.zeros_like(x[0]), grads)
        step = lambda state, grad: tx.update(grad, state, params)[::-1]  # noqa: E731
        return jax.lax.scan(step, tx.init(params), grads)[1]

    return jax.tree.map(np.float32, jax.jit(steps)(grads))


def moments(state, b1=0.9):
    """What a state knows of each tensor, by name."""
    stages = stages_of(state)
    tensors = stages.anchor.blueprint.layout.tensors
    recall = jax.jit(sources.recall, static_argnums=1)
    known = recall(stages, tensors, Hyperparameters.of(b1, 0.999, 1e-8))
    return {t.name: known[t.index] for t in tensors}
