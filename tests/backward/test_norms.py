"""The norms that `with_norms` keeps."""

import pickle
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from tests.support import normal_tree

FIXTURES = Path(__file__).parents[1] / "fixtures"


def loss(params, x):
    hidden = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w / 8), None), x, params["layers"])[0]
    return jnp.mean((hidden @ params["head"]) ** 2)


def norm(tree):
    return np.linalg.norm(np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)]))


def test_metrics_has_the_norms_and_no_gradient_is_kept_for_them():
    params, x = normal_tree({"layers": (3, 64, 64), "head": (64, 32)}), normal_tree((8, 64), 1)
    tx = dosa.with_norms(dosa.dosa(0.1, stacked="layers"))
    step, state = dosa.value_and_step(loss, tx, max_norm=1.0), tx.init(params)
    assert [row.by_layer for row in step.explain(params, state, x).rows] == [False, True]
    _, new, state = jax.jit(step)(params, state, x)
    found, whole = dosa.metrics(state), norm(jax.grad(loss)(params, x))
    assert found["update_norm"] == pytest.approx(norm(jax.tree.map(np.subtract, new, params)), 1e-4)
    assert found["grad_norm"] == pytest.approx(1, 1e-4)
    assert found["unclipped_norm"] == pytest.approx(whole, 1e-4)


def test_what_is_not_finite_is_counted_and_adds_nothing_to_the_norm():
    grads, tx = np.full((64, 64), 300, np.float16), dosa.with_norms(dosa.dosa(0.1))
    grads[:48] = np.inf
    found = dosa.metrics(jax.jit(tx.update)(grads, tx.init(grads), np.zeros_like(grads))[1])
    assert (found["grad_norm"], found["not_finite"]) == (300 * 32, 48 * 64)


def test_a_released_pickle_opens():
    tx, params = dosa.with_norms(optax.chain(optax.sgd(0.5), dosa.stochastic_round())), jnp.ones(16)
    saved = pickle.loads((FIXTURES / "norms-and-rounding-0.1.0.pickle").read_bytes())
    chex.assert_trees_all_equal(saved, tx.update(params, tx.init(params), params)[1])


def test_an_update_can_be_exported():
    tx, params = dosa.with_norms(dosa.stochastic_round()), jnp.ones(16)
    arguments = params, tx.init(params), params
    exported = jax.export.export(jax.jit(tx.update))(*arguments).serialize()
    assert jax.export.deserialize(exported).call(*arguments)[1].grad_norm == 4
