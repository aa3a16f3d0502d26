"""The benchmarks of time and memory run. Their figures are not judged here."""

import json
import math
import types

import jax
import pytest

from benchmarks import finetune, speed, whole_step
from dosa_optax.finetune import run
from dosa_optax.finetune.model import llama

TINY = llama.LlamaConfig(64, 16, 32, 2, 2, 2, 8)


def test_the_speed_benchmark_appends_a_row_for_each_optimizer(monkeypatch, tmp_path):
    monkeypatch.setitem(speed.MODELS, "tiny", lambda: speed._matrices(1, 256, 256))
    speed.main(("tiny",), ("floor",), rounds=1, output=tmp_path / "rows")
    rows = map(json.loads, (tmp_path / "rows").read_text().splitlines())
    sizes = {row["optimizer"]: row["state B/param"] for row in rows}
    assert sizes == pytest.approx({"adamw": 8, "floor": 4 * 512 / 256**2}, abs=0.005)


def test_a_whole_step_reports_the_devices_peak_or_says_that_it_has_none(monkeypatch):
    monkeypatch.setitem(whole_step.MODELS, "1b", TINY)
    monkeypatch.setattr(whole_step, "TOKENS", 8)
    device = types.SimpleNamespace(platform="cpu", device_kind="mock", memory_stats=lambda: None)
    monkeypatch.setattr(jax, "devices", lambda: [device])
    with pytest.raises(SystemExit, match="Run this on a GPU"):
        whole_step.measure("1b", "sgd")
    device.memory_stats = lambda: {"peak_bytes_in_use": 3 * 2**29}
    row = whole_step.measure("1b", "sgd")
    assert row["peak, GiB"] == 1.5
    assert row["loss"] == pytest.approx(math.log(TINY.vocabulary), abs=0.01)


def test_the_fine_tune_tunes_each_rate_and_repeats_no_run(monkeypatch, tmp_path, capsys):
    runs = []

    def train(options, machine):
        runs.append((options.optimizer, options.learning_rate, options.seed))
        best = {"adamw": 1e-4, "dosa": 4e-4}[options.optimizer]
        return {"heldout": {"loss": math.log(options.learning_rate / best) ** 2 + options.seed}}

    monkeypatch.setattr(run, "run", train)
    (tmp_path / "text").write_text("some text")
    for _ in range(2):
        finetune.main(finetune.Options((tmp_path / "text",), (tmp_path / "text",), tmp_path))
    assert len(runs) == len(set(runs))
    adamw, ours = capsys.readouterr().out.splitlines()[-2:]
    assert adamw.split()[1::2] == ["adamw-float32", "1.0000", "1.0000", "0.0001"]
    assert ours.split()[-2] == "0.0004"
