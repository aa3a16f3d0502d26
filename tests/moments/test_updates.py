"""The updates themselves, against NumPy and against Optax."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from tests import reference
from tests.support import gradient_stream, held, rms, run

pytestmark = pytest.mark.usefixtures("strict_ranks")


def close(actual, expected, tolerance=2e-4):
    np.testing.assert_allclose(np.array(actual), np.array(list(expected)), tolerance, tolerance)


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_a_promoted_page_follows_numpy(self):
        grads = gradient_stream((48, 64), 12)
        promotion = dosa.Promotion(interval=4, tiers=("v",), candidates="tensors")
        tx = dosa.scale_by_dosa("90%", promotion=promotion, b2=0.8, clipping_threshold=0.9)
        updates, state = run(tx, grads, wrap=self.variant)
        assert held(state, "v") == {"(root)": 1.0}
        expected = reference.updates(grads, v_from=4, b2=0.8)
        close(updates, (reference.clip(update, 0.9) for update in expected))

    @chex.variants(with_jit=True, without_jit=True)
    def test_the_floor_is_adafactor(self):
        grads = gradient_stream((40, 56), 6)
        updates, _ = run(dosa.scale_by_dosa(0.0), grads, wrap=self.variant)
        close(updates, (reference.clip(update, 1.0) for update in reference.updates(grads)))


def promoted_at_once(*tiers):
    return dosa.Promotion(score=lambda name, tier: 1.0, tiers=tiers)


@pytest.mark.parametrize(
    ("tier", "with_v", "nesterov", "tolerance"),
    [("float32", False, True, 2e-4), ("bfloat16", True, False, 2e-2), ("int8", True, False, 0.1)],
)
def test_pooled_momentum_follows_numpy(tier, with_v, nesterov, tolerance):
    grads = gradient_stream((64, 64), 40)
    promotion = promoted_at_once(tier, *["v"] * with_v)
    tx = dosa.scale_by_dosa("99%", promotion=promotion, nesterov=nesterov, clipping_threshold=0.9)
    updates, _ = run(tx, grads)
    directions = (reference.clip(d, 0.9) for d in reference.updates(grads, 1 if with_v else None))
    expected = list(reference.averaged(directions, start=1, ramp=3, nesterov=nesterov))
    close(updates, expected, tolerance)
    assert abs(np.mean(np.array(updates) - expected)) < tolerance / 100


def test_a_16_bit_v_follows_numpy():
    grads = gradient_stream((64, 64), 200)
    tx = dosa.scale_by_dosa("50%", promotion=promoted_at_once("v16"), clipping_threshold=None)
    ratios = run(tx, grads)[0][-1] / list(reference.updates(grads, v_from=1))[-1]
    # Each of 200 roundings has a deviation of at most 2**-8 in v, and so of half that here.
    assert np.std(ratios) < 2**-9 * 200**0.5 / 2
    assert np.mean(ratios) == pytest.approx(1, abs=5e-4)


@pytest.mark.parametrize("pinned", ["float32", "bfloat16", "int8"])
def test_pinned_moments_are_dense_and_follow_numpy(pinned):
    grads = gradient_stream((64, 64), 40)
    pins = dosa.Pins(v=pinned != "float32", **{pinned: True})
    updates, state = run(dosa.scale_by_dosa("99%", pins=pins, clipping_threshold=None), grads)
    v = reference.debiased_averages((g**2 for g in grads), 0.999)
    directions = (
        (g / np.sqrt(v) for g, v in zip(grads, v, strict=True))
        if pins.v
        else reference.updates(grads)
    )
    tolerance = {"float32": 2e-4, "bfloat16": 2e-2, "int8": 0.1}[pinned]
    close(updates, reference.averaged(directions), tolerance)
    assert dosa.metrics(state)["pages"] == 0


@pytest.mark.parametrize(
    "options",
    [{"pins": dosa.Pins(int8=True)}, {"promotion": promoted_at_once("int8")}],
    ids=["dense", "pooled"],
)
def test_int8_momentum_decays_where_the_gradient_stops(options):
    first = np.ones((64, 64), np.float32)
    later = first * (np.arange(64) < 32)[None].astype(np.float32)
    tx = dosa.scale_by_dosa("50%", clipping_threshold=None, **options)
    updates, _ = run(tx, [first] * 30 + [later] * 100)
    assert abs(np.mean(updates[-1][:, 32:])) < 1e-3


@pytest.mark.parametrize(
    ("shape", "matrix", "stacked"),
    [
        ((3, 3, 16, 40), (144, 40), False),
        ((48, 4, 12), (48, 48), False),
        ((4, 12, 48), (48, 48), False),
        ((700, 2), (700, 2), False),
        ((3, 40, 48), (3, 40, 48), True),
        ((3, 40, 48), (120, 48), False),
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


@pytest.mark.parametrize("momentum", [None, "int4"])
def test_scale_by_dosa_is_the_chain_of_its_stages(momentum):
    grads = gradient_stream({"w": (64, 96), "b": (96,)}, 6)
    promotion = dosa.Promotion(interval=2, probes=16)
    whole = dosa.scale_by_dosa("60%", alpha=0.5, promotion=promotion, momentum=momentum)
    _, sketches, pool, _ = (stage.blueprint.nbytes for stage in whole.init(grads[0]))
    chained = optax.chain(
        dosa.factored_anchor(momentum=momentum),
        dosa.sketch_moments(f"{sketches}B", sketch=dosa.Sketch(moments="v")),
        dosa.lcb_select(f"{pool}B", promotion=promotion, momentum=momentum),
        dosa.anchored_blend(0.5, momentum=momentum),
    )
    (ours, state), (theirs, _) = run(whole, grads), run(chained, grads)
    assert dosa.metrics(state)["promotions"] > 0
    chex.assert_trees_all_equal(ours, theirs)


def test_the_stages_work_with_their_defaults():
    grads = gradient_stream({"w": (128, 128)}, 11)
    stages = dosa.factored_anchor, dosa.sketch_moments, dosa.lcb_select, dosa.anchored_blend
    updates, state = run(optax.chain(*(stage() for stage in stages)), grads)
    short, _ = run(optax.chain(dosa.factored_anchor(), dosa.anchored_blend()), grads)
    assert dosa.metrics(state)["promotions"] > 0
    chex.assert_trees_all_close(updates[:10], short[:10], rtol=1e-5)
    assert not np.allclose(updates[10]["w"], short[10]["w"])


@pytest.mark.parametrize("backend", ["fold", "scatter"])
def test_the_blend_follows_equation_8(backend):
    grads = gradient_stream((40, 64), 5)
    tx = optax.chain(
        dosa.factored_anchor(),
        dosa.sketch_moments("50%", widths=700, sketch=dosa.Sketch(backend=backend, seed=5)),
        dosa.anchored_blend(lambda count: 0.5 + count / 10, floor=0.2),
    )
    seed = 0
    for part in (5, 0):
        seed = reference.scramble((seed + 0x9E3779B9 + part) % 2**32)
    sketch = reference.sketch_matrix(40 * 64, 700, seed, backend)
    exact = reference.debiased_averages((g**2 for g in grads), 0.999)
    expected = []
    for count, (grad, v, anchor) in enumerate(
        zip(grads, exact, reference.factored_estimates(grads), strict=True)
    ):
        decoded = (sketch.T @ (sketch @ v.ravel())).reshape(v.shape)
        blended = np.maximum(anchor + (0.5 + count / 10) * (decoded - anchor), 0.2 * anchor)
        expected.append(reference.clip(grad / (np.sqrt(blended) + 1e-8), 1.0))
    close(run(tx, grads)[0], expected, 2e-3)


@pytest.mark.parametrize("shape", [(96, 64), (5, 2999)], ids=["whole rows", "long rows"])
def test_clipping_is_exact_with_part_of_a_tensor_promoted(shape):
    grads = gradient_stream({"w": shape, "b": (8,)}, 6)
    promotion = dosa.Promotion(interval=2, tiers=("v",))
    tx = dosa.scale_by_dosa("45%", promotion=promotion, clipping_threshold=0.1)
    updates, state = run(tx, grads)
    assert 0 < dosa.metrics(state)["v_share"] < 0.9
    assert rms(updates[-1]["w"]) == pytest.approx(0.1, rel=1e-4)
    assert rms(updates[-1]["b"]) == pytest.approx(0.1, rel=1e-4)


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


@pytest.mark.parametrize("tier", ["v", "int8"])
def test_a_late_promotion_does_not_jolt_the_update(tier):
    grads = gradient_stream((48, 64), 8) * 126
    tx = dosa.scale_by_dosa("90%", promotion=dosa.Promotion(interval=1000, tiers=(tier,)))
    updates, state = run(tx, grads)
    sizes = np.array([rms(update) for update in updates[991:]])
    assert held(state, tier)
    assert np.isfinite(sizes).all()
    steps = sizes[1:] / sizes[:-1]
    assert steps.max() < 1.15
    if tier == "v":
        # A new `v` tames loud coordinates at once and lifts quiet ones slowly. The rule dips so.
        exact = [rms(reference.clip(d, 1.0)) for d in reference.updates(grads, v_from=1000)]
        np.testing.assert_allclose(sizes, exact[991:], rtol=1e-3)
    else:
        assert steps.min() > np.exp(-0.3)
