"""The paper's benchmarks on one weight matrix and synthetic data."""

import dataclasses
import itertools
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from benchmarks.harness import gpt, loop
from benchmarks.harness.cli import InputError
from benchmarks.harness.records import Records, heldout_loss
from benchmarks.harness.weights import parameter_count, state_bytes
from benchmarks.paper import (
    blends,
    formatting,
    optimizers,
    sweep,
    table1,
    table2,
    table3,
    table4,
    training,
)
from tests.support import run

SHAPE = (48, 32)


@pytest.fixture(scope="module")
def problem():
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((768, SHAPE[0]), np.float32)
    labels = (inputs @ rng.standard_normal(SHAPE)).argmax(axis=1)

    def evaluate(params, model_state, batch):
        logits = batch[0] @ params["w"]
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()
        return {"loss": loss, "accuracy": jnp.mean(logits.argmax(axis=1) == batch[1])}

    def loss(params, model_state, batch, key):
        return evaluate(params, model_state, batch)["loss"], model_state

    def init(seed):
        return {"w": jnp.zeros(SHAPE)}, None

    task = loop.Task(loss, evaluate, (inputs[:640], labels[:640]), (inputs[640:], labels[640:]))
    return training.Problem("toy", task, init, init(0)[0], 40, 32, 128, rate_guess=0.1)


@pytest.fixture
def folders(tmp_path):
    return {"results": tmp_path / "results", "checkpoints": tmp_path / "checkpoints"}


@pytest.fixture
def text_options(folders):
    return folders | {"text": (Path("unread"),), "heldout_text": (Path("unread"),)}


def rows_of(table):
    rows = [line.strip("|").split("|") for line in table.splitlines() if line.startswith("| ")]
    return {row[0].strip(): [cell.strip() for cell in row[1:]] for row in reversed(rows)}


def forbid_training(monkeypatch):
    monkeypatch.setattr(training.Trainer, "steps", lambda *args: pytest.fail("trained again"))


def test_table1_records_the_moments_and_draws_both_figures(problem, text_options, monkeypatch):
    options = table1.Options(**text_options, figures=text_options["results"] / "figures")
    records = table1.measure(problem, options)
    assert [each["step"] for each in records.matching(moment="v")] == [10, 20, 30, 40]
    assert len(list(options.figures.glob("*.png"))) == 2
    forbid_training(monkeypatch)
    assert table1.measure(problem, options).matching() == records.matching()


def test_table1_takes_shares_of_squares():
    moment = np.ones(1000)
    moment[0] = math.sqrt(999)
    state = optax.ScaleByAdamState(1, {"w": moment}, {"w": np.ones(1000)})
    assert table1.summarize(state, "m").top_0_1_percent == pytest.approx(0.5)


def test_table2_tunes_repeats_and_resumes(problem, text_options, monkeypatch):
    options, every = table2.Options(**text_options), table2.variants(problem.shapes, "scatter")
    rows = {name: every[name] for name in ("anchor", "global")}
    table = table2.compare(problem, rows, options)
    perplexity, _, rate, alpha, _, paper = rows_of(table)["global"]
    runs = options.records("table2", problem).matching(variant="global")
    grid = {run["rate"]: run["loss"] for run in runs if run["seed"] == 0}
    assert min(grid) < float(rate) == min(grid, key=grid.get) < max(grid)
    assert [run["seed"] for run in runs if run["rate"] == float(rate)] == [0, 1, 2]
    assert float(perplexity.split()[0]) < SHAPE[1] / 2
    assert 0 < float(alpha) < 1
    assert paper == table2.PAPER["global"]
    forbid_training(monkeypatch)
    assert table2.compare(problem, rows, options) == table


def test_table3_compares_policies_at_equal_bytes(problem, text_options, monkeypatch):
    options = table3.Options(**text_options)
    monkeypatch.setattr(table3, "tail_masses", lambda problem: {"w": 0.5})
    rows = rows_of(table3.compare(problem, (0.1,), options))
    # With one tensor there is nothing to divide, so the policies must agree.
    assert len(set(rows["0.1n, ours"][:4])) == 1
    assert rows["0.1n, paper"][-1] == "-0.88"


def test_table4_lists_every_variant(problem, folders):
    preset = table4.PRESETS["reduced"]._replace(budget="90%", promotion_caps=(1,), seeds=(0,))
    rows = rows_of(table4.compare(problem, preset, table4.Options(**folders, arrays=Path())))
    assert list(rows) == ["horizon", "mpp=1", "floor", "adamw", "Variant"]
    assert float(rows["floor"][0]) > 30


