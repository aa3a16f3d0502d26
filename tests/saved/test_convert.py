"""Switching optimizers in the middle of a run, and bfloat16 weights."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from tests.problems import planted_v
from tests.support import (
    assert_pages_have_one_owner,
    gradient_stream,
    rms,
    run,
    share_of,
    stages_of,
    state_bytes,
)


def continuation(problem, tx):
    """`(params, state, steps) -> (params, state, losses)`, compiled once for any steps."""

    @jax.jit
    def step(params, state, index):
        grads = problem.gradient(params, jax.random.key(index), index)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, problem.loss(params)

    def train(params, state, steps):
        losses = []
        for index in steps:
            params, state, loss = step(params, state, index)
            losses.append(loss)
        return params, state, np.array(losses)

    return train


@pytest.mark.optimized
@pytest.mark.parametrize(
    "old",
    [
        optax.adamw,
        pytest.param(
            lambda rate: dosa.dosa(rate, budget=0.4, promotion=True), marks=pytest.mark.slow
        ),
    ],
    ids=["from adamw", "from a larger budget"],
)
def test_a_switch_keeps_what_matters_and_does_not_spike(old):
    problem, rate, budget = planted_v(shape=(64, 96)), optax.linear_schedule(0.02, 0.0, 600), 0.15
    old, new = old(rate), dosa.dosa(rate, budget=budget, promotion=True)
    with_old, with_new = continuation(problem, old), continuation(problem, new)
    params, state, _ = with_old(problem.params, old.init(problem.params), range(200))
    converted = dosa.convert(state, new, params)
    assert share_of(converted, "w2", ["v16"]) == 1
    assert state_bytes(converted[0]) <= budget * 2 * state_bytes(params)
    assert converted[2].count == dosa.metrics(converted)["step"] == 200
    dosa.check_state(converted)
    assert_pages_have_one_owner(converted)
    *_, unbroken = with_old(params, state, range(200, 300))
    *_, switched = with_new(params, converted, range(200, 300))
    # A smaller budget has its own level of noise, which is no spike.
    *_, native = with_new(problem.params, new.init(params), range(300))
    assert (switched / np.maximum(unbroken, native[200:])).max() < 1.15


SHAPES = {"w": (64, 64), "b": (64,)}


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"budget": "100%"}, 1e-4),
        ({"budget": "90%", "pins": dosa.Pins(v=True, bfloat16=True)}, 0.06),
    ],
    ids=["dense", "pooled"],
)
def test_kept_moments_continue_adams_updates(options, tolerance):
    grads = gradient_stream(SHAPES, 101)
    expected, _ = run(optax.adamw(1.0), grads)
    _, state = run(optax.adamw(1.0), grads[:100])
    new = dosa.dosa(1.0, **options)
    (update,), state = run(new, grads[100:], grads[0], dosa.convert(state, new, grads[0]))
    chex.assert_trees_all_close(update, expected[-1], atol=tolerance)

    dense = dosa.dosa(1.0, budget="100%")
    back = dosa.diagnostics.moments(dosa.convert(state, dense, grads[0]))
    chex.assert_trees_all_close(back, run(optax.adamw(1.0), grads)[1][0].nu, rtol=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {"budget": 0.0},
        {"anchor": "rank2", "alpha": 0.5, "budget": "50%", "radius": "paper", "promotion": True},
    ],
    ids=["floor", "sketches"],
)
def test_anchors_and_sketches_are_as_if_trained_from_the_start(options):
    grads = gradient_stream(SHAPES, 6)
    new = dosa.dosa(1.0, momentum=None, **options)
    converted = stages_of(dosa.convert(run(optax.adamw(1.0), grads)[1], new, grads[0]))
    trained = stages_of(run(new, grads)[1])
    factors = [(state.anchor.nu, state.anchor.factors[-1][0]) for state in (converted, trained)]
    chex.assert_trees_all_close(*factors, rtol=1e-3)
    chex.assert_trees_all_close(converted.sketch, trained.sketch, rtol=1e-2, atol=1e-2)


def test_an_embedding_that_grew_keeps_its_old_rows_and_starts_the_new_ones():
    grads, tx = gradient_stream((72, 64), 41), dosa.scale_by_dosa("100%")
    expected, _ = run(optax.scale_by_adam(), grads)
    _, state = run(optax.scale_by_adam(), [grad[:64] for grad in grads[:40]])
    (update,), _ = run(tx, grads[40:], state=dosa.convert(state, tx, grads[0]))
    np.testing.assert_allclose(update[:64], expected[-1][:64], atol=1e-4)
    assert (np.sign(update[64:]) == np.sign(grads[40][64:])).all()
    assert 0.05 < rms(update[64:]) < 0.15


def test_moments_are_read_with_the_old_decays_and_written_with_the_new():
    ones, tx = np.ones((8, 8), "f4"), dosa.scale_by_dosa(b1=0.8)
    _, adam = run(optax.scale_by_adam(b2=0.9), [ones] * 10)
    _, ours = run(dosa.scale_by_dosa(b2=0.9), [ones] * 10)
    for state in dosa.convert(adam, tx, ones, b1=0.9, b2=0.9), dosa.convert(ours, tx, ones):
        np.testing.assert_allclose(stages_of(state).anchor.nu, 1 - 0.999**10, rtol=1e-3)
        np.testing.assert_allclose(stages_of(state).blend.mu, 1 - 0.8**10, rtol=1e-3)


def test_adafactors_factors_become_the_anchor():
    grads = gradient_stream({"w": (130, 160), "b": (64,)}, 5)
    _, state = run(optax.adafactor(1.0), grads)
    converted = stages_of(dosa.convert(state, dosa.dosa(1.0, budget=0.0), grads[0])).anchor
    v = 0.0
    for count, grad in enumerate(grads, start=1):
        v += count**-0.8 * (grad["w"] ** 2 - v)
    (bias, lines), (_, (others,)) = converted.nu, converted.factors
    np.testing.assert_allclose(lines, v.mean(0, keepdims=True), rtol=1e-3)
    np.testing.assert_allclose(others, v.mean(1, keepdims=True), rtol=1e-3)
    np.testing.assert_allclose(bias / (1 - 0.999**5), state[0].v["b"], rtol=1e-3)


def test_states_that_cannot_be_converted():
    params = gradient_stream(SHAPES, 1)[0]
    adamw = optax.adamw(1.0).init(params)
    for state, new, given, message in [
        (optax.sgd(1.0).init(params), dosa.dosa(1.0), params, "holds 0 Adam or DOSA"),
        (adamw, optax.adamw(1.0), params, "must contain DOSA"),
        (adamw, dosa.dosa(optax.constant_schedule(1.0)), params, "with a schedule exactly if"),
        (adamw, dosa.dosa(1.0), {"w": params["w"]}, "other shapes"),
        (adamw, dosa.dosa(1.0), {"b": params["b"], "x": params["w"]}, r"w \(64, 64\) where .* x"),
        (adamw, dosa.dosa(1.0), params | {"b": params["b"][:8]}, "not shrink"),
        (adamw, dosa.dosa(1.0, b2=0.95), params, "Pass that to `convert` as `b2=`"),
        (
            optax.chain(optax.adamw(1.0), optax.trace(0.9)).init(params),
            optax.chain(dosa.dosa(1.0), optax.scale_by_rms()),
            params,
            "has trace/b .* has nu/b",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            dosa.convert(state, new, given)


def test_small_steps_move_a_bfloat16_weight():
    def step(weights, key):
        return dosa.apply_updates(weights, jnp.full_like(weights, -1e-4), key), None

    start = jnp.ones(1000, jnp.bfloat16)
    end, _ = jax.lax.scan(step, start, jax.random.split(jax.random.key(0), 1000))
    assert end.dtype == jnp.bfloat16
    assert np.mean(np.float32(end)) == pytest.approx(0.9, abs=0.002)
    assert np.std(np.float32(end)) < 0.025
    assert (optax.apply_updates(start, jnp.full_like(start, -1e-4)) == 1).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("value", [1.00123, -0.33371, 0.99999, 3.1e-7, 0.0, 2.0])
def test_rounding_is_unbiased_and_picks_a_neighbour(dtype, value):
    zeros = jnp.zeros(100_000, dtype)
    rounded = np.float64(dosa.apply_updates(zeros, jnp.full(zeros.shape, value), jax.random.key(1)))
    low, high = rounded.min(), rounded.max()
    assert low <= np.float32(value) <= high <= np.nextafter(dtype(low), dtype(np.inf))
    assert abs(rounded.mean() - np.float32(value)) <= 0.007 * (high - low)


def test_rounding_leaves_other_leaves_to_optax():
    params = {
        "wide": jnp.ones(2),
        "none": None,
        "frozen": jnp.ones(2),
        "bad": jnp.ones(2, "bfloat16"),
    }
    updates = {
        "wide": jnp.full(2, 0.1),
        "none": None,
        "frozen": None,
        "bad": jnp.array([np.inf, np.nan]),
    }
    result = dosa.apply_updates(params, updates, jax.random.key(0))
    np.testing.assert_array_equal(result["wide"], np.float32(1) + np.float32(0.1))
    np.testing.assert_array_equal(np.float32(result["bad"]), [np.inf, np.nan])
    assert result["none"] is None
    assert result["frozen"] is params["frozen"]
