"""States that the releases saved in formats 1 and 2 open whole."""

import pickle

import chex
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from jax.sharding import AxisType, NamedSharding

import dosa_optax as dosa
from dosa_optax._core.trees import named_leaves, spell
from tests.saved import release_0_1_0, saved_states
from tests.saved.cases import STEPS, Case, gradients
from tests.saved.opening import (
    CASES,
    FIXTURES,
    assert_same_bits,
    listed,
    migrated,
    own_moments,
    pickled,
    raw,
    recorded,
    through_orbax,
)
from tests.support import abstract, assert_pages_have_one_owner, rms, run, stages_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning:dosa_optax")

# Momentum that is rounded again, and the error allowed as a share of its RMS. Levels lie 0.35 of
# the RMS apart in int4 and 1/16 in int8, and the outermost cut off these gradients' long tails.
INT4, INT8, BFLOAT16 = 0.35, 1 / 16, 2**-8
ROUNDED = {
    "format-1/default": 0.4,
    "format-1/wide": BFLOAT16,
    "format-1/blend": INT8,
    "format-1/striped": 0.4,
    "format-2/long-memory": INT8,
    "format-2/pool": BFLOAT16,
    "0.1.0/pooled-momentum": INT8,
    "0.1.0/unmarked-stack": INT4,
    "0.1.0/complex": INT8,
}
# Tensors that are now read in another way, so that their factors or their subspace are fitted.
OTHER_FACTORS = {
    ("format-1/default", "c"),
    ("0.1.0/unmarked-stack", "conv"),
    ("0.1.0/complex", "w"),
}
OTHER_SUBSPACE = "format-2/low-rank", "stack"
# The pool's float32 becomes bfloat16.
NARROWER_POOL = "default", "wrapped", "blend", "striped"
NARROWER_POOL = *(f"format-1/{name}" for name in NARROWER_POOL), "0.1.0/pooled-momentum"
QUICK = "format-1/wide", "format-1/striped", "0.1.0/pooled-momentum", "0.1.0/unmarked-stack"


