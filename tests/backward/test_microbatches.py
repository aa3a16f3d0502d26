"""Microbatches give the whole batch's step."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from dosa_optax._backward import graph

RNG = np.random.default_rng(0)
SHAPES = {"head": (4, 4), "layers": (3, 4, 4)}
PARAMS = {name: RNG.normal(size=shape).astype("f4") for name, shape in SHAPES.items()}
X = RNG.normal(size=(4, 32, 4)).astype("f4")
SGD = optax.sgd(1.0)
STATE = SGD.init(PARAMS)


def masked_loss(params, x, *, mask):
    y = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"])[0]
    errors = jnp.square(y @ params["head"] - x).sum(-1)
    return jnp.sum(errors * mask) / mask.sum() + jnp.square(params["layers"]).mean()


def mask_of(*counts):
    return np.arange(32) < np.array(counts)[:, None]


WHOLE = jax.jit(jax.value_and_grad(masked_loss))


@pytest.mark.filterwarnings("ignore:value_and_step takes the ordinary step")
@pytest.mark.parametrize(("microbatches", "rewritten"), [(1, True), (4, True), (4, False)])
def test_weighed_microbatches_give_the_whole_batchs_step(microbatches, rewritten, monkeypatch):
    monkeypatch.setattr(graph, "jaxprs_are_known", lambda: rewritten)
    step = dosa.value_and_step(
        masked_loss, SGD, microbatches=microbatches, weigh=lambda x, *, mask: mask.sum()
    )
    run = functools.partial(jax.jit(step), PARAMS, STATE, X)
    for mask in mask_of(2, 30, 5, 32), mask_of(7, 0, 0, 20):
        loss, grads = WHOLE(PARAMS, X, mask=mask)
        expected = loss, jax.tree.map(np.subtract, PARAMS, grads)
        chex.assert_trees_all_close(run(mask=mask)[:2], expected, rtol=1e-5, atol=1e-5)
    chex.assert_trees_all_equal(run(mask=mask_of(0, 0, 0, 0))[:2], (0, PARAMS))
    assert step.explain(PARAMS, STATE, X, mask=mask).rows[1].by_layer == rewritten


def test_a_weight_is_one_number():
    with pytest.raises(TypeError, match="`weigh` must be a function"):
        dosa.value_and_step(masked_loss, SGD, weigh=np.ones(4))
    step = dosa.value_and_step(masked_loss, SGD, microbatches=2, weigh=lambda x, mask: mask)
    with pytest.raises(ValueError, match=r"`weigh` must return one number.*\(2, 32\)"):
        step.explain(PARAMS, STATE, X, mask=mask_of(1, 2, 3, 4))