def test_table4_caps_promotions():
    # Noise on a few coordinates inflates each anchor, so all three tensors earn an exact `v`.
    rng, flat = np.random.default_rng(0), np.ones((256, 256), np.float32)
    loud = rng.random((3, 32, 64)) < 0.1
    grads = [
        [flat, *np.float32(np.where(loud, 2 * rng.normal(size=loud.shape), 0.3))] for _ in range(60)
    ]
    preset = table4.PRESETS["reduced"]._replace(budget="99%", promotion_caps=(2,))
    _, state = run(table4.promoting_variants(preset)["mpp=2"](1.0, None), grads)
    assert dosa.metrics(state)["promotions"] == 2


def test_an_interrupted_run_resumes_exactly(problem, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_EVERY", 25)
    trainer = training.Trainer(problem, optimizers.dosa_at("0%"))
    *_, (_, whole) = trainer.steps(0.1, 0, tmp_path / "whole")
    list(itertools.islice(trainer.steps(0.1, 0, tmp_path / "cut"), 30))
    resumed = list(trainer.steps(0.1, 0, tmp_path / "cut"))
    assert resumed[0][0] == 26
    np.testing.assert_array_equal(resumed[-1][1].params["w"], whole.params["w"])
    assert not list(tmp_path.iterdir())


def test_diverged_runs_are_recorded_and_other_settings_refused(problem, text_options):
    options = table2.Options(**text_options)
    records = options.records("table2", problem)
    lost = options.sweep(problem, records, "sgd", lambda rate, _: optax.sgd(rate)).run(1e38, 0)
    assert formatting.spread(formatting.perplexities([lost])) == "diverged"
    with pytest.raises(InputError, match="other data or settings"):
        options.records("table2", dataclasses.replace(problem, steps=41))


def test_the_blend_spends_half_of_the_papers_budget_on_v():
    shapes = gpt.param_shapes(gpt.GPTConfig(512, 16, width=64, depth=1, heads=2))
    state = jax.eval_shape(blends.scale_by_blend(shapes, 0.75, "scatter").init, shapes)
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    buckets = (size - dosa.plan(shapes, 0.0).floor_bytes) / 4
    assert buckets == pytest.approx(0.05 * parameter_count(shapes), rel=0.02)


def test_grafting_takes_one_direction_and_the_other_length():
    tx = blends.graft(optax.identity(), optax.scale_by_sign())
    grads = {"w": jnp.array([3.0, 0.0, -4.0]), "unused": jnp.zeros(2)}
    updates, _ = tx.update(grads, tx.init(grads))
    np.testing.assert_allclose(updates["w"], np.sqrt(2) * np.array([0.6, 0, -0.8]), rtol=1e-6)
    np.testing.assert_array_equal(updates["unused"], 0)


@pytest.mark.parametrize("guess", [1 / 32, 1.0, 32.0])
def test_the_grid_extends_to_the_best_rate_even_from_divergence(guess):
    assert sweep.best_rate(lambda r: math.log(r) ** 2 if r < 4 else math.inf, guess) == 1


def test_a_search_with_no_interior_best_fails():
    with pytest.raises(RuntimeError, match="No best rate"):
        sweep.best_rate(lambda rate: rate, 1.0)


def test_tuning_compiles_once_resumes_and_refuses_other_data(problem, tmp_path):
    records, traces = Records(tmp_path / "runs.jsonl", problem.setup), []

    def factory(rate, shapes):
        traces.append(shapes)
        return optax.adam(rate)

    def tuned(guess):
        return sweep.Sweep(problem, records, tmp_path, {"variant": "adam"}, factory).tune(guess)

    rate, recorded = tuned(0.1), records.matching()
    assert len(traces) == 2  # One for init and one for the step.
    assert (tuned(0.3), records.matching()) == (rate, recorded)
    runs = sweep.Sweep(problem, records, tmp_path, {"variant": "adam"}, factory).repeat(
        rate, sweep.SEEDS
    )
    assert len({run["loss"] for run in runs}) == 3
    # Two moments, and the counters of Adam and of the schedule.
    assert {(run["rate"], run["state_bytes"]) for run in runs} == {(rate, 8 * math.prod(SHAPE) + 8)}
    with pytest.raises(InputError, match="other data"):
        Records(records.path, dataclasses.replace(problem, batch_size=16).setup)


def test_the_records_keep_a_diverged_run(tmp_path):
    records = Records(tmp_path / "runs.jsonl")
    records.append(loss=math.nan)
    assert list(map(heldout_loss, records.matching())) == [math.inf]


def test_adafactor_really_factors_and_decays_like_adamw():
    params = {"head": jnp.ones((8, 16))}
    tx = optimizers.adafactor(lambda count: 0.5, params)
    state = tx.init(params)
    assert state_bytes(state) < 4 * (8 + 16) + 16
    updates, _ = jax.jit(tx.update)(optax.tree.zeros_like(params), state, params)
    np.testing.assert_allclose(updates["head"], -0.5 * optimizers.WEIGHT_DECAY, rtol=1e-6)
