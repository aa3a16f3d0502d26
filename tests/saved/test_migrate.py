"""States that the release at 7d741ca saved come back whole, or are refused by name."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import dosa_optax as dosa
from dosa_optax import _states
from tests import format_1, saved_states
from tests.saved.format_1 import CASES, FOLDER, STEPS
from tests.support import abstract, assert_pages_have_one_owner, moments, rms

pytestmark = pytest.mark.filterwarnings("error:The (pool|saved sketches)")


def pickled(name):
    return (FOLDER / f"{name}.pickle").read_bytes()


def old_leaves(name):
    return jax.tree.leaves(pickle.loads(pickled(name)))


def migrated(name, saved=None, **changes):
    tx = CASES[name].optimizer(**changes)
    return dosa.migrate(pickled(name) if saved is None else saved, tx, abstract(CASES[name].shapes))


@pytest.mark.parametrize("name", CASES)
def test_without_dense_momentum_every_moment_is_kept(name):
    state, expected = migrated(name, momentum=None), np.load(FOLDER / f"{name}.npz")
    dosa.check_state(state)
    assert_pages_have_one_owner(state)
    for tensor, known in moments(state).items():
        fields = "v", "momentum", "has_v", "has_momentum"
        v, momentum, has_v, has_momentum = (expected[f"{tensor}/{field}"] for field in fields)
        np.testing.assert_allclose(known.v, v, rtol=1e-5)
        # int8 is rounded again, on the scale of its tile.
        np.testing.assert_allclose(
            known.momentum, momentum, atol=np.abs(momentum).max() / 250 + 1e-6
        )
        assert np.all((known.v_age > 0)[has_v])
        assert np.all((known.momentum_age > 0)[has_momentum])


@pytest.mark.parametrize("name", ["floor", "full", "wrapped", "wide"])
def test_the_next_update_is_the_one_that_the_release_took(name):
    case, expected = CASES[name], np.load(FOLDER / f"{name}.npz")
    grads, tx = format_1.gradients(case), case.optimizer(momentum=None)
    updates, _ = jax.jit(tx.update)(grads[STEPS], migrated(name, momentum=None), grads[0])
    for tensor, update in updates.items():
        # Stored in float16. The clip now comes before the momentum, which only "wide" has.
        tolerance = 0.02 if name == "wide" else 2e-3
        np.testing.assert_allclose(update, expected[f"{tensor}/update"], 2e-3, tolerance)


@pytest.mark.parametrize("name", ["blend", "striped"])
def test_sketches_keep_their_buckets_and_their_hashes(name):
    (old,) = (
        x
        for x in jax.tree.leaves(pickle.loads(pickled(name)), is_leaf=_states.is_stage)
        if hasattr(x, "m")
    )
    case, state = CASES[name], migrated(name)
    chex.assert_trees_all_equal(jax.tree.leaves(state[0][1].v), jax.tree.leaves(old.v))
    grads, expected = format_1.gradients(case), np.load(FOLDER / f"{name}.npz")
    updates, _ = jax.jit(case.optimizer().update)(grads[STEPS], state, grads[0])
    # Where nothing is promoted the update is the blend's, up to the clip.
    tensor = next(iter(case.shapes))
    blended = ~expected[f"{tensor}/has_v"] & ~expected[f"{tensor}/has_momentum"]
    blended &= moments(state)[tensor].v_age + moments(state)[tensor].momentum_age == 0
    ratios = (updates[tensor] / expected[f"{tensor}/update"])[blended]
    assert ratios.size > 500
    assert np.quantile(np.abs(ratios / np.median(ratios) - 1), 0.99) < 0.01


def test_by_default_pooled_momentum_becomes_dense():
    state, expected = migrated("default", budget="10%"), np.load(FOLDER / "default.npz")
    assert "Dense momentum: int4" in dosa.report(state)
    assert dosa.metrics(state)["step"] == state[2].count == STEPS
    assert dosa.metrics(state)["promotions"] == 19
    known, had_v = moments(state)["c"], expected["c/has_v"]
    # Each value moves by at most one level, unless it lies past the last, the seventh.
    old = expected["c/momentum"]
    level = 0.35 * np.sqrt(np.mean(old**2, axis=-1, keepdims=True))
    assert np.all(np.abs(known.momentum - np.clip(old, -7 * level, 7 * level)) < 1.05 * level)
    assert np.all((known.v_age > 0)[had_v])
    np.testing.assert_allclose(known.v[had_v], expected["c/v"][had_v], rtol=2**-8)


def test_the_default_without_its_pool_keeps_the_same_dense_momentum():
    ours, pooled = migrated("default"), migrated("default", budget="10%")
    dosa.check_state(ours)
    assert dosa.metrics(ours)["pages"] == 0
    chex.assert_trees_all_equal(*(jax.tree.leaves((s[0][0], s[0][3])) for s in (ours, pooled)))


@pytest.mark.parametrize("name", ["full", "wrapped", "blend"])
def test_every_form_of_a_saved_state_gives_the_same(name):
    raw = serialization.msgpack_restore((FOLDER / f"{name}.msgpack").read_bytes())
    expected = migrated(name)
    for saved in (
        raw,
        old_leaves(name),
        pickle.loads(pickled(name)),
        jax.tree.map(jnp.asarray, raw),
    ):
        chex.assert_trees_all_equal(migrated(name, saved), expected)


def test_the_wrappers_keep_their_state():
    state, old = migrated("wrapped"), pickle.loads(pickled("wrapped"))
    assert state.inner_state.mini_step == 1
    chex.assert_trees_all_equal(state.inner_state.acc_grads, old.inner_state.acc_grads)


def arrays_of_npz(name):
    saved = np.load(saved_states.FOLDER / f"format-1-{name}.npz")
    return [saved[key] for key in saved if key.startswith("['state']")]


def test_pins_and_explicit_widths():
    tx = dosa.scale_by_dosa(**saved_states.OPTIONS["pool"])
    state = dosa.migrate(arrays_of_npz("pool"), tx, abstract(saved_states.SHAPES))
    assert dosa.metrics(state)["step"] == saved_states.SAVED_STEPS
    assert dosa.metrics(state)["alpha"] > 0
    assert rms(moments(state)["stack"].momentum) > 0.2


def test_sketches_of_other_widths_are_not_dropped_in_silence():
    options, shapes = saved_states.OPTIONS["striped"], abstract(saved_states.SHAPES)
    with pytest.warns(UserWarning, match="give `widths` these values") as caught:
        dosa.migrate(arrays_of_npz("striped"), dosa.scale_by_dosa(**options), shapes)
    widths = eval(str(caught[0].message).partition("values: ")[2].rstrip(".")) | {"bias": 1}
    tx = dosa.scale_by_dosa(**options, widths=widths)
    state = dosa.migrate(arrays_of_npz("striped"), tx, shapes)
    saved = np.load(saved_states.FOLDER / "format-1-striped.npz")
    np.testing.assert_array_equal(state[1].m["stack"], saved["['state'][1].m[1]"])


def test_a_smaller_pool_says_what_it_drops():
    with pytest.warns(UserWarning, match=r"pool is .* short.*raise `budget`"):
        state = migrated("default", momentum=None, budget="5%")
    assert_pages_have_one_owner(state)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("default", {"anchor": "8bit", "budget": "50%"}, "`anchor`"),
        ("default", {"budget": "100%"}, "100%"),
        ("default", {"promotion": dosa.Promotion(seed=1)}, "`promotion`"),
        ("wide", {"stacked": None}, "`stacked`"),
        ("blend", {"sketch": dosa.Sketch(backend="scatter", seed=1)}, "`sketch`"),
        ("blend", {"alpha": "per_tensor"}, "`alpha`"),
        ("striped", {"sharding": None}, "`sharding`"),
    ],
)
def test_other_options_are_refused_by_name(name, changes, named):
    with pytest.raises(ValueError, match=f"does not fit `optimizer`.*{named}"):
        migrated(name, **changes)


def test_other_models_wrappers_and_formats_are_refused():
    case, raw = (
        CASES["floor"],
        serialization.msgpack_restore((FOLDER / "floor.msgpack").read_bytes()),
    )
    tx, shapes = case.optimizer(), abstract(case.shapes)
    constant = dosa.dosa(1.0, **case.options)
    for saved, optimizer, params, message in [
        (raw, tx, shapes | abstract({"rows": (64, 48)}), "`params`"),
        (raw, constant, shapes, "wrappers and schedules"),
        (old_leaves("floor"), constant, shapes, "more arrays than the wrappers"),
        ({"opt_state": raw}, tx, shapes, "state alone"),
        (raw, optax.adamw(1.0), shapes, "must contain DOSA"),
        ((FOLDER / "floor.msgpack").read_bytes(), tx, shapes, "msgpack_restore"),
        (pickled("floor")[:-200], tx, shapes, "not a whole pickle"),
    ]:
        with pytest.raises(ValueError, match=message):
            dosa.migrate(saved, optimizer, params)


@pytest.mark.parametrize("damage", ["cut short", "dropped", "halved"])
def test_a_damaged_state_is_refused(damage):
    leaves, refused = old_leaves("blend"), 0
    probes_and_scores = range(len(leaves) - 17, len(leaves) - 3)
    for place, leaf in enumerate(leaves):
        # The probes and the last round's scores are not carried over, so their shapes are free.
        if (damage != "cut short" and place in probes_and_scores) or (
            damage == "halved" and leaf.size == 1
        ):
            continue
        half = [leaf.ravel()[: leaf.size // 2]] * (damage == "halved")
        saved = leaves[:place] + half + leaves[place + 1 :] * (damage != "cut short")
        with pytest.raises(ValueError, match="`saved`"):
            migrated("blend", saved)
        refused += 1
    assert refused > 12


def test_a_page_with_two_owners_is_refused():
    leaves = [np.array(leaf) for leaf in old_leaves("default")]
    (table,) = (leaf for leaf in leaves if leaf.shape[1:] == (2, 4))
    table[table == 1] = 0
    with pytest.raises(ValueError, match="page table is damaged"):
        migrated("default", leaves)
