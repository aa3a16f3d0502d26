"""Format 3 says what it is, so it opens whatever today's defaults and options choose."""

import functools
import json
import pickle

import jax
import numpy as np
import optax
import pytest
from flax import serialization

import dosa_optax as dosa
from dosa_optax._layout import matrix, tensors
from dosa_optax._pool import pages
from tests.saved import saved_states
from tests.saved.opening import (
    advised,
    assert_same_bits,
    listed,
    own_moments,
    recorded,
    through_orbax,
)
from tests.support import abstract, assert_pages_have_one_owner, gradient_stream, rms, run

SHAPES = {"a": (64, 80), "stack": (36, 2, 64), "pinned": (40, 48), "small": (24, 32), "bias": (8,)}
PARAMS = abstract(SHAPES)
SPECS = dict.fromkeys(SHAPES) | {"a": jax.P("x")}
OPTIONS = {
    "budget": "30%",
    "momentum": "int4",
    "promotion": dosa.Promotion(interval=2),
    "alpha": "lcb",
    "widths": 128,
    "stacked": dosa.Stacked("stack", axis=1),
    "pins": dosa.Pins(floor="pinned"),
    "sharding": dosa.Sharding(SPECS, stripes=2),
}


def optimizer(**changes):
    return dosa.scale_by_dosa(**OPTIONS | changes)


@functools.cache
def trained():
    state = jax.device_get(run(optimizer(), gradient_stream(SHAPES, 5))[1])
    assert dosa.metrics(state)["pages_used"] > 2
    # These three flags then read like a header of format 1.
    record = state[2].record._replace(separated=np.ones(3, np.int8))
    state = *state[:2], state[2]._replace(record=record), state[3]
    return state, own_moments(state)


def migrated(**changes):
    saved = serialization.msgpack_restore(serialization.to_bytes(trained()[0]))
    state = dosa.migrate(saved, optimizer(**changes), PARAMS)
    dosa.check_state(state)
    assert_pages_have_one_owner(state)
    return state


def assert_same_moments(state, v=1e-5, momentum=1e-5):
    for name, known in own_moments(state).items():
        old = trained()[1][name]
        assert np.all(known.v_age >= old.v_age)
        np.testing.assert_allclose(known.v, old.v, rtol=v)
        assert rms(known.momentum - old.momentum) <= momentum * rms(old.momentum)


def test_an_equal_layout_gives_the_same_bits_from_every_form(tmp_path):
    state, _ = trained()
    assert_same_bits(migrated(), state)
    for saved in (
        state,
        pickle.dumps(state),
        jax.tree.leaves(state),
        through_orbax(state, tmp_path),
    ):
        assert_same_bits(dosa.migrate(saved, optimizer(), PARAMS), state)


def test_a_larger_budget_changes_only_the_pools_size():
    old, new = trained()[0], migrated(budget="32%")
    assert len(new[2].pool) > len(old[2].pool)
    assert_same_bits(*((x[:2], x[2].ledger.age, x[2][-3:], x[3]) for x in (new, old)))
    assert_same_moments(new)


def test_other_momentum_is_rounded_from_the_old():
    assert_same_moments(migrated(budget="60%", momentum="int8"), momentum=1 / 16)


def test_other_stripes_keep_the_moments_and_restart_the_sketches_from_them():
    state = migrated(budget="70%", sharding=dosa.Sharding(SPECS, stripes=16))
    # Words of eight rows would now straddle stripes, so the same levels are packed another way.
    assert state[3].mu["a"].shape != trained()[0][3].mu["a"].shape
    assert_same_moments(state, v=2**-8)
    assert rms(state[1].v["a"]) == pytest.approx(rms(own_moments(state)["a"].v) * 40**0.5, rel=0.3)


@pytest.mark.parametrize(
    ("module", "name", "value", "momentum"),
    [(matrix, "_SHORTEST_LINE", 128, 0.35), (pages, "_SMALLEST_PAGE", 2**10, 1e-5)],
    ids=["lines", "pages"],
)
def test_a_changed_default_does_not_change_what_was_saved(
    module, name, value, momentum, monkeypatch
):
    before = list(map(np.shape, jax.tree.leaves(trained()[0])))
    monkeypatch.setattr(module, name, value)
    jax.clear_caches()
    try:
        state = migrated(budget="50%", widths=128)
        changed = [np.shape(x) for x in (state[0].nu["a"], state[2].pool[0])]
        assert changed != [before[3], trained()[0][2].pool.shape[1:]]
        assert_same_moments(state, 2**-8, momentum)
    finally:
        jax.clear_caches()


