"""Who gets a pool, and how little the default step runs."""

import sys
from pathlib import Path

import jax
import pytest

import dosa_optax as dosa
from tests.support import abstract

PARAMS = abstract({"a": (2048, 2048), "b": (2048, 2048), "c": (2048, 1024), "bias": (2048,)})


def metrics_of(tx):
    return jax.jit(lambda: dosa.metrics(tx.init(PARAMS)))()


@pytest.mark.parametrize(
    ("options", "has_pool"),
    [
        ({}, False),
        ({"momentum": "rank8", "orthogonalize": "a"}, False),
        ({"budget": "25%", "promotion": False}, False),
        ({"budget": "10%"}, True),
        ({"promotion": True}, True),
        ({"promotion": {"interval": 5}}, True),
        ({"pins": {"floor": "c"}}, True),
        ({"momentum": None}, True),
        ({"radius": "paper"}, True),
        ({"alpha": 0.5}, True),
        ({"anchor": "rank2"}, True),
    ],
)
def test_there_is_a_pool_only_if_something_asks_for_one(options, has_pool):
    state = jax.eval_shape(dosa.dosa(1e-3, **options).init, PARAMS)
    assert (state[0][2].pool is not None) == has_pool


def test_the_default_has_four_bits_and_the_papers_optimizer_its_selection():
    default, paper = dosa.dosa(1e-3), dosa.scale_by_dosa()
    ours, theirs = metrics_of(default), metrics_of(paper)
    assert ours.keys() == theirs.keys()
    assert ours["momentum_bytes"] == theirs["momentum_bytes"] > 0 == ours["pages"] < theirs["pages"]
    assert ours["share_of_adamw"] < 0.07 < 0.095 < theirs["share_of_adamw"] <= 0.1
    assert "To turn selection on, name a `budget`" in dosa.report(default.init(PARAMS))


@pytest.mark.parametrize("promotion", [False, dosa.Promotion(candidates=False)])
def test_without_a_pool_nothing_is_held_back_for_one(promotion):
    assert dosa.plan(PARAMS, "7%").momentum == "int2"
    assert dosa.plan(PARAMS, "7%", promotion=promotion).momentum == "int4"


def test_without_a_pool_the_sketches_get_all_the_room():
    plan = dosa.plan(PARAMS, alpha=0.5, promotion=False)
    assert sum(row.sketch_bytes for row in plan.rows) > 0.95 * plan.budget_bytes


def test_the_default_step_traces_each_plan_once_and_enters_neither_the_pool_nor_the_paper():
    tx, entered = dosa.dosa(1e-3), []
    state, package = jax.eval_shape(tx.init, PARAMS), Path(dosa.__file__).parent

    def watch(frame, event, _):
        if event == "call" and (file := Path(frame.f_code.co_filename)).is_relative_to(package):
            entered.append((file.relative_to(package).parts[0], frame.f_code.co_name))

    jax.clear_caches()
    sys.setprofile(watch)
    try:
        jax.eval_shape(tx.update, PARAMS, state, PARAMS)
    finally:
        sys.setprofile(None)
    assert entered.count(("_step", "step_tensor")) == 3
    assert not {folder for folder, _ in entered} & {"_pool", "_paper"}
