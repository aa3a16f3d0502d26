import dataclasses
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from benchmarks.harness import sweep
from benchmarks.harness.cli import InputError
from benchmarks.harness.records import Records
from benchmarks.harness.training import state_bytes
from benchmarks.quality import peers, summary
from benchmarks.quality.__main__ import compete
from benchmarks.quality.optimizers import Contender
from benchmarks.quality.workload import Workload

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
    assert sweep.best_rate(lambda r: math.log(r) ** 2 if r < 4 else math.inf, guess) == 1


def test_a_search_with_no_interior_best_fails():
    with pytest.raises(RuntimeError, match="No best rate"):
        sweep.best_rate(lambda rate: rate, 1.0)


def test_tuning_compiles_once_resumes_and_refuses_other_data(tmp_path):
    log, traces = Records(tmp_path / "quality-mean.jsonl"), []

    def factory(rate, shapes):
        traces.append(shapes)
        return optax.sgd(rate, momentum=0.5)

    compete(MEAN_FINDING, "sgd", Contender(factory, rate_scale=50), tmp_path)
    assert len(traces) == 2  # One for init and one for the step.
    recorded = log.matching()
    outcome = summary.outcomes(recorded)["sgd"]
    assert len({run["loss"] for run in log.matching(rate=outcome.rate)}) == 3
    assert outcome.state_bytes == 4 * 4 + 4
    assert outcome.rate == recorded[-1]["rate"]
    assert not summary.outcomes(recorded[:-1])

    compete(MEAN_FINDING, "sgd", Contender(factory, rate_scale=150), tmp_path)
    assert log.matching() == recorded
    other = dataclasses.replace(MEAN_FINDING, train=POINTS + 1)
    with pytest.raises(InputError, match="other data"):
        compete(other, "sgd", Contender(factory), tmp_path)


def test_the_log_keeps_diverged_runs_and_forgets_only_what_it_is_told(tmp_path):
    log = Records(tmp_path / "runs.jsonl")
    for name in ("sgd", "lion"):
        log.append(optimizer=name, loss=math.inf)
    log.forget(optimizer="sgd")
    assert [(run["optimizer"], sweep.heldout_loss(run)) for run in log.matching()] == [
        ("lion", math.inf)
    ]


def test_scale_normalises_each_output_and_keeps_momentum_for_the_last_layer_alone():
    rng = np.random.default_rng(0)
    first, second = (
        {k: {"kernel": rng.normal(size=(6, 4))} for k in ("body", "head")} for _ in "ab"
    )
    tx, zeros = peers.scale(MEAN_FINDING)(lambda count: 1.0, first), optax.tree.zeros_like(first)
    updates, _ = tx.update(second, tx.update(first, tx.init(zeros), zeros)[1], zeros)
    for name, decay in (("body", 0.0), ("head", 0.9)):
        m = decay * first[name]["kernel"] + second[name]["kernel"]
        np.testing.assert_allclose(updates[name]["kernel"], -m / np.sqrt(np.mean(m * m, 0)), 1e-4)


@pytest.mark.parametrize(("deviation", "cells"), [(0.1, "| 80% | +2.4 |"), (1.0, "| | +0.2 |")])
def test_only_a_significant_gap_to_the_better_adafactor_counts(deviation, cells):
    means = {"adamw": 1.0, "adafactor": 3.0, "adafactor-scaled": 2.0, "dosa-10": 1.2}
    results = {name: summary.Outcome(name, 0.1, 8, mean, deviation) for name, mean in means.items()}
    assert " ".join(summary.table(results).split()).endswith(cells)


def test_adafactor_really_factors_and_decays_like_adamw():
    params = {"head": jnp.ones((8, 16))}
    tx = peers.adafactor(parameter_scale=False)(lambda count: 0.5, params)
    state = tx.init(params)
    assert state_bytes(state) < 4 * (8 + 16) + 16
    updates, _ = jax.jit(tx.update)(optax.tree.zeros_like(params), state, params)
    np.testing.assert_allclose(updates["head"], -0.5 * peers.WEIGHT_DECAY, rtol=1e-6)


@pytest.mark.parametrize("shape", [(96, 32), (32, 96)])
def test_galore_keeps_adams_moments_in_a_subspace_of_the_shorter_side(shape):
    grad = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    tx = peers.galore(types.SimpleNamespace(hidden=True))(1.0, grad)
    update, _ = tx.update(grad, tx.init(grad), np.zeros_like(grad))
    tall, found = (grad, update) if shape[0] > shape[1] else (grad.T, update.T)
    basis = np.linalg.svd(tall)[2][:8].T
    np.testing.assert_allclose(found, -0.25 * np.sign(tall @ basis) @ basis.T, atol=1e-3)
