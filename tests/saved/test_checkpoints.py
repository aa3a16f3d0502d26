"""Saved state comes back whole, or is refused."""

import subprocess
import sys

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import dosa_optax as dosa
from tests.saved import checkpointed_run
from tests.support import normal_tree


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="bit-identical only on a CPU")
def test_a_run_resumed_in_a_new_process_is_bit_identical(tmp_path):
    unbroken = checkpointed_run.train(tmp_path / "unbroken", 18)
    assert dosa.metrics(unbroken[1])["evictions"] > 0
    _, early = checkpointed_run.train(tmp_path / "resumed", 3)
    assert dosa.metrics(early)["promotions"] == 0
    command = [sys.executable, "-m", "tests.saved.checkpointed_run", tmp_path / "resumed", "10"]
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
        ({"budget": "25%"}, PARAMS),
        ({"sketch": dosa.Sketch(seed=1)}, PARAMS),
        ({"sketch": dosa.Sketch(backend="fold"), "widths": 960}, PARAMS),
        ({"promotion": dosa.Promotion(seed=1)}, PARAMS),
        ({}, {"a": PARAMS["a"], "c": PARAMS["b"]}),
    ],
    ids=["budget", "sketch seed", "back end", "probe seed", "model"],
)
def test_another_layout_is_never_misread(options, params, tmp_path):
    defaults = {"budget": "50%", "promotion": True, "alpha": 0.5, "widths": 960}
    state = dosa.dosa(0.1, **defaults).init(PARAMS)
    template = jax.eval_shape(dosa.dosa(0.1, **defaults | options).init, params)
    # Where shapes or names differ, Orbax refuses first: the state lies at its parameters' paths.
    with pytest.raises(ValueError, match=r"would be misread|not compatible|Structure mismatch"):
        dosa.check_state(saved_and_restored(tmp_path, state, template))


def test_settings_that_shape_nothing_may_change(tmp_path):
    state = dosa.dosa(0.1, budget="50%", promotion=True).init(PARAMS)
    other = dosa.dosa(0.2, b2=0.9, budget="50%", promotion=dosa.Promotion(interval=99))
    restored = saved_and_restored(tmp_path, state, jax.eval_shape(other.init, PARAMS))
    dosa.check_state(restored)
    chex.assert_trees_all_equal(jax.tree.leaves(restored), jax.tree.leaves(state))


def test_a_later_format_is_refused():
    anchor, *rest = dosa.scale_by_dosa().init(PARAMS)
    later = np.frombuffer(
        bytes(np.asarray(anchor.header)).replace(b'"format":3', b'"format":4'), "u1"
    )
    with pytest.raises(ValueError, match=r"format version 4.*Upgrade"):
        dosa.check_state((anchor._replace(header=later), *rest))
