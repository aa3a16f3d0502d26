"""Microbatches give the whole batch's step."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dosa_optax as dosa
from tests.backward.steps import in_parts

RNG = np.random.default_rng(0)
SHAPES = {"head": (4, 4), "layers": (3, 4, 4)}
PARAMS = {name: RNG.normal(size=shape).astype("f4") for name, shape in SHAPES.items()}
X = RNG.normal(size=(4, 32, 4)).astype("f4")
SGD = optax.sgd(1.0)
STATE = SGD.init(PARAMS)


def masked_loss(params, x, mask):
    y = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"])[0]
    errors = jnp.square(y @ params["head"] - x).sum(-1)
    return jnp.sum(errors * mask) / mask.sum() + jnp.square(params["layers"]).mean()


def mask_of(*counts):
    return np.arange(32) < np.array(counts)[:, None]


WHOLE = jax.jit(jax.value_and_grad(masked_loss))


@pytest.mark.filterwarnings("ignore:value_and_step takes the ordinary step")
@pytest.mark.parametrize("microbatches", [1, 2, 4])
def test_weighed_microbatches_give_the_whole_batchs_step(microbatches):
    step = dosa.value_and_step(
        masked_loss,
        SGD,
        microbatches=microbatches,
        batch_argnums=(1, 2),
        weigh=lambda x, mask: mask.sum(),
    )
    run = functools.partial(jax.jit(step), PARAMS, STATE, X)
    for mask in mask_of(2, 30, 5, 32), mask_of(7, 0, 0, 20):
        loss, grads = WHOLE(PARAMS, X, mask)
        expected = loss, jax.tree.map(np.subtract, PARAMS, grads)
        chex.assert_trees_all_close(run(mask)[:2], expected, rtol=1e-5, atol=1e-5)
    chex.assert_trees_all_equal(run(mask_of(0, 0, 0, 0))[:2], (0, PARAMS))
    assert step.explain(PARAMS, STATE, X, mask).rows[1].by_layer


def test_only_the_named_arguments_are_cut():
    def loss(w, class_weights, batch, *, scale):
        losses = class_weights[batch["labels"]] * w * batch["x"] * batch["temperature"]
        return scale * losses.mean(), batch["labels"]

    # As many classes as examples, and two uint32 labels in each microbatch, as in a raw key.
    batch = {"labels": np.uint32([3, 0, 2, 2]), "x": np.arange(4.0), "temperature": jnp.float32(2)}
    arguments = np.array([1.0, 2.0, 4.0, 8.0]), batch
    step = dosa.value_and_step(loss, SGD, has_aux=True, **in_parts(2) | {"batch_argnums": 2})
    (value, parts), w, _ = jax.jit(step)(1.0, STATE, *arguments, scale=3)
    expected = loss(1.0, *arguments, scale=3)[0]
    np.testing.assert_allclose((value, w), (expected, 1 - expected), rtol=1e-6)
    assert parts.tolist() == [[3, 2], [0, 2]]


def test_each_microbatch_has_its_own_keys():
    class Model(nnx.Module):
        def __init__(self):
            self.rngs, self.counts = nnx.Rngs(dropout=0), nnx.BatchStat(jnp.uint32([4, 5]))

    def loss(w, batch, of_layers, state, *, key):
        model = nnx.merge(graphdef, state, copy=True)
        keys = [batch["key"], batch["of_examples"][0], *of_layers, model.rngs.dropout(), key]
        return w, (jnp.stack(list(map(jax.random.normal, keys))), model.counts[...])

    graphdef, state = nnx.split(Model())
    keys = jax.random.split(jax.random.key(2), 6)
    batch = {"key": keys[0], "of_examples": keys[1:3]}
    step = jax.jit(dosa.value_and_step(loss, SGD, has_aux=True, **in_parts(2)))
    draws, counts = step(1.0, STATE, batch, keys[3:5], state, key=keys[5])[0][1]
    assert len(np.unique(draws)) == 12
    assert counts.tolist() == [[4, 5]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"needs `batch_argnums`.*\(1, 2\).*also needs `weigh`.*equally"),
        ({"batch_argnums": 1}, r"=2` needs `weigh`.*equally.*mask\.sum"),
        ({"weigh": "equally"}, "needs `batch_argnums`"),
        ({"weigh": "equally", "batch_argnums": (0, 1)}, "`params` is 0"),
        ({"weigh": "equally", "batch_argnums": "x"}, "`batch_argnums` must be positions"),
        ({"weigh": "equal", "batch_argnums": 1}, '`weigh` must be "equally"'),
        ({"weigh": np.ones(4), "batch_argnums": 1}, '`weigh` must be "equally"'),
    ],
)
def test_the_caller_says_what_is_cut_and_how_it_weighs(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dosa.value_and_step(masked_loss, SGD, microbatches=2, **options)


@pytest.mark.parametrize(
    ("options", "args", "kwargs", "message"),
    [
        ({"batch_argnums": 2}, [X], {}, "names argument 2.*got 1"),
        ({}, [X[:3]], {}, r"multiple of 2.*argument 1 has shape \(3, 32, 4\)"),
        ({}, [{"x": X, "y": X[:2]}], {}, r"argument 1\['y'\] has shape \(2, 32, 4\)"),
        ({}, [1.0, X], {}, "names no array"),
        ({}, [X], {"mask": X}, "argument 'mask'.*by position"),
        ({}, [X, np.zeros(2, np.uint32)], {}, "argument 2.*wrap_key_data"),
        ({}, [X, np.zeros((3, 2), np.uint32)], {}, "argument 2.*wrap_key_data"),
        ({"weigh": lambda x: x}, [X], {}, r"`weigh` must return one number.*\(2, 32, 4\)"),
    ],
)
def test_arguments_that_cannot_be_cut_safely_are_refused(options, args, kwargs, message):
    step = dosa.value_and_step(lambda w, *_, **__: w, SGD, **in_parts(2) | options)
    with pytest.raises(ValueError, match=message):
        step(1.0, STATE, *args, **kwargs)


def test_offloading_moves_the_saved_inputs_and_changes_no_result():
    def traced(x, **options):
        options |= in_parts(2) | {"batch_argnums": (1, 2)}
        step = jax.jit(dosa.value_and_step(masked_loss, SGD, **options))
        return step.trace(PARAMS, STATE, x, jax.ShapeDtypeStruct(x.shape[:2], bool))

    def on_host(traced):
        avals = (var.aval for equation in traced.jaxpr.eqns for var in equation.outvars)
        return {x.shape for x in avals if x.memory_space == jax.memory.Space.Host}

    offloaded, mask = traced(X, offload=True), mask_of(9, 9, 9, 9)
    assert on_host(offloaded) == {(2, 3, 2, 32, 4)}
    loss, grads = WHOLE(PARAMS, X, mask)
    found = offloaded.lower().compile()(PARAMS, STATE, X, mask)[:2]
    chex.assert_trees_all_close(found, (loss, jax.tree.map(np.subtract, PARAMS, grads)), atol=1e-5)
    large = jax.ShapeDtypeStruct((4, 2**20, 4), "f4")
    assert on_host(traced(large))
    assert not on_host(traced(large, offload=False)) | on_host(traced(X))
