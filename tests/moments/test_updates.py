"""The updates themselves, against NumPy and against Optax."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from tests import reference
from tests.support import gradient_stream, held, run

pytestmark = pytest.mark.usefixtures("strict_ranks")


def close(actual, expected, tolerance=2e-4):
    np.testing.assert_allclose(np.array(actual), np.array(list(expected)), tolerance, tolerance)


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_a_promoted_page_follows_numpy(self):
        grads = gradient_stream((48, 64), 12)
        promotion = dosa.Promotion(interval=4, tiers=("v",), candidates="tensors")
        tx = dosa.scale_by_dosa(
            "90%", momentum=None, promotion=promotion, b2=0.8, clipping_threshold=0.9
        )
        updates, state = run(tx, grads, wrap=self.variant)
        assert held(state, "v") == {"(root)": 1.0}
        expected = reference.updates(grads, v_from=4, b2=0.8)
        close(updates, (reference.clip(update, 0.9) for update in expected))

    @chex.variants(with_jit=True, without_jit=True)
    def test_the_floor_is_adafactor(self):
        grads = gradient_stream((40, 56), 6)
        updates, _ = run(dosa.scale_by_dosa(0.0), grads, wrap=self.variant)
        close(updates, (reference.clip(update, 1.0) for update in reference.updates(grads)))


@pytest.mark.parametrize("pinned", ["float32", "bfloat16", "int8"])
def test_pinned_moments_are_dense_and_follow_numpy(pinned):
    grads = gradient_stream((64, 64), 40)
    pins = dosa.Pins(v=pinned != "float32", **{pinned: True})
    updates, state = run(
        dosa.scale_by_dosa(None, momentum=None, pins=pins, clipping_threshold=None), grads
    )
    v = reference.debiased_averages((g**2 for g in grads), 0.999)
    directions = (
        (g / np.sqrt(v) for g, v in zip(grads, v, strict=True))
        if pins.v
        else reference.updates(grads)
    )
    tolerance = {"float32": 2e-4, "bfloat16": 2e-2, "int8": 0.1}[pinned]
    close(updates, reference.averaged(directions), tolerance)
    assert dosa.metrics(state)["pages"] == 0


def test_int8_momentum_decays_where_the_gradient_stops():
    first = np.ones((64, 64), np.float32)
    later = first * (np.arange(64) < 32)[None].astype(np.float32)
    tx = dosa.scale_by_dosa("50%", clipping_threshold=None, momentum="int8", promotion=False)
    updates, _ = run(tx, [first] * 30 + [later] * 100)
    assert abs(np.mean(updates[-1][:, 32:])) < 1e-3


@pytest.mark.parametrize(
    ("shape", "matrix", "stacked"),
    [
        ((3, 3, 16, 40), (144, 40), False),
        ((48, 4, 12), (48, 48), False),
        ((4, 12, 48), (4, 12, 48), False),
        ((700, 2), (700, 2), False),
        ((3, 40, 48), (3, 40, 48), True),
        ((3, 40, 48), (3, 40, 48), False),
    ],
)
def test_any_rank_is_factored(shape, matrix, stacked):
    grads = gradient_stream(shape, 3)
    updates, _ = run(dosa.scale_by_dosa(0.0, stacked=stacked), grads)
    expected = reference.updates([g.reshape(matrix) for g in grads])
    close(updates, (reference.clip(update, 1.0).reshape(shape) for update in expected))


def test_a_matrix_and_its_transpose_get_transposed_updates():
    grads = [{"a": g, "b": g.T} for g in gradient_stream((40, 72), 4)]
    updates, _ = run(dosa.scale_by_dosa(0.0), grads)
    close(updates[-1]["a"], updates[-1]["b"].T, 1e-5)


def test_both_epsilons_sit_where_adamw_has_them():
    grads = gradient_stream((40, 40), 3)
    tx = dosa.scale_by_dosa(0.0, eps=0.3, eps_root=0.5, clipping_threshold=None)
    estimates = reference.factored_estimates(grads)
    expected = (g / (np.sqrt(v + 0.5) + 0.3) for g, v in zip(grads, estimates, strict=True))
    close(run(tx, grads)[0], expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"nesterov": True, "b1": 0.8, "eps_root": 1e-3, "weight_decay": 0.1}],
    ids=["defaults", "nesterov"],
)
@pytest.mark.parametrize("clipping", [{}, {"clipping_threshold": None}], ids=["auto", "none"])
def test_the_full_budget_is_adamw(options, clipping):
    grads = gradient_stream({"w": (40, 48), "b": (48,), "s": ()}, 300)
    ours, _ = run(dosa.dosa(1.0, budget="100%", **options, **clipping), grads)
    theirs, _ = run(optax.adamw(1.0, **options), grads)
    chex.assert_trees_all_close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("anchor", "error"), [("8bit", 0.06), ("rank3", 0.02)])
def test_other_anchors_track_a_v_that_does_not_factor(anchor, error):
    rng = np.random.default_rng(0)
    v = rng.gamma(0.5, size=(48, 3)) @ rng.gamma(0.5, size=(3, 64)) * 1e-6
    grads = [(np.sqrt(v) * rng.choice([-1, 1], v.shape)).astype(np.float32) for _ in range(60)]

    def typical_error(anchor):
        tx = dosa.scale_by_dosa(0.0, anchor=anchor, clipping_threshold=None)
        return np.mean(np.abs(np.abs(run(tx, grads)[0][-1]) - 1))

    assert typical_error(anchor) < error < 0.2 < typical_error("factored")


def test_the_8_bit_anchor_moves_by_less_than_a_step():
    grads = [np.ones((64, 64), np.float32)] * 200 + [np.full((64, 64), 1.5, np.float32)] * 200
    updates, _ = run(dosa.scale_by_dosa(0.0, anchor="8bit", clipping_threshold=None), grads)
    *_, v = reference.debiased_averages((g**2 for g in grads), 0.999)
    assert np.mean((1.5 / np.asarray(updates[-1])) ** 2) == pytest.approx(v.mean(), rel=0.02)


@pytest.mark.parametrize("as_function", [False, True])
def test_weight_decay_is_masked_and_scaled_in_every_tier(as_function):
    names = ("exact", "floor", "v", "int8", "spared")
    params = {name: jnp.ones((48, 48)) for name in names}
    zeros = jax.tree.map(jnp.zeros_like, params)
    mask = {name: name != "spared" for name in names}
    pins = dosa.Pins(**{pin: {name: name == pin for name in names} for pin in names[:4]})
    schedule = lambda count: 0.5 * count  # noqa: E731
    chosen = (lambda _: mask) if as_function else mask
    tx = dosa.dosa(schedule, weight_decay=0.1, mask=chosen, budget="70%", pins=pins)
    (at_zero, at_half), _ = run(tx, [zeros] * 2, params)
    for name in names:
        np.testing.assert_array_equal(at_zero[name], 0)
        np.testing.assert_allclose(at_half[name], -0.05 * mask[name], rtol=1e-6)
