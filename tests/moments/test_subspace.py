"""Momentum in a few directions, against NumPy."""

import chex
import jax
import numpy as np
import pytest

import dosa_optax as dosa
from tests import reference
from tests.support import gradient_stream, held, rms, run, stages_of

pytestmark = pytest.mark.usefixtures("strict_ranks")
SHAPE = (72, 48)


def in_rank(rank, **options):
    return dosa.scale_by_dosa(None, momentum=f"rank{rank}", promotion=False, **options)


RANK_2 = in_rank(2)
UPDATE = jax.jit(RANK_2.update)


def oscillating(steps, amplitude=2.0):
    """Noise, and a pattern of rank one whose sign flips every step."""
    rng = np.random.default_rng(0)
    pattern = np.outer(*(rng.choice([-1, 1], size) for size in SHAPE))
    flips = (-1) ** np.arange(steps)[:, None, None]
    return list(np.float32(amplitude * flips * pattern + rng.normal(size=(steps, *SHAPE)))), pattern


def stored(state):
    """The rows' basis and the momentum in the columns', then the other way round."""
    last = stages_of(state).blend
    sides = last.mu[0].reshape(SHAPE[0], -1), last.factor[0].reshape(SHAPE[1], -1)
    return [np.split(np.float64(side), 2, axis=1) for side in sides]


def expected_step(state, direction, nesterov=False):
    (u, mv), (v, mu) = stored(state)
    on_rows, on_columns = u @ u.T, v @ v.T
    momentum = u @ mu.T + mv @ v.T - (on_rows @ mv @ v.T + u @ mu.T @ on_columns) / 2
    inside = on_rows @ direction + direction @ on_columns - on_rows @ direction @ on_columns
    count = int(dosa.metrics(state)["step"])
    decay = min(0.9, count / (count + 10))
    return direction + decay ** (1 + nesterov) * (momentum - inside)


def test_momentum_is_carried_into_the_turned_bases():
    grads = gradient_stream(SHAPE, 2)
    before, after = (stored(run(RANK_2, grads[:n], wrap=lambda _: UPDATE)[1]) for n in (1, 2))
    direction = reference.clip(list(reference.updates(grads, forget_early=True))[-1], 1.0)
    for side, oriented in enumerate((direction, direction.T)):
        basis, turned = before[1 - side][0], after[1 - side][0]
        averaged = (before[side][1] + 10 * oriented @ basis) / 11
        expected = averaged @ basis.T @ turned
        # Storing in bfloat16 rounds by 2**-9, and the change of basis is far larger.
        assert rms(after[side][1] - expected) < 2**-8 * rms(expected) < rms(averaged - expected)


@pytest.mark.parametrize("nesterov", [False, True])
def test_a_step_averages_inside_the_bases_and_is_plain_outside(nesterov):
    grads, tx = oscillating(30)[0], in_rank(2, nesterov=nesterov)
    update = jax.jit(tx.update) if nesterov else UPDATE
    _, state = run(tx, grads[:-1], wrap=lambda _: update)
    *_, direction = reference.updates(grads, forget_early=True)
    expected = expected_step(state, reference.clip(direction, 1.0), nesterov)
    np.testing.assert_allclose(update(grads[-1], state, grads[0])[0], expected, atol=1e-4)
    basis = stored(state)[0][0]
    np.testing.assert_allclose(basis.T @ basis, np.eye(2), atol=0.01)


def test_the_bases_find_an_oscillation_and_momentum_cancels_it():
    grads, pattern = oscillating(150)
    last = np.asarray(run(RANK_2, grads, wrap=lambda _: UPDATE)[0][-1])
    along = np.mean(last * pattern)
    # The direction is the gradient over sqrt(5). Momentum leaves (1 - b1) / (1 + b1) of a flip.
    assert abs(along) == pytest.approx(2 / 5**0.5 * 0.1 / 1.9, rel=0.25)
    assert rms(last - along * pattern) == pytest.approx(1 / 5**0.5, rel=0.1)


def test_a_matrix_and_its_transpose_train_alike():
    grads = oscillating(20)[0]
    straight, turned = run(RANK_2, grads, wrap=lambda _: UPDATE), run(RANK_2, [g.T for g in grads])
    assert rms(straight[0][-1] - turned[0][-1].T) < 0.01 * rms(straight[0][-1])


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e10])
def test_one_bad_element_leaves_the_other_weights_alone(bad):
    grads = oscillating(80, amplitude=0.0)[0]
    spoilt = [grad.copy() for grad in grads]
    spoilt[40][3, 5] = bad
    clean, found = (np.array(run(RANK_2, g, wrap=lambda _: UPDATE)[0]) for g in (grads, spoilt))
    assert np.isfinite(found).all()
    assert max(map(rms, found)) < 1.1
    assert rms(found[-1]) == pytest.approx(rms(clean[-1]), rel=0.1)


def test_stacks_attention_kernels_and_float16_step_as_matrices_do():
    layers = [oscillating(12, amplitude)[0] for amplitude in (2.0, 0.5)]
    stacks = [np.stack(pair).reshape(2, 72, 4, 12) for pair in zip(*layers, strict=True)]
    tx = dosa.scale_by_dosa("90%", momentum="rank2", stacked="stack", promotion=False)
    grads = [{"stack": s, "half": np.float16(g)} for s, g in zip(stacks, layers[0], strict=True)]
    last = run(tx, grads)[0][-1]
    expected = [run(RANK_2, each, wrap=lambda _: UPDATE)[0][-1] for each in layers]
    assert rms(last["stack"].reshape(2, *SHAPE) - np.array(expected)) < 0.01
    assert rms(last["half"] - expected[0]) < 0.01


def test_tiles_with_an_exact_v_enter_the_subspace_with_their_own_direction():
    grads = gradient_stream(SHAPE, 12)
    promotion = dosa.Promotion(score=lambda name, tier: 1.0, tiers=("v",))
    tx = dosa.scale_by_dosa("90%", momentum="rank2", promotion=promotion)
    update = jax.jit(tx.update)
    _, state = run(tx, grads[:-1], wrap=lambda _: update)
    assert held(state, "v") == {"(root)": 1.0}
    *_, direction = reference.updates(grads, v_from=1, forget_early=True)
    expected = expected_step(state, reference.clip(direction, 1.0))
    np.testing.assert_allclose(update(grads[-1], state, grads[0])[0], expected, atol=1e-3)


def test_convert_keeps_a_momentum_of_low_rank():
    _, pattern = oscillating(1)
    grads, dense = [np.float32(pattern)] * 20, dosa.scale_by_dosa("100%")
    state = dosa.convert(run(dense, grads)[1], RANK_2, grads[0])
    back = dosa.convert(state, dense, grads[0])
    chex.assert_trees_all_close(stages_of(back).blend.mu[0], (1 - 0.9**20) * grads[0], atol=0.02)


def test_the_budget_sets_the_rank():
    # A rank costs 4 (512 + 512) bytes, or 0.195%, and the floor as much again.
    shape, budgets = np.ones((512, 512)), (0.004, 0.005, 0.013)
    names = [dosa.plan(shape, budget, promotion=True).momentum for budget in budgets]
    assert names == [None, "rank1", "rank4"]


def test_a_thin_matrix_takes_eight_bits_if_that_is_smaller():
    plan = dosa.plan({"thin": np.ones((4096, 8)), "wide": np.ones((512, 512))}, momentum="rank8")
    assert plan.momentum_bytes == 4096 * 8 + 2 * 8 + 4 * 8 * (512 + 512)
