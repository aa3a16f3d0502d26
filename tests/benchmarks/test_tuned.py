import dataclasses
import math
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.harness.cli import InputError
from benchmarks.harness.records import Records
from benchmarks.tuned import search, summary, tokens, workloads
from benchmarks.tuned.contenders import CONTENDERS
from benchmarks.tuned.galore import scale_by_galore
from benchmarks.tuned.lanes import Setting, Trainer
from benchmarks.tuned.models import Experts

pytestmark = pytest.mark.slow

START = Setting(rate=1.0, b2=0.99, decay=2.0, warmup=0.1, seed=0)
POINTS = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
IDENTITY = workloads.Workload(
    init=lambda key, _: {"layers": {"w": 0.1 * jax.random.normal(key, (2, 64, 64))}},
    loss=lambda params, x: jnp.mean((x @ params["layers"]["w"].sum(0) - x) ** 2),
    train=POINTS,
    heldout={"loss": POINTS},
    batch_size=32,
    steps=40,
    search_steps=20,
    rate=0.04,
    decay=0.1,
    points=2,
    stacked="*",
)


def test_the_search_finds_each_settings_best_value_even_from_divergence():
    def losses(settings):
        def loss(x):
            others = abs(x.b2 - 0.95) + abs(x.decay - 9) + abs(x.warmup - 0.1)
            return math.log(8 * x.rate) ** 2 + others if x.rate < 0.4 else math.inf

        return list(map(loss, settings))

    best = search.best_others(losses, search.best_rate(losses, START))
    assert best == Setting(rate=1 / 8, b2=0.95, decay=8.0, warmup=0.1, seed=0)
    with pytest.raises(InputError, match="No best rate"):
        search.best_rate(lambda settings: [x.rate for x in settings], START)


def test_runs_side_by_side_equal_runs_alone():
    settings = [START._replace(rate=0.01), Setting(0.03, 0.9, 0.1, 0.3, 1)]
    alone = Trainer(IDENTITY, CONTENDERS["adamw"], 1)
    together = Trainer(IDENTITY, CONTENDERS["adamw"], 3).run(settings, 40)
    expected = [alone.run([each], 40)[0]["curve"] for each in settings]
    np.testing.assert_allclose([run["curve"] for run in together], expected, rtol=1e-3)
    assert expected[0] != expected[1]


@pytest.mark.parametrize("name", ["adafactor-scaled", "muon", "galore", "dosa-10-bits", "lora"])
def test_each_kind_of_contender_learns(name):
    contender = CONTENDERS[name]
    setting = START._replace(rate=0.01 * contender.rate_scale, decay=0.0)
    (run,) = Trainer(IDENTITY, contender, 1).run([setting], 40)
    assert run["loss"] < run["curve"][0] < 2.2


def test_a_search_resumes_and_reports_seeds_that_it_never_saw(tmp_path):
    records = Records(tmp_path / "runs.jsonl", IDENTITY.setup)
    with pytest.raises(InputError, match="settings of adamw"):
        search.compete(IDENTITY, "untrained", records, 1)
    for name in "adamw", "untrained":
        search.compete(IDENTITY, name, records, 3)
    runs = records.matching()
    search.compete(IDENTITY, "adamw", records, 3)
    assert records.matching() == runs

    results = summary.finished(runs)
    tuning = [run for run in runs if run["seed"] == 0 and run["steps"] == 40]
    best = min(tuning, key=lambda run: run["loss"])
    assert [(run["seed"], run["rate"]) for run in results["adamw"]] == [
        (x, best["rate"]) for x in (1, 2, 3)
    ]
    mean = statistics.fmean([run["loss"] for run in results["untrained"]])
    assert f"{mean:.4f} ±" in summary.table(results).splitlines()[-1]
    assert dataclasses.replace(IDENTITY, train=POINTS + 1).setup != IDENTITY.setup


@pytest.mark.parametrize("shape", [(96, 32), (32, 96)])
def test_galore_keeps_adams_moments_in_a_subspace_of_the_shorter_side(shape):
    grad = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    tx = scale_by_galore(8, True, 0.25, b2=0.999, gap=200)
    update, _ = tx.update(grad, tx.init(grad))
    tall, found = (grad, update) if shape[0] > shape[1] else (grad.T, update.T)
    basis = np.linalg.svd(tall)[2][:8].T
    np.testing.assert_allclose(found, 0.25 * np.sign(tall @ basis) @ basis.T, atol=1e-3)


def test_losses_during_training_are_means_over_the_seeds():
    long = [{"steps": 3000, "curve": [x, 2]} for x in (4, 5)]
    lines = summary.by_step({"long": long, "short": [{"steps": 2000, "curve": [4, 1]}]})
    header, _, *rows = (line.replace("|", " ").split() for line in lines.splitlines())
    assert header == ["optimizer", "steps", "50%", "100%"]
    assert rows == [["long", "3000", "4.500", "2.000"], ["short", "2000", "4.000", "1.000"]]


def test_a_token_trains_only_the_two_experts_that_it_is_routed_to():
    model, context = Experts(vocabulary=32), np.arange(4)[None]
    params = model.init(jax.random.key(0), context)
    grads = jax.grad(lambda p: model.apply(p, context)[0, 0])(params)["params"]
    up, down = (np.flatnonzero(grads[f"experts_{x}"].any((1, 2))) for x in ("up", "down"))
    assert len(up) == 2
    assert up.tolist() == down.tolist()


def test_a_corpus_that_a_run_would_exhaust_is_refused(tmp_path):
    (tmp_path / "text").write_text("One   line of text, said again.\n" * 20_000)
    tokens.corpus((tmp_path / "text",), tmp_path / "tokens.npz")
    with pytest.raises(InputError, match="see some of it twice"):
        workloads.lm(workloads.Data(corpus=tmp_path / "tokens.npz"))
