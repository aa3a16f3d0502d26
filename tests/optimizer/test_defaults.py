"""Each option means one thing, and the defaults are what the signatures say."""

import inspect
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import dosa_optax as dosa
from tests.support import abstract

PARAMS = abstract({"a": (2048, 2048), "b": (2048, 2048), "c": (2048, 1024), "bias": (2048,)})

# An option, and what it alone may change: the momentum, the pool or the sketches.
ALONE = [
    ({}, {}),
    ({"b1": 0.97}, {"momentum": "int6"}),
    ({"b1": 0.997}, {"momentum": "int8"}),
    ({"b1": 0.9999}, {"momentum": "bfloat16"}),
    ({"b1": 0.0}, {"momentum": None}),
    ({"b1": 0.5}, {}),
    ({"b2": 0.95}, {}),
    ({"eps": 1e-3}, {}),
    ({"eps_root": 1e-6}, {}),
    ({"mu_dtype": "bfloat16"}, {}),
    ({"nesterov": True}, {}),
    ({"budget": "10%"}, {}),
    ({"budget": "1%"}, {"momentum": "rank8"}),
    ({"budget": "25%"}, {"momentum": "int8"}),
    ({"momentum": "int8"}, {"momentum": "int8"}),
    ({"momentum": "float32"}, {"momentum": "float32"}),
    ({"momentum": None}, {"momentum": None}),
    ({"promotion": True}, {"pool": True}),
    ({"promotion": {"tiers": ["v"]}}, {"pool": True}),
    ({"promotion": {"score": "one_step"}}, {"pool": True}),
    ({"promotion": {"candidates": False}}, {}),
    ({"orthogonalize": "a"}, {"momentum": "int6"}),
    ({"orthogonalize": False}, {}),
    ({"budget": "12%"}, {"momentum": "int6"}),
    ({"multiply_by_parameter_scale": True}, {}),
    ({"clipping_threshold": None}, {}),
    ({"kernel_axes": {"a": (0, 1)}}, {}),
    ({"pins": dosa.Pins()}, {}),
    ({"pins": {"exact": "a"}}, {}),
    ({"sharding": dosa.Sharding(jax.P("x"))}, {}),
    ({"anchor": "8bit"}, {}),
    ({"anchor": "rank2"}, {}),
    ({"alpha": 0.5}, {"sketches": True}),
]


@pytest.mark.parametrize(("options", "changes"), ALONE, ids=[str(each)[:40] for each, _ in ALONE])
def test_an_option_changes_nothing_else(options, changes):
    plan = dosa.plan(PARAMS, **options)
    assert plan == dosa.plan(PARAMS, dosa.dosa(1e-3, **options))
    sketches = any(row.sketch_bytes for row in plan.rows)
    found = {"momentum": plan.momentum, "pool": plan.pool_bytes > 0, "sketches": sketches}
    assert found == {"momentum": "int4", "pool": False, "sketches": False} | changes


def test_the_two_optimizers_differ_in_two_defaults():
    ours, papers = (inspect.signature(f).parameters for f in (dosa.dosa, dosa.scale_by_dosa))
    differing = {name for name in papers if papers[name].default != ours[name].default}
    assert differing == {"budget", "promotion"}
    default, paper = dosa.plan(PARAMS), dosa.plan(PARAMS, dosa.scale_by_dosa())
    assert default.momentum_bytes == paper.momentum_bytes > 0 == default.pool_bytes
    assert default.total_bytes / default.adamw_bytes < 0.07
    assert 0.095 < paper.total_bytes / paper.adamw_bytes <= 0.1


def test_a_thin_matrix_has_8_bits_unless_a_budget_or_a_format_is_named():
    params = abstract({"adapter": (4096, 16), "kernel": (4096, 64)})
    found = (dosa.plan(params, **x).momentum for x in ({}, {"budget": "9%"}, {"momentum": "int4"}))
    assert list(found) == ["int4 and int8", "int4", "int4"]


def test_orthogonalising_takes_a_tenth_of_adamws_state_and_keeps_it_sharded():
    plan = dosa.plan(PARAMS, orthogonalize="a", sharding=dosa.Sharding(jax.P("x")))
    assert 0.1 < plan.total_bytes / plan.adamw_bytes < 0.105
    both = {"orthogonalize": True, "sharding": dosa.Sharding(jax.P("x", "y"))}
    # An eighth of 768 is no whole number of blocks.
    assert [dosa.plan(abstract((n, n)), **both).momentum for n in (1024, 768)] == ["int6", "int8"]


def test_help_explains_every_argument():
    explained = re.findall(r"^  (\w+): ", inspect.getdoc(dosa.dosa), re.MULTILINE)
    assert explained == list(inspect.signature(dosa.dosa).parameters)


def test_plan_describes_each_dosa_inside_wrappers():
    groups = {"ours": dosa.dosa(0.1, momentum="int8"), "paper's": dosa.scale_by_dosa()}
    labels = {"a": "ours", "b": "paper's", "c": "frozen", "bias": "frozen"}
    tx = optax.MultiSteps(optax.partition(groups | {"frozen": optax.set_to_zero()}, labels), 2)
    plan = dosa.plan(PARAMS, tx)
    assert [(row.name, row.blocks > 0) for row in plan.rows] == [("a", False), ("b", True)]
    assert (plan.momentum, plan.budget_bytes) == ("int4 and int8", None)


@pytest.mark.parametrize("promotion", [False, dosa.Promotion(candidates=False)])
def test_without_a_pool_nothing_is_held_back_for_one(promotion):
    assert dosa.plan(PARAMS, "7%", promotion=True).momentum == "int2"
    assert dosa.plan(PARAMS, "7%", promotion=promotion).momentum == "int4"


def test_without_a_pool_the_sketches_get_all_the_room():
    plan = dosa.plan(PARAMS, "10%", momentum=None, alpha=0.5)
    assert sum(row.sketch_bytes for row in plan.rows) > 0.95 * plan.budget_bytes


def test_under_a_budget_auto_picks_a_format_that_suits_b1():
    cases = [("10%", 0.95), ("10%", 0.99), ("20%", 0.99), ("5%", 0.95)]
    names = [dosa.plan(PARAMS, budget, b1=b1).momentum for budget, b1 in cases]
    assert names == ["int4", "rank8", "int8", "rank8"]


def test_an_injected_b1_shapes_one_state_in_and_out_of_jit():
    tx, params = optax.inject_hyperparams(dosa.dosa)(1e-3, b1=0.99), jnp.ones((256, 256))
    assert jax.tree.structure(tx.init(params)) == jax.tree.structure(
        jax.eval_shape(tx.init, params)
    )
    assert dosa.plan(params, tx).total_bytes == dosa.plan(params).total_bytes
