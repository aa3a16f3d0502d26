"""Extreme gradients, every dtype, and invariants over random models."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from tests.support import (
    EVERY_OTHER_STEP,
    assert_pages_have_one_owner,
    enable_x64,
    gradient_stream,
    rms,
    run,
    state_bytes,
)

pytestmark = pytest.mark.usefixtures("strict_ranks")
SHAPES = {"w": (64, 64), "b": (64,)}
CONFIGURATIONS = {
    "default": {},
    "unclipped 8-bit": {"anchor": "8bit", "clipping_threshold": None, "nesterov": True},
    "low rank, Eq. 9": {"anchor": "rank2", "alpha": "global"},
    "Algorithm 1": {"alpha": "lcb", "promotion": dosa.Promotion(directions="sketch", interval=2)},
}


def optimizer(**options):
    return dosa.scale_by_dosa(**{"budget": "60%", "promotion": EVERY_OTHER_STEP} | options)


def all_finite(tree):
    return all(np.isfinite(np.asarray(leaf, np.float64)).all() for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_finite_gradients_give_finite_updates(name):
    tx, rng = optimizer(**CONFIGURATIONS[name]), np.random.default_rng(0)
    base = gradient_stream(SHAPES, 6)
    start, update = tx.init(base[0]), jax.jit(tx.update)
    patterns = (
        lambda g: g,
        lambda g: g * (rng.random(g.shape) < 0.002),
        lambda g: (g.T * (np.arange(64) % 8 == 0)).T,
    )
    schedules = [[scale] * 6 for scale in (0.0, 1e-30, 1e-20, 1e-10, 1e15, 1e35)]
    schedules += [[1e-20, 1e15] * 3, [1e15, 0, 0, 1e-20, 1, 1]]
    for scales in schedules:
        for pattern in patterns:
            state = start
            for scale, grads in zip(scales, base, strict=True):
                grads = {key: np.float32(pattern(g) * scale) for key, g in grads.items()}
                updates, state = update(grads, state)
                assert all_finite(updates), scales
            if not any(scales):
                assert optax.tree.norm(updates) == 0


def test_updates_do_not_depend_on_the_scale_of_the_gradient():
    grads, tx = gradient_stream(SHAPES, 6), optimizer(eps=0.0)
    start, update = tx.init(grads[0]), jax.jit(tx.update)
    results = [
        run(
            tx,
            jax.tree.map(lambda g, s=scale: g * np.float32(s), grads),
            None,
            start,
            lambda _: update,
        )
        for scale in (1.0, 2.0**-30, 2.0**40)
    ]
    for updates, state in results:
        assert dosa.metrics(state)["promotions"] > 0
        chex.assert_trees_all_close(updates, results[0][0], atol=1e-3)


def test_mixed_dtypes_are_kept_and_computed_in_float32():
    dtypes = {
        "half": jnp.float16,
        "brain": jnp.bfloat16,
        "single": jnp.float32,
        "double": jnp.float64,
    }
    with enable_x64():
        values = [
            np.sign(g) * 2.0 ** np.round(np.log2(np.abs(g))) for g in gradient_stream((40, 64), 4)
        ]
        # Squares of these overflow float16.
        grads = [
            {
                k: {"w": jnp.asarray(256 * np.clip(g, -64, 64), d), "b": jnp.zeros(4, d)}
                for k, d in dtypes.items()
            }
            for g in values
        ]
        tx = optimizer(alpha=0.0, budget="50%")
        updates, state = run(tx, grads)
        chex.assert_trees_all_equal_dtypes(updates[-1], grads[0])
        chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(grads[0]))
        assert dosa.metrics(state)["promotions"] > 0
        assert all_finite(updates)
        # Each tensor has rounding noise of its own, so each is compared with itself.
        (single,), _ = run(tx, [optax.tree.cast(grads[0], jnp.float32)])
        for name in dtypes:
            found = np.float32(updates[0][name]["w"])
            np.testing.assert_allclose(found, single[name]["w"], 0.01, 1e-6)
            assert not updates[-1][name]["b"].any()


@pytest.mark.parametrize("name", [*CONFIGURATIONS, "paper"])
def test_every_rule_keeps_its_dtypes_with_float64_enabled(name):
    with enable_x64():
        grads = gradient_stream(SHAPES, 1, dtype=np.float64)[0]
        tx = optimizer(**CONFIGURATIONS.get(name, {"radius": "paper", "alpha": "per_tensor"}))
        state = jax.eval_shape(tx.init, grads)
        chex.assert_trees_all_equal_shapes_and_dtypes(
            jax.eval_shape(tx.update, grads, state)[1], state
        )


@pytest.mark.parametrize("options", [{}, {"budget": "100%"}, {"anchor": "8bit", "alpha": 0.5}])
def test_an_element_that_is_not_finite_counts_as_zero(options):
    """So it causes no promotion that a zero in its place would not."""
    grads, tx = gradient_stream(SHAPES, 6), optimizer(**options)
    start, update = tx.init(grads[0]), jax.jit(tx.update)

    def with_element(name, step, value):
        stream = jax.tree.map(np.copy, grads)
        stream[step][name].flat[5] = value
        return run(tx, stream, state=start, wrap=lambda _: update)

    for name, step in itertools.product(SHAPES, (0, 3)):
        expected, clean = with_element(name, step, 0.0)
        assert dosa.metrics(clean)["finite"]
        for bad in (np.nan, -np.inf):
            updates, state = with_element(name, step, bad)
            # A last bit in a sum can flip a rounding.
            assert optax.tree.norm(optax.tree.sub(updates, expected)) < 1e-3 * optax.tree.norm(
                expected
            )
            assert dosa.metrics(state)["not_finite"] == 1
            assert dosa.metrics(state)["promotions"] == dosa.metrics(clean)["promotions"]
            assert "1 gradient elements were not finite" in dosa.report(state)


@pytest.mark.parametrize("budget", [0.0, "10%", "30%"])
def test_one_outlier_hardly_disturbs_the_other_weights(budget):
    grads = list(np.random.default_rng(0).normal(size=(160, 256, 256)).astype(np.float32))
    tx = dosa.scale_by_dosa(budget)
    update = jax.jit(tx.update)
    usual, before = run(tx, grads[:100], wrap=lambda _: update)
    for outlier in (1e6, 1e10, 2e19):
        spoilt = grads[100].copy()
        spoilt[3, 5] = outlier
        updates, state = run(tx, [spoilt, *grads[101:]], state=before, wrap=lambda _: update)
        sizes = np.array([rms(each) for each in updates]) / rms(usual[-1])
        assert sizes.max() < 1.2
        assert sizes[20:].min() > 0.8
        assert all_finite(state)


def test_apply_if_finite_leaves_the_state_untouched():
    grads = gradient_stream(SHAPES, 4)
    tx = optax.apply_if_finite(optimizer(), max_consecutive_errors=5)
    update = jax.jit(tx.update)
    _, before = run(tx, grads[:3], wrap=lambda _: update)
    grads[3]["w"][0, 0] = np.inf
    _, after = update(grads[3], before, grads[0])
    chex.assert_trees_all_equal(after.inner_state, before.inner_state)
    assert dosa.metrics(after)["finite"]


def random_case(seed):
    rng = np.random.default_rng(seed)

    def shape():
        rank = rng.choice([0, 1, 2, 2, 2, 3, 4])
        return tuple(int(n) for n in rng.integers(1, [1, 99, 130, 30, 14][rank] + 1, size=rank))

    shapes = {
        "matrix": tuple(int(n) for n in rng.integers(40, 150, 2)),
        "rest": [shape() for _ in range(3)],
    }
    options = {"budget": float(rng.uniform(0, 1) ** 2), "nesterov": bool(rng.random() < 0.3)}
    options["promotion"] = dosa.Promotion(
        interval=int(rng.integers(1, 4)),
        hysteresis=0.0,
        candidates=str(rng.choice(["blocks", "tensors"])),
    )
    if rng.random() < 0.3:
        options |= {
            "alpha": 0.5,
            "sketch": dosa.Sketch(backend=str(rng.choice(["fold", "scatter"]))),
        }
    if rng.random() < 0.3:
        options["stacked"] = {"matrix": False, "rest": True}
    if rng.random() < 0.3:
        options["sharding"] = dosa.Sharding({"matrix": jax.P(None, "x"), "rest": None}, stripes=4)
    return shapes, rng.choice([np.float32, np.float16, jnp.bfloat16]), options


@pytest.mark.parametrize("seed", range(200, 260, 20))
def test_random_models_keep_their_budget(seed):
    for case in range(seed, seed + 20):
        shapes, dtype, options = random_case(case)
        params = gradient_stream(shapes, 1, dtype=dtype)[0]
        plan = dosa.plan(params, **options)
        state = jax.eval_shape(dosa.scale_by_dosa(**options).init, params)
        assert plan.total_bytes == state_bytes(state) <= max(plan.budget_bytes, plan.floor_bytes)
        assert all(leaf.size for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize("seed", range(6))
def test_random_runs_hold_the_invariants(seed):
    shapes, dtype, options = random_case(seed)
    tx, rng = dosa.scale_by_dosa(**options), np.random.default_rng(seed)
    grads = gradient_stream(shapes, 12, seed) + gradient_stream(shapes, 12, seed + 1)
    start = state = tx.init(jax.tree.map(lambda g: g.astype(dtype), grads[0]))
    update = jax.jit(tx.update)
    for step, grad in enumerate(grads):
        # Loudness that keeps shifting between tensors provokes evictions.
        grad = jax.tree.map(
            lambda g, s=step: (g * 1.3 ** (s * rng.integers(2)) / 99).astype(dtype), grad
        )
        updates, state = update(grad, state)
        assert all_finite(updates)
        chex.assert_trees_all_equal_shapes_and_dtypes(updates, grad)
        chex.assert_trees_all_equal_shapes_and_dtypes(state, start)
        assert_pages_have_one_owner(state)
