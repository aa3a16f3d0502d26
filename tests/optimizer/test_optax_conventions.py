"""What Optax asks of its own optimizers, and life inside its wrappers."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from tests.support import (
    EVERY_OTHER_STEP,
    abstract,
    gradient_stream,
    normal_tree,
    run,
    state_bytes,
    training_step,
)

SHAPES = {"w": (64, 64), "b": (64,)}
OPTIONS = {"budget": "40%", "promotion": EVERY_OTHER_STEP}


def parabola(x):
    return jnp.sum((x - jnp.linspace(-1, 1, x.size).reshape(x.shape)) ** 2)


def rosenbrock(x):
    return jnp.sum((1 - x[:, :32]) ** 2 + 100 * (x[:, 32:] - x[:, :32] ** 2) ** 2)


@pytest.mark.optimized
@pytest.mark.parametrize("loss", [parabola, rosenbrock])
def test_it_converges(loss):
    tx = dosa.dosa(optax.linear_schedule(0.03, 0.0, 4000), weight_decay=0.0, budget="40%")
    start = normal_tree((64, 64), scale=0.1)

    def step(carry, _):
        return training_step(tx)(*carry, jax.grad(loss)(carry[0])), None

    (end, _), _ = jax.lax.scan(step, (start, tx.init(start)), length=4000)
    assert loss(end) < 1e-4 * loss(start)


def test_one_compile_and_no_host_sync_across_promotions():
    grads = jax.device_put(gradient_stream(SHAPES, 8))
    promotion = dosa.Promotion(interval=2, max_per_round=1)
    rate = optax.cosine_decay_schedule(0.1, 8)
    tx = dosa.dosa(rate, budget="40%", momentum="int4", promotion=promotion)
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(training_step(tx), n=1), donate_argnums=(0, 1))
    params = normal_tree(SHAPES)
    state = tx.init(params)
    with jax.transfer_guard_device_to_host("disallow"):
        for grad in grads:
            params, state = step(params, state, grad)
    assert dosa.metrics(state)["promotions"] == 4
    assert "callback" not in step.lower(params, state, grads[0]).as_text()


def test_equivalent_ways_to_call_it():
    grads = gradient_stream(SHAPES, 4)
    tx = dosa.dosa(0.1, **OPTIONS)
    expected, state = run(tx, grads)
    assert dosa.metrics(state)["promotions"] > 0

    scheduled = dosa.dosa(optax.constant_schedule(0.1), **OPTIONS)
    injected = optax.inject_hyperparams(dosa.dosa)(learning_rate=0.1, **OPTIONS)
    with_extra = lambda update: lambda *args: update(*args, value=1.0, unknown=None)  # noqa: E731
    for found, _ in (
        run(scheduled, grads, wrap=with_extra),
        run(tx, grads, state=tx.init(abstract(SHAPES)), wrap=lambda update: update),
        run(tx, grads, state=pickle.loads(pickle.dumps(tx.init(grads[0]))), wrap=lambda f: f),
    ):
        chex.assert_trees_all_close(found, expected, atol=2e-3)
    chex.assert_trees_all_close(run(injected, grads)[0], expected, atol=2e-3)


def test_inject_hyperparams_with_all_defaults():
    tx = optax.inject_hyperparams(dosa.dosa)(learning_rate=1e-3)
    grads = gradient_stream(SHAPES, 1)
    state = jax.jit(tx.init)(grads[0])
    state.hyperparams["learning_rate"] = jnp.float32(0.0)
    (updates,), _ = run(tx, grads, state=state)
    assert optax.tree.norm(updates) == 0


@pytest.mark.parametrize("wrap", [jax.jit, lambda update: update], ids=["jit", "eager"])
def test_a_b2_that_bfloat16_rounds_to_one_freezes_nothing(wrap):
    tx = optax.inject_hyperparams(dosa.dosa)(learning_rate=1.0, weight_decay=0.0, budget="0%")
    ones = jax.tree.map(lambda shape: jnp.ones(shape.shape, jnp.bfloat16), abstract(SHAPES))
    updates, state = run(tx, [ones, *[optax.tree.scale(100, ones)] * 9], wrap=wrap)
    assert state.hyperparams["b2"] == 1
    for leaf in jax.tree.leaves(updates[-1]):
        np.testing.assert_allclose(np.float32(leaf), -1, rtol=0.1)


def test_multi_steps_counts_real_updates_and_keeps_bfloat16():
    grads = jax.tree.map(lambda g: jnp.asarray(g, jnp.bfloat16), gradient_stream(SHAPES, 16))
    tx = optax.MultiSteps(dosa.dosa(0.1, **OPTIONS), every_k_schedule=4)
    start = tx.init(grads[0])
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *grads)
    state, updates = jax.lax.scan(lambda s, g: tx.update(g, s, grads[0])[::-1], start, stacked)
    found = dosa.metrics(state)
    assert (found["step"], found["rounds"]) == (4, 2)
    chex.assert_trees_all_equal_dtypes(updates, grads[0])
    chex.assert_trees_all_equal_shapes_and_dtypes(state, start)


@pytest.mark.parametrize("budget", [0.0, "40%", "100%"])
def test_map_params(budget):
    params, tx = normal_tree(SHAPES), dosa.dosa(0.1, budget=budget, promotion=True)
    state = tx.init(params)
    chex.assert_trees_all_equal(optax.tree.map_params(tx, lambda x: x, state), state)
    labels = optax.tree.map_params(
        tx, lambda _, name: name, state, {"w": "w", "b": "b"}, transform_non_params=lambda _: None
    )
    assert jax.tree.leaves(labels) == ["b", "w"] * 2


def test_frozen_leaves_cost_nothing():
    grads = gradient_stream({"frozen": (512, 512), "lora": {"a": (512, 4), "b": (4, 512)}}, 2)
    groups = {"train": dosa.dosa(0.1, budget=0.0), "freeze": optax.set_to_zero()}
    tx = optax.partition(groups, {"frozen": "freeze", "lora": "train"})
    updates, state = run(tx, grads)
    alone, alone_state = run(groups["train"], [g["lora"] for g in grads])
    assert state_bytes(state) == state_bytes(alone_state)
    chex.assert_trees_all_close(updates[-1]["lora"], alone[-1], rtol=1e-5)
    assert not updates[-1]["frozen"].any()


def test_nested_masks_share_one_stacked_mask():
    grads = gradient_stream({"a": (2, 40, 40), "b": (40, 40), "c": (40, 40)}, 1)
    inner = dosa.scale_by_dosa(0.0, stacked={"a": True, "b": False, "c": False})
    tx = optax.masked(
        optax.masked(inner, lambda tree: jax.tree.map(lambda x: x.ndim == 3, tree)),
        {"a": True, "b": True, "c": False},
    )
    (updates,), _ = run(tx, grads)
    assert [np.array_equal(updates[k], grads[0][k]) for k in "abc"] == [False, True, True]


@pytest.mark.parametrize("budget", ["10%", "100%", "1MiB"])
def test_everything_masked(budget):
    grads = gradient_stream(SHAPES, 1)
    updates, state = run(
        optax.masked(dosa.dosa(0.1, budget=budget), {"w": False, "b": False}), grads
    )
    chex.assert_trees_all_equal(updates, grads)
    assert state_bytes(state) < 64


@pytest.mark.parametrize("budget", [0.0, "40%", "100%"])
def test_none_scalar_and_empty_leaves(budget):
    params = {"none": None, "scalar": 2.0, "empty": jnp.zeros((0, 4)), "w": jnp.ones((40, 40))}
    (updates,), state = run(dosa.scale_by_dosa(budget), [params])
    assert updates["none"] is None
    assert updates["empty"].shape == (0, 4)
    assert updates["scalar"] == pytest.approx(1)
    assert all(leaf.size for leaf in jax.tree.leaves(state))


def test_vmap_over_runs_matches_separate_runs():
    streams = [gradient_stream({"a": (40, 64), "b": (40, 64)}, 4, seed) for seed in (0, 1)]
    rates = jnp.array([0.1, 0.3])

    def train(rate, grads):
        tx = dosa.dosa(rate, budget="50%", promotion=EVERY_OTHER_STEP)
        params = jax.tree.map(lambda g: g[0], grads)
        step = lambda carry, g: (training_step(tx)(*carry, g), None)  # noqa: E731
        (params, state), _ = jax.lax.scan(step, (params, tx.init(params)), grads)
        return params, dosa.metrics(state)["pages_used"]

    stack = lambda trees: jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)  # noqa: E731
    runs = [stack(stream) for stream in streams]
    separate = stack([jax.jit(train)(*pair) for pair in zip(rates, runs, strict=True)])
    together = jax.jit(jax.vmap(train))(rates, stack(runs))
    assert (together[1] > 0).all()
    chex.assert_trees_all_close(together, separate, atol=0.02)
