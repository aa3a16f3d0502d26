"""Each example has its own copy of the training loop. One is run here, and the rest equal it."""

import ast
import dataclasses
import inspect
import json
import shutil
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import dosa_optax as dosa
from examples import finetune_gpt2, train_cifar, train_fsdp, train_text

INPUTS = np.random.default_rng(0).normal(size=(40, 96)).astype(np.float32)
OPTIONS = train_text.Options(
    optimizer="adamw", learning_rate=0.01, steps=40, batch_size=8, checkpoint_every=13
)


def reconstruction_error(params, batch):
    return jnp.mean((batch @ params["kernel"] - batch) ** 2)


def noisy_loss(params, steps_seen, batch, key):
    noise = 0.1 * jax.random.normal(key, batch.shape)
    return reconstruction_error(params, batch + noise), steps_seen + 1


def evaluate(state):
    return {"loss": float(reconstruction_error(state.params, INPUTS[:11]))}


def train(**changes):
    state = train_text.State({"kernel": jnp.zeros((96, 96))}, jnp.zeros((), jnp.int32), None)
    options = dataclasses.replace(OPTIONS, **changes)
    return train_text.train(options, noisy_loss, evaluate, state, INPUTS)


@pytest.mark.parametrize("example", [finetune_gpt2, train_cifar, train_fsdp, train_text])
def test_an_example_stands_alone_and_has_the_tested_loop(example):
    def source(module, name):
        text = ast.unparse(ast.parse(inspect.getsource(getattr(module, name))))
        for part in (": dosa.Sharding | None", "=None", "=sharding", ", sharding"):
            text = text.replace(part, "")
        return text

    for node in ast.walk(ast.parse(inspect.getsource(example))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not any(x in ast.unparse(node) for x in ("examples", "benchmarks", "optax."))
    for name in ("make_optimizer", "restore", "train"):
        assert source(example, name) == source(train_text, name)


@pytest.mark.parametrize("optimizer", [pytest.param("dosa", marks=pytest.mark.slow), "adafactor"])
def test_a_resumed_run_equals_the_unbroken_one(tmp_path, monkeypatch, optimizer):
    save, steps_due = ocp.CheckpointManager.save, []

    def save_all_but_the_end(manager, step, args):
        steps_due.append(step)
        if step < 30:
            save(manager, step, args=args)

    monkeypatch.setattr(ocp.CheckpointManager, "save", save_all_but_the_end)
    unbroken, resumed = (train(optimizer=optimizer, budget="50%", output=tmp_path) for _ in "12")
    assert steps_due == [13, 26, 39, 40, 39, 40]
    chex.assert_trees_all_equal(resumed, unbroken)


@pytest.mark.slow
def test_a_run_that_was_saved_in_format_1_resumes(tmp_path):
    # Commit 7d741ca wrote this at step 26, and went on to an error of 0.0363.
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/example", tmp_path / "run")
    resumed = train(optimizer="dosa", budget="25%", output=tmp_path / "run")
    unbroken = train(optimizer="dosa", budget="25%")
    assert resumed.model_state == dosa.metrics(resumed.opt_state)["step"] == 40
    assert not np.allclose(resumed.params["kernel"], unbroken.params["kernel"], atol=1e-3)
    assert reconstruction_error(resumed.params, INPUTS) < 1.1 * 0.0363


def test_results_are_written_and_the_folder_refuses_another_run(tmp_path):
    train(output=tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["heldout_before"]["loss"] == pytest.approx(np.mean(INPUTS[:11] ** 2), rel=1e-5)
    assert results["heldout"]["loss"] < 0.5 * results["heldout_before"]["loss"]
    assert results["state_bytes"] == pytest.approx(results["adamw_state_bytes"], abs=16)
    with pytest.raises(SystemExit, match="seed 0, not 1"):
        train(output=tmp_path, seed=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learning_rate": 1e30}, "Lower --learning-rate"),
        ({"optimizer": "dosa", "budget": "lots"}, "--budget: "),
        ({"batch_size": 41}, r"--batch-size is 41.* only 40"),
        ({"steps": 0}, "--steps must be positive"),
        ({"weight_decay": -1}, "--weight-decay must be zero or more"),
    ],
)
def test_a_run_that_cannot_succeed_ends_in_a_message(changes, message):
    with pytest.raises(SystemExit, match=message):
        train(**changes)
