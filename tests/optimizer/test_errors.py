"""Bad input is refused with its cause."""

import jax
import jax.numpy as jnp
import optax
import pytest

import dosa_optax as dosa
from dosa_optax import Pins, Promotion, Sharding, Sketch
from tests.support import abstract

PARAMS = abstract({"w": (128, 128), "b": (128,)})


def one_step(tx, params=PARAMS, grads=PARAMS):
    return jax.eval_shape(lambda p, g: tx.update(g, tx.init(p), p), params, grads)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"budget": bad}, "`budget` must be") for bad in (-0.1, 10, "101%", "ten", "5")],
        *[({"budget": bad}, "`budget` must be") for bad in (True, float("nan"), "5 parsecs")],
        ({"b1": 1.0}, r"`b1` must be in \[0, 1\)"),
        ({"b2": -0.5}, "`b2`"),
        ({"b2": "0.9"}, "`b2` must be a number"),
        ({"eps": -1.0}, "`eps`"),
        ({"eps_root": float("nan")}, "`eps_root`"),
        ({"mu_dtype": "int8"}, "`mu_dtype`"),
        ({"clipping_threshold": 0}, "`clipping_threshold`"),
        ({"anchor": "rank0"}, "`anchor`"),
        ({"alpha": 1.5}, "`alpha`"),
        ({"alpha": "best"}, "`alpha` must be one of"),
        ({"radius": "tight"}, "`radius`"),
        ({"alpha": 0.5, "widths": "wide"}, "`widths` must be one of"),
        ({"alpha": 0.5, "widths": 0}, "`widths` must be from 1"),
        ({"alpha": 0.5, "widths": 0.5}, "`widths` must be an integer"),
        ({"alpha": 0.5, "widths": 10_000, "budget": "10%"}, "`widths` need"),
        ({"alpha": 0.5, "widths": 8, "budget": 0.0}, "leaves 0B for sketches"),
        ({"alpha": 0.5, "widths": "sqrt"}, "dosa.calibrate"),
        ({"alpha": 0.5, "sketch": Sketch(tail_masses=0.5)}, "only read with widths"),
        ({"alpha": 0.5, "sketch": "fold"}, "`sketch` must be a dosa.Sketch"),
        ({"widths": "uniform"}, "nothing would read"),
        ({"promotion": 5}, "`promotion` must be a dosa.Promotion"),
        ({"radius": "paper", "promotion": Promotion(score="horizon")}, "conflicts"),
        ({"promotion": Promotion(sigma=1.0)}, "only read with radius='paper'"),
        ({"radius": "paper"}, "no pool. Pass promotion=True"),
        ({"promotion": None}, "`promotion` must be True, False"),
        ({"b1": 0.99, "momentum": "int4"}, "b1=0.99.*`momentum='int4'`.*'int6'"),
        ({"momentum": "int8", "budget": "10%"}, "`momentum='int8'` the state needs"),
        ({"promotion": Promotion(directions="sketch"), "sketch": Sketch(share=1)}, "conflicts"),
        ({"promotion": Promotion(candidates={"w": False, "b": False})}, "matches no parameter"),
        ({"promotion": Promotion(score=lambda name, tier: None)}, "Promotion.score"),
        ({"stacked": {"w": True}}, "`stacked` has no entry for the parameter 'b'"),
        ({"stacked": {"w": True, "b": False, "c": True}}, "'c' that matches no parameter"),
        ({"stacked": 2.5}, "`stacked` must hold one boolean"),
        ({"pins": Pins(exact=lambda p: {k: k == "W" for k in p})}, "matches no parameter"),
        ({"pins": Pins(exact=True, floor=True)}, "exact and floor at once"),
        ({"pins": True}, "`pins` must be a dosa.Pins"),
        ({"sharding": Sharding(jax.P("x", "y"))}, "'b'.*at most that rank"),
        ({"sharding": Sharding(jax.P("x"), stripes={"y": 2})}, "no count for the mesh axis 'x'"),
    ],
)
def test_invalid_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        one_step(dosa.dosa(1e-3, **options))


@pytest.mark.parametrize(
    ("group", "field", "value"),
    [
        (Promotion, "interval", 0),
        (Promotion, "tiers", "v"),
        (Promotion, "tiers", ("int8",)),
        (Promotion, "tiers", ("v16", "v")),
        (Promotion, "confidence", 1.0),
        (Promotion, "max_total", -1),
        (Promotion, "price", -1.0),
        (Promotion, "candidates", "layers"),
        (Sketch, "backend", "hash"),
        (Sketch, "share", 0.0),
        (Sharding, "stripes", 0),
    ],
)
def test_invalid_grouped_options(group, field, value):
    with pytest.raises(ValueError, match=f"`{group.__name__}.{field}`"):
        group(**{field: value})


