"""The noise that rounds 16-bit weights is their own, and new at every step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa


def train(step, params, state, steps):
    def trip(carry, _):
        return step(*carry)[1:], None

    return jax.jit(lambda *start: jax.lax.scan(trip, start, length=steps)[0][0])(params, state)


def test_weights_and_momentum_share_no_noise():
    signs = np.where(np.arange(128) % 2, 1, -1) * np.ones((128, 1))
    params = [jnp.asarray(1.5 * signs, jnp.bfloat16)] * 2
    tx = optax.chain(dosa.dosa(1e-3, weight_decay=0.0), dosa.stochastic_round())

    def step(params, state):
        noise = jax.random.normal(jax.random.key(state[1].count), signs.shape)
        updates, state = tx.update([(0.8 + noise).astype(jnp.bfloat16)] * 2, state, params)
        return None, optax.apply_updates(params, updates), state

    moved = np.float32(train(step, params, tx.init(params), 200)) - 1.5 * signs
    by_sign = [each[signs == sign].mean() for each in moved for sign in (1, -1)]
    np.testing.assert_allclose(by_sign, np.mean(by_sign), rtol=0.02)


@pytest.mark.parametrize(
    "tx",
    [
        optax.adamw(3e-5, weight_decay=0.0),
        optax.sgd(3e-5),
        optax.chain(optax.scale(-3e-5), optax.apply_every(1)),
    ],
    ids=["a count", "no count", "a count that repeats"],
)
def test_weights_learn_while_the_loss_repeats(tx):
    weights = jnp.full((64, 64), 1.5, jnp.bfloat16)
    step = dosa.value_and_step(lambda w: jnp.sum(w - jax.lax.stop_gradient(w)), tx)
    moved = 1.5 - np.float32(train(step, weights, tx.init(weights), 1000))
    # A weight moves 3.8 places on average, so with fresh noise 2% of them stay.
    assert np.mean(moved == 0) < 0.06
    assert moved.max() < 0.15


def test_the_groups_of_a_partition_share_no_noise():
    rounded = optax.chain(optax.sgd(2**-8), dosa.stochastic_round())
    tx = optax.partition({"a": rounded, "b": rounded}, ["a", "b"])
    params = [jnp.full(1000, 1.5, jnp.bfloat16)] * 2

    def trip(state, _):
        (first, second), state = tx.update(params, state, params)
        return state, jnp.mean(first != second)

    # Each rounds down with a chance of 3/4, so independent roundings differ 3 times in 8.
    differing = jax.lax.scan(trip, tx.init(params), length=1000)[1]
    assert differing.mean() == pytest.approx(3 / 8, abs=0.02)


def test_no_noise_the_size_of_a_layer_is_made_outside_the_scan():
    def loss(stack, x):
        return jnp.sum(jax.lax.scan(lambda x, w: (x @ w, None), x, stack)[0])

    stack, tx = jnp.ones((4, 64, 64), jnp.bfloat16), dosa.dosa(0.1, stacked=True)
    jaxpr = jax.make_jaxpr(dosa.value_and_step(loss, tx))(stack, tx.init(stack), stack[0, 0])
    read = [x.aval for each in jaxpr.eqns if each.primitive.name == "scan" for x in each.invars]
    assert max(x.size for x in read if x.dtype == jnp.uint32) <= 64
