import dataclasses
import json
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dosa_optax as dosa
from examples import checkpoints, loop
from examples.cli import InputError
from examples.options import TrainOptions
from tests import format_1

INPUTS = np.random.default_rng(0).normal(size=(40, 96)).astype(np.float32)
OPTIONS = TrainOptions(
    optimizer="adamw", learning_rate=0.01, steps=40, batch_size=8, checkpoint_every=13
)


def reconstruction_error(params, batch):
    return jnp.mean((batch @ params["kernel"] - batch) ** 2)


def noisy_loss(params, steps_seen, batch, key):
    noise = 0.1 * jax.random.normal(key, batch.shape)
    return reconstruction_error(params, batch + noise), steps_seen + 1


def evaluate(params, steps_seen, batch):
    return {"loss": reconstruction_error(params, batch)}


TASK = loop.Task(noisy_loss, evaluate, INPUTS, INPUTS[:11])


def start():
    return {"kernel": jnp.zeros((96, 96))}, jnp.zeros((), jnp.int32)


@pytest.mark.parametrize("optimizer", ["dosa", "adafactor"])
def test_a_resumed_run_equals_the_unbroken_one(tmp_path, monkeypatch, optimizer):
    options = dataclasses.replace(OPTIONS, optimizer=optimizer, budget="50%", output=tmp_path)
    save, steps_due = checkpoints.save, []

    def save_all_but_the_end(manager, step, *rest):
        steps_due.append(step)
        if step < 30:
            save(manager, step, *rest)

    monkeypatch.setattr(checkpoints, "save", save_all_but_the_end)
    unbroken = loop.train(TASK, *start(), options)
    resumed = loop.train(TASK, *start(), options)
    assert steps_due == [13, 26, 39, 40, 39, 40]
    chex.assert_trees_all_equal(resumed, unbroken)


def test_a_run_that_was_saved_in_format_1_resumes(tmp_path):
    options = dataclasses.replace(OPTIONS, optimizer="dosa", budget="25%")
    # Commit 7d741ca wrote this at step 26, and went on to an error of 0.0363.
    shutil.copytree(format_1.FOLDER / "example", tmp_path / "run")
    resumed = loop.train(TASK, *start(), dataclasses.replace(options, output=tmp_path / "run"))
    unbroken = loop.train(TASK, *start(), options)
    assert resumed.model_state == dosa.metrics(resumed.opt_state)["step"] == 40
    assert not np.allclose(resumed.params["kernel"], unbroken.params["kernel"], atol=1e-3)
    assert reconstruction_error(resumed.params, INPUTS) < 1.1 * 0.0363


def test_results_are_written_and_the_folder_refuses_another_run(tmp_path):
    options = dataclasses.replace(OPTIONS, output=tmp_path)
    loop.train_and_report(TASK, *start(), options)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["heldout_before"]["loss"] == pytest.approx(np.mean(INPUTS[:11] ** 2), rel=1e-5)
    assert results["heldout"]["loss"] < 0.5 * results["heldout_before"]["loss"]
    assert results["state_bytes"] == pytest.approx(results["adamw_state_bytes"], abs=16)
    with pytest.raises(InputError, match="--seed 0, not 1"):
        loop.train(TASK, *start(), dataclasses.replace(options, seed=1))


def test_divergence_stops_the_run():
    with pytest.raises(InputError, match="Lower --learning-rate"):
        loop.train(TASK, *start(), dataclasses.replace(OPTIONS, learning_rate=1e30))


def test_dosa_refuses_a_budget_that_is_no_size():
    with pytest.raises(InputError, match="budget"):
        loop.train(TASK, *start(), dataclasses.replace(OPTIONS, optimizer="dosa", budget="lots"))


def test_a_batch_larger_than_the_data_is_refused():
    with pytest.raises(InputError, match=r"--batch-size is 41.* only 40"):
        next(loop.batches(INPUTS, 41, seed=0, first_step=0))


@pytest.mark.parametrize("name", ["learning_rate", "steps", "batch_size", "seed", "weight_decay"])
def test_a_negative_option_is_named(name):
    with pytest.raises(InputError, match=f"--{name.replace('_', '-')} must be"):
        dataclasses.replace(OPTIONS, **{name: -1})
