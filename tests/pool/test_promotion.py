"""The controls on promotion, and what is reported."""

import jax
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from dosa_optax import Promotion
from dosa_optax._pool.evidence import Bounds
from dosa_optax._pool.scores import Measured
from tests.support import assert_pages_have_one_owner, gradient_stream, held, run

pytestmark = pytest.mark.usefixtures("strict_ranks")
SHAPES = {"a": (64, 64), "b": (64, 64), "c": (64, 128)}
LOUDNESS = {"a": 1.0, "b": 30.0, "c": 10.0}


def train(budget="90%", steps=12, **options):
    grads = [jax.tree.map(np.multiply, g, LOUDNESS) for g in gradient_stream(SHAPES, steps)]
    defaults = {"interval": 4, "tiers": ("v",), "candidates": "tensors"}
    tx = dosa.scale_by_dosa(budget, momentum=None, promotion=Promotion(**defaults | options))
    state, update, history = tx.init(grads[0]), jax.jit(tx.update), []
    for grad in grads:
        _, state = update(grad, state)
        history.append(sorted(held(state, "v")))
    assert_pages_have_one_owner(state)
    return history, state


def test_interval_and_cap_per_round():
    history, state = train(max_per_round=1)
    assert history[2:4] == [[], ["b"]]
    assert history[6:8] == [["b"], ["b", "c"]]
    assert history[-1] == ["a", "b", "c"]
    assert dosa.metrics(state)["rounds"] == 3


def test_cap_in_total():
    assert train(max_total=2)[0][-1] == ["b", "c"]


def test_with_no_candidates_the_steps_are_an_empty_pools_without_its_bytes():
    grads = list(gradient_stream({"a": (256, 256)}, 12))
    empty, none = (
        dosa.scale_by_dosa(promotion=Promotion(**x))
        for x in ({"max_total": 0}, {"candidates": False})
    )
    (expected, unspent), (updates, state) = run(empty, grads), run(none, grads)
    np.testing.assert_allclose(updates[-1]["a"], expected[-1]["a"], atol=1e-6)
    ours, theirs = dosa.metrics(state), dosa.metrics(unspent)
    assert 0 < theirs["pool_bytes"] <= theirs["state_bytes"] - ours["state_bytes"]


def test_a_price_keeps_out_what_gains_too_little_per_byte():
    _, state = train(steps=4)
    per_byte = {row.candidate: row.lower / row.nbytes for row in dosa.report(state).rows}
    price = (per_byte["a"] * per_byte["c"]) ** 0.5
    assert train(steps=4, price=price)[0][-1] == ["b", "c"]


def test_a_whole_tensor_that_does_not_fit_is_passed_over():
    # The default score would rank "c" first, where it fits. These put it second, where it does not.
    gains = {"a": 1.0, "b": 3.0, "c": 2.0}
    assert train("33%", score=lambda name, tier: gains[name])[0][-1] == ["a", "b"]


def test_ranking_by_the_bound_itself():
    gains = {"a": 1.0, "b": 3.0, "c": 2.0}
    options = {"score": lambda name, tier: gains[name], "max_total": 1, "steps": 1}
    assert train(**options)[0] == [["b"]]
    assert train(**options, per_byte=False)[0] == [["c"]]


def test_a_challenger_must_clear_the_holders_upper_bound_by_the_hysteresis():
    promotion = Promotion(tiers=("v",), candidates="tensors", hysteresis=0.5)
    tx = dosa.scale_by_dosa("40%", momentum=None, promotion=promotion)
    first, sketch, select, last = tx.init(dict.fromkeys("ab", np.ones((64, 64), np.float32)))
    holders = []

    @jax.jit
    def decide(state, bounds):
        return state.decided(Measured(state.probes, True, lambda: bounds), promotion)

    # The interval of "a" is 1 to 2 throughout.
    for lower in (0.5, 2.9, 3.1):
        bounds = Bounds.around(np.float32([1.5, lower + 0.5]), 0.5)
        select = decide(select, bounds)
        holders += held((first, sketch, select, last), "v")
    assert holders == ["a", "a", "b"]


def test_the_users_own_candidates():
    history, state = train(candidates={"a": "pair", "b": False, "c": "pair"})
    assert history[-1] == ["pair"]
    assert dosa.metrics(state)["promotions"] == 1
    assert dosa.metrics(state)["v_share"] == 0.75


def test_layers_of_a_stack_are_separate_candidates():
    loudness = np.array([1, 100, 1], np.float32)[:, None, None]
    grads = [{"w": loudness * g} for g in gradient_stream((3, 64, 64), 8)]
    promotion = Promotion(interval=8, tiers=("v",), candidates="tensors", probes=32)
    _, state = run(
        dosa.scale_by_dosa("35%", momentum=None, stacked=True, promotion=promotion), grads
    )
    assert held(state, "v") == {"w[1]": 1.0}


def test_nothing_depends_on_names():
    grads = gradient_stream(SHAPES, 4)
    renamed = [dict(zip(("embed", "head", "mlp"), g.values(), strict=True)) for g in grads]
    tx = dosa.scale_by_dosa("30%", promotion=Promotion(interval=2))
    first, second = (jax.tree.leaves(run(tx, stream)[0]) for stream in (grads, renamed))
    assert all(map(np.array_equal, first, second))


def test_metrics_and_report_find_the_state_inside_wrappers():
    grads = gradient_stream({"a": (64, 64), "b": (64, 64), "frozen": (4,)}, 4)
    pinned = dosa.dosa(1e-3, budget="30%", pins=dosa.Pins(int8=True))
    free = dosa.dosa(
        1e-3, budget="90%", momentum=None, promotion=Promotion(interval=2, tiers=("v",))
    )
    groups = {"a": pinned, "b": free, "frozen": optax.set_to_zero()}
    tx = optax.apply_if_finite(optax.partition(groups, {name: name for name in groups}), 3)
    _, state = run(tx, grads)
    found = jax.jit(dosa.metrics)(state)
    assert all(value.shape == () for value in found.values())
    assert (found["step"], found["v_share"], found["momentum_share"]) == (4, 0.5, 0.5)
    lines = dosa.report(state, grads[0]).splitlines()
    assert "Not handled by DOSA: 1" in lines[1]
    assert lines[-2].split() == ["a", "int8", "momentum", "100%", "4.0", "KiB", "pinned"]
    (row,) = (row for row in dosa.report(state).rows if row.candidate == "b")
    assert lines[-1].split()[-3:] == [
        f"{row.score:.3g}",
        f"{row.score - row.lower:.3g}",
        "empirical",
    ]
