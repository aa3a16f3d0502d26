"""States that the release at f2b3a43 saved come back whole, or through `migrate`."""

import pickle

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import dosa_optax as dosa
from tests import format_1
from tests.format_2 import CASES, FOLDER
from tests.support import abstract, assert_pages_have_one_owner, moments, rms


def pickled(name):
    return (FOLDER / f"{name}.pickle").read_bytes()


def migrated(name, saved):
    return dosa.migrate(saved, CASES[name].optimizer(), abstract(CASES[name].shapes))


def assert_same_arrays(state, expected):
    chex.assert_trees_all_equal(jax.tree.leaves(state), jax.tree.leaves(expected))


@pytest.mark.parametrize("name", CASES)
def test_a_pickle_loads_with_its_moments_and_its_optimizer_takes_it(name):
    state, expected = pickle.loads(pickled(name)), np.load(FOLDER / f"{name}.npz")
    dosa.check_state(state)
    for tensor, known in moments(state, b1=CASES[name].options.get("b1", 0.9)).items():
        np.testing.assert_allclose(known.v, expected[f"{tensor}/v"], rtol=1e-5)
        np.testing.assert_allclose(known.momentum, expected[f"{tensor}/momentum"], atol=1e-5)
    shapes = abstract(CASES[name].shapes)
    after = jax.eval_shape(CASES[name].optimizer().update, shapes, state, shapes)[1]
    assert jax.tree.structure(after) == jax.tree.structure(state)


def test_the_old_default_restores_whole_under_a_named_budget_and_continues():
    case, old = CASES["default"], pickle.loads(pickled("default"))
    tx, grads = case.optimizer(budget="10%"), format_1.gradients(case)
    state = serialization.from_bytes(tx.init(grads[0]), (FOLDER / "default.msgpack").read_bytes())
    dosa.check_state(state)
    assert_same_arrays(state, old)
    updates, after = jax.jit(tx.update)(grads[-1], state, grads[0])
    assert_pages_have_one_owner(after)
    assert dosa.metrics(after)["v_share"] == dosa.metrics(old)["v_share"] > 0.05
    # After 25 steps the decay is 25 / 35, and the rest of the step knows nothing of the past.
    momentum = moments(old)["a"].momentum
    kept = np.sum(-updates["a"] / 0.875 * momentum) / np.sum(momentum**2)
    # These gradients have long tails, of which the outer levels cut off a little.
    assert 0.8 * 25 / 35 < kept < 25 / 35


def test_every_form_of_the_old_default_migrates_to_the_new_with_its_bits(tmp_path):
    old = pickle.loads(pickled("default"))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", old)
        checkpointer.wait_until_finished()
        raw = checkpointer.restore(tmp_path / "state")
    msgpack = serialization.msgpack_restore((FOLDER / "default.msgpack").read_bytes())
    for saved in (pickled("default"), old, jax.tree.leaves(old), raw, msgpack):
        state = migrated("default", saved)
        dosa.check_state(state)
        assert dosa.metrics(state)["pages"] == 0
        assert_same_arrays((state[0][0], state[0][3], state[2]), (old[0][0], old[0][3], old[2]))


@pytest.mark.parametrize(("name", "now"), [("no-pool", "int4"), ("long-memory", "rank")])
def test_momentum_migrates_to_the_format_that_the_options_now_choose(name, now):
    state = migrated(name, serialization.msgpack_restore((FOLDER / f"{name}.msgpack").read_bytes()))
    dosa.check_state(state)
    assert f"Dense momentum: {now}" in dosa.report(state)
    assert f"Dense momentum: {now}" not in dosa.report(pickle.loads(pickled(name)))
    assert dosa.metrics(state)["step"] == format_1.STEPS
    old, new = np.load(FOLDER / f"{name}.npz")["b/momentum"], moments(state)["b"].momentum
    # A subspace keeps a projection of it, and wider levels keep it all.
    assert np.mean(old * new) == pytest.approx(rms(new) ** 2, rel=0.1)
    assert rms(new) > (0.95 if now == "int4" else 0.3) * rms(old)


@pytest.mark.parametrize("name", ["wrapped", "striped"])
def test_a_state_whose_layout_is_unchanged_migrates_to_itself(name):
    assert_same_arrays(migrated(name, pickled(name)), pickle.loads(pickled(name)))


def test_another_model_or_seed_is_refused():
    case = CASES["default"]
    for tx, shapes in (
        (case.optimizer(), case.shapes | {"a": (128, 96)}),
        (case.optimizer(promotion={"seed": 1}), case.shapes),
    ):
        with pytest.raises(ValueError, match=r"does not fit|would be misread"):
            dosa.migrate(pickled("default"), tx, abstract(shapes))