@pytest.mark.parametrize(("dtype", "remedy"), [("int32", "set_to_zero"), ("bool", "Cast it")])
def test_unsupported_dtypes(dtype, remedy):
    bad = {**PARAMS, "w": jax.ShapeDtypeStruct((128, 128), dtype)}
    with pytest.raises(TypeError, match=f"parameter 'w' is {dtype}.*{remedy}"):
        one_step(dosa.dosa(1e-3), params=bad)
    with pytest.raises(TypeError, match=f"gradient 'w' is {dtype}"):
        one_step(dosa.dosa(1e-3), grads=bad)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"w": (128, 128)}, r"lacks \['b'\]"),
        ({"w": (128, 128), "c": (128,)}, r"lacks \['b'\] and adds \['c'\]"),
        ({"w": (64, 256), "b": (128,)}, r"'w' has shape \(64, 256\).*\(128, 128\)"),
        ({}, r"lacks \['b', 'w'\]"),
    ],
)
def test_gradients_that_do_not_match_the_state(shapes, message):
    with pytest.raises(ValueError, match=message):
        one_step(dosa.scale_by_dosa(), grads=abstract(shapes))


@pytest.mark.parametrize(
    "foreign",
    [
        optax.scale(2.0),
        optax.clip(1.0),
        optax.clip_by_global_norm(1.0),
        optax.trace(0.9),
        optax.add_decayed_weights(0.1),
        optax.scale_by_adam(),
        optax.zero_nans(),
    ],
)
def test_a_foreign_transformation_between_stages(foreign):
    tx = optax.chain(dosa.factored_anchor(), foreign, dosa.anchored_blend())
    with pytest.raises((TypeError, ValueError), match="stages must be adjacent"):
        one_step(tx)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([dosa.anchored_blend()], "did not receive"),
        ([dosa.factored_anchor(), dosa.lcb_select(), dosa.sketch_moments()], "follows lcb_select"),
        ([dosa.factored_anchor(), dosa.anchored_blend(0.5)], "put sketch_moments earlier"),
        ([dosa.factored_anchor(stacked=True), dosa.anchored_blend()], "the same `stacked`"),
        (
            [
                dosa.factored_anchor(),
                dosa.lcb_select("50%", promotion=Promotion(directions="sketch")),
            ],
            "needs sketches of m and v",
        ),
    ],
)
def test_stages_that_do_not_fit_together(stages, message):
    with pytest.raises((TypeError, ValueError), match=message):
        one_step(optax.chain(*stages))


@pytest.mark.parametrize("options", [{"budget": 0.1}, {"alpha": 0.5, "widths": 64}])
def test_a_traced_shape_argument_names_static_args(options):
    name = list(options)[-1]
    with pytest.raises(TypeError, match=rf"static_args=\('{name}',\)"):
        one_step(optax.inject_hyperparams(dosa.dosa)(1e-3, **options))
    updates, _ = one_step(optax.inject_hyperparams(dosa.dosa, static_args=name)(1e-3, **options))
    assert updates["w"].shape == (128, 128)


def test_functions_that_need_a_dosa_state():
    params = {"w": jnp.ones((128, 128))}
    for function in (dosa.metrics, dosa.report, dosa.check_state):
        with pytest.raises(ValueError, match="holds no DOSA state"):
            function(optax.adam(1e-3).init(params))
    with pytest.raises(ValueError, match="gradients='batches'"):
        dosa.observe(dosa.dosa(1e-3).init(params), params)
    batched = dosa.scale_by_dosa("50%", promotion=Promotion(gradients="batches"))
    with pytest.raises(ValueError, match="`grads` needs 'w'"):
        dosa.observe(batched.init(params), {"v": params["w"]})
    with pytest.raises(TypeError, match="budgit"):
        dosa.plan(params, budgit=0.1)


def test_probes_that_crowd_out_the_pool():
    tx = dosa.scale_by_dosa("20%", promotion=dosa.Promotion(probes=512))
    with pytest.raises(ValueError, match="probes=512` leaves no room"):
        tx.init(jnp.ones((256, 256)))
