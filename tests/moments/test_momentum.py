"""Dense momentum and the pool's formats, against NumPy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from dosa_optax._paper import sketch
from dosa_optax._pool import tiers
from dosa_optax._step.packing import Packing
from tests import reference
from tests.support import abstract, gradient_stream, rms, run

pytestmark = pytest.mark.usefixtures("strict_ranks")
NO_POOL = dosa.Promotion(max_total=0)


def expected_steps(grads, nesterov=False):
    directions = (reference.clip(d, 1.0) for d in reference.updates(grads, forget_early=True))
    return np.array(list(reference.averaged(directions, nesterov=nesterov)))


def with_momentum(name, **options):
    return dosa.scale_by_dosa("90%", momentum=name, promotion=NO_POOL, **options)


@pytest.mark.parametrize("nesterov", [False, True])
def test_float_momentum_follows_numpy(nesterov):
    grads = gradient_stream((72, 64), 30)
    updates, _ = run(with_momentum("float32", nesterov=nesterov), grads)
    np.testing.assert_allclose(updates, expected_steps(grads, nesterov), atol=2e-5)


@pytest.mark.parametrize(("name", "spacing"), [("int4", 0.35), ("int8", 1 / 16)])
@pytest.mark.parametrize("shape", [(128, 64), (67, 131)])
def test_integer_momentum_adds_the_noise_of_its_rounding_and_no_bias(name, spacing, shape):
    rng = np.random.default_rng(0)
    signal = 0.2 * rng.choice([-1, 1], shape)
    grads = list(np.float32(signal + rng.normal(size=(200, *shape))))
    updates, expected = np.array(run(with_momentum(name), grads)[0][100:]), expected_steps(grads)
    error = updates - expected[100:]
    # Each rounding has a variance of spacing**2 / 6, and fades by 0.9 a step.
    noise = spacing * rms(updates) / np.sqrt(6 * (1 - 0.9**2))
    assert rms(error) == pytest.approx(noise, rel=0.15)
    assert np.mean(updates * signal) / np.mean(expected[100:] * signal) == pytest.approx(
        1, abs=0.03
    )


def test_two_bits_follow_the_sum_of_the_steps():
    rng = np.random.default_rng(0)
    signal = 0.2 * rng.choice([-1, 1], (64, 64))
    grads = list(np.float32(signal + rng.normal(size=(300, 64, 64))))
    moved, expected = np.sum(run(with_momentum("int2"), grads)[0], 0), expected_steps(grads).sum(0)
    assert np.corrcoef(moved.ravel(), expected.ravel())[0, 1] > 0.95
    # The outer levels are at 1.5 times the RMS, and what saturates there is lost.
    assert 0.8 < np.mean(moved * signal) / np.mean(expected * signal) < 1


def test_a_long_matrix_samples_its_shorter_factor_closely():
    rng = np.random.default_rng(0)
    scale = np.exp(rng.normal(size=(2048, 1)) / 2 + rng.normal(size=(1, 64)))
    grads = list(np.float32(scale * rng.normal(size=(200, 2048, 64))))
    updates, expected = run(with_momentum("float32"), grads)[0], expected_steps(grads)
    assert 0 < rms(updates[-1] - expected[-1]) < 0.05 * rms(expected[-1])
    # Until the allowance for unseen lines has faded, quiet columns err on the short side.
    assert np.all(np.std(updates[20], axis=0) < 1.1 * np.std(expected[20], axis=0))


@pytest.mark.parametrize(
    ("budget", "name"),
    [("3%", "rank8"), ("5%", "int2"), ("10%", "int4"), ("20%", "int8"), ("40%", "bfloat16")],
)
def test_auto_takes_the_widest_format_that_leaves_a_pool(budget, name):
    plan = dosa.plan(abstract((2048, 2048)), budget)
    assert plan.momentum == name
    assert plan.pool_bytes > 0.15 * plan.budget_bytes


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("axis", [0, 1])
def test_packed_words_hold_neighbours_from_the_lowest_bits_up(bits, axis):
    levels = np.random.default_rng(0).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (19, 32))
    packing = Packing(levels.shape, axis, bits)
    words = packing.pack(jnp.asarray(levels))
    np.testing.assert_array_equal(packing.unpack(words), levels)
    first = np.moveaxis(levels, axis, 0)[: packing.fields, 0] % 2**bits
    word = sum(int(level) << bits * place for place, level in enumerate(first))
    assert int(words[0, 0]) % 2 ** (bits * packing.fields) == word


@pytest.mark.parametrize(("nbytes", "spacing"), [(1, 4 / 127), (2, 2.0**-7), (4, 0.0)])
@pytest.mark.parametrize("value", [1.2345678, -1.987654])
def test_the_pools_formats_round_to_a_neighbour_without_bias(nbytes, spacing, value):
    noise, peak = jnp.linspace(0, 1, 4096, endpoint=False), jnp.float32(4)
    words = tiers.encode(jnp.full(4096, value), nbytes, peak, noise)
    found = np.float64(tiers.decode(tiers.to_planes(words, nbytes, jnp.uint8), nbytes, peak))
    assert np.ptp(found) == pytest.approx(spacing, rel=1e-5)
    assert abs(found.mean() - np.float32(value)) <= spacing / 2000


@pytest.mark.parametrize("rows", [40, 37, 200])
def test_a_fold_of_whole_rows_is_the_flat_one(rows):
    x, matrix = gradient_stream((rows, 6), 1)[0], reference.sketch_matrix(rows * 6, 30, 9, "fold")
    folded = sketch.fold(jnp.asarray(x), 5, 9, lambda part: part)
    np.testing.assert_allclose(folded.ravel(), matrix @ x.ravel(), atol=1e-4)
    decoded = (matrix.T @ np.ravel(folded)).reshape(x.shape)
    np.testing.assert_allclose(sketch.unfold(folded, rows - 10, 9, 10), decoded[10:], atol=1e-6)


def test_mu_dtype_is_adamws():
    grads = gradient_stream({"w": (40, 48), "b": (48,)}, 20)
    ours, state = run(dosa.scale_by_dosa("100%", mu_dtype=jnp.bfloat16), grads)
    theirs, adam = run(optax.scale_by_adam(mu_dtype=jnp.bfloat16), grads)
    chex.assert_trees_all_equal_dtypes((state[3].mu, state[0].nu), (adam.mu, adam.nu))
    chex.assert_trees_all_close(ours, theirs, atol=0.02)


@pytest.mark.parametrize("options", [{}, {"alpha": "lcb", "anchor": "8bit"}, {"anchor": "rank2"}])
def test_zeros_are_a_fresh_start_and_bfloat16_only_loses_precision(options):
    grads = gradient_stream({"w": (64, 96), "b": (96,)}, 8)
    tx = dosa.scale_by_dosa("50%", promotion=dosa.Promotion(interval=2), **options)
    update = jax.jit(tx.update)
    expected, state = run(tx, grads, wrap=lambda _: update)
    assert all(leaf.dtype != bool and leaf.size for leaf in jax.tree.leaves(state))
    zeros = jax.tree.map(jnp.zeros_like, state)
    chex.assert_trees_all_equal(run(tx, grads, None, zeros, lambda _: update), (expected, state))

    halved = jax.tree.map(lambda x: x.astype("bfloat16") if x.dtype == "float32" else x, state)
    (step, _), (rough, after) = (update(grads[0], each, grads[0]) for each in (state, halved))
    chex.assert_trees_all_equal_dtypes(after, halved)
    assert rms(rough["w"] - step["w"]) < 0.05 * rms(step["w"])
