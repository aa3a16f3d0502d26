import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from benchmarks.quality import optimizers, summary, tuning
from benchmarks.quality.records import Run, RunLog
from benchmarks.quality.training import Workload
from examples.cli import InputError

POINTS = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
MEAN_FINDING = Workload(
    "mean",
    init=lambda key: {"head": 3 + jax.random.normal(key, (4,))},
    loss=lambda params, batch: jnp.mean((batch - params["head"]) ** 2),
    train=POINTS,
    heldout=POINTS,
    batch_size=4,
    steps=20,
)


@pytest.mark.parametrize("guess", [1 / 32, 1.0, 32.0])
def test_the_grid_extends_to_the_best_rate_even_from_divergence(guess):
    assert tuning.best_rate(lambda r: math.log(r) ** 2 if r < 4 else math.inf, guess) == 1


def test_a_search_with_no_interior_best_fails():
    with pytest.raises(RuntimeError, match="No best rate"):
        tuning.best_rate(lambda rate: rate, 1.0)


def test_tuning_compiles_once_resumes_and_refuses_other_data(tmp_path):
    log, traces = RunLog(tmp_path / "runs.jsonl"), []

    def factory(rate, shapes):
        traces.append(shapes)
        return optax.sgd(rate, momentum=0.5)

    runs = tuning.tune_then_repeat(MEAN_FINDING, "sgd", factory, log, 0.1)
    assert len(traces) == 2  # One for init and one for the step.
    assert len({run.loss for run in runs}) == 3
    assert runs[0].state_bytes == 4 * 4 + 4
    recorded = log.read()
    assert summary.outcomes(recorded)["sgd"].rate == runs[0].rate
    assert not summary.outcomes(recorded[:-1])

    assert tuning.tune_then_repeat(MEAN_FINDING, "sgd", factory, log, 0.3) == runs
    assert log.read() == recorded
    other = dataclasses.replace(MEAN_FINDING, train=POINTS + 1)
    with pytest.raises(InputError, match="other data"):
        tuning.tune_then_repeat(other, "sgd", factory, log, 0.1)


def test_the_log_keeps_diverged_runs_and_forgets_only_what_it_is_told(tmp_path):
    log = RunLog(tmp_path / "runs.jsonl")
    runs = [Run("mean", name, 0.1, 0, math.inf, 8, 1.0, "") for name in ("sgd", "lion")]
    for run in runs:
        log.append(run)
    log.forget("sgd")
    assert log.read() == runs[1:]


@pytest.mark.parametrize(("deviation", "cells"), [(0.1, "| 80% | +2.4 |"), (1.0, "|  | +0.2 |")])
def test_only_a_significant_gap_to_the_better_adafactor_counts(deviation, cells):
    means = {"adamw": 1.0, "adafactor": 3.0, "adafactor-scaled": 2.0, "dosa-10": 1.2}
    results = {name: summary.Outcome(name, 0.1, 8, mean, deviation) for name, mean in means.items()}
    assert summary.table(results).endswith(cells)


def test_adafactor_really_factors_and_decays_like_adamw():
    params = {"head": jnp.ones((8, 16))}
    tx = optimizers.adafactor(parameter_scale=False)(lambda count: 0.5, params)
    state = tx.init(params)
    assert tuning.state_bytes(state) < 4 * (8 + 16) + 16
    updates, _ = jax.jit(tx.update)(optax.tree.zeros_like(params), state, params)
    np.testing.assert_allclose(updates["head"], -0.5 * optimizers.WEIGHT_DECAY, rtol=1e-6)
