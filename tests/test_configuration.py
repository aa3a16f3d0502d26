"""Options as configuration files give them, and what is said about doubtful ones."""

import chex
import jax
import numpy as np
import pytest

import dosa_optax as dosa
from tests.support import abstract, gradient_stream, run

PARAMS = abstract({"embed": (4096, 64), "layers": {"up": (4, 64, 128), "down": (4, 128, 64)}})


def state_for(**options):
    return jax.eval_shape(dosa.dosa(1e-3, budget="50%", **options).init, PARAMS)


def test_mappings_and_patterns_give_the_state_that_objects_and_masks_do():
    plain = state_for(
        alpha=0.5,
        stacked="layers/*",
        pins={"floor": ["embed", "*/up"]},
        promotion={"tiers": ["v"], "seed": np.int64(3)},
        sketch={"seed": np.uint32(2)},
    )
    usual = state_for(
        alpha=0.5,
        stacked={"embed": False, "layers": True},
        pins=dosa.Pins(floor={"embed": True, "layers": {"up": True, "down": False}}),
        promotion=dosa.Promotion(tiers=("v",), seed=3),
        sketch=dosa.Sketch(seed=2),
    )
    assert jax.tree.structure(plain) == jax.tree.structure(usual)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"promotion": {"intervall": 20}}, "`promotion` has no option 'intervall'"),
        ({"stacked": ["layers/*", "block*"]}, r"'block\*' of `stacked` matches no parameter"),
        ({"sharding": {"stripes": 10**9}}, "from 1 to 65536"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        state_for(**options)


def test_a_floor_far_above_the_budget_warns():
    with pytest.warns(UserWarning, match="far above `budget`.*'embed'.*`stacked`"):
        jax.eval_shape(dosa.dosa(1e-3, stacked=True).init, PARAMS)


def test_a_state_is_refused_by_an_optimizer_with_other_options():
    with pytest.raises(ValueError, match=r"another `budget`.*dosa\.convert"):
        jax.eval_shape(dosa.dosa(1e-3).update, PARAMS, state_for(), PARAMS)


def test_a_long_report_adds_up_layers():
    promotion = dosa.Promotion(score=lambda name, tier: 1.0, tiers=("v16",))
    tx = dosa.scale_by_dosa("90%", stacked=True, promotion=promotion)
    _, state = run(tx, gradient_stream({"w": (32, 64, 64)}, 1))
    assert "w[*]      exact v16  32 of 32    256.0 KiB" in dosa.report(state)
    assert "w[31]" in dosa.report(state, full=True)


def test_layers_along_another_axis_train_and_convert_as_those_along_the_first():
    grads = gradient_stream((3, 64, 48), 3)
    moved = [np.moveaxis(grad, 0, 1) for grad in grads]
    first, second = (
        dosa.scale_by_dosa(momentum="int4", budget="12%", promotion={"max_total": 0}, stacked=each)
        for each in (True, dosa.Stacked(True, axis=1))
    )
    (expected, _), (updates, state) = run(first, grads), run(second, moved)
    np.testing.assert_allclose(np.moveaxis(updates[-1], 1, 0), expected[-1], atol=1e-5)
    converted = dosa.convert(state, second, moved[0])
    chex.assert_trees_all_close(converted[0].nu, state[0].nu, rtol=1e-4)
