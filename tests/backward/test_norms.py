import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dosa_optax as dosa
from tests.support import normal_tree


def loss(params, x):
    hidden = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w / 8), None), x, params["layers"])[0]
    return jnp.mean((hidden @ params["head"]) ** 2)


def norm(tree):
    return np.linalg.norm(np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)]))


@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_metrics_has_the_norms_and_no_gradient_is_kept_for_them(max_norm):
    params, x = normal_tree({"layers": (3, 64, 64), "head": (64, 32)}), normal_tree((8, 64), 1)
    tx = dosa.with_norms(dosa.dosa(0.1, stacked="layers"))
    step, state = dosa.value_and_step(loss, tx, max_norm=max_norm), tx.init(params)
    assert [row.by_layer for row in step.explain(params, state, x).rows] == [False, True]
    _, new, state = jax.jit(step)(params, state, x)
    found, whole = dosa.metrics(state), norm(jax.grad(loss)(params, x))
    assert found["update_norm"] == pytest.approx(norm(jax.tree.map(np.subtract, new, params)), 1e-4)
    assert found["grad_norm"] == pytest.approx(max_norm or whole, 1e-4)
    assert found["unclipped_norm"] == pytest.approx(whole if max_norm else 0, 1e-4)


def test_what_is_not_finite_is_counted_and_adds_nothing_to_the_norm():
    grads, tx = np.full((64, 64), 300, np.float16), dosa.with_norms(dosa.scale_by_dosa(0.0))
    grads[:48] = np.inf
    found = dosa.metrics(tx.update(grads, tx.init(grads))[1])
    assert (found["grad_norm"], found["not_finite"]) == (300 * 32, 48 * 64)