def slow_but(quick, names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


@pytest.mark.parametrize("name", slow_but(QUICK, CASES))
def test_every_moment_is_what_its_release_read(name):
    state, expected = migrated(name), recorded(name)
    dosa.check_state(state)
    assert_pages_have_one_owner(state)
    for tensor, known in own_moments(state, CASES[name].options.get("b1", 0.9)).items():
        v, momentum = expected[f"{tensor}/v"], expected[f"{tensor}/momentum"]
        had_v = expected.get(f"{tensor}/has_v", known.v_age > 0)
        assert np.all(known.v_age[had_v] > 0)
        same = had_v if (name, tensor) in OTHER_FACTORS else ...
        np.testing.assert_allclose(known.v[same], v[same], 2**-8 if name in NARROWER_POOL else 1e-5)
        assert known.v.mean() == pytest.approx(v.mean(), rel=0.02)
        if (name, tensor) == OTHER_SUBSPACE:
            # It keeps a projection.
            assert np.mean(momentum * known.momentum) == pytest.approx(
                rms(known.momentum) ** 2, 0.1
            )
            assert rms(known.momentum) > 0.7 * rms(momentum)
        else:
            assert rms(known.momentum - momentum) <= ROUNDED.get(name, 1e-5) * rms(momentum)


def by_path(tree):
    return {"/".join(spell(path)): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


# Their arrays lie in other axes, at other paths, or belong to a stack that was not marked.
ELSEWHERE = "0.1.0/moved-axes", "0.1.0/nnx", "0.1.0/three-stages"
UNCHANGED = [
    name for name in CASES if name.startswith("0.1.0") and name not in (*ROUNDED, *ELSEWHERE)
]


@pytest.mark.parametrize("name", [*UNCHANGED, "format-2/default", "format-2/no-pool"])
def test_what_is_laid_out_as_before_stays_bit_for_bit(name):
    old, new = by_path(raw(name)), by_path(serialization.to_state_dict(migrated(name)))
    for path, array in new.items():
        # Pages are numbered afresh, and a tensor without momentum now always has a stand-in.
        if path.endswith(("header", "pool", "pages")) or (
            array.dtype == "int8" and array.size == 1
        ):
            continue
        before = old[path.replace("rule/", "")]
        # The ledger and the bounds also had a column for momentum, and folded sketches kept rows.
        before = before[:, 0] if "ledger" in path or "bounds" in path else before
        assert array.dtype == before.dtype, path
        assert np.asarray(array).tobytes() == before.tobytes(), path


@pytest.mark.parametrize("momentum", ["auto", "int6", "int8"])
def test_wider_levels_hold_the_same_values_and_migrate_again(momentum):
    case, expected = CASES["0.1.0/wrappers"], recorded("0.1.0/wrappers")["w/momentum"]
    state = migrated("0.1.0/wrappers", momentum=momentum)
    np.testing.assert_array_equal(own_moments(state)["w"].momentum, expected)
    saved = serialization.msgpack_restore(serialization.to_bytes(state))
    again = dosa.migrate(saved, case.upgraded(momentum="float32"), case.params)
    np.testing.assert_array_equal(own_moments(again)["w"].momentum, expected)


def test_levels_and_scales_follow_their_axes():
    old, state = raw("0.1.0/moved-axes")["0"], migrated("0.1.0/moved-axes")[0]
    # Both axes that count experts were in front, and now only that of the layers is.
    for stage, field in ((0, "nu"), (3, "mu"), (3, "factor")):
        before = old[str(stage)][field]["experts"].swapaxes(1, 2)
        np.testing.assert_array_equal(getattr(state[stage], field)["experts"], before)


# How far the next update may be from the release's. The two round momentum with other noise, and
# independent roundings differ by 0.58 of a level. The recorded updates are mostly in float16.
NEXT_UPDATE = {
    "format-1/floor": 2e-3,
    "format-1/full": 2e-3,
    "format-1/wrapped": BFLOAT16,
    "0.1.0/pool": INT4,
    "0.1.0/subspace": 2e-3,
    "0.1.0/fold": 2e-3,
    "0.1.0/moved-axes": INT8,
    "0.1.0/mesh": INT8,
    "0.1.0/pins": BFLOAT16,
    "0.1.0/linen": BFLOAT16,
    "0.1.0/three-stages": 1e-4,
}


@pytest.mark.parametrize("name", slow_but(("format-1/floor", "0.1.0/fold"), NEXT_UPDATE))
def test_the_next_update_is_the_one_that_the_release_took(name):
    case, expected, grads = CASES[name], recorded(name), gradients(CASES[name])
    updates, _ = jax.jit(case.upgraded().update)(grads[STEPS], migrated(name), grads[0])
    for leaf in named_leaves(updates):
        before = expected[f"{leaf.name}/update"]
        assert rms(leaf.value - before) <= NEXT_UPDATE[name] * rms(before)


def test_the_default_takes_the_path_of_release_0_1_0():
    case, expected = CASES["0.1.0/no-pool"], recorded("0.1.0/no-pool")
    grads = gradients(case)[:STEPS]
    ours, unrounded = (run(case.optimizer(momentum=x), grads)[0] for x in ("auto", "float32"))
    for name in case.shapes:
        moved, exact = (np.sum([step[name] for step in steps], 0) for steps in (ours, unrounded))
        before = np.float32(expected[f"{name}/moved"])
        if name == "bias":
            np.testing.assert_allclose(moved, before, rtol=1e-3)
            continue
        # Each is the unrounded path with noise of its own: as much of that path, and as much noise.
        assert np.sum(moved * exact) == pytest.approx(np.sum(before * exact), rel=0.02)
        assert rms(moved - exact) == pytest.approx(rms(before - exact), rel=0.1)


def test_pooled_momentum_moves_by_at_most_a_level():
    new = own_moments(migrated("format-1/default"))["a"].momentum
    old = recorded("format-1/default")["a/momentum"]
    # Only some rows had any, and the others do not count in the scale of a column.
    level = INT4 * np.sqrt(np.mean(old**2, axis=0, where=old != 0))
    assert 0 < np.mean(old != 0) < 0.5
    assert np.all(
        np.abs(new - np.clip(old, -7 * level, 7 * level)) < 1.05 * level * (old != 0) + 1e-9
    )


@pytest.mark.parametrize("name", ["format-1/blend", "format-1/striped"])
def test_the_first_formats_sketches_keep_their_buckets(name):
    state, old = migrated(name)[0], raw(name)["0"]
    assert_same_bits(state[1].v, old["1"]["v"])
    assert_same_bits(state[3].rule and state[3].rule.alpha, old["3"]["alpha"])
    assert state[2].record.promotions == old["2"]["record"]["promotions"] > 0


# The same number of probes, and an unmarked stack's old sides. Its tiles no longer cross layers.
AS_IT_WAS = {
    "pool": {"promotion": dosa.Promotion(interval=2, tiers=("v",), probes=26)},
    "subspace": {"kernel_axes": {"stack": ((0, 1), 2)}, "budget": "28%"},
}


@pytest.mark.parametrize("name", slow_but(["striped"], saved_states.CASES))
def test_a_list_of_format_2_continues(name):
    saved, shapes = recorded(f"format-2-{name}"), saved_states.SHAPES
    tx = saved_states.optimizer(name, **AS_IT_WAS.get(name, {}))
    grads = {key: saved[f"['grads']['{key}']"] for key in shapes}
    state = dosa.migrate(listed(f"format-2-{name}"), tx, grads)
    updates, after = jax.jit(tx.update)(grads, state)
    allowed = {"pool": INT8, "striped": 2 ** (1 / 16) - 1, "subspace": BFLOAT16, "default": INT8}
    if name == "pool":
        # Only its promoted tiles had momentum, and now all do.
        del updates["rows"]
    for key, update in updates.items():
        expected = saved[f"['updates']['{key}']"]
        assert rms(update - expected) < (1e-6 if key == "bias" else allowed[name]) * rms(expected)
    np.testing.assert_allclose(after[2].record.bounds.score, saved["scores"][:, 0], rtol=0.01)


def test_the_first_formats_pinned_momentum_leaves_the_pool():
    params = abstract(saved_states.SHAPES)
    state = dosa.migrate(listed("format-1-pool"), saved_states.optimizer("pool"), params)
    assert dosa.metrics(state)["step"] == saved_states.SAVED_STEPS
    assert dosa.metrics(state)["alpha"] > 0
    assert rms(own_moments(state)["stack"].momentum) > 0.2


def test_a_pool_that_is_not_asked_for_is_dropped_and_its_momentum_is_not():
    for name in ("format-1/default", "0.1.0/pool"):
        plain, pooled = migrated(name, budget=None, promotion=False)[0], migrated(name)[0]
        assert plain[2] is None
        assert_same_bits((plain[0], plain[3]), (pooled[0], pooled[3]))


def test_at_the_full_budget_the_saved_moments_become_adams():
    state, expected = migrated("0.1.0/pool", budget="100%"), recorded("0.1.0/pool")
    for tensor, known in own_moments(state).items():
        np.testing.assert_allclose(known.v, expected[f"{tensor}/v"], rtol=1e-4)
        np.testing.assert_allclose(known.momentum, expected[f"{tensor}/momentum"], atol=1e-4)


FORMS = "format-1/full", "format-1/wrapped", "format-1/blend", "0.1.0/pins", "0.1.0/linen"


@pytest.mark.parametrize("name", [*FORMS, "0.1.0/nnx", "0.1.0/wrappers", "0.1.0/three-stages"])
def test_every_form_of_a_saved_state_gives_the_same(name):
    state = migrated(name)
    assert jax.tree.structure(state) == jax.tree.structure(
        jax.eval_shape(CASES[name].upgraded().init, CASES[name].params)
    )
    assert_same_bits(migrated(name, raw(name)), state)


def test_a_checkpoint_of_orbax_opens():
    saved = ocp.StandardCheckpointer().restore(release_0_1_0.FOLDER / "orbax")
    assert_same_bits(migrated("0.1.0/pool", saved), migrated("0.1.0/pool"))


def test_a_checkpoint_of_orbax_in_the_first_format_opens():
    saved = ocp.StandardCheckpointer().restore(FIXTURES / "format-1/example/checkpoints/26/state")
    tx = dosa.dosa(
        optax.linear_schedule(0.01, 0, 40), budget="25%", momentum="int4", promotion=True
    )
    tx = optax.chain(optax.clip_by_global_norm(1.0), tx)
    state = dosa.migrate(saved["opt_state"], tx, saved["params"])
    old = saved["opt_state"][1][0]
    assert dosa.metrics(state)["step"] == old[0]["count"] == 26
    assert dosa.metrics(state)["promotions"] == old[2]["record"]["promotions"] > 0


def test_the_wrappers_keep_their_state():
    state, old = migrated("format-1/wrapped"), raw("format-1/wrapped")
    assert state.inner_state.mini_step == 1
    assert_same_bits(state.inner_state.acc_grads, old["inner_state"]["acc_grads"])


def test_an_optimizer_of_nnx_takes_its_state_back(tmp_path):
    case = CASES["0.1.0/nnx"]
    model = release_0_1_0.Layers({k: np.zeros(x, np.float32) for k, x in case.shapes.items()})
    optimizer = nnx.Optimizer(model, case.upgraded(), wrt=nnx.Param)
    state = dosa.migrate(raw("0.1.0/nnx"), optimizer.tx, nnx.state(model, nnx.Param))
    structure = jax.tree.structure(optimizer.opt_state)
    optimizer.opt_state = nnx.data(structure.unflatten(jax.tree.leaves(state)))
    dosa.check_state(optimizer)
    assert dosa.metrics(optimizer)["step"] == STEPS
    saved = through_orbax(nnx.state(optimizer), tmp_path)["opt_state"]
    assert_same_bits(migrated("0.1.0/nnx", saved), state)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_state_moves_to_other_stripes_and_lies_where_its_parameters_do(kind):
    case, mesh = CASES["0.1.0/striped"], jax.make_mesh((4,), ("x",), axis_types=(kind,))
    specs = case.options["sharding"].specs
    tx = case.upgraded(budget="13%", sharding=dosa.Sharding(specs, stripes=4))
    places = {name: NamedSharding(mesh, spec or jax.P()) for name, spec in specs.items()}
    with jax.set_mesh(mesh):
        params = jax.device_put(case.params, places)
        state, fresh = dosa.migrate(pickled("0.1.0/striped"), tx, params), tx.init(params)
    assert [x.sharding for x in jax.tree.leaves(state)] == [
        x.sharding for x in jax.tree.leaves(fresh)
    ]
    assert not stages_of(state).select.pool.is_fully_replicated
    expected = recorded("0.1.0/striped")
    for name, known in own_moments(jax.device_get(state)).items():
        assert np.all(known.v_age[expected[f"{name}/has_v"]] > 0)
        np.testing.assert_allclose(known.v, expected[f"{name}/v"], rtol=2**-8)
        np.testing.assert_allclose(known.momentum, expected[f"{name}/momentum"], atol=1e-6)


def test_a_pickle_of_a_whole_training_state_opens_with_its_packed_weights():
    weights = gradients(Case({}, {"w": (64, 128), "bias": (8,)}))[0]
    params, tx = dosa.pack(jax.tree.map(np.zeros_like, weights), bits=10), release_0_1_0.TRAINING
    whole = optax.GradientTransformation(
        lambda params: {"step": 0, "params": params, "opt_state": tx.init(params)}, tx.update
    )
    saved = dosa.migrate(pickled("0.1.0/training"), whole, params)
    assert saved["step"] == dosa.metrics(saved["opt_state"])["step"] == 1
    for name, weight in dosa.unpack(saved["params"]).items():
        assert rms(weight - weights[name]) < 0.01 * rms(weights[name])


def test_a_pickle_of_wrappers_around_another_optimizer_opens():
    tx, params = dosa.with_norms(optax.chain(optax.sgd(0.5), dosa.stochastic_round())), np.ones(16)
    state = dosa.migrate(pickled("norms-and-rounding-0.1.0"), tx, params)
    assert (state.grad_norm, state.update_norm) == (4, 2)


def test_a_pickle_of_packed_weights_alone_loads_as_it_is():
    saved = pickle.loads((FIXTURES / "packed-1.pickle").read_bytes())
    chex.assert_trees_all_equal(dosa.unpack(saved["packed"]), saved["weights"])