def test_a_default_that_would_compress_an_exact_tensor_is_met_with_pins(monkeypatch):
    tx, grads = dosa.scale_by_dosa(None, promotion=False), {"w[0]": np.ones((24, 32), np.float32)}
    old = run(tx, [grads])[1]
    monkeypatch.setattr(tensors, "SMALL", 512)

    def build(budget=None, **options):
        return dosa.scale_by_dosa(budget, promotion=False, **options)

    assert_same_bits(advised(old, build, grads, "moments of")[1], old)


@pytest.mark.parametrize(
    ("changes", "lost"),
    [
        ({"budget": "22%"}, "pages"),
        ({"momentum": None, "widths": 64}, "momentum.*sketches"),
        ({"sketch": dosa.Sketch(seed=1)}, "sketches"),
        ({"pins": dosa.Pins(floor=["pinned", "stack"])}, "moments of 'stack'"),
    ],
)
def test_what_would_be_lost_is_refused_with_options_that_keep_it(changes, lost):
    old, _ = trained()
    _, state = advised(old, functools.partial(optimizer, **changes), PARAMS, lost)
    assert_same_bits((state[0], state[1], state[3]), (old[0], old[1], old[3]))
    assert dosa.metrics(state)["pages_used"] == dosa.metrics(old)["pages_used"]


@pytest.mark.parametrize("params", [np.ones((40, 48)), [{"a/b": np.ones((40, 48))}, np.ones(3)]])
def test_the_advised_widths_are_a_tree_like_the_parameters(params):
    def build(widths=32, **options):
        return dosa.dosa(0.1, alpha=0.5, widths=widths, **options)

    old = build(widths=64).init(params)
    assert_same_bits(advised(old, build, params, "sketches")[1], old)


@pytest.mark.parametrize("budget", ["10%", "1%"], ids=["smaller pool", "no room for one"])
def test_chained_stages_are_told_their_own_budgets(budget):
    def chain(pool):
        select = dosa.lcb_select(pool, promotion=dosa.Promotion(score=lambda *_: 1.0))
        return optax.chain(dosa.factored_anchor(), select, dosa.anchored_blend())

    grads = gradient_stream({"w": (64, 64)}, 1)
    old = run(chain("20%"), grads)[1]
    with pytest.raises(ValueError, match="Give lcb_select a budget of") as refusal:
        dosa.migrate(old, chain(budget), grads[0])
    state = dosa.migrate(old, chain(str(refusal.value).split("'")[-2]), grads[0])
    assert dosa.metrics(state)["pages_used"] == dosa.metrics(old)["pages_used"] == 3


def test_another_model_or_a_later_format_is_refused():
    first, *rest = trained()[0]
    with pytest.raises(ValueError, match="other names or shapes"):
        dosa.migrate((first, *rest), optimizer(), PARAMS | abstract({"a": (80, 64)}))
    text = json.dumps(json.loads(first.header.tobytes()) | {"format": 4})
    later = first._replace(header=np.frombuffer(text.encode(), np.uint8))
    with pytest.raises(ValueError, match=r"format version 4.*Upgrade"):
        dosa.migrate((later, *rest), optimizer(), PARAMS)


@pytest.mark.parametrize("name", saved_states.CASES)
def test_the_recorded_states_are_read_from_their_headers(name):
    """Another `mu_dtype` and a wider pool make sure that no state is taken over as it lies."""
    options = saved_states.CASES[name].options | saved_states.CASES[name].upgrade
    budget = f"{int(options['budget'][:-1]) + 5}%"
    tx = saved_states.optimizer(name, budget=budget, mu_dtype="float16")
    state = dosa.migrate(listed(f"format-3-{name}"), tx, abstract(saved_states.SHAPES))
    expected = recorded(f"format-3-{name}")
    for tensor, known in own_moments(state).items():
        np.testing.assert_allclose(known.v, expected[f"{tensor}/v"], rtol=1e-5)
        np.testing.assert_allclose(known.momentum, expected[f"{tensor}/momentum"], 1e-3, 1e-6)
