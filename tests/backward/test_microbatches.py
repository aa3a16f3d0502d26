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


@pytest.mark.parametrize("size", [2, 4])
def test_each_microbatch_has_its_own_key_in_any_form(size):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def loss(w, raw, x, keys, state):
        drawn = [raw, keys[2], nnx.merge(graphdef, state, copy=True).dropout()]
        mean = state["mean"][...]
        return jnp.mean(w * x), (jnp.stack(list(map(jax.random.normal, drawn))), mean)

    class Model(nnx.Module):
        def __init__(self):
            self.rngs, self.mean = nnx.Rngs(dropout=0), nnx.BatchStat(jnp.arange(size))

        def dropout(self):
            return self.rngs.dropout()

    graphdef, state = nnx.split(Model())
    arguments = jax.random.PRNGKey(1), jnp.ones(size), jax.random.split(jax.random.key(2), 3), state
    step = dosa.value_and_step(loss, SGD, has_aux=True, microbatches=2)
    draws, means = jax.jit(step)(1.0, STATE, *arguments)[0][1]
    assert len(np.unique(draws)) == 6
    assert means.tolist() == [list(range(size))] * 2


def test_two_uint32_labels_are_not_taken_for_a_key():
    step = dosa.value_and_step(lambda w, y: (w * y.sum(), y), SGD, has_aux=True, microbatches=2)
    assert jax.jit(step)(1.0, STATE, np.uint32([5, 7]))[0][1].tolist() == [[5], [7]]


def test_offloading_moves_the_saved_inputs_and_changes_no_result():
    def traced(x, **options):
        step = jax.jit(dosa.value_and_step(masked_loss, SGD, microbatches=2, **options))
        return step.trace(PARAMS, STATE, x, mask=jax.ShapeDtypeStruct(x.shape[:2], bool))

    def on_host(traced):
        avals = (var.aval for equation in traced.jaxpr.eqns for var in equation.outvars)
        return {x.shape for x in avals if x.memory_space == jax.memory.Space.Host}

    offloaded, mask = traced(X, offload=True), mask_of(9, 9, 9, 9)
    assert on_host(offloaded) == {(2, 3, 2, 32, 4)}
    loss, grads = WHOLE(PARAMS, X, mask=mask)
    found = offloaded.lower().compile()(PARAMS, STATE, X, mask=mask)[:2]
    chex.assert_trees_all_close(found, (loss, jax.tree.map(np.subtract, PARAMS, grads)), atol=1e-5)
    large = jax.ShapeDtypeStruct((4, 2**20, 4), "f4")
    assert on_host(traced(large))
    assert not on_host(traced(large, offload=False)) | on_host(traced(X))
