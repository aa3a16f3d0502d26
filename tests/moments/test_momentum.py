"""Momentum's formats, against NumPy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from dosa_optax._core.packing import Packing
from dosa_optax._saved import record
from tests import reference
from tests.support import abstract, gradient_stream, rms, run, scanned, stages_of

pytestmark = pytest.mark.usefixtures("strict_ranks")

SPACINGS = [("int4", 0.35), ("int6", 1 / 8), ("int8", 1 / 16)]


def expected_steps(grads, nesterov=False):
    directions = (reference.clip(d, 1.0) for d in reference.updates(grads, forget_early=True))
    return np.array(list(reference.averaged(directions, nesterov=nesterov)))


def with_momentum(name, **options):
    return dosa.scale_by_dosa(None, momentum=name, promotion=False, **options)


@pytest.mark.parametrize("nesterov", [False, True])
def test_float_momentum_follows_numpy(nesterov):
    grads = gradient_stream((72, 64), 30)
    updates, _ = run(with_momentum("float32", nesterov=nesterov), grads)
    np.testing.assert_allclose(updates, expected_steps(grads, nesterov), atol=2e-5)


@pytest.mark.parametrize(("name", "spacing"), SPACINGS)
@pytest.mark.parametrize("shape", [(128, 64), (67, 131)])
def test_integer_momentum_adds_the_noise_of_its_rounding_and_no_bias(name, spacing, shape):
    rng = np.random.default_rng(0)
    signal = 0.2 * rng.choice([-1, 1], shape)
    grads = list(np.float32(signal + rng.normal(size=(200, *shape))))
    updates, expected = np.array(run(with_momentum(name), grads)[0][100:]), expected_steps(grads)
    error = updates - expected[100:]
    # A rounding has a variance of 1/12 of a level squared, or of 1/6 if the change is below a half.
    level = spacing * rms(updates)
    at_random = np.mean(np.abs(np.diff(expected[100:], axis=0)) < level / 2)
    noise = level * np.sqrt((1 + at_random) / 12 / (1 - 0.9**2))
    assert rms(error) == pytest.approx(noise, rel=0.15)
    assert np.mean(updates * signal) / np.mean(expected[100:] * signal) == pytest.approx(
        1, abs=0.03
    )


@pytest.mark.parametrize(("name", "spacing"), SPACINGS)
def test_a_gradient_without_noise_does_not_stall_between_levels(name, spacing):
    # Rounded to nearest, it would lag by up to five levels.
    phases = np.random.default_rng(0).uniform(0, 2 * np.pi, (64, 64))
    grads = list(np.float32(np.sin(phases + 0.01 * np.arange(300)[:, None, None])))
    found, expected = np.array(run(with_momentum(name), grads)[0]), expected_steps(grads)
    assert rms((found - expected)[100:].mean(0)) < spacing / 2 * rms(expected)


def test_two_bits_follow_the_sum_of_the_steps():
    rng = np.random.default_rng(0)
    signal = 0.2 * rng.choice([-1, 1], (64, 64))
    grads = list(np.float32(signal + rng.normal(size=(300, 64, 64))))
    moved, expected = np.sum(run(with_momentum("int2"), grads)[0], 0), expected_steps(grads).sum(0)
    assert np.corrcoef(moved.ravel(), expected.ravel())[0, 1] > 0.95
    # The outer levels are at 1.5 times the RMS, and what saturates there is lost.
    assert 0.8 < np.mean(moved * signal) / np.mean(expected * signal) < 1


@pytest.mark.parametrize("shape", [(2047, 64), (2048, 64), (64, 2048), (4100, 63), (16385, 64)])
def test_every_line_of_a_long_matrix_counts_in_both_factors(shape):
    rng = np.random.default_rng(0)
    scale = np.exp(rng.normal(size=(shape[0], 1)) + rng.normal(size=(1, shape[1])))
    grads = list(np.float32(scale * rng.normal(size=(4, *shape))))
    updates, _ = run(with_momentum("float32"), grads)
    np.testing.assert_allclose(updates, expected_steps(grads), atol=2e-5)


def test_bfloat16_momentum_decays_at_a_b1_that_is_lost_in_its_last_bit():
    grads = np.ones((11000, 33, 32), np.float32)
    grads[10000:, :, 16:] = 0
    last = scanned(with_momentum("bfloat16", b1=0.999, clipping_threshold=None), grads)[[9999, -1]]
    assert last[1, :, 16:].mean() / last[0, :, 16:].mean() == pytest.approx(0.999**1000, rel=0.02)


@pytest.mark.parametrize(
    ("budget", "name"),
    [("3%", "rank8"), ("5%", "int2"), ("10%", "int4"), ("20%", "int8"), ("40%", "bfloat16")],
)
def test_auto_takes_the_widest_format_that_leaves_a_pool(budget, name):
    plan = dosa.plan(abstract((2048, 2048)), budget, promotion=True)
    assert plan.momentum == name
    assert plan.pool_bytes > 0.15 * plan.budget_bytes


@pytest.mark.parametrize("bits", [2, 4, 6, 8])
@pytest.mark.parametrize("axis", [0, 1])
def test_packed_words_hold_neighbours_from_the_lowest_bits_up(bits, axis):
    levels = np.random.default_rng(0).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (19, 32))
    packing = Packing(levels.shape, axis, bits)
    words = packing.pack(jnp.asarray(levels))
    np.testing.assert_array_equal(packing.unpack(words), levels)
    first = np.moveaxis(levels, axis, 0)[: packing.fields, 0] % 2**bits
    word = sum(int(level) << bits * place for place, level in enumerate(first))
    assert int(words[0, 0]) % 2 ** (bits * packing.fields) == word


@pytest.mark.parametrize("length", [7, 64, 65, 127, 128, 200])
def test_six_bits_start_a_word_every_64_levels(length):
    levels = np.random.default_rng(0).integers(-32, 32, (length, 3))
    packing = Packing(levels.shape, 0, 6)
    words = packing.pack(jnp.asarray(levels))
    expected = [
        sum(level % 64 << 6 * place for place, level in enumerate(block[start : start + 5]))
        for block in np.split(levels, range(64, length, 64))
        for start in range(0, len(block), 5)
    ]
    np.testing.assert_array_equal(words, expected)
    np.testing.assert_array_equal(packing.unpack(words), levels)
    np.testing.assert_array_equal(record.levels(np.asarray(words), 6, levels.shape), levels)


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
def test_six_bits_are_sharded_as_their_parameter_without_being_told():
    mesh = jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,))
    grads = np.random.default_rng(0).normal(size=(3, 1024, 128)).astype(np.float32)
    sharded = [jax.device_put(each, jax.NamedSharding(mesh, jax.P("x"))) for each in grads]
    updates, state = run(with_momentum("int6"), sharded, sharded[0])
    assert state[3].mu.addressable_shards[0].data.shape == (2 * 13, 128)
    assert rms(updates[-1] - expected_steps(list(grads))[-1]) < 1 / 8 * rms(updates[-1])


def test_mu_dtype_is_adamws():
    grads = gradient_stream({"w": (40, 48), "b": (48,)}, 20)
    ours, state = run(dosa.scale_by_dosa("100%", mu_dtype=jnp.bfloat16), grads)
    theirs, adam = run(optax.scale_by_adam(mu_dtype=jnp.bfloat16), grads)
    anchor, *_, last = stages_of(state)
    chex.assert_trees_all_equal_dtypes([*last.mu, *anchor.nu], jax.tree.leaves((adam.mu, adam.nu)))
    chex.assert_trees_all_close(ours, theirs, atol=0.02)


@pytest.mark.parametrize("options", [{}, {"alpha": "lcb", "anchor": "8bit"}, {"anchor": "rank2"}])
def test_zeros_are_a_fresh_start_and_bfloat16_only_loses_precision(options):
    grads = gradient_stream({"w": (64, 96), "b": (96,)}, 8)
    tx = dosa.scale_by_dosa("50%", promotion=dosa.Promotion(interval=2), **options)
    # Otherwise a GPU adds into a sketch in no fixed order.
    update = jax.jit(tx.update, compiler_options={"xla_gpu_deterministic_ops": True})
    expected, state = run(tx, grads, wrap=lambda _: update)
    assert all(leaf.dtype != bool and leaf.size for leaf in jax.tree.leaves(state))
    zeros = jax.tree.map(jnp.zeros_like, state)
    chex.assert_trees_all_equal(run(tx, grads, None, zeros, lambda _: update), (expected, state))

    halved = jax.tree.map(lambda x: x.astype("bfloat16") if x.dtype == "float32" else x, state)
    (step, _), (rough, after) = (update(grads[0], each, grads[0]) for each in (state, halved))
    chex.assert_trees_all_equal_dtypes(after, halved)
    assert rms(rough["w"] - step["w"]) < 0.05 * rms(step["w"])
