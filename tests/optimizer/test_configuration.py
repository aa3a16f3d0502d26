"""Options as configuration files give them, and what is said about doubtful ones."""

import chex
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import dosa_optax as dosa
from tests.support import abstract, gradient_stream, run, stages_of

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


def test_a_floor_far_above_the_budget_is_refused():
    with pytest.raises(ValueError, match=r"below this model's floor.*'embed'.*`stacked`"):
        jax.eval_shape(dosa.dosa(1e-3, budget="10%", stacked=True).init, PARAMS)


def test_a_state_is_refused_by_an_optimizer_with_other_options():
    with pytest.raises(ValueError, match=r"another `budget`.*dosa\.convert"):
        jax.eval_shape(dosa.dosa(1e-3).update, PARAMS, state_for(), PARAMS)


def test_a_long_report_adds_up_layers():
    promotion = dosa.Promotion(score=lambda name, tier: 1.0, tiers=("v16",))
    tx = dosa.scale_by_dosa("90%", momentum=None, stacked=True, promotion=promotion)
    _, state = run(tx, gradient_stream({"w": (32, 64, 64)}, 1))
    assert "w[*]      exact v16  32 of 32    256.0 KiB" in dosa.report(state)
    assert "w[31]" in dosa.report(state, full=True)


def test_layers_along_another_axis_train_and_convert_as_those_along_the_first():
    grads = gradient_stream((3, 64, 48), 3)
    moved = [np.moveaxis(grad, 0, 1) for grad in grads]
    first, second = (
        dosa.scale_by_dosa(momentum="int4", budget="12%", promotion=False, stacked=each)
        for each in (True, dosa.Stacked(True, axis=1))
    )
    (expected, _), (updates, state) = run(first, grads), run(second, moved)
    np.testing.assert_allclose(np.moveaxis(updates[-1], 1, 0), expected[-1], atol=1e-5)
    converted = dosa.convert(state, second, moved[0])
    chex.assert_trees_all_close(
        *(stages_of(each).anchor.nu for each in (converted, state)), rtol=1e-4
    )


def test_nnx_filters_and_patterns_serve_as_masks():
    params = nnx.state(nnx.LoRALinear(64, 64, lora_rank=32, rngs=nnx.Rngs(0)))
    for mask in (
        nnx.LoRAParam,
        nnx.PathContains("lora"),
        nnx.Not([nnx.PathContains("kernel"), nnx.PathContains("bias")]),
    ):
        rows = dosa.plan(params, "99%", pins={"v": mask}).rows
        assert [row.name for row in rows if "pinned" in row.storage] == [
            "lora/lora_a",
            "lora/lora_b",
        ]
    ones = {"bias": np.ones(2, "f4"), "kernel": np.ones(2, "f4")}
    tx = dosa.dosa(1.0, weight_decay=0.5, mask="*kernel")
    (updates,), _ = run(tx, [jax.tree.map(np.zeros_like, ones)], ones)
    assert (updates["bias"][0], updates["kernel"][0]) == (0, -0.5)


@pytest.mark.parametrize("name", ["mask", "stacked", "orthogonalize"])
def test_a_function_that_inject_hyperparams_takes_for_a_schedule_is_refused(name):
    options = {"learning_rate": 0.1, name: lambda tree: jax.tree.map(lambda x: x.ndim == 3, tree)}
    tx = optax.inject_hyperparams(dosa.dosa)(**options)
    with pytest.raises(TypeError, match=rf"static_args=\('{name}',\)"):
        jax.eval_shape(tx.init, PARAMS)
    state = jax.eval_shape(optax.inject_hyperparams(dosa.dosa, name)(**options).init, PARAMS)
    assert "learning_rate" in state.hyperparams


def test_a_mask_that_became_true_inside_a_factory_is_refused():
    def factory(learning_rate, orthogonalize):
        return dosa.dosa(learning_rate, budget="100%", orthogonalize=orthogonalize)

    def hidden(tree):
        return jax.tree.map_with_path(lambda path, _: "head" not in str(path), tree)

    grads = gradient_stream({"body": (16, 16), "head": (16, 16)}, 1)
    with pytest.raises(TypeError, match="`orthogonalize` is a bare True"):
        run(optax.inject_hyperparams(factory)(0.1, hidden), grads)
    found, _ = run(optax.inject_hyperparams(factory, "orthogonalize")(0.1, hidden), grads)
    chex.assert_trees_all_close(found, run(factory(0.1, hidden), grads)[0], atol=1e-6)


def test_both_of_adamws_sizes_are_shown_for_bfloat16():
    params = abstract((256, 256), "bfloat16")
    for text in dosa.plan(params, "100%"), dosa.report(dosa.dosa(0.1).init(params), params):
        assert "512.0 KiB" in str(text)
        assert "optax.adamw keeps 256.0 KiB" in str(text)
    assert "optax.adamw" not in str(dosa.plan(PARAMS))


def test_no_momentum_is_bought_at_a_b1_of_zero():
    plan = dosa.plan(PARAMS, b1=0.0, promotion=True)
    assert plan.momentum_bytes == 0 < plan.pool_bytes


@pytest.mark.parametrize(
    ("shapes", "stacked"),
    [([(4096, 8), (8, 4096)] * 8, None), ([(512, 64, 32)], True)],
    ids=["adapters", "small slices"],
)
def test_thin_tensors_pay_little_beyond_their_momentum(shapes, stacked):
    plan = dosa.plan(abstract(shapes), "20%", momentum="int8", stacked=stacked)
    assert plan.momentum_bytes < 1.04 * plan.adamw_bytes / 8
