"""The manual's recipe for NNX, and what happens to those who stray from it."""

import contextlib
import re
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import dosa_optax as dosa
from tests.backward.steps import in_parts

PAGE = Path(__file__).parents[2] / "docs" / "memory.md"


def test_the_recipe_has_new_masks_and_resumes_where_it_stopped(tmp_path):
    code = re.search(r"## With NNX.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    recipe = {}
    with contextlib.chdir(tmp_path):
        exec(code, recipe)
    model, train, x, y = map(recipe.get, ["model", "train", "x", "y"])
    chex.assert_trees_all_equal(nnx.state(model, nnx.Param), recipe["run"]["params"])

    def start():
        fresh = {}
        exec(code.partition("for _ in range")[0], fresh)
        return fresh["run"]

    def leaves(run):
        is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)  # noqa: E731
        return [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(run)]

    run, losses, masks = start(), [], set()
    for _ in range(4):
        loss, run = train(run, x, y)
        losses.append(loss)
        dropout = nnx.merge(recipe["graphdef"], run["params"], run["rest"], copy=True).layers[1]
        masks.add(np.asarray(dropout(x)).tobytes())
    assert len(masks) == 4
    assert losses[-1] < losses[0] / 2
    with ocp.StandardCheckpointer() as checkpointer:
        resumed = train(checkpointer.restore(tmp_path / "run", start()), x, y)[1]
    chex.assert_trees_all_equal(leaves(run), leaves(recipe["run"]), leaves(resumed))


@pytest.mark.parametrize("microbatches", [1, 2])
def test_scanned_layers_step_one_at_a_time_with_a_mask_each(microbatches):
    @nnx.vmap
    def make(key):
        rngs = nnx.Rngs(key)
        return nnx.Sequential(nnx.Linear(32, 32, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    @nnx.scan
    def forward(x, layer):
        return (x := layer(x + 1)), x == 0

    def loss(params, x, rest):
        model = nnx.merge(graphdef, params, rest, copy=True)
        x, dropped = forward(x, model)
        return jnp.mean(x**2), (dropped, nnx.state(model, nnx.Not(nnx.Param)))

    layers = make(jax.random.split(jax.random.key(0), 2))
    (graphdef, params, rest), x = nnx.split(layers, nnx.Param, ...), jnp.ones((2, 32))
    assert all(jax.tree.leaves(dosa.find_stacked(loss, params, x, rest)))
    step = dosa.value_and_step(loss, optax.sgd(0.1), has_aux=True, **in_parts(microbatches))
    state, train, masks = step.tx.init(params), jax.jit(step), []
    for _ in range(3):
        (_, (dropped, rest)), params, state = train(params, state, x, rest)
        rest = jax.tree.map(lambda stack: stack[-1], rest) if microbatches > 1 else rest
        masks += list(dropped.reshape(-1, 32))
    assert len(np.unique(masks, axis=0)) == len(masks) == 12
    assert [row.by_layer for row in step.explain(params, state, x, rest).rows] == [False, True]


def test_what_is_passed_wrongly_is_refused_before_any_array_is_consumed():
    rngs, tx = nnx.Rngs(0), optax.adam(0.1)
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    params, optimizer = nnx.state(model, nnx.Param), nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = jax.jit(dosa.value_and_step(lambda _: 0.0, tx), donate_argnums=(0, 1))
    for wrong in model, nnx.state(model), nnx.state(nnx.BatchNorm(4, rngs=rngs)):
        with pytest.raises(TypeError, match=r"`params`.*nnx\.split\(model, nnx\.Param, \.\.\.\)"):
            step(wrong, tx.init(params))
    with pytest.raises(TypeError, match=r"nnx\.split"):
        dosa.find_stacked(lambda _: 0.0, model)
    for wrong in optimizer, optimizer.opt_state, nnx.state(optimizer):
        with pytest.raises(TypeError, match=r"`state`.*nnx\.Optimizer.*tx\.init\(params\)"):
            step(params, wrong)
    with pytest.raises(TypeError, match=r"`tx`.*nnx\.Optimizer"):
        dosa.value_and_step(lambda _: 0.0, optimizer)
    assert np.isfinite(model(jnp.ones(4))).all()
