"""Narrow formats against float32 momentum, where the gradient is sparse, spiky or slow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dosa_optax as dosa
from tests.support import rms, scanned


def steps_of(momentum, grads, **options):
    """Every update of a tensor, for a stack of gradients."""
    return scanned(dosa.scale_by_dosa(None, momentum=momentum, promotion=False, **options), grads)


def lookups(shape, rng, share, steps=150):
    """A few rows a step have a gradient. The last tenth of the rows never do."""
    signal = rng.choice([-1.0, 1.0], shape)
    rows = rng.random((steps, shape[0], 1)) < share
    rows[:, -shape[0] // 10 :] = False
    return np.float32(rows * (signal + 0.5 * rng.normal(size=(steps, *shape)))), signal


@pytest.mark.parametrize(
    ("shape", "share", "axes"),
    [((1000, 15), 0.01, (0, 1, 2)), ((120, 161), 0.03, (0, 1, 2)), ((2050, 64), 0.02, (0, 2, 1))],
    ids=["narrow", "wide and odd", "rare columns"],
)
def test_rare_rows_move_as_far_as_in_float32_and_idle_ones_stay(shape, share, axes):
    grads, signal = lookups(shape, np.random.default_rng(0), share)

    def moved(momentum):
        return steps_of(momentum, grads.transpose(axes)).transpose(axes).sum(0)

    expected = np.sum(moved("float32") * signal)
    for momentum in ("int2", "int4", "int6"):
        found = moved(momentum)
        assert np.sum(found * signal) == pytest.approx(expected, rel=0.1), momentum
        assert not found[-shape[0] // 10 :].any(), momentum


@pytest.mark.parametrize("seed", range(4))
def test_random_cases_have_no_bias_and_a_bounded_step(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(
        int(size) for size in rng.permutation([rng.integers(9, 70), rng.integers(130, 300)])
    )
    momentum, b1 = [("int4", 0.8), ("int8", 0.99), ("int4", 0.95), ("bfloat16", 0.9)][seed]
    grads, signal = lookups(shape, rng, share=rng.choice([0.05, 0.3, 1.0]))
    grads[100] *= 1e3
    grads[60, 0, 0] = np.inf
    grads = jnp.asarray(grads, rng.choice(["float16", "bfloat16", "float32"]))
    found, expected = (steps_of(each, grads, b1=b1) for each in (momentum, "float32"))
    assert np.sum(found * signal) == pytest.approx(np.sum(expected * signal), rel=0.05)
    assert max(map(rms, found)) < 1.1


@pytest.mark.parametrize("momentum", ["rank8", "int4"])
def test_a_gradient_far_larger_than_the_rest_takes_an_ordinary_step(momentum):
    grads = np.random.default_rng(0).normal(size=(3, 20, 128, 128)).astype(np.float32)
    grads[:, -1] *= np.float32([1e2, 1e4, 1e6])[:, None, None]
    for spiked in steps_of(momentum, grads.swapaxes(0, 1), stacked=True)[-1]:
        assert rms(spiked) < 1.1


@pytest.mark.parametrize("weight_decay", [1e-4, 1e-2])
def test_all_of_the_weight_decay_reaches_bfloat16_weights(weight_decay):
    weights = jnp.full((512, 512), 0.03, jnp.bfloat16)

    @jax.jit
    def total(decay):
        tx = dosa.dosa(2.0**-10, weight_decay=decay)

        def step(state, key):
            noise = jax.random.normal(key, weights.shape, jnp.bfloat16)
            update, state = tx.update(noise, state, weights)
            return state, update

        return jax.lax.scan(step, tx.init(weights), jax.random.split(jax.random.key(0), 60))[1]

    arrived = np.mean(np.float64(total(weight_decay)) - np.float64(total(0.0)))
    assert arrived == pytest.approx(-(2.0**-10) * weight_decay * 0.03, rel=0.05)


def test_equal_tensors_do_not_share_their_noise():
    # They drift so slowly that every rounding is at random.
    phases = np.random.default_rng(0).uniform(0, 2 * np.pi, (64, 64))
    grads = np.float32(np.sin(phases + 0.02 * np.arange(600)[:, None, None]))
    tx = dosa.scale_by_dosa(0.9, momentum="int4", promotion=False)
    errors = np.array(scanned(tx, [grads, grads])) - steps_of("float32", grads)
    # They round the same values at first, which alone would correlate errors with shared noise.
    assert abs(np.corrcoef(errors[:, 10:].reshape(2, -1))[0, 1]) < 0.1


@pytest.mark.parametrize("momentum", ["int2", "int4", "int6", "int8", "rank2", "float32"])
def test_an_outlier_is_saturated_and_not_dropped(momentum):
    grads = np.random.default_rng(0).normal(size=(41, 64, 64)).astype(np.float32)
    grads[30, 3, 5] = 1e9
    moved = steps_of(momentum, grads)[30:, 3, 5].sum()
    # Alone in its row and its column, it has a direction of 1 / sqrt(30**-0.8), less the clip.
    assert moved > 1.5


@pytest.mark.parametrize("momentum", ["int4", "rank2"])
def test_gradients_that_are_all_outliers_still_move_the_weights(momentum):
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), (64, 64))
    grads = np.float32([1e-7] * 20 + [-1.0] * 5)[:, None, None] * signs
    found, expected = (steps_of(each, grads)[20:] * signs for each in (momentum, "float32"))
    assert found.mean() < expected.mean() + 0.05 < 0.5
