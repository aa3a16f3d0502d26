"""Saved state comes back whole, or is refused."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import dosa_optax as dosa
from tests import checkpointed_run, saved_states
from tests.support import normal_tree, rms


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="bit-identical only on a CPU")
def test_a_run_resumed_in_a_new_process_is_bit_identical(tmp_path):
    unbroken = checkpointed_run.train(tmp_path / "unbroken", 18)
    assert dosa.metrics(unbroken[1])["evictions"] > 0
    _, early = checkpointed_run.train(tmp_path / "resumed", 3)
    assert dosa.metrics(early)["promotions"] == 0
    command = [sys.executable, "-m", "tests.checkpointed_run", tmp_path / "resumed", "10"]
    subprocess.run(command, check=True, timeout=240)
    chex.assert_trees_all_equal(checkpointed_run.train(tmp_path / "resumed", 18), unbroken)


PARAMS = normal_tree({"a": (64, 64), "b": (64, 64)})


def saved_and_restored(folder, state, template):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", template)


@pytest.mark.parametrize("budget", [0.0, "100%"])
def test_unused_tiers_leave_nothing_that_orbax_refuses(budget, tmp_path):
    tx = dosa.dosa(0.1, budget=budget)
    state = tx.init(PARAMS)
    restored = saved_and_restored(tmp_path, state, jax.eval_shape(tx.init, PARAMS))
    chex.assert_trees_all_equal(restored, state)


@pytest.mark.parametrize(
    ("options", "params"),
    [
        ({"budget": "51%"}, PARAMS),
        ({"sketch": dosa.Sketch(seed=1)}, PARAMS),
        ({"sketch": dosa.Sketch(backend="scatter"), "widths": 960}, PARAMS),
        ({"promotion": dosa.Promotion(seed=1)}, PARAMS),
        ({}, {"a": PARAMS["a"], "c": PARAMS["b"]}),
    ],
    ids=["budget", "sketch seed", "back end", "probe seed", "model"],
)
def test_another_layout_is_never_misread(options, params, tmp_path):
    defaults = {"budget": "50%", "alpha": 0.5, "widths": 960}
    state = dosa.dosa(0.1, **defaults).init(PARAMS)
    template = jax.eval_shape(dosa.dosa(0.1, **defaults | options).init, params)
    # Where shapes or names differ, Orbax refuses first: the state lies at its parameters' paths.
    with pytest.raises(ValueError, match=r"would be misread|not compatible|Structure mismatch"):
        dosa.check_state(saved_and_restored(tmp_path, state, template))


def test_settings_that_shape_nothing_may_change(tmp_path):
    state = dosa.dosa(0.1, budget="50%").init(PARAMS)
    other = dosa.dosa(0.2, b2=0.9, budget="50%", promotion=dosa.Promotion(interval=99))
    restored = saved_and_restored(tmp_path, state, jax.eval_shape(other.init, PARAMS))
    dosa.check_state(restored)
    chex.assert_trees_all_equal(jax.tree.leaves(restored), jax.tree.leaves(state))


def test_a_later_format_is_refused():
    anchor, *rest = dosa.scale_by_dosa().init(PARAMS)
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        dosa.check_state((anchor._replace(header=anchor.header.at[0].set(3)), *rest))


# Levels apart, as a share of the RMS, of each case's coarsest format: int8 momentum, the 8-bit
# anchor's root, 16-bit `v` under bfloat16 bases, and int8 again. Two independent
# roundings differ by 0.58 of that.
ROUNDING = {"pool": 1 / 16, "striped": 2 ** (1 / 16) - 1, "subspace": 2**-8, "default": 1 / 16}


@pytest.mark.parametrize("name", saved_states.OPTIONS)
def test_format_2_still_restores_and_continues(name):
    tx = dosa.scale_by_dosa(**saved_states.OPTIONS[name])
    saved = np.load(saved_states.FOLDER / f"format-2-{name}.npz")
    grads = {key: saved[f"['grads']['{key}']"] for key in saved_states.SHAPES}
    template = {"state": jax.eval_shape(tx.init, grads)}
    expected_keys = saved_states.keyed(template)
    assert set(expected_keys) == {key for key in saved if key.startswith("['state']")}
    leaves = [jnp.asarray(saved[key].view(leaf.dtype)) for key, leaf in expected_keys.items()]
    state = jax.tree.unflatten(jax.tree.structure(template), leaves)["state"]
    chex.assert_trees_all_equal_shapes_and_dtypes(state, template["state"])
    dosa.check_state(state)

    updates, state = jax.jit(tx.update)(grads, state)
    # A small pool beside dense momentum scores only the tiers that it may hand out.
    blueprint = state[2].blueprint
    scored = [tier in blueprint.in_use(blueprint.rules) for tier in blueprint.tiers]
    assert all(scored) or name == "default"
    scores = state[2].record.bounds.score
    np.testing.assert_allclose(scores[:, np.array(scored)], saved["scores"][:, scored], rtol=0.01)
    for key, update in updates.items():
        # The release rounded with other noise, so the two differ by two roundings of each format.
        expected, allowed = (
            saved[f"['updates']['{key}']"],
            1e-6 if key == "bias" else ROUNDING[name],
        )
        assert rms(update - expected) < allowed * rms(expected)
        assert np.sum(update * expected) == pytest.approx(
            np.sum(expected**2), rel=allowed / 4 + 1e-3
        )
